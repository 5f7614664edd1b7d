"""Where the environments stand, what a rollout gives, and the count of episodes across rollouts."""

from typing import Any

import jax
import jax.numpy as jnp

from rljax._acting.agents import Agents
from rljax._algorithms.algorithm import Metrics
from rljax._algorithms.trajectory import Trajectory
from rljax._core.conventions import ArrayLike
from rljax._core.records import PyTree, Record, traced_fields
from rljax._core.scan import reverse_scan
from rljax._core.trees import AxisName, is_float, select, sum_over_devices
from rljax.envs._protocol import TimeStep

# Inside a program this metric is one vector, `[A]`, so that no program grows with the agents.
AGENT_RETURN = "agent_return"
# If one step of one agent takes more bytes than this, a rollout keeps as little of it as it can.
LARGE_STEP_BYTES = 1024


class Position(Record):
    """Where a batch of environments stands.

    Attributes:
        env_state: Leaves `[B, ...]`; `None` for a simulator on the host.
        obs: What the agents act on next, as the environment gave it. Leaves are `[B, ...]`.
        carry: A recurrent network's memory, with a row for each agent; otherwise `None`.
        until_cut: `[B]`, as `stagger.py` counts it; `None` without `stagger`.
    """

    env_state: PyTree
    obs: PyTree
    carry: PyTree
    until_cut: ArrayLike = None


class Rollout(Record):
    """`T` steps, as a collector took them.

    Attributes:
        steps: With raw observations, and its lost steps marked but still live. What the network
            said is there if it was cheap to keep. NaN in `info` stands for no report.
        end: Where the environments stand afterwards.
        end_value: `[T, B]`, the successor's value. It is right at each episode's end and in the
            last row; elsewhere the next step's value serves. `None` if it is yet to be found.
        restarted: `[B]`, true if the episodes under way were dropped first; or `None`.
        cut: `[T, B]`, true where `stagger` truncated an episode; or `None`.
    """

    steps: Trajectory
    end: Position
    end_value: ArrayLike
    restarted: ArrayLike = None
    cut: ArrayLike = None


class Actors(Position):
    """A `Position`, and the episodes under way. These arrays have a row for each agent.

    Attributes:
        episode_step: The steps taken in the episode.
        episode_return: The sum of its rewards; NaN once it has lost a step.
        discounted_return: The same with the discount, which the reward normaliser follows.
        info_sum: The sum of each entry of `info`; `None` if there are no entries.
    """

    episode_step: jax.Array
    episode_return: jax.Array
    discounted_return: jax.Array
    info_sum: dict[str, jax.Array] | None = None

    @property
    def position(self) -> Position:
        return Position(**{name: getattr(self, name) for name in traced_fields(Position)})


def first_actors(start: Position, example: TimeStep, num_rows: int) -> Actors:
    zeros = jnp.zeros(num_rows, example.reward.dtype)
    return Actors(
        **vars(start),
        episode_step=jnp.zeros(num_rows, jnp.int32),
        episode_return=zeros,
        discounted_return=zeros,
        info_sum=dict.fromkeys(example.info or (), zeros) or None,
    )


def episode_metrics(
    returns: jax.Array, lengths: jax.Array, info: Metrics, sums: Metrics
) -> Metrics:
    return {
        "episode_return": returns,
        "episode_length": lengths,
        **{f"info/{name}": x for name, x in info.items()},
        **{f"info_sum/{name}": x for name, x in sums.items()},
    }


def is_episodic(metric: str) -> bool:
    """Whether a metric is a mean over the episodes that ended."""
    prefixes = ("info/", "info_sum/", f"{AGENT_RETURN}/")
    return metric in ("episode_return", "episode_length") or metric.startswith(prefixes)


def name_agents(metrics: Metrics) -> Metrics:
    """Gives each agent's return, which runs along the last axis, a name of its own."""
    others = {name: x for name, x in metrics.items() if name != AGENT_RETURN}
    returns = metrics.get(AGENT_RETURN)
    if returns is None:
        return others
    return others | {f"{AGENT_RETURN}/{i}": returns[..., i] for i in range(returns.shape[-1])}


def no_episodes(example: TimeStep) -> Metrics:
    zero = jnp.zeros((), jnp.float32)
    info = dict.fromkeys(example.info or (), zero)
    means = episode_metrics(zero, zero, info, info)
    if example.reward.shape:
        means[AGENT_RETURN] = jnp.zeros(example.reward.shape, jnp.float32)
    return means | dict.fromkeys(("num_episodes", "num_steps"), jnp.zeros((), jnp.int32))


def running_sums(
    start: jax.Array, x: jax.Array, ended: jax.Array, decay: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """`y[t] = x[t] + decay[t] * y[t - 1]`, or `x[t]` alone after an end; and the next `start`.

    `x`, `ended` and `decay` are `[T, ...]`, and `start`, `[...]`, stands for `y[-1]`.
    """
    x = jnp.concatenate(
        [x[:1] + (start[None] if decay is None else decay[:1] * start[None]), x[1:]]
    )
    follows_end = jnp.concatenate([jnp.ones_like(ended[:1]), ended[:-1]])
    sums = reverse_scan(x[::-1], 1.0 if decay is None else decay[::-1], follows_end[::-1])[::-1]
    return sums, jnp.where(ended[-1], 0, sums[-1])


def tally(
    actors: Actors, previous: Metrics, rollout: Rollout, agents: Agents, axis_name: AxisName
) -> tuple[Actors, Metrics, jax.Array]:
    """Follows the episodes through a rollout.

    Returns the actors after it, the means over the whole episodes that ended (or else the
    `previous` ones), and each step's `episode_step`.
    """
    steps, dtype = rollout.steps, actors.episode_return.dtype
    # A name may be known only to the state, or only to the rollout.
    zeros, absent = jnp.zeros_like(actors.episode_return), jnp.full_like(steps.reward, jnp.nan)
    info = dict.fromkeys(actors.info_sum or (), absent) | (steps.info or {})
    names = sorted(info)
    actors = actors.replace(info_sum=dict.fromkeys(names, zeros) | (actors.info_sum or {}))
    if rollout.restarted is not None:
        actors = select(rollout.restarted, jax.tree.map(jnp.zeros_like, actors), actors)
    live = jnp.ones_like(steps.terminated) if steps.mask is None else steps.mask
    ended = (steps.terminated | steps.truncated) & live

    # One recurrence sums the rewards, the steps and `info`. A float32 cannot count a long episode,
    # so its steps in earlier rollouts are added afterwards, as integers. A third sum, which starts
    # at 1 and is reset with the others, marks the steps that belong to such an episode.
    ones = jnp.ones_like(actors.episode_return)
    starts = [actors.episode_return, zeros, ones, *(actors.info_sum[name] for name in names)]  # type: ignore[index]
    reward = jnp.where(steps._lost, jnp.nan, steps.reward)
    terms = [reward, live, jnp.zeros_like(live), *(or_zero(info[name]) for name in names)]
    stacked = jnp.stack([jnp.where(live, x.astype(dtype), 0) for x in terms], 1)
    sums, last = running_sums(
        jnp.stack(starts), stacked, jnp.broadcast_to(ended[:, None], stacked.shape)
    )
    returns, counted, is_carried_over, *info_sums = jnp.unstack(sums, axis=1)
    lengths = counted.astype(jnp.int32) + jnp.where(
        is_carried_over > 0, actors.episode_step[None], 0
    )

    last_return, _, _, *last_info_sums = last
    actors = actors.replace(
        **vars(rollout.end),
        episode_return=last_return,
        episode_step=jnp.where(ended[-1], 0, lengths[-1]),
        info_sum=dict(zip(names, last_info_sums, strict=True)) or None,
    )
    per_step = episode_metrics(returns, lengths, info, dict(zip(names, info_sums, strict=True)))
    is_whole = agents.any(ended) & ~agents.any(~jnp.isfinite(returns))
    is_whole = is_whole if rollout.cut is None else is_whole & ~rollout.cut
    metrics = _means(per_step, is_whole, agents.any(live), previous, agents, axis_name)
    return actors, metrics, lengths - live.astype(jnp.int32)


def or_zero(x: Any, xp: Any = jnp) -> Any:
    """An entry of `info`, with 0 where it was not reported."""
    return xp.where(xp.isnan(x), 0, x) if is_float(x) else x


def _means(
    per_step: Metrics,
    ended: jax.Array,
    live: jax.Array,
    previous: Metrics,
    agents: Agents,
    axis_name: AxisName,
) -> Metrics:
    """Over all devices' episodes that ended and report each metric. The flags are `[T, B]`."""
    values = jnp.stack([x.astype(jnp.float32) for x in per_step.values()])
    values = values.reshape(len(values), -1, agents.count)
    counts = ended.reshape(1, -1, 1) & ~jnp.isnan(values)
    sums = jnp.where(counts, values, 0).sum(1), counts.sum(1, jnp.int32), live.sum(dtype=jnp.int32)
    totals, counts, num_steps = sum_over_devices(sums, axis_name)
    by_agent = totals / jnp.maximum(counts, 1).astype(jnp.float32)
    means = dict(zip(per_step, zip(by_agent.mean(1), counts[:, 0], strict=True), strict=True))
    num_episodes = means["episode_return"][1]
    if agents.shape:
        means[AGENT_RETURN] = by_agent[0], num_episodes
    metrics = {k: jnp.where(n > 0, x, previous.get(k, 0)) for k, (x, n) in means.items()}
    return metrics | {"num_episodes": num_episodes, "num_steps": num_steps}
