"""Advantages from the data of another policy."""

import jax
import jax.numpy as jnp
from jax import lax

from rljax._core.conventions import ArrayLike, live_only, per_step
from rljax._core.returns.steps import (
    Estimate,
    any_end,
    constant,
    following,
    last_live,
    one_step_returns,
    trace_decay,
)
from rljax._core.scan import Span, reverse_scan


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
    advantages, targets = vtrace_without_ratio(
        rewards,
        values,
        next_values,
        log_ratios,
        gamma=gamma,
        terminated=terminated,
        lambda_=lambda_,
        max_rho=max_rho,
        max_c=max_c,
        truncated=truncated,
        mask=mask,
        axis=axis,
        stop_gradient=stop_gradient,
        method=method,
    )
    ratios = constant(_capped_ratios(log_ratios, max_pg_rho), stop_gradient)
    return Estimate(ratios * advantages, targets)


@per_step
def vtrace_without_ratio(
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
    truncated: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    axis: int = 0,
    stop_gradient: bool = True,
    method: str = "auto",
) -> Estimate:
    """As `vtrace`, with A[t] = δ[t] + γ λ e[t+1], for a loss that applies the ratio itself."""
    errors = one_step_returns(rewards, next_values, gamma, terminated) - values
    ends = any_end(terminated, truncated) | last_live(rewards, mask, axis)
    decay = jnp.where(ends, 0, trace_decay(gamma, lambda_, ends))
    sums = reverse_scan(
        _capped_ratios(log_ratios, max_rho) * errors,
        decay * _capped_ratios(log_ratios, max_c),
        ends,
        mask=mask,
        axis=axis,
        method=method,
        stop_gradient=stop_gradient,
    )
    advantages = Span(errors, decay, ends).apply(following(sums, mask, axis))
    return constant(Estimate(advantages, live_only(sums, mask) + values), stop_gradient)


def _capped_ratios(log_ratios: jax.Array, cap: jax.Array | None) -> jax.Array:
    if cap is None:
        return jnp.exp(log_ratios)
    # A capped ratio is kept out of exp, whose overflow would make the gradient NaN.
    over = jnp.exp(lax.stop_gradient(log_ratios)) > cap
    return jnp.where(over, cap, jnp.exp(jnp.where(over, 0, log_ratios)))
