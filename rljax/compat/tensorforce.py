"""Tensorforce's reward estimation, as at commit 30a86dec."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from rljax._core import returns
from rljax.compat import _arrays

__all__ = ["reward_estimation"]


def reward_estimation(
    rewards: Any,
    terminals: Any,
    baseline: Any = None,
    *,
    discount: Any = 0.97,
    gae_rewards: bool = False,
    gae_lambda: Any = 0.97,
    normalize_rewards: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """The weights of the policy gradient, and the returns, for one flat batch.

        G[t] = r[t] + γ G[t+1]
        estimate = G, or G − V with a baseline, or A with `gae_rewards`
        A[t] = r[t] + γ V[t+1] − V[t] + γ λ A[t+1]

    At a terminal and at the batch's last step, G and A are both the bare reward: nothing is
    bootstrapped, and A lacks its − V. Move to `rljax.gae` or `rljax.discounted_returns`, and to
    `rljax.normalize`.

    Args:
        rewards: `[T]`.
        terminals: `[T]`, true at an episode's last step.
        baseline: the predictions V, `[T]`, or a dict of such, which is averaged.
        discount: γ, within [0, 1].
        gae_rewards: static; needs a baseline.
        gae_lambda: λ, read only with `gae_rewards`.
        normalize_rewards: static; divides the centred estimate by max(its deviation, 1e-6).

    Returns:
        `(estimate, G)`, both `[T]`.

    Example:
        >>> from rljax.compat import tensorforce
        >>> print(*tensorforce.reward_estimation([1, 2], [0, 1], [1, 1], discount=0.5))
        [1. 1.] [2. 2.]
    """
    _arrays.check_scalar("discount", discount, high=1)
    _arrays.check_scalar("gae_lambda", gae_lambda)
    if gae_rewards and baseline is None:
        raise ValueError("gae_rewards needs a baseline, the values that its residuals are made of")
    rewards = _arrays.floats("rewards", rewards, (None,))
    ends = _arrays.with_final_end(_arrays.flags("terminals", terminals, rewards.shape))
    estimate = discounted = returns.discounted_cumsum(rewards, gamma=discount, ends=ends)
    if gae_rewards:
        errors = _arrays.residuals(rewards, _values(baseline, rewards.shape), discount, ends)
        estimate = _arrays.decayed_sum(
            jnp.where(ends, rewards, errors), discount * gae_lambda, ends
        )
    elif baseline is not None:
        estimate = discounted - _values(baseline, rewards.shape)
    if normalize_rewards:
        # Measured from the first, equal estimates are exactly 0, with no rounding to blow up.
        offsets = estimate - estimate[0]
        estimate = (offsets - offsets.mean()) / jnp.sqrt(jnp.maximum(offsets.var(), 1e-6**2))
    return estimate, discounted


def _values(baseline: Any, shape: tuple[int, ...]) -> jax.Array:
    if not isinstance(baseline, Mapping):
        return _arrays.floats("baseline", baseline, shape)
    if not baseline:
        raise ValueError("baseline is an empty dict; pass None for no baseline")
    each = [_arrays.floats(f"baseline[{name!r}]", x, shape) for name, x in baseline.items()]
    return jnp.stack(each).mean(0)
