"""Rollouts of a pure environment, inside the compiled program."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rljax._acting.collector import LARGE_STEP_BYTES, Collector, Position, Rollout
from rljax._acting.on_demand import on_demand
from rljax._acting.policy import Policy, Weights
from rljax._acting.task import Task, Traced, trace
from rljax._algorithms.trajectory import Trajectory
from rljax._core.distributions.base import draw_noise, sample_from_noise
from rljax._core.records import PyTree
from rljax._core.trees import merge_axes, select, size_in_bytes
from rljax.envs._protocol import Env, TimeStep

# Work is the numbers that a function reads and writes, over all its operations.
# A reset of no more work than this is drawn for every step before the rollout, in one call.
CHEAP_RESET = 512
# A reset of more work than this many steps is worth an accelerator's waiting for the host.
COSTLY_RESET = 4
# Up to this many steps of all mapped runs, a second pass of the critic is cheaper than a wait.
FEW_STEPS = 4096


class Draws(NamedTuple):
    """One step's randomness. It is far cheaper in one large draw than in a small one each step.

    `noise` is the policy's, and `resets` the first states; each is keys if it is drawn in the step.
    """

    noise: PyTree
    resets: PyTree
    step_keys: jax.Array
    is_last: jax.Array


class Row(NamedTuple):
    """What a rollout keeps of one step. The last two are `None` if the other serves."""

    step: Trajectory
    carry_after: PyTree
    end_value: jax.Array | None


class PureCollector(Collector):
    def __init__(self, env: Env, policy: Policy) -> None:
        super().__init__(policy)
        self._env = env

    def describe(self) -> tuple[PyTree, TimeStep]:
        return self._traced.shapes

    def task(self, env_params: PyTree) -> Task:
        return Task(self._env, self.agents).under(env_params)

    def reset(self, key: jax.Array, env_params: PyTree) -> tuple[PyTree, PyTree]:
        return self.task(env_params).reset(key)

    def rollout(
        self,
        key: jax.Array,
        weights: Weights,
        start: Position,
        env_params: PyTree,
        length: int,
        num_runs: int,
    ) -> Rollout:
        """Takes `length` steps. `num_runs` are mapped together, which bears on speed alone."""
        task, agents, policy = self.task(env_params), self.agents, self.policy
        first, _ = policy.outputs(weights, agents.to_rows(start.obs), start.carry)
        num_envs = len(jax.tree.leaves(start.obs)[0])
        row_bytes = size_in_bytes((start.obs, start.carry, first.distribution))
        is_large = row_bytes > LARGE_STEP_BYTES * num_envs * agents.count
        draws_resets = self._traced.reset_work <= CHEAP_RESET

        keys = jax.random.split(key, length * (1 + 2 * num_envs))
        noise, (resets, step_keys) = keys[:length], keys[length:].reshape(2, length, num_envs)
        draws = Draws(
            noise
            if is_large
            else jax.vmap(functools.partial(draw_noise, first.distribution))(noise),
            jax.vmap(jax.vmap(task.reset))(resets) if draws_resets else resets,
            step_keys,
            jnp.arange(length) == length - 1,
        )

        def step(now: Position, draws: Draws) -> tuple[Position, Row]:
            obs = agents.to_rows(now.obs)
            out, carry = policy.outputs(weights, obs, now.carry)
            noise = draw_noise(out.distribution, draws.noise) if is_large else draws.noise
            sample = sample_from_noise(out.distribution, noise)
            action = agents.to_envs(policy.to_action(out.distribution, sample))
            env_state, result = jax.vmap(task.step)(draws.step_keys, now.env_state, action)

            ended, old = result.terminated | result.truncated, (env_state, result.obs)
            if draws_resets:
                env_state, next_obs = select(ended, draws.resets, old)
            else:
                costly = self._traced.reset_work > COSTLY_RESET * self._traced.step_work
                env_state, next_obs = on_demand(
                    task.reset, draws.resets, ended, old, parts=32, may_wait=costly
                )
            ended = agents.spread(ended)
            after = Position(
                env_state=env_state, obs=next_obs, carry=policy.model.reset_carry(carry, ended)
            )

            row = agents.transition(obs, sample, result).replace(distribution=out.distribution)
            if carry is not None or is_large:
                row = row.replace(value=out.value)
            if not is_large:
                return after, Row(row, carry, None)
            # Now no distribution, successor or carry is needed later, and so XLA stores none.
            row = row.replace(log_prob=out.distribution.log_prob(sample))
            return after, Row(
                row, None, values_at(ended | draws.is_last, row.next_obs, carry, False)
            )

        def values_at(
            flags: jax.Array, obs: PyTree, carry: PyTree, may_wait: bool
        ) -> jax.Array | None:
            if first.value is None:
                return None
            zeros = jnp.zeros(flags.shape, first.value.dtype)
            return on_demand(
                lambda row: policy.value(weights, *row),
                (obs, carry),
                flags,
                zeros,
                parts=16,
                may_wait=may_wait,
            )

        end, (steps, carries, end_value) = jax.lax.scan(step, start, draws)
        if not is_large:
            # Values and log-probabilities are cheaper in one large batch than step by step.
            steps = steps.replace(log_prob=steps.distribution.log_prob(steps.action))
            flags = steps.terminated | steps.truncated | draws.is_last[:, None]
            many = flags.size * num_runs > FEW_STEPS
            end_value = values_at(*merge_axes((flags, steps.next_obs, carries)), many)
            end_value = None if end_value is None else end_value.reshape(flags.shape)
        return Rollout(steps=steps.replace(initial_carry=start.carry), end=end, end_value=end_value)

    @functools.cached_property
    def _traced(self) -> Traced:
        return trace(self._env)
