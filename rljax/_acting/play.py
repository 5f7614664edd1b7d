"""Whole episodes of a pure environment, to be scored or watched and not learnt from."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from rljax._acting.episodes import AGENT_RETURN, episode_metrics, name_agents
from rljax._acting.policy import Policy, Weights, picker
from rljax._acting.task import Task
from rljax._algorithms.algorithm import Metrics
from rljax._algorithms.trajectory import Trajectory
from rljax._core.records import PyTree
from rljax._core.trees import repeat, select
from rljax.envs._protocol import TimeStep

Opponent = Weights | Literal["random"] | None


class Episodes(NamedTuple):
    """A batch of episodes. One that is no longer `running` stands still."""

    running: jax.Array
    env_state: PyTree
    obs: PyTree
    carry: PyTree
    opponents_carry: PyTree


@dataclasses.dataclass(frozen=True)
class Match:
    """`size` episodes. With an `opponent`, `weights` play only agent `i mod A` in episode `i`."""

    task: Task
    policy: Policy
    weights: Weights
    opponent: Opponent
    greedy: bool
    size: int

    def evaluate(self, key: jax.Array, example: TimeStep, max_steps: jax.Array) -> Metrics:
        def step(loop: tuple[jax.Array, Episodes, PyTree]) -> tuple[jax.Array, Episodes, PyTree]:
            t, now, (returns, lengths, _, sums) = loop
            after, _, result = self._step(jax.random.fold_in(step_key, t), now)
            info = result.info or {}
            added = jax.tree.map(lambda total, x: total + x.astype(total.dtype), sums, info)
            totals = returns + result.reward, lengths + 1, info, added
            return t + 1, after, select(now.running, totals, loop[2])

        reset_key, step_key = jax.random.split(key)
        info = dict.fromkeys(example.info or {}, jnp.float32(0))
        zeros = repeat(
            (jnp.zeros(example.reward.shape, float), jnp.int32(0), info, info), self.size
        )
        _, _, (returns, *others) = jax.lax.while_loop(
            lambda loop: (loop[0] < max_steps) & loop[1].running.any(),
            step,
            (jnp.int32(0), self._start(reset_key), zeros),
        )
        if not self.task.agents.shape:
            return episode_metrics(returns, *others)
        own = returns.mean(1, where=None if self.opponent is None else self._seats())
        return name_agents(episode_metrics(own, *others) | {AGENT_RETURN: returns})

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
        env_state, obs = jax.vmap(self.task.reset)(jax.random.split(key, self.size))
        carry = repeat(self.policy.model.first_carry(), self.size * self.task.agents.count)
        return Episodes(jnp.ones(self.size, bool), env_state, obs, carry, carry)

    def _step(self, key: jax.Array, now: Episodes) -> tuple[Episodes, PyTree, TimeStep]:
        agents, keys = self.task.agents, jax.random.split(key, self.size + 1)
        obs, theirs = agents.to_rows(now.obs), now.opponents_carry
        _, action, carry = self.policy.act(
            self.weights, obs, now.carry, picker(keys[0], self.greedy)
        )
        if self.opponent is not None:
            key = jax.random.fold_in(keys[0], 1)
            if isinstance(self.opponent, Weights):
                _, reply, theirs = self.policy.act(self.opponent, obs, theirs, picker(key, False))
            else:
                reply = self.policy.random_action(key, obs)
            action = select(self._seats().ravel(), action, reply)
        action = agents.to_envs(action)
        env_state, result = jax.vmap(self.task.step)(keys[1:], now.env_state, action)
        env_state, obs = select(now.running, (env_state, result.obs), (now.env_state, now.obs))
        running = now.running & ~(result.terminated | result.truncated)
        return Episodes(running, env_state, obs, carry, theirs), action, result

    def _seats(self) -> jax.Array:
        """`[size, A]`, true for the agent that `weights` play."""
        count = self.task.agents.count
        return jnp.arange(self.size)[:, None] % count == jnp.arange(count)[None]
