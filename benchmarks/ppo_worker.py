"""One contender of `ppo.py`, in a process of its own, since thread settings last for a process.

It compiles, prints the seconds that took, then times one training for each line that it reads.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from workloads import EPOCHS, MINIBATCHES, Workload, rejax_ppo, rljax_trainer

Train = Callable[[jax.Array], Any]


def build_rljax(work: Workload, iterations: int, devices: int) -> Train:
    import rljax

    rljax.configure_cpu(devices)
    trainer, ppo = rljax_trainer(work, mesh_of(devices) if devices > 1 and work.runs == 1 else None)
    if work.runs == 1:
        return lambda key: trainer.run(trainer.init(key, ppo), iterations)
    sizes = {"num_seeds": work.runs, "num_iterations": iterations}
    return lambda key: rljax.sweep(key, trainer, [ppo], **sizes)


def build_rejax(work: Workload, iterations: int, devices: int) -> Train:
    jax.config.update("jax_num_cpu_devices", devices)
    ppo = rejax_ppo(work, iterations)
    if work.runs == 1:
        return jax.jit(ppo.train)
    train = spread(jax.vmap(ppo.train), devices)
    return jax.jit(lambda key: train(jax.random.split(key, work.runs)))


def build_limit(work: Workload, iterations: int, devices: int) -> Train:
    """The networks' forward and backward passes on the same minibatches, and nothing else."""
    import rljax

    rljax.configure_cpu(devices)
    network = rljax.mlp(rljax.Discrete(2), hidden_sizes=work.hidden_sizes)
    runs, on_cpu = work.runs, jax.default_backend() == "cpu"
    size = work.envs * work.length // MINIBATCHES // (devices if runs == 1 else 1)
    params = jax.device_get(jax.jit(network.init)(jax.random.key(0), np.zeros(4)))

    def passes(key: jax.Array) -> Any:
        obs = jax.random.normal(key, (size, 4))

        def loss(params: Any) -> jax.Array:
            policy, value = jax.vmap(network.apply, (None, 0))(params, obs)
            return jnp.sum(policy.logits**2) + jnp.sum(value**2)

        def step(_: int, params: Any) -> Any:
            return jax.tree.map(lambda p, g: p - 1e-6 * g, params, jax.grad(loss)(params))

        return jax.lax.fori_loop(0, iterations * EPOCHS * MINIBATCHES, step, params)

    mapped = spread(
        lambda keys: jax.lax.map(passes, keys, batch_size=None if on_cpu else 0), devices
    )
    return jax.jit(lambda key: mapped(jax.random.split(key, max(runs, devices))))


def mesh_of(devices: int) -> Mesh:
    return Mesh(np.array(jax.devices()[:devices]), ("batch",))


def spread(function: Train, devices: int) -> Train:
    if devices == 1:
        return function
    specs = dict(in_specs=PartitionSpec("batch"), out_specs=PartitionSpec("batch"))
    return jax.shard_map(function, mesh=mesh_of(devices), check_vma=False, **specs)


def main() -> None:
    options = json.loads(sys.argv[1])
    replies, sys.stdout = sys.stdout, open(os.devnull, "w")  # noqa: SIM115
    jax.config.update("jax_enable_compilation_cache", False)
    build = {"rljax": build_rljax, "rejax": build_rejax, "limit": build_limit}[options.pop("side")]
    train, compiling = build(Workload(**options.pop("work")), **options), []

    def listen(event: str, start: float, end: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            compiling.append((start, end))

    def timed(seed: int) -> float:
        key = jax.block_until_ready(jax.random.key(seed))
        compiling.clear()
        start = time.perf_counter()
        jax.block_until_ready(train(key))
        return time.perf_counter() - start

    jax.monitoring.register_event_time_span_listener(listen)
    timed(0)
    # Tracing, lowering and compiling. Spans of tracing nest, so each moment counts once.
    seconds, reached = 0.0, 0.0
    for start, end in sorted(compiling):
        seconds, reached = seconds + max(end - max(start, reached), 0), max(reached, end)
    print(seconds, file=replies, flush=True)
    for line in sys.stdin:
        print(timed(int(line)), file=replies, flush=True)


if __name__ == "__main__":
    main()
