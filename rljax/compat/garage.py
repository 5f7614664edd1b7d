"""The helpers and the objective of garage's PyTorch VPG, as at commit 563acaf.

N paths are padded with zeros to P = `max_path_length`, batch-major, and `valids` `[N]` holds their
lengths. Baselines and rewards must be 0 in the padding.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax._core import checks, conventions, masks, padding, returns
from rljax.compat import _arrays

__all__ = ["compute_advantages", "compute_loss", "filter_valids", "pad_to_last", "process_samples"]


def pad_to_last(nums: Any, total_length: int, axis: int = -1, val: Any = 0) -> jax.Array:
    """Appends `val` along `axis` up to `total_length`. Longer input comes back unchanged.

    An axis that `nums` lacks is an `IndexError`. The original takes `val` for a least amount of
    padding, which is not reproduced. Move to `rljax.pad_episodes`, which also gives the mask.

    Example:
        >>> from rljax.compat import garage
        >>> print(garage.pad_to_last([1, 2], 4, val=7))
        [1 2 7 7]
    """
    nums = checks.as_array("nums", nums)
    checks.check_int("total_length", total_length, 0)
    if not -nums.ndim <= axis < nums.ndim:
        raise IndexError(f"axis {axis} is no axis of nums, whose shape is {nums.shape}")
    widths = [(0, 0)] * nums.ndim
    widths[axis] = (0, max(total_length - nums.shape[axis], 0))
    # A fraction must not be cut to fit integers, nor a boolean mask widened by the default 0.
    fits = isinstance(val, int) and val in (0, 1)
    dtype = jnp.result_type(nums) if fits else jnp.result_type(nums, val)
    return jnp.pad(jnp.asarray(nums, dtype), widths, constant_values=val)


def filter_valids(tensor: Any, valids: Any) -> list[Any]:
    """Host-only: the first `valids[i]` entries of each row of `tensor` `[N, P, ...]`, as a list.

    Move to `rljax.length_mask` and `rljax.masked_mean`, which keep shapes static.

    Example:
        >>> from rljax.compat import garage
        >>> print(*garage.filter_valids([[1, 2, 0], [3, 0, 0]], [2, 1]))
        [1 2] [3]
    """
    tensor = checks.as_array("tensor", tensor)
    tensor = _arrays.shaped("tensor", tensor, (None,) * max(tensor.ndim, 2))
    lengths = np.asarray(_valids(valids, tensor.shape), int)
    return [row[:length] for row, length in zip(tensor, lengths, strict=True)]


def compute_advantages(
    discount: Any, gae_lambda: Any, max_path_length: int, baselines: Any, rewards: Any
) -> jax.Array:
    """A[t] = r[t] + γ V[t+1] − V[t] + γ λ A[t+1] along each row, with 0 after the row.

    `baselines` and `rewards` are `[N, P]`, or `[P]` for one path; the result is `[N, P]`. λ may
    pass 1. Every path counts as terminated. Move to `rljax.gae(..., axis=1)`, which bootstraps
    a path that was cut short.

    Example:
        >>> from rljax.compat import garage
        >>> print(garage.compute_advantages(0.5, 1.0, 3, [[1, 2, 0]], [[1, 4, 0]]))
        [[2. 2. 0.]]
    """
    checks.check_int("max_path_length", max_path_length)
    _arrays.check_scalar("gae_lambda", gae_lambda)
    rewards = _arrays.floats("rewards", rewards)
    baselines = _arrays.floats("baselines", baselines, rewards.shape)
    if rewards.shape != (max_path_length,):
        _arrays.shaped("rewards", rewards, (None, max_path_length))
    errors = _arrays.residuals(jnp.atleast_2d(rewards), jnp.atleast_2d(baselines), discount, axis=1)
    return _arrays.decayed_sum(errors, discount * gae_lambda, axis=1)


def process_samples(
    paths: Iterable[Mapping[str, Any]], max_path_length: int, discount: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, list[np.ndarray]]:
    """Host-only: pads paths, each a dict of `observations`, `actions` and `rewards`.

    A path is as long as its actions; one that does not fit is an error. Move to
    `rljax.pad_episodes(..., axis=1)` and `rljax.discounted_returns`.

    Returns:
        `valids` `[N]`, the observations and actions `[N, P, ...]`, the rewards `[N, P]`, and a
        list of each path's unpadded returns, G[t] = r[t] + γ G[t+1].

    Example:
        >>> from rljax.compat import garage
        >>> path = {"observations": [[0.0], [1.0]], "actions": [1, 0], "rewards": [1.0, 2.0]}
        >>> valids, obs, actions, rewards, returns = garage.process_samples([path], 3, 0.5)
        >>> print(valids, rewards, *returns)
        [2] [[1. 2. 0.]] [2. 2.]
    """
    checks.check_int("max_path_length", max_path_length)
    _arrays.check_scalar("discount", discount, high=1)
    paths = list(paths)
    _check_paths(paths, max_path_length)

    def pad(*keys: str) -> tuple[Any, np.ndarray]:
        episodes = [{key: np.asarray(path[key]) for key in keys} for path in paths]
        return padding.pad_episodes(episodes, length=max_path_length, axis=1)

    # Observations go apart, since a path may keep its final one too.
    (steps, mask), (seen, _) = pad("actions", "rewards"), pad("observations")
    valids, rewards = mask.sum(1), _arrays.shaped("rewards", steps["rewards"], mask.shape)
    sums = np.asarray(returns.discounted_cumsum(rewards, gamma=discount, axis=1))
    return valids, seen["observations"], steps["actions"], rewards, filter_valids(sums, valids)


def compute_loss(
    rewards: Any,
    baselines: Any,
    log_likelihoods: Any,
    entropies: Any,
    valids: Any,
    *,
    discount: Any = 0.99,
    gae_lambda: Any = 1.0,
    center_adv: bool = True,
    positive_adv: bool = False,
    entropy_method: str = "no_entropy",
    policy_ent_coeff: Any = 0.0,
    use_softplus_entropy: bool = False,
    stop_entropy_gradient: bool = False,
) -> jax.Array:
    """The scalar objective, to be *maximised*: the mean of A log π over all valid steps.

    Padding leaks into it through `positive_adv` and `"max"`. Move to `rljax.VPG`, where it does
    not, or to `rljax.policy_gradient_loss`.

    Args:
        rewards, baselines, log_likelihoods, entropies: `[N, P]`.
        valids: `[N]`.
        discount, gae_lambda: those of `compute_advantages`, which gives A.
        center_adv: standardises each row of A by its valid steps, with their unbiased variance
            and no gradient through the statistics. A path of one step gives zeros.
        positive_adv: then subtracts the least entry of A, padding included.
        entropy_method: `"regularized"` adds c H to the objective, `"max"` adds it to the rewards,
            padding included, and `"no_entropy"` does neither.
        policy_ent_coeff: c.
        use_softplus_entropy: uses softplus(H) for H.
        stop_entropy_gradient: makes H a constant, which `"max"` requires.

    Example:
        >>> from rljax.compat import garage
        >>> print(garage.compute_loss(
        ...     [[1, 2, 0]], [[0, 0, 0]], [[-1, -2, -9]], [[1, 1, 1]], [2],
        ...     discount=0.5, center_adv=False))
        -3.0
    """
    _check_entropy_options(entropy_method, policy_ent_coeff, center_adv, stop_entropy_gradient)
    rewards = _arrays.floats("rewards", rewards, (None, None))
    log_likelihoods = _arrays.floats("log_likelihoods", log_likelihoods, rewards.shape)
    entropies = _arrays.floats("entropies", entropies, rewards.shape)
    length = rewards.shape[1]
    mask = padding.length_mask(_valids(valids, rewards.shape), length, axis=1)

    if entropy_method != "max":
        entropies = conventions.live_only(entropies, mask)
    if stop_entropy_gradient:
        entropies = jax.lax.stop_gradient(entropies)
    bonus = policy_ent_coeff * (jax.nn.softplus(entropies) if use_softplus_entropy else entropies)
    if entropy_method == "max":
        rewards += bonus
    advantages = compute_advantages(discount, gae_lambda, length, baselines, rewards)
    if center_adv:
        advantages = _standardize_rows(advantages, mask)
    if positive_adv:
        advantages -= advantages.min()
    objective = conventions.live_only(log_likelihoods, mask) * advantages
    if entropy_method == "regularized":
        objective += bonus
    return masks.masked_mean(objective, mask)


def _valids(valids: Any, shape: tuple[int, ...]) -> Any:
    valids = _arrays.shaped("valids", valids, shape[:1])
    _arrays.check_indices("valids", checks.known_values(valids), shape[1])
    return valids


def _check_paths(paths: list[Mapping[str, Any]], max_path_length: int) -> None:
    if not paths:
        raise ValueError("paths is empty: there must be at least one")
    for i, path in enumerate(paths):
        keys = ("observations", "actions", "rewards")
        if not isinstance(path, Mapping) or not set(keys) <= set(path):
            raise ValueError(f"paths[{i}] must be a dict with the keys {', '.join(keys)}")
        seen, steps, rewards = (len(path[key]) for key in keys)
        if rewards != steps or seen not in (steps, steps + 1) or seen > max_path_length:
            raise ValueError(
                f"paths[{i}] must have an observation and a reward for each action, and fit in "
                f"max_path_length={max_path_length}; got {seen} observations, {steps} actions "
                f"and {rewards} rewards"
            )


def _standardize_rows(x: jax.Array, mask: jax.Array) -> jax.Array:
    """Unlike `normalize`, transforms the padding too and has its 1e-8 under the root."""
    constant, count = jax.lax.stop_gradient(x), mask.sum(1, keepdims=True)
    mean = masks.masked_mean(constant, mask, axis=1)[:, None]
    spread = masks.masked_mean((constant - mean) ** 2, mask, axis=1)[:, None]
    variance = spread * count / jnp.maximum(count - 1, 1)
    return jnp.where(count > 1, (x - mean) / jnp.sqrt(variance + 1e-8), 0)


def _check_entropy_options(method: str, coefficient: Any, centred: bool, detached: bool) -> None:
    _arrays.check_scalar("policy_ent_coeff", coefficient, -math.inf)
    checks.check_choice("entropy_method", method, ("no_entropy", "regularized", "max"))
    if method == "max" and centred:
        raise ValueError("entropy_method='max' needs center_adv=False: centring cancels the bonus")
    if method == "max" and not detached:
        raise ValueError(
            "entropy_method='max' needs stop_entropy_gradient=True: a reward is a constant"
        )
    if method == "no_entropy" and checks.known_values(coefficient).any():
        raise ValueError(
            f"policy_ent_coeff must be 0 with entropy_method='no_entropy', got {coefficient}"
        )
