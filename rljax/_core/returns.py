"""Returns and advantages, right at every kind of episode end and under any mask."""

from typing import Any, NamedTuple, TypeVar

import chex
import jax
import jax.numpy as jnp
from jax import lax

from rljax._core import checks
from rljax._core.conventions import ArrayLike, float_dtype, live_only, per_step
from rljax._core.scan import Span, reverse_scan

T = TypeVar("T")


class Estimate(NamedTuple):
    """Advantages for the policy and regression targets for the critic."""

    advantages: jax.Array
    targets: jax.Array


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
        method: `"scan"` (step by step), `"parallel"` (log depth) or `"auto"` (the first on a
            CPU, the second elsewhere).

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
    return _constant(_one_step(rewards, next_values, gamma, terminated), stop_gradient) - values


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
    values: ArrayLike, last_value: ArrayLike, mask: ArrayLike | None, axis: int
) -> jax.Array:
    if mask is not None:
        values = reverse_scan(values, 1, mask, axis=axis)
    return jnp.where(_last_live(values, mask, axis), last_value, _next(values, mask, axis))


@per_step
def gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    *,
    gamma: ArrayLike,
    lambda_: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    axis: int = 0,
    stop_gradient: bool = True,
    method: str = "auto",
) -> Estimate:
    """Generalised advantage estimation (Schulman et al., 2016).

        δ[t] = r[t] + γ V'[t] − V[t], without γ V'[t] where terminated
        A[t] = δ[t] + γ λ A[t+1], and A[t] = δ[t] at any end

    Args:
        rewards: `[T, ...]`, the reward that followed each action.
        values: `[T, ...]`, the value of the observation acted on.
        next_values: `[T, ...]`, the value of its true successor: at a time limit, of the final
            observation and not of the one after the reset. Unread where terminated.
        gamma: the discount, within [0, 1]; a scalar or `[T, ...]`.
        lambda_: from 0 (one-step errors) to 1 (whole returns); a scalar or `[T, ...]`.
        terminated: `[T, ...]`, true where the task itself ended. It wins over `truncated`.
        truncated: `[T, ...]`, true where the episode was cut short, as by a time limit.
        mask: `[T, ...]`, false at steps that do not exist.
        axis: the time axis.
        stop_gradient: if false, the result is differentiable in every real argument.
        method: `"scan"`, `"parallel"` or `"auto"`, as in `discounted_cumsum`.

    Returns:
        The named pair `(advantages, targets)`: `A` and `A + V`, `[T, ...]`, 0 under the mask.

    Example:
        >>> import rljax
        >>> advantages, targets = rljax.gae(
        ...     [1, 2, 3, 4], [10, 20, 30, 40], [20, 25, 40, 50], gamma=0.9, lambda_=0.8,
        ...     terminated=[0, 0, 0, 0], truncated=[0, 1, 0, 0])
        >>> print(advantages.round(2))
        [12.24  4.5  15.48  9.  ]
    """
    errors = _one_step(rewards, next_values, gamma, terminated) - values
    ends = _either(terminated, truncated)
    sums = reverse_scan(
        errors, _product(gamma, lambda_, ends), ends, mask=mask, axis=axis, method=method
    )
    advantages = live_only(sums, mask)
    return _constant(Estimate(advantages, advantages + values), stop_gradient)


@per_step
def discounted_returns(
    rewards: ArrayLike,
    next_values: ArrayLike | None = None,
    *,
    gamma: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    axis: int = 0,
    stop_gradient: bool = True,
    method: str = "auto",
) -> jax.Array:
    """Monte Carlo returns, completed by a value wherever an episode is cut short.

        G[t] = r[t] + γ G[t+1]
        G[t] = r[t] + γ V'[t] where truncated and at the last live step; r[t] where terminated

    The arguments are those of `gae`, and the result is `[T, ...]`. `next_values` is read only at
    those cuts; without it nothing is bootstrapped.

    Example:
        >>> import rljax
        >>> print(rljax.discounted_returns([1, 1, 1], [8, 8, 8], gamma=0.5, terminated=[0, 1, 0]))
        [1.5 1.  5. ]
    """
    ends = _either(terminated, truncated)
    if next_values is not None:
        ends |= _last_live(rewards, mask, axis)
        rewards = _one_step(rewards, next_values, gamma, terminated | ~ends)
    sums = reverse_scan(rewards, gamma, ends, mask=mask, axis=axis, method=method)
    return _constant(live_only(sums, mask), stop_gradient)


@per_step
def lambda_returns(
    rewards: ArrayLike,
    next_values: ArrayLike,
    *,
    gamma: ArrayLike,
    lambda_: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    axis: int = 0,
    stop_gradient: bool = True,
    method: str = "auto",
) -> jax.Array:
    """The λ-returns of TD(λ) (Sutton and Barto, 2018, chapter 12).

        G[t] = r[t] + γ ((1 − λ) V'[t] + λ G[t+1])
        G[t] = r[t] + γ V'[t] where truncated and at the last live step; r[t] where terminated

    The arguments are those of `gae`, and the result is `[T, ...]`. It equals the targets of `gae`
    when, inside an episode, `next_values[t]` is `values[t + 1]`.

    Example:
        >>> import rljax
        >>> print(rljax.lambda_returns([1, 1], [4, 8], gamma=0.5, lambda_=0.5, terminated=[0, 0]))
        [3.25 5.  ]
    """
    ends = _either(terminated, truncated) | _last_live(rewards, mask, axis)
    weights = 1 - jnp.where(ends, 0, lambda_)
    x = _one_step(rewards, weights * jnp.where(terminated, 0, next_values), gamma, terminated)
    sums = reverse_scan(
        x, _product(gamma, lambda_, ends), ends, mask=mask, axis=axis, method=method
    )
    return _constant(live_only(sums, mask), stop_gradient)


@per_step
def n_step_returns(
    rewards: ArrayLike,
    next_values: ArrayLike,
    *,
    n: int,
    gamma: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    axis: int = 0,
    stop_gradient: bool = True,
) -> jax.Array:
    """Returns over `n` live steps, or fewer where the episode or the sequence ends first.

        G[t] = r[t] + γ r[t+1] + ... + γ^(n−1) r[t+n−1] + γ^n V'[t+n−1]

    The last term is dropped at a terminal. `n` is a static integer of at least 1, the other
    arguments are those of `gae`, and the result is `[T, ...]`. The work grows as `T log n`.

    Example:
        >>> import rljax
        >>> print(rljax.n_step_returns([1, 1, 1], [8, 8, 8], n=2, gamma=0.5, terminated=[0, 0, 1]))
        [3.5 1.5 1. ]
    """
    checks.check_int("n", n)
    axis = checks.check_time_axis(axis, rewards.shape)
    length = rewards.shape[axis]
    ends = _either(terminated, truncated) | _last_live(rewards, mask, axis)
    one_step = _one_step(rewards, next_values, gamma, terminated)
    cut = ends if mask is None else ends | ~mask
    steps = Span(jnp.where(cut, one_step, rewards), jnp.where(cut, 0, gamma), cut)
    index = _step_index(rewards.shape, axis)
    if mask is not None:
        index = lax.cummin(jnp.where(mask, index, length - 1), axis, reverse=True)

    def double(carry: tuple[jax.Array, Span, jax.Array], bit: jax.Array) -> tuple[Any, None]:
        returns, span, successor = carry
        later_returns, later_span, later_successor = jax.tree.map(
            lambda a: jnp.take_along_axis(a, successor, axis, mode="clip"), carry
        )
        returns = jnp.where(bit, span.apply(later_returns), returns)
        return (returns, span.join(later_span), later_successor), None

    # Spans of 1, 2, 4, ... steps go in front of the one-step return, by the bits of n − 1.
    extra = int(min(n, length)) - 1
    bits = jnp.array([extra >> i & 1 for i in range(extra.bit_length())], bool)
    carry = (jnp.where(cut, steps.total, one_step), steps, jnp.roll(index, -1, axis))
    (returns, _, _), _ = lax.scan(double, carry, bits)
    return _constant(returns, stop_gradient)


@per_step
def vtrace(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    log_ratios: ArrayLike,
    *,
    gamma: ArrayLike,
    terminated: ArrayLike,
    lambda_: ArrayLike = 1.0,
    max_rho: ArrayLike | None = 1.0,
    max_c: ArrayLike | None = 1.0,
    max_pg_rho: ArrayLike | None = 1.0,
    truncated: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    axis: int = 0,
    stop_gradient: bool = True,
    method: str = "auto",
) -> Estimate:
    """V-trace (Espeholt et al., 2018): `gae` corrected for data from another policy, μ.

        ρ[t] = π(a[t]) / μ(a[t])
        e[t] = min(ρ[t], max_rho) δ[t] + γ λ min(ρ[t], max_c) e[t+1]
        A[t] = min(ρ[t], max_pg_rho) (δ[t] + γ λ e[t+1]), with e[t+1] = 0 at any end

    `log_ratios` is `log ρ`, `[T, ...]`. Each limit is a scalar, `[T, ...]` or `None` for no limit.
    δ and the other arguments are those of `gae`.

    Returns:
        The named pair `(advantages, targets)`: `A` and `e + V`, `[T, ...]`, 0 under the mask.

    Example:
        >>> import math, rljax
        >>> advantages, targets = rljax.vtrace(
        ...     [1, 1], [0, 0], [0, 0], [3.0, math.log(0.5)], gamma=1.0, terminated=[0, 1])
        >>> print(advantages)
        [1.5 0.5]
    """
    errors = _one_step(rewards, next_values, gamma, terminated) - values
    ends = _either(terminated, truncated) | _last_live(rewards, mask, axis)
    decay = jnp.where(ends, 0, _product(gamma, lambda_, ends))
    rho, c, pg_rho = (_capped_ratios(log_ratios, cap) for cap in (max_rho, max_c, max_pg_rho))
    sums = reverse_scan(rho * errors, decay * c, ends, mask=mask, axis=axis, method=method)
    advantages = pg_rho * Span(errors, decay, ends).apply(_next(sums, mask, axis))
    return _constant(Estimate(advantages, live_only(sums, mask) + values), stop_gradient)


def _one_step(
    rewards: jax.Array, next_values: jax.Array, gamma: jax.Array, terminated: jax.Array
) -> jax.Array:
    # Both factors are selected: a NaN in either would reach the other's gradient.
    return rewards + _off_at(terminated, gamma) * jnp.where(terminated, 0, next_values)


def _off_at(ends: jax.Array, coefficient: jax.Array) -> jax.Array:
    """A per-step coefficient is unread at ends. A scalar stays one, which is faster."""
    return jnp.where(ends, 0, coefficient) if coefficient.ndim else coefficient


def _product(gamma: jax.Array, lambda_: jax.Array, ends: jax.Array) -> jax.Array:
    return _off_at(ends, gamma) * _off_at(ends, lambda_)


def _either(terminated: jax.Array, truncated: jax.Array | None) -> jax.Array:
    return terminated if truncated is None else terminated | truncated


def _step_index(shape: tuple[int, ...], axis: int) -> jax.Array:
    """0, 1, ..., T − 1 along `axis`, with every other axis of size 1."""
    return lax.broadcasted_iota(
        jnp.int32, [n if i == axis else 1 for i, n in enumerate(shape)], axis
    )


def _last_live(x: jax.Array, mask: jax.Array | None, axis: int) -> jax.Array:
    axis = checks.check_time_axis(axis, x.shape)
    index = _step_index(x.shape, axis)
    if mask is None:
        return index == x.shape[axis] - 1
    return index == jnp.where(mask, index, -1).max(axis, keepdims=True)


def _next(x: jax.Array, mask: jax.Array | None, axis: int) -> jax.Array:
    """`x[t + 1]` at live steps. The caller replaces the last step's, which wraps round."""
    return live_only(jnp.roll(x, -1, axis), mask)


def _capped_ratios(log_ratios: jax.Array, cap: jax.Array | None) -> jax.Array:
    if cap is None:
        return jnp.exp(log_ratios)
    # A capped ratio is kept out of exp, whose overflow would make the gradient NaN.
    over = jnp.exp(lax.stop_gradient(log_ratios)) > cap
    return jnp.where(over, cap, jnp.exp(jnp.where(over, 0, log_ratios)))


def _constant(result: T, stop_gradient: bool) -> T:
    checks.check_choice("stop_gradient", stop_gradient, (True, False))
    return lax.stop_gradient(result) if stop_gradient else result
