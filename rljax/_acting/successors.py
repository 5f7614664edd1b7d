"""The values of a rollout's successors, without a second pass of the critic over every step."""

import jax.numpy as jnp

from rljax._acting.resets import recompute
from rljax._algorithms.trajectory import Trajectory
from rljax._core.records import PyTree
from rljax._core.trees import merge_axes
from rljax._networks.contract import Network, apply_one, apply_steps


def with_values(network: Network, params: PyTree, steps: Trajectory) -> Trajectory:
    """Sets `value` and `next_value`, given that `next_obs[t]` is `obs[t + 1]` within an episode."""
    value = apply_steps(network, params, steps.obs).value
    if value is None:
        return steps
    next_value = recompute(
        lambda obs: apply_one(network, params, obs)[0].value,
        merge_axes(steps.next_obs),
        (steps.terminated | steps.truncated).at[-1].set(True).ravel(),
        jnp.roll(value, -1, 0).ravel(),
        size=-(-value.size // 16),
    )
    return steps.replace(value=value, next_value=next_value.reshape(value.shape))
