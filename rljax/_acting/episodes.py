"""Keeps count of episodes across rollouts."""

from typing import Any

import jax
import jax.numpy as jnp

from rljax._algorithms.algorithm import Metrics
from rljax._algorithms.trajectory import Trajectory
from rljax._core.masks import masked_mean
from rljax._core.trees import AxisName, sum_over_devices
from rljax._training.state import Actors


def episode_metrics(returns: Any, lengths: Any, info: dict[str, Any] | None) -> Metrics:
    infos = {f"info/{name}": x for name, x in (info or {}).items()}
    return {"episode_return": returns, "episode_length": lengths, **infos}


def no_episodes(info: dict[str, Any] | None) -> Metrics:
    means = dict.fromkeys(episode_metrics(0, 0, info), jnp.zeros((), jnp.float32))
    return means | dict.fromkeys(("num_episodes", "num_steps"), jnp.zeros((), jnp.int32))


def tally(
    actors: Actors, previous: Metrics, steps: Trajectory, axis_name: AxisName
) -> tuple[Actors, Metrics, jax.Array]:
    """Follows the episodes through a rollout whose `extras` are the environment's `info`.

    Returns the actors, the means over the episodes that ended, and each step's `episode_step`.
    """

    def step(totals: Any, inputs: Any) -> tuple[Any, Any]:
        reward, ended, live = inputs
        totals = totals[0] + jnp.where(live, reward, 0), totals[1] + live.astype(jnp.int32)
        return tuple(jnp.where(ended, 0, x) for x in totals), totals

    live = jnp.ones_like(steps.terminated) if steps.mask is None else steps.mask
    ended = (steps.terminated | steps.truncated) & live
    start = actors.episode_return, actors.episode_step
    reward = steps.reward.astype(start[0].dtype)
    end, (returns, lengths) = jax.lax.scan(step, start, (reward, ended, live))

    counts = jnp.stack([ended.sum(dtype=jnp.int32), live.sum(dtype=jnp.int32)])
    num_episodes, num_steps = sum_over_devices(counts, axis_name)
    metrics = {"num_episodes": num_episodes, "num_steps": num_steps}
    for name, x in episode_metrics(returns, lengths, steps.extras).items():
        mean = masked_mean(x.astype(jnp.float32), ended, axis_name=axis_name)
        metrics[name] = jnp.where(num_episodes > 0, mean, previous[name])
    actors = actors.replace(episode_return=end[0], episode_step=end[1])
    return actors, metrics, lengths - live.astype(jnp.int32)
