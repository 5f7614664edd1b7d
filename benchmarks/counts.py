"""What one PPO iteration would do on an H100, beside Rejax: kernels, waits, bytes and memory.

    pip install "jax[cuda13]" rejax==0.1.3 gymnax==0.0.9
    JAX_PLATFORMS=cpu python benchmarks/counts.py [--only REGEX]

No GPU is needed, and nothing is timed. With one, `ppo.py` gives times.
"""

import argparse
import re
from collections.abc import Callable
from typing import Any

import h100
import jax
from workloads import WORKLOADS, Workload, rejax_ppo, rljax_trainer

Iteration = tuple[Callable[[Any], Any], Any]


def ours(work: Workload) -> Iteration:
    trainer, ppo = rljax_trainer(work)
    return lambda state: trainer.run(state, 1), jax.eval_shape(trainer.init, jax.random.key(0), ppo)


def theirs(work: Workload) -> Iteration:
    ppo = rejax_ppo(work, 1)
    return ppo.train_iteration, jax.eval_shape(ppo.init_state, jax.random.key(0))


def count(iterate: Callable[[Any], Any], state: Any, runs: int) -> dict[str, int]:
    if runs > 1:
        state = jax.tree.map(lambda x: jax.ShapeDtypeStruct((runs, *x.shape), x.dtype), state)
        iterate = jax.vmap(iterate)
    lowered = jax.jit(iterate).lower(h100.shapes_on(h100.devices()[0], state))
    return h100.cost(lowered.compile(h100.OPTIONS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression that picks workloads")
    only = parser.parse_args().only
    print("| work | contender | kernels | waits | MB written | temporary MB |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    for title, work in WORKLOADS.items():
        sides = {"rljax": ours, "Rejax": theirs} if work.has_peer else {"rljax": ours}
        for name, build in sides.items() if re.search(only, title) else ():
            cost = count(*build(work), work.runs)
            print(
                f"| {title if build is ours else ''} | {name} | {cost['kernels']:,} | "
                f"{cost['waits']} | {cost['bytes_written'] / 1e6:,.0f} | "
                f"{cost['temporary_bytes'] / 1e6:,.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
