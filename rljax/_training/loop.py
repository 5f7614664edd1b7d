"""Repeats an iteration a number of times that the compiled program does not depend on."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from rljax._acting.episodes import name_agents
from rljax._algorithms.algorithm import Metrics
from rljax._training.state import TrainState

Iterate = Callable[[TrainState], tuple[TrainState, Metrics]]
Block = Callable[[TrainState, np.int32], tuple[TrainState, Metrics]]

# The most iterations in one call of a program.
MAX_BLOCK = 1024


def scan_iterations(iterate: Iterate, count: int, state: TrainState) -> tuple[TrainState, Metrics]:
    """The plain form, which has a gradient. Each metric is `[count]`."""
    state, metrics = jax.lax.scan(lambda state, _: iterate(state), state, length=count)
    return state, name_agents(metrics)


def block_of_iterations(
    iterate: Iterate, capacity: int, state: TrainState, count: jax.Array
) -> tuple[TrainState, Metrics]:
    """As the scan, with metrics `[capacity]`, of which the first `count` are set.

    With `count` traced, runs of any length share one program, so a run cut into chunks compiles
    once and stays the same bit for bit.
    """
    traced_once = jax.jit(lambda state: iterate(state))

    def step(i: jax.Array, loop: tuple[TrainState, Metrics]) -> tuple[TrainState, Metrics]:
        state, metrics = traced_once(loop[0])
        return state, jax.tree.map(
            lambda rows, x: jax.lax.dynamic_update_index_in_dim(rows, x, i, 0), loop[1], metrics
        )

    shapes = traced_once.eval_shape(state)[1]
    rows = {name: jnp.zeros((capacity, *x.shape), x.dtype) for name, x in shapes.items()}
    return jax.lax.fori_loop(0, count, step, (state, rows))


def run_in_blocks(
    block: Block, capacity: int, state: TrainState, count: int
) -> tuple[TrainState, Metrics]:
    """Calls a compiled `block_of_iterations`, at least once. The state may be mapped."""
    parts = []
    for done in range(0, max(count, 1), capacity):
        state, metrics = block(state, np.int32(min(capacity, count - done)))
        parts.append(metrics)
    return state, _first_rows(parts, count, state.iteration.ndim)


@partial(jax.jit, static_argnums=(1, 2))
def _first_rows(parts: list[Metrics], count: int, axis: int) -> Metrics:
    def join(*blocks: jax.Array) -> jax.Array:
        return jax.lax.slice_in_dim(jnp.concatenate(blocks, axis), 0, count, axis=axis)

    return name_agents(jax.tree.map(join, *parts))
