"""Advantages without a critic, from several samples for one prompt."""

import jax
import jax.numpy as jnp
from jax import lax

from rljax._core.checks import check_axis, check_choice, check_int
from rljax._core.conventions import ArrayLike, live_only, per_step
from rljax._core.masks import masked_mean, normalize


@per_step
def group_advantages(
    rewards: ArrayLike,
    *,
    method: str = "standardize",
    mask: ArrayLike | None = None,
    axis: int = -1,
    eps: ArrayLike = 1e-6,
    ddof: int = 1,
) -> jax.Array:
    """Each sample's reward, measured against those of the other samples for its prompt.

        "standardize"     (r − mean) / (std + eps)      GRPO (Shao et al., 2024)
        "center"          r − mean                      Dr. GRPO (Liu et al., 2025)
        "leave_one_out"   r − the mean of the others    RLOO (Ahmadian et al., 2024)

    Args:
        rewards: any shape, such as `[prompts, samples]`.
        method: one of the three above.
        mask: the shape of `rewards`, false at samples that do not exist.
        axis: the axis that runs over the samples of one prompt.
        eps, ddof: those of `normalize`. Only `"standardize"` has a deviation to use them in.

    Returns:
        The shape of `rewards`. It is 0 under the mask, and throughout a group that has one live
        sample or equal rewards.

    Example:
        >>> import rljax
        >>> print(rljax.group_advantages([[1, 0, 2], [5, 5, 5]], method="leave_one_out"))
        [[ 0.  -1.5  1.5]
         [ 0.   0.   0. ]]
    """
    check_choice("method", method, ("standardize", "center", "leave_one_out"))
    check_int("ddof", ddof, 0)
    axis = check_axis(axis, rewards.shape)
    if method == "standardize":
        return normalize(rewards, mask, axis=axis, ddof=ddof, eps=eps)
    # Measured from one of them, equal rewards are exactly 0.
    lowest = jnp.finfo(rewards.dtype).min
    x = rewards - lax.stop_gradient(rewards).max(axis, keepdims=True, where=mask, initial=lowest)
    centred = live_only(x - jnp.expand_dims(masked_mean(x, mask, axis=axis), axis), mask)
    if method == "center":
        return centred
    count = live_only(jnp.ones_like(rewards), mask).sum(axis, keepdims=True)
    return centred * (count / jnp.maximum(count - 1, 1))
