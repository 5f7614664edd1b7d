"""The memory and time of `token_log_probs` with its gradient, against making all the logits.

python benchmarks/tokens.py memory                      # compiled for this machine; nothing runs
JAX_PLATFORMS=cpu python benchmarks/tokens.py h100      # likewise for an H100; needs jax[cuda13]
python benchmarks/tokens.py time                        # at a size where both fit
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import rljax

# Sequences, tokens in each, width, vocabulary.
LARGE = 8, 2048, 1024, 150_000
SMALL = 4, 256, 1024, 32_000


def plain(hidden: jax.Array, unembedding: jax.Array, tokens: jax.Array) -> tuple[jax.Array, ...]:
    log_p = jax.nn.log_softmax(jnp.matmul(hidden, unembedding, preferred_element_type="float32"))
    chosen = jnp.take_along_axis(log_p, tokens[..., None], -1)[..., 0]
    return chosen, -(jnp.exp(log_p) * log_p).sum(-1)


FORMS = {
    "plain": plain,
    "token_log_probs": rljax.token_log_probs,
    "mapped over sequences": jax.vmap(rljax.token_log_probs, (0, None, 0)),
}


def with_gradient(form: Callable[..., Any]) -> Any:
    def loss(*args: jax.Array) -> jax.Array:
        log_probs, entropies = form(*args)
        return (log_probs + 0.01 * entropies).mean()

    return jax.jit(jax.value_and_grad(loss, (0, 1)))


def shapes(size: tuple[int, ...], dtype: str) -> list[jax.ShapeDtypeStruct]:
    return [
        jax.ShapeDtypeStruct(size[:3], dtype),
        jax.ShapeDtypeStruct(size[2:], dtype),
        jax.ShapeDtypeStruct(size[:2], jnp.int32),
    ]


def memory(for_h100: bool) -> None:
    for dtype in "float32", "bfloat16":
        args, options = shapes(LARGE, dtype), None
        if for_h100:
            import h100

            args, options = h100.shapes_on(h100.devices(1)[0], args), h100.OPTIONS
        for name, form in FORMS.items():
            analysis = with_gradient(form).lower(*args).compile(options).memory_analysis()
            print(f"{dtype:9} {name:22} {analysis.temp_size_in_bytes / 1e9:6.2f} GB of temporaries")


def speed(repeats: int = 3) -> None:
    rng, (hidden, unembedding, tokens) = np.random.default_rng(0), shapes(SMALL, "float32")
    args = (
        jnp.asarray(rng.standard_normal(hidden.shape, np.float32)),
        jnp.asarray(rng.standard_normal(unembedding.shape, np.float32) / 16),
        jnp.asarray(rng.integers(SMALL[-1], size=tokens.shape)),
    )
    programs = {name: with_gradient(form) for name, form in FORMS.items()}
    results = {name: jax.tree.leaves(jax.device_get(f(*args))) for name, f in programs.items()}
    seconds: dict[str, list[float]] = {name: [] for name in programs}
    for _ in range(repeats):
        for name, program in programs.items():
            start = time.perf_counter()
            jax.block_until_ready(program(*args))
            seconds[name].append(time.perf_counter() - start)
    for name, times in seconds.items():
        ratio = statistics.median(np.divide(times, seconds["plain"]))
        pairs = zip(results[name], results["plain"], strict=True)
        error = max(abs(a - b).max() / abs(b).max() for a, b in pairs)
        print(f"{name:22} {statistics.median(times):6.2f} s  {ratio:4.2f}×  differs by {error:.0e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["memory", "h100", "time"])
    what = parser.parse_args().what
    speed() if what == "time" else memory(what == "h100")
