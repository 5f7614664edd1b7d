"""Repeats an iteration a number of times that the compiled program does not depend on."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from rljax._algorithms.algorithm import Metrics
from rljax._core.records import PyTree

Iterate = Callable[[PyTree], tuple[PyTree, Metrics]]


def capacity_for(num_iterations: int) -> int:
    """The rows of metrics to compile for: 1,024, or that times a power of four."""
    capacity = 1024
    while capacity < num_iterations:
        capacity *= 4
    return capacity


def repeat_iteration(
    iterate: Iterate, capacity: int, state: PyTree, count: Any
) -> tuple[PyTree, Metrics]:
    """As a scan of `count` steps, with metrics `[capacity]`, of which the first `count` are set.

    With `count` traced, runs of any length share one program, so a run cut into chunks compiles
    once and stays the same bit for bit.
    """
    iterate = jax.jit(iterate)  # Traced once for both uses below.

    def step(i: jax.Array, loop: Any) -> Any:
        state, metrics = iterate(loop[0])
        return state, {
            k: jax.lax.dynamic_update_index_in_dim(x, metrics[k], i, 0) for k, x in loop[1].items()
        }

    rows = {k: jnp.zeros(capacity, x.dtype) for k, x in iterate.eval_shape(state)[1].items()}
    return jax.lax.fori_loop(0, count, step, (state, rows))


@partial(jax.jit, static_argnums=1)
def first_rows(metrics: Metrics, count: int) -> Metrics:
    return {name: x[..., :count] for name, x in metrics.items()}
