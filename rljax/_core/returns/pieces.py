"""The pieces for building an estimator of your own."""

import chex
import jax
import jax.numpy as jnp

from rljax._core import checks
from rljax._core.conventions import ArrayLike, float_dtype, live_only, per_step
from rljax._core.returns.steps import (
    constant,
    following,
    last_live,
    one_step_returns,
)
from rljax._core.scan import reverse_scan


@per_step
def discounted_cumsum(
    x: ArrayLike,
    *,
    gamma: ArrayLike,
    ends: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    axis: int = 0,
    method: str = "auto",
) -> jax.Array:
    """The discounted sum from each step to the end of its episode. It is differentiable.

        y[t] = x[t] + γ y[t+1], and y[t] = x[t] at an end

    Args:
        x: `[T, ...]`.
        gamma: the discount, within [0, 1]; a scalar or `[T, ...]`.
        ends: `[T, ...]`, true at an episode's last step.
        mask: `[T, ...]`, false at steps that do not exist.
        axis: the time axis.
        method: `"scan"` (step by step), `"parallel"` (log depth) or `"auto"` (step by step on
            a CPU, parallel elsewhere).

    Returns:
        `[T, ...]`, 0 under the mask.

    Example:
        >>> import rljax
        >>> print(rljax.discounted_cumsum([1, 1, 1, 1], gamma=0.5, ends=[0, 1, 0, 0]))
        [1.5 1.  1.5 1. ]
    """
    return live_only(reverse_scan(x, gamma, ends, mask=mask, axis=axis, method=method), mask)


@per_step
def td_errors(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    *,
    gamma: ArrayLike,
    terminated: ArrayLike,
    mask: ArrayLike | None = None,
    stop_gradient: bool = True,
) -> jax.Array:
    """One-step temporal-difference errors.

        δ[t] = r[t] + γ V'[t] − V[t], without γ V'[t] where terminated

    The arguments are those of `gae` and share any one shape, which is the result's. Here
    `stop_gradient` holds only the target `r + γ V'` constant: the gradient reaches `values`.

    Example:
        >>> import rljax
        >>> print(rljax.td_errors([1, 1], [2, 2], [4, 4], gamma=0.5, terminated=[0, 1]))
        [ 1. -1.]
    """
    return (
        constant(one_step_returns(rewards, next_values, gamma, terminated), stop_gradient) - values
    )


def shift_values(
    values: ArrayLike, last_value: ArrayLike, *, mask: ArrayLike | None = None, axis: int = 0
) -> jax.Array:
    """Builds `next_values`: the value of the next live step, or `last_value` if there is none.

    This is wrong at a time limit inside the sequence, where the next step belongs to a new
    episode: put the value of the final observation there.

    Args:
        values: `[T, ...]`.
        last_value: the value after the last live step; a scalar or `[...]`.
        mask: `[T, ...]`, false at steps that do not exist.
        axis: the time axis.

    Returns:
        `[T, ...]`, 0 under the mask.

    Example:
        >>> import rljax
        >>> print(rljax.shift_values([1, 2, 3, 4], 9, mask=[1, 0, 1, 0]))
        [3. 0. 9. 0.]
    """
    values = checks.as_array("values", values)
    last_value = checks.as_array("last_value", last_value)
    mask = None if mask is None else checks.as_array("mask", mask)
    checks.check_same_shape(values=values, mask=mask)
    axis = checks.check_time_axis(axis, values.shape)
    batch_shape = values.shape[:axis] + values.shape[axis + 1 :]
    chex.assert_shape(
        last_value,
        batch_shape if last_value.ndim else (),
        custom_message=f"last_value {last_value.shape} must be a scalar or {batch_shape}, the "
        f"shape of values {values.shape} without axis {axis}",
        include_default_message=False,
    )
    dtype = float_dtype(values, last_value) if last_value.ndim else float_dtype(values)
    last_value = jnp.expand_dims(last_value, axis) if last_value.ndim else last_value
    last_values = jnp.broadcast_to(jnp.asarray(last_value, dtype), values.shape)
    return _shift_values(values, last_values, mask, axis)


@per_step
def _shift_values(
    values: ArrayLike, last_value: ArrayLike, mask: ArrayLike | None = None, axis: int = 0
) -> jax.Array:
    if mask is not None:
        values = reverse_scan(values, 1, mask, axis=axis)
    return jnp.where(last_live(values, mask, axis), last_value, following(values, mask, axis))
