"""What the estimators share: the rules for one step and for the end of a sequence."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from rljax._core import checks
from rljax._core.conventions import live_only

T = TypeVar("T")


class Estimate(NamedTuple):
    """Advantages for the policy and regression targets for the critic."""

    advantages: jax.Array
    targets: jax.Array


def one_step_returns(
    rewards: jax.Array, next_values: jax.Array, gamma: jax.Array, terminated: jax.Array
) -> jax.Array:
    # Both factors are selected: a NaN in either would reach the other's gradient.
    return rewards + _off_at(terminated, gamma) * jnp.where(terminated, 0, next_values)


def trace_decay(gamma: jax.Array, lambda_: jax.Array, ends: jax.Array) -> jax.Array:
    return _off_at(ends, gamma) * _off_at(ends, lambda_)


def any_end(terminated: jax.Array, truncated: jax.Array | None) -> jax.Array:
    return terminated if truncated is None else terminated | truncated


def step_index(shape: tuple[int, ...], axis: int) -> jax.Array:
    """0, 1, ..., T − 1 along `axis`, with every other axis of size 1."""
    return lax.broadcasted_iota(
        jnp.int32, [n if i == axis else 1 for i, n in enumerate(shape)], axis
    )


def last_live(x: jax.Array, mask: jax.Array | None, axis: int) -> jax.Array:
    axis = checks.check_time_axis(axis, x.shape)
    index = step_index(x.shape, axis)
    if mask is None:
        return index == x.shape[axis] - 1
    return index == jnp.where(mask, index, -1).max(axis, keepdims=True)


def following(x: jax.Array, mask: jax.Array | None, axis: int) -> jax.Array:
    """`x[t + 1]` at live steps. The caller replaces the last step's, which wraps round."""
    return live_only(jnp.roll(x, -1, axis), mask)


def constant(result: T, stop_gradient: bool) -> T:
    checks.check_choice("stop_gradient", stop_gradient, (True, False))
    return lax.stop_gradient(result) if stop_gradient else result


def _off_at(ends: jax.Array, coefficient: jax.Array) -> jax.Array:
    """A per-step coefficient is unread at ends. A scalar stays one, which is faster."""
    return jnp.where(ends, 0, coefficient) if coefficient.ndim else coefficient
