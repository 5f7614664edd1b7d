"""Losses: one number a step, to be minimised. Reduce them with `masked_mean`."""

import jax
import jax.numpy as jnp
from jax import lax

from rljax._core.checks import check_choice
from rljax._core.conventions import ArrayLike, per_step
from rljax._core.returns.steps import constant


@per_step
def policy_gradient_loss(
    log_probs: ArrayLike,
    advantages: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    stop_gradient: bool = True,
) -> jax.Array:
    """The score-function loss of REINFORCE (Williams, 1992).

        −A log π(a)

    The arrays share any one shape, which is the result's; it is 0 under the mask. The advantages
    are constants to the gradient, unless `stop_gradient` is false.

    Example:
        >>> import rljax
        >>> print(rljax.policy_gradient_loss([-1.0, -2.0], [3.0, -1.0]))
        [ 3. -2.]
    """
    return -constant(advantages, stop_gradient) * log_probs


@per_step
def ppo_loss(
    log_probs: ArrayLike,
    old_log_probs: ArrayLike,
    advantages: ArrayLike,
    *,
    clip_epsilon: ArrayLike | None,
    clip_epsilon_high: ArrayLike | None = None,
    dual_clip: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    stop_gradient: bool = True,
) -> jax.Array:
    """The clipped surrogate loss of PPO (Schulman et al., 2017).

        −min(ρ A, clip(ρ, 1 − ε, 1 + ε_high) A), with ρ = exp(log_probs − old_log_probs)

    The arrays share any one shape, which is the result's; it is 0 under the mask. Each ε is a
    scalar or has that shape. `clip_epsilon=None` does not clip, and `clip_epsilon_high` defaults
    to `clip_epsilon`. With `dual_clip`, a number of at least 1 (Ye et al., 2020), the loss for a
    negative advantage is at most −dual_clip · A. `old_log_probs` and the advantages are constants
    to the gradient, unless `stop_gradient` is false.

    Example:
        >>> import rljax
        >>> print(rljax.ppo_loss([-1.0, -1.0], [-1.0, -500.0], [2.0, 2.0], clip_epsilon=0.25))
        [-2.  -2.5]
    """
    advantages, old_log_probs = constant((advantages, old_log_probs), stop_gradient)
    log_ratios = log_probs - old_log_probs
    below = jnp.inf if clip_epsilon is None else clip_epsilon
    above = below if clip_epsilon_high is None else clip_epsilon_high
    # An advantage of 0 needs a finite limit, since 0 · ∞ is NaN.
    ceiling = jnp.where(advantages == 0, jnp.finfo(advantages.dtype).max, jnp.inf)
    limit = jnp.where(advantages < 0, 1 - below, jnp.minimum(1 + above, ceiling))
    ratios = jnp.exp(lax.stop_gradient(log_ratios))
    clipped = jnp.where(advantages < 0, ratios < limit, ratios > limit)
    if dual_clip is not None:
        capped = (advantages < 0) & (ratios > dual_clip)
        limit, clipped = jnp.where(capped, dual_clip, limit), clipped | capped
    # A clipped ratio is kept out of exp, whose overflow would make the gradient NaN. The others
    # go in by halves, since ρ A can be finite where ρ is not.
    root = jnp.exp(jnp.where(clipped, 0, log_ratios) / 2)
    return -advantages * root * jnp.where(clipped, limit, root)


@per_step
def value_loss(
    values: ArrayLike,
    targets: ArrayLike,
    *,
    old_values: ArrayLike | None = None,
    clip_epsilon: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    stop_gradient: bool = True,
) -> jax.Array:
    """Half the squared error of a critic, with PPO's value clipping if `clip_epsilon` is given.

        ½ (V − G)², or ½ max((V − G)², (clip(V, V_old − ε, V_old + ε) − G)²)

    The arrays share any one shape, which is the result's; it is 0 under the mask. ε is a scalar
    or has that shape, and needs `old_values`. These and the targets are constants to the gradient,
    unless `stop_gradient` is false.

    Example:
        >>> import rljax
        >>> print(rljax.value_loss([1.0, 3.0], [3.0, 3.0]))
        [2. 0.]
    """
    targets, old_values = constant((targets, old_values), stop_gradient)
    errors = values - targets
    if clip_epsilon is not None:
        if old_values is None:
            raise ValueError("clip_epsilon needs old_values, the values to stay close to")
        clipped = jnp.clip(values, old_values - clip_epsilon, old_values + clip_epsilon) - targets
        errors = jnp.where(abs(errors) >= abs(clipped), errors, clipped)
    return 0.5 * errors**2


@per_step
def sampled_kl(
    log_p: ArrayLike, log_q: ArrayLike, *, estimator: str = "k3", mask: ArrayLike | None = None
) -> jax.Array:
    """An estimate of KL(p ‖ q) from each sample of p (Schulman, 2020). With d = log p − log q:

        k1 = d                 unbiased, noisy, can be negative
        k2 = d² / 2            biased, never negative
        k3 = exp(−d) − 1 + d   unbiased, never negative

    The arrays share any one shape, which is the result's; it is 0 under the mask.

    The gradient of an estimate is not an estimate of the gradient. Through `log_p`, in
    expectation, k1 gives 0, k2 gives the gradient of KL(p ‖ q) and k3 that of KL(q ‖ p).

    Example:
        >>> import rljax
        >>> print(rljax.sampled_kl([-1.0, -2.0], [-2.0, -2.0], estimator="k2"))
        [0.5 0. ]
    """
    check_choice("estimator", estimator, ("k1", "k2", "k3"))
    difference = log_p - log_q
    if estimator == "k1":
        return difference
    return 0.5 * difference**2 if estimator == "k2" else jnp.expm1(-difference) + difference
