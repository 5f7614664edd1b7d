"""Two ways to reset the environments whose episodes ended, which give the same result."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from rljax._core.records import PyTree
from rljax._core.trees import select

Reset = Callable[[jax.Array], PyTree]

# The numbers that a reset may read and write, over all its operations, and still count as cheap.
CHEAP_WORK = 512


def plan_resets(reset: Reset, keys: jax.Array) -> tuple[PyTree, Callable[..., PyTree]]:
    """Given keys `[T, B]`, returns inputs `[T, ...]` and `apply(inputs[t], ended, current)`.

    A cheap reset is drawn for every step before the rollout, in one vectorised call. Any other
    runs inside the rollout, and only for the environments that need it.
    """
    jaxpr = jax.make_jaxpr(reset)(keys[0, 0]).jaxpr
    if sum(_work(jaxpr)) <= CHEAP_WORK:
        return jax.vmap(jax.vmap(reset))(keys), lambda new, ended, old: select(ended, new, old)
    return keys, lambda keys, ended, old: recompute(reset, keys, ended, old, -(-len(keys) // 32))


def recompute(
    function: Callable[[PyTree], PyTree], inputs: PyTree, flags: jax.Array, old: PyTree, size: int
) -> PyTree:
    """`select(flags, vmap(function)(inputs), old)`, computing only flagged rows, `size` at a time.

    A `lax.cond` would not do: under a sweep's `vmap` it runs both branches at every step.
    """
    flagged = jnp.nonzero(flags, size=len(flags) + size, fill_value=len(flags))[0]

    def chunk(i: jax.Array, current: PyTree) -> PyTree:
        rows = jax.lax.dynamic_slice_in_dim(flagged, i * size, size)
        new = jax.vmap(function)(jax.tree.map(lambda x: x.at[rows].get(mode="clip"), inputs))
        return jax.tree.map(
            lambda x, y: x.at[rows].set(
                y if y.dtype == x.dtype else y.astype(x.dtype), mode="drop"
            ),
            current,
            new,
        )

    return jax.lax.fori_loop(0, -(-flags.sum() // size), chunk, old)


def _work(jaxpr: Any) -> Iterator[float]:
    yield sum(math.prod(v.aval.shape) for v in jaxpr.outvars)
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in ("while", "scan") or "callback" in eqn.primitive.name:
            yield math.inf
        yield sum(math.prod(v.aval.shape) for v in (*eqn.invars, *eqn.outvars))
        for inner in jaxprs_in_params(eqn.params):
            yield from _work(inner)
