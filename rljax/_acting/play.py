"""Whole episodes, to be scored or watched and not learnt from."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rljax._acting.episodes import AGENT_RETURN, episode_metrics, name_agents, or_zero
from rljax._acting.policy import Policy, Weights, picker
from rljax._acting.task import Task
from rljax._algorithms.algorithm import Metrics
from rljax._algorithms.trajectory import Trajectory
from rljax._core.records import PyTree, Record, static
from rljax._core.trees import repeat, select
from rljax._learning.glitches import is_broken
from rljax.envs._probing import random_action
from rljax.envs._protocol import TimeStep


class Match(Record):
    """The arguments of `Trainer.evaluate`, checked. `opponent` is `None` if it is random."""

    weights: Weights
    env_params: PyTree
    max_steps: Any
    opponent: Weights | None = None
    against_random: bool = static(False)
    num_episodes: int = static(1)
    greedy: bool = static(True)


def add_step(xp: Any, scores: Metrics, running: Any, obs: PyTree, result: TimeStep) -> Metrics:
    """The episodes' metrics after one more step from `obs`. `xp` is NumPy, or JAX's.

    A step that training would lose makes the return NaN.
    """
    info, scores, shape = result.info or {}, dict(scores), running.shape
    ends = xp.broadcast_to(result.terminated, result.reward.shape[::-1]).T
    step = Trajectory(
        obs=obs,
        action=None,
        reward=result.reward,
        terminated=ends,
        truncated=None,
        next_obs=result.obs,
    )
    reward = xp.where(is_broken(step, xp), xp.nan, result.reward)
    sums = {name: or_zero(x, xp) for name, x in info.items()}
    for name, x in episode_metrics(reward, running, info, sums).items():
        is_last = name.startswith("info/")
        old = scores.get(name, xp.full(shape, xp.nan if is_last else 0, "float32"))
        new = x.astype(old.dtype) + (0 if is_last else old)
        scores[name] = xp.where(running.reshape(-1, *[1] * (old.ndim - 1)), new, old)
    return scores


def no_scores(xp: Any, size: int, example: TimeStep) -> Metrics:
    info, sums = (
        dict.fromkeys(example.info or (), xp.full(size, x, "float32")) for x in (xp.nan, 0)
    )
    returns = xp.zeros((size, *example.reward.shape), float)
    return episode_metrics(returns, xp.zeros(size, "int32"), info, sums)


class Episodes(NamedTuple):
    """A batch of episodes. One that is no longer `running` stands still."""

    running: jax.Array
    env_state: PyTree
    obs: PyTree
    carry: PyTree
    opponents_carry: PyTree


@dataclasses.dataclass(frozen=True)
class Player:
    """Plays a pure task. Against an opponent, it is only agent `i mod A` in episode `i`."""

    task: Task
    policy: Policy
    match: Match

    def evaluate(self, key: jax.Array, example: TimeStep) -> Metrics:
        def step(loop: tuple[jax.Array, Episodes, Metrics]) -> tuple[jax.Array, Episodes, Metrics]:
            t, now, scores = loop
            after, _, result = self._step(jax.random.fold_in(step_key, t), now)
            return t + 1, after, add_step(jnp, scores, now.running, now.obs, result)

        reset_key, step_key = jax.random.split(key)
        start = self._start(reset_key)
        _, _, scores = jax.lax.while_loop(
            lambda loop: (loop[0] < self.match.max_steps) & loop[1].running.any(),
            step,
            (jnp.int32(0), start, no_scores(jnp, len(start.running), example)),
        )
        if not self.task.agents.shape:
            return scores
        returns = scores["episode_return"]
        own = returns.mean(1, where=self._seats())
        return name_agents(scores | {"episode_return": own, AGENT_RETURN: returns})

    def record(self, key: jax.Array, max_steps: int) -> tuple[Trajectory, PyTree]:
        """The first episode's steps, and the state in which each action was taken."""

        def step(now: Episodes, t: jax.Array) -> tuple[Episodes, PyTree]:
            after, action, result = self._step(jax.random.fold_in(step_key, t), now)
            result = select(now.running, result, jax.tree.map(jnp.zeros_like, result))
            row = Trajectory(
                obs=now.obs,
                action=action,
                reward=result.reward,
                terminated=result.terminated,
                truncated=result.truncated,
                next_obs=after.obs,
                mask=now.running,
                info=result.info or None,
                active=self.task.agents.active(now.obs),
            )
            return after, jax.tree.map(lambda x: x[0], (row, now.env_state))

        reset_key, step_key = jax.random.split(key)
        return jax.lax.scan(step, self._start(reset_key), jnp.arange(max_steps))[1]

    def _start(self, key: jax.Array) -> Episodes:
        size = self.match.num_episodes
        env_state, obs = jax.vmap(self.task.reset)(jax.random.split(key, size))
        carry = repeat(self.policy.model.first_carry(), size * self.task.agents.count)
        return Episodes(jnp.ones(size, bool), env_state, obs, carry, carry)

    def _step(self, key: jax.Array, now: Episodes) -> tuple[Episodes, PyTree, TimeStep]:
        match, agents, act = self.match, self.task.agents, self.policy.act
        keys = jax.random.split(key, match.num_episodes + 1)
        obs, theirs = agents.to_rows(now.obs), now.opponents_carry
        _, action, carry = act(match.weights, obs, now.carry, picker(keys[0], match.greedy))
        if (seats := self._seats()) is not None:
            key = jax.random.fold_in(keys[0], 1)
            if match.opponent is None:
                reply = random_action(key, self.policy.action_space, obs, (seats.size,))
            else:
                _, reply, theirs = act(match.opponent, obs, theirs, picker(key, False))
            action = select(seats.ravel(), action, reply)
        action = agents.to_envs(action)
        env_state, result = jax.vmap(self.task.step)(keys[1:], now.env_state, action)
        env_state, obs = select(now.running, (env_state, result.obs), (now.env_state, now.obs))
        running = now.running & ~(result.terminated | result.truncated)
        return Episodes(running, env_state, obs, carry, theirs), action, result

    def _seats(self) -> jax.Array | None:
        """`[episodes, A]`, true for the agent that it plays; `None` without an opponent."""
        if self.match.opponent is None and not self.match.against_random:
            return None
        count = self.task.agents.count
        return jnp.arange(self.match.num_episodes)[:, None] % count == jnp.arange(count)[None]
