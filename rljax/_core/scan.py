"""The one recurrence behind every return: a discounted sum, backwards in time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from rljax._core.checks import check_choice, check_time_axis


class Span(NamedTuple):
    """Consecutive steps, as the map from the sum after them to the sum at their first."""

    total: jax.Array
    decay: jax.Array
    cut: jax.Array

    def apply(self, later: jax.Array) -> jax.Array:
        # A select, so that a NaN beyond the cut stays there.
        return self.total + self.decay * jnp.where(self.cut, 0, later)

    def join(self, later: "Span") -> "Span":
        decay = self.decay * jnp.where(self.cut, 0, later.decay)
        return Span(self.apply(later.total), decay, self.cut | later.cut)


def reverse_scan(
    x: jax.Array,
    decay: jax.Array | float,
    cut: jax.Array | None = None,
    *,
    mask: jax.Array | None = None,
    axis: int = 0,
    method: str = "auto",
) -> jax.Array:
    """`y[t] = x[t] + decay[t] * y[t + 1]`, or `x[t]` alone at a cut and at the last step.

    `x` is a float array, and the rest have its shape; `decay` may be a scalar, and may pass 1.
    Where `mask` is false, `x` and `cut` must be 0, and `y[t]` is `y[t + 1]`.
    """
    check_choice("method", method, ("auto", "scan", "parallel"))
    axis = check_time_axis(axis, x.shape)
    decay = jnp.asarray(decay, x.dtype)
    cut = jnp.zeros_like(x, bool) if cut is None else cut
    if mask is not None:
        decay = jnp.where(mask, decay, 1)
    if decay.ndim:
        decay = jnp.where(cut, 0, decay)
    # Inside shard_map, the running sum varies over every mesh axis that any input varies over.
    x = x + jnp.zeros_like(decay) + jnp.zeros_like(cut, x.dtype)
    steps = Span(*(jnp.moveaxis(a, axis, 0) if a.ndim else a for a in (x, decay, cut)))
    if method == "auto":
        y = lax.platform_dependent(steps, cpu=_sequential, default=_parallel)
    else:
        y = _sequential(steps) if method == "scan" else _parallel(steps)
    return jnp.moveaxis(y, 0, axis)


def _sequential(steps: Span) -> jax.Array:
    def step(later: jax.Array, row: Span) -> tuple[jax.Array, jax.Array]:
        y = row.apply(later)
        return y, y

    steps = (
        steps if steps.decay.ndim else steps._replace(decay=jnp.full(len(steps.cut), steps.decay))
    )
    return lax.scan(step, jnp.zeros_like(steps.total[0]), steps, reverse=True)[1]


def _parallel(steps: Span) -> jax.Array:
    steps = steps._replace(decay=jnp.where(steps.cut, 0, steps.decay))
    return lax.associative_scan(lambda later, span: span.join(later), steps, reverse=True).total
