"""The PPO functions of Trax, as in tensor2tensor at commit 18b3f88.

Arrays are batch-major and padded: rewards, actions and the mask m are `[B, T]`, and
log-probabilities ℓ are `[B, T + 1, A]`, of which the last slot is dropped. ⟨x⟩ is the mean over
live steps. A gap in the mask is discounted across, where the core deletes it.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax._core import checks, conventions, masks, padding, returns
from rljax.compat import _arrays

__all__ = [
    "approximate_entropy",
    "approximate_kl",
    "chosen_probabs",
    "clipped_objective",
    "clipped_probab_ratios",
    "compute_probab_ratios",
    "deltas",
    "gae_advantages",
    "pad_trajectories",
    "rewards_to_go",
    "value_loss_given_predictions",
]


def approximate_entropy(log_probs: Any, mask: Any) -> jax.Array:
    """The scalar −⟨Σ_a ℓ_a⟩, of `log_probs` `[B, T + 1, A]` and `mask` `[B, T]`.

    This is no entropy: it is smallest at the uniform policy. Move to `rljax.masked_entropy`.

    Example:
        >>> from rljax.compat import trax
        >>> print(trax.approximate_entropy([[[-1.0, -2.0], [-9.0, -9.0]]], [[1]]))
        3.0
    """
    mask = _mask(mask)
    return -masks.masked_mean(_acted_on("log_probs", log_probs, mask.shape).sum(-1), mask)


def approximate_kl(log_prob_new: Any, log_prob_old: Any, mask: Any) -> jax.Array:
    """The scalar ⟨Σ_a (old − new)⟩, of two `[B, T + 1, A]` arrays and `mask` `[B, T]`.

    This is no KL divergence: it can be negative. Move to `rljax.masked_kl(old, new, mask)`.

    Example:
        >>> from rljax.compat import trax
        >>> print(trax.approximate_kl([[[-1, -1], [0, 0]]], [[[-1, -2], [0, 0]]], [[1]]))
        -1.0
    """
    mask = _mask(mask)
    new = _acted_on("log_prob_new", log_prob_new, mask.shape)
    old = _acted_on("log_prob_old", log_prob_old, mask.shape, new.shape[-1])
    return masks.masked_mean((old - new).sum(-1), mask)


def rewards_to_go(rewards: Any, mask: Any, gamma: Any = 0.99) -> jax.Array:
    """G[t] = m[t] r[t] + γ G[t+1], all `[B, T]`.

    G is not 0 in a gap of the mask. Move to `rljax.discounted_returns(..., axis=1)`, where it is.

    Example:
        >>> from rljax.compat import trax
        >>> print(trax.rewards_to_go([[1, 9, 4]], [[1, 0, 1]], gamma=0.5))
        [[2. 2. 4.]]
    """
    _arrays.check_scalar("gamma", gamma, high=1)
    return returns.discounted_cumsum(_live("rewards", rewards, _mask(mask)), gamma=gamma, axis=1)


def deltas(predicted_values: Any, rewards: Any, mask: Any, gamma: Any = 0.99) -> jax.Array:
    """δ[t] = m[t] (r[t] + γ V[t+1] − V[t]), `[B, T]`, of `predicted_values` `[B, T + 1]`.

    It bootstraps even from a terminal state. Move to `rljax.td_errors`, which does not.

    Example:
        >>> from rljax.compat import trax
        >>> print(trax.deltas([[1, 2, 4]], [[1, 1]], [[1, 0]], gamma=0.5))
        [[1. 0.]]
    """
    _arrays.check_scalar("gamma", gamma, high=1)
    mask = _mask(mask)
    values = _arrays.floats("predicted_values", predicted_values, _one_longer(mask.shape))
    return returns.td_errors(
        _arrays.floats("rewards", rewards, mask.shape),
        values[:, :-1],
        values[:, 1:],
        gamma=gamma,
        terminated=jnp.zeros_like(mask),
        mask=mask,
        stop_gradient=False,
    )


def gae_advantages(td_deltas: Any, mask: Any, lambda_: Any = 0.95, gamma: Any = 0.99) -> jax.Array:
    """A[t] = m[t] δ[t] + γ λ A[t+1], all `[B, T]`.

    The sum decays across a gap in the mask and runs on past a terminal. Move to
    `rljax.gae(..., axis=1)`, which does neither and computes δ as well.

    Example:
        >>> from rljax.compat import trax
        >>> print(trax.gae_advantages([[1, 4]], [[1, 1]], lambda_=0.5, gamma=0.5))
        [[2. 4.]]
    """
    _arrays.check_scalar("gamma", gamma, high=1)
    _arrays.check_scalar("lambda_", lambda_)
    return _arrays.decayed_sum(_live("td_deltas", td_deltas, _mask(mask)), gamma * lambda_, axis=1)


def value_loss_given_predictions(
    value_prediction: Any, rewards: Any, mask: Any, gamma: Any = 0.99
) -> jax.Array:
    """The scalar Σ (m V − rewards_to_go)² / Σ m, of `value_prediction` `[B, T + 1, 1]`.

    The sum includes gaps in the mask. Move to the masked mean of `rljax.value_loss`, which leaves
    them out and is half as large.

    Example:
        >>> from rljax.compat import trax
        >>> print(trax.value_loss_given_predictions([[[3], [9], [9]]], [[1, 9]], [[1, 0]]))
        4.0
    """
    mask = _mask(mask)
    values = _acted_on("value_prediction", value_prediction, mask.shape, 1)[..., 0]
    errors = conventions.live_only(values, mask) - rewards_to_go(rewards, mask, gamma)
    return (errors**2).sum() / jnp.maximum(mask.sum(), 1)


def chosen_probabs(probab_observations: Any, actions: Any) -> jax.Array:
    """The entries of `probab_observations` `[B, T + 1, A]` at `actions` `[B, T]`.

    Move to `rljax.Categorical(logits).log_prob(actions)`, which also normalises the rows.

    Example:
        >>> from rljax.compat import trax
        >>> print(trax.chosen_probabs([[[-1.0, -2.0], [0.0, 0.0]]], [[1]]))
        [[-2.]]
    """
    actions = _arrays.shaped("actions", actions, (None, None))
    rows = _acted_on("probab_observations", probab_observations, actions.shape)
    return _chosen(rows, actions)


def compute_probab_ratios(p_new: Any, p_old: Any, actions: Any, mask: Any) -> jax.Array:
    """ρ = m exp(new − old) at the chosen actions, `[B, T]`, of two `[B, T + 1, A]` arrays.

    Move to `rljax.ppo_loss`, which takes the two log-probabilities.

    Example:
        >>> from rljax.compat import trax
        >>> log_probs = [[[-1.0, -2.0]] * 3]
        >>> print(trax.compute_probab_ratios(log_probs, log_probs, [[1, 0]], [[1, 0]]))
        [[1. 0.]]
    """
    mask = _mask(mask)
    new = _acted_on("p_new", p_new, mask.shape)
    old = _acted_on("p_old", p_old, mask.shape, new.shape[-1])
    actions = _arrays.shaped("actions", actions, mask.shape)
    new, old = (conventions.live_only(_chosen(x, actions, mask), mask) for x in (new, old))
    return conventions.live_only(jnp.exp(new - old), mask)


def clipped_probab_ratios(probab_ratios: Any, epsilon: Any = 0.2) -> jax.Array:
    """The ratios, of any shape, held within 1 ± ε. `rljax.ppo_loss` does this itself.

    Example:
        >>> from rljax.compat import trax
        >>> print(trax.clipped_probab_ratios([[0.0, 1.0, 2.0]], epsilon=0.5))
        [[0.5 1.  1.5]]
    """
    _arrays.check_scalar("epsilon", epsilon)
    return jnp.clip(_arrays.floats("probab_ratios", probab_ratios), 1 - epsilon, 1 + epsilon)


def clipped_objective(
    probab_ratios: Any, advantages: Any, mask: Any, epsilon: Any = 0.2
) -> jax.Array:
    """m min(ρ A, clip(ρ) A), all `[B, T]`, to be maximised.

    Move to `rljax.ppo_loss`: its negative, from log-probabilities, with no gradient through A.

    Example:
        >>> from rljax.compat import trax
        >>> print(trax.clipped_objective([[2, 2]], [[1, -1]], [[1, 1]], epsilon=0.5))
        [[ 1.5 -2. ]]
    """
    mask = _mask(mask)
    ratios = _live("probab_ratios", probab_ratios, mask)
    advantages = _live("advantages", advantages, mask)
    return jnp.minimum(ratios * advantages, clipped_probab_ratios(ratios, epsilon) * advantages)


def pad_trajectories(
    trajectories: Iterable[tuple[Any, Any, Any]], boundary: int = 20
) -> tuple[list[int], np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Host-only: pads with zeros to T, the longest trajectory rounded up to a `boundary` multiple.

    Move to `rljax.pad_episodes(..., multiple_of=boundary, axis=1)`.

    Args:
        trajectories: each `(observations, actions, rewards)`, of lengths t + 1, t and t.
        boundary: a positive integer.

    Returns:
        The list of pad counts T − t, the int32 mask `[B, T]`, and, in their own dtypes, the
        observations `[B, T + 1, ...]`, the actions `[B, T, ...]` and the rewards `[B, T]`.

    Example:
        >>> from rljax.compat import trax
        >>> counts, mask, observations, *_ = trax.pad_trajectories([([5, 6], [1], [1.0])], 2)
        >>> print(counts, mask, observations)
        [1] [[1 0]] [[5 6 0]]
    """
    checks.check_int("boundary", boundary)
    trajectories = list(trajectories)
    if not trajectories:
        raise ValueError("trajectories is empty: there must be at least one")
    for i, parts in enumerate(trajectories):
        lengths = [len(part) for part in parts]
        if len(lengths) != 3 or not lengths[0] - 1 == lengths[1] == lengths[2]:
            raise ValueError(
                f"trajectories[{i}] must be (t + 1 observations, t actions, t rewards), "
                f"got lengths {lengths}"
            )
    steps = [{"actions": np.asarray(a), "rewards": np.asarray(r)} for _, a, r in trajectories]
    padded, mask = padding.pad_episodes(steps, multiple_of=boundary, axis=1)
    seen = [np.asarray(o) for o, _, _ in trajectories]
    observations, _ = padding.pad_episodes(seen, length=mask.shape[1] + 1, axis=1)
    counts = (~mask).sum(1).tolist()
    return counts, mask.astype(np.int32), observations, padded["actions"], padded["rewards"]


def _mask(mask: Any) -> jax.Array:
    return _arrays.flags("mask", mask, (None, None))


def _live(name: str, x: Any, mask: jax.Array) -> jax.Array:
    return conventions.live_only(_arrays.floats(name, x, mask.shape), mask)


def _one_longer(shape: tuple[int, ...]) -> tuple[int, int]:
    return shape[0], shape[1] + 1


def _acted_on(name: str, x: Any, shape: tuple[int, ...], width: int | None = None) -> jax.Array:
    """Network outputs `[B, T + 1, width]`, without those for the final observation."""
    return _arrays.floats(name, x, (*_one_longer(shape), width))[:, :-1]


def _chosen(rows: jax.Array, actions: Any, mask: jax.Array | None = None) -> jax.Array:
    _arrays.check_indices("actions", checks.known_values(actions, mask), rows.shape[-1] - 1)
    index = conventions.live_only(jnp.asarray(actions), mask).astype(jnp.int32)
    return jnp.take_along_axis(rows, index[..., None], -1)[..., 0]
