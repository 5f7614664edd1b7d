"""Rollouts of a pure environment, inside the compiled program."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rljax._acting import stagger
from rljax._acting.episodes import LARGE_STEP_BYTES, Position, Rollout
from rljax._acting.on_demand import on_demand
from rljax._acting.policy import Policy, Weights
from rljax._acting.task import EnvTrace, Task
from rljax._algorithms.trajectory import Trajectory
from rljax._core.distributions.base import draw_noise, sample_from_noise
from rljax._core.records import PyTree
from rljax._core.trees import merge_axes, select, size_in_bytes
from rljax._learning.glitches import is_broken, lost_among
from rljax._networks.contract import Output

# The limits by which a `Plan` is chosen. Work is as `jaxprs.work` counts it.
CHEAP_RESET, CHEAP_STEP = 512, 1024
# In steps' worth of work.
COSTLY_RESET = 4
# Up to this many steps, a second pass of the critic costs an accelerator less than a wait.
FEW_STEPS = 4096
# A turn of an unrolled loop reads and writes each array once, and not once for each step.
STEPS_IN_A_TURN = 16


class Plan(NamedTuple):
    """How a rollout is arranged. It bears on speed and memory, and not on the result.

    Attributes:
        is_large: A step's observation, carry or distribution is too large to keep twice. So all
            that follows from them is worked out in the step, and not in one batch afterwards.
        draws_resets: Resets are cheap enough to draw one for every step, before the loop.
        waits_for_resets: Resetting only the episodes that ended is worth an accelerator's wait.
    """

    is_large: bool
    draws_resets: bool
    waits_for_resets: bool


class Draws(NamedTuple):
    """One step's randomness. It is far cheaper in one large draw than in a small one each step.

    `noise` is the policy's, and `resets` the first states; each is keys if it is drawn in the step.
    """

    noise: PyTree
    resets: PyTree
    step_keys: jax.Array
    is_last: jax.Array


class Row(NamedTuple):
    """What a rollout keeps of one step: its successor's value, or the carry to find that with."""

    step: Trajectory
    carry_after: PyTree
    end_value: jax.Array | None
    cut: jax.Array | None


@dataclasses.dataclass(frozen=True, eq=False)
class Collector:
    """One rollout. `first` is the network's first output, of which only shapes count.

    `shares`, `[B]`, say where `stagger` would cut each copy's next episode.
    """

    task: Task
    policy: Policy
    weights: Weights
    first: Output
    plan: Plan
    shares: jax.Array | None

    def draw(self, key: jax.Array, length: int, num_envs: int) -> Draws:
        keys = jax.random.split(key, length * (1 + 2 * num_envs))
        noise, (resets, step_keys) = keys[:length], keys[length:].reshape(2, length, num_envs)
        if not self.plan.is_large:
            noise = jax.vmap(functools.partial(draw_noise, self.first.distribution))(noise)
        if self.plan.draws_resets:
            resets = jax.vmap(jax.vmap(self.task.reset))(resets)
        return Draws(noise, resets, step_keys, jnp.arange(length) == length - 1)

    def step(self, now: Position, draws: Draws) -> tuple[Position, Row]:
        agents, is_large = self.task.agents, self.plan.is_large
        obs = agents.to_rows(now.obs)
        out, carry = self.policy.outputs(self.weights, obs, now.carry)
        noise = draw_noise(out.distribution, draws.noise) if is_large else draws.noise
        sample = sample_from_noise(out.distribution, noise)
        action = agents.to_envs(self.policy.to_action(out.distribution, sample))
        env_state, result = jax.vmap(self.task.step)(draws.step_keys, now.env_state, action)

        step = agents.transition(obs, sample, result)
        step = step.replace(distribution=out.distribution)
        ended = result.terminated | result.truncated | agents.any(is_broken(step))
        until_cut = cut = None
        if now.until_cut is not None:
            until_cut, cut = stagger.advance(now.until_cut, ended, self.shares)
            step, ended = step.replace(truncated=step.truncated | agents.for_each(cut)), ended | cut
        env_state, next_obs = self._reset(draws.resets, ended, (env_state, result.obs))
        ended = agents.for_each(ended)
        next_carry = self.policy.model.reset_carry(carry, ended)
        after = Position(env_state=env_state, obs=next_obs, carry=next_carry, until_cut=until_cut)

        if carry is not None or is_large:
            step = step.replace(value=out.value)
        if not is_large:
            return after, Row(step, carry, None, cut)
        # Now no distribution, successor or carry is needed later, and so XLA stores none.
        step = self._with_lost(step).replace(log_prob=out.distribution.log_prob(sample))
        end_value = self._values(ended | draws.is_last, step.next_obs, carry, plain_up_to=math.inf)
        return after, Row(step, None, end_value, cut)

    def finish(self, rows: Row, draws: Draws) -> tuple[Trajectory, jax.Array | None]:
        """What is cheaper in one large batch than step by step. Returns the `end_value` too."""
        if self.plan.is_large:
            return rows.step, rows.end_value
        steps = self._with_lost(rows.step)
        flags = steps.terminated | steps.truncated | draws.is_last[:, None]
        obs, carry = merge_axes((steps.next_obs, rows.carry_after))
        end_value = self._values(flags.ravel(), obs, carry, plain_up_to=FEW_STEPS)
        steps = steps.replace(log_prob=steps.distribution.log_prob(steps.action))  # type: ignore[union-attr]
        return steps, None if end_value is None else end_value.reshape(flags.shape)

    def _with_lost(self, steps: Trajectory) -> Trajectory:
        """Marks the lost steps, and truncates all agents of a copy that broke."""
        agents, broken = self.task.agents, is_broken(steps)
        is_cut = agents.for_each(agents.any(broken)) & ~steps.terminated
        return steps.replace(truncated=steps.truncated | is_cut, _lost=lost_among(steps, broken))

    def _reset(self, resets: PyTree, ended: jax.Array, old: PyTree) -> PyTree:
        if self.plan.draws_resets:
            return select(ended, resets, old)
        limit = 0 if self.plan.waits_for_resets else math.inf
        return on_demand(self.task.reset, resets, ended, old, parts=32, plain_up_to=limit)

    def _values(
        self, flags: jax.Array, obs: PyTree, carry: PyTree, plain_up_to: float
    ) -> jax.Array | None:
        if self.first.value is None:
            return None

        def value(row: tuple[PyTree, PyTree]) -> jax.Array | None:
            return self.policy.value(self.weights, *row)

        zeros = jnp.zeros_like(flags, self.first.value.dtype)
        return on_demand(value, (obs, carry), flags, zeros, parts=16, plain_up_to=plain_up_to)


def rollout(
    key: jax.Array,
    task: Task,
    trace: EnvTrace,
    policy: Policy,
    weights: Weights,
    start: Position,
    length: int,
) -> Rollout:
    """Takes `length` steps."""
    first, _ = policy.outputs(weights, task.agents.to_rows(start.obs), start.carry)
    num_envs = len(jax.tree.leaves(start.obs)[0])
    step_bytes = size_in_bytes((start.obs, start.carry, first.distribution))
    is_large = step_bytes > LARGE_STEP_BYTES * num_envs * task.agents.count
    plan = Plan(
        is_large=is_large,
        draws_resets=trace.reset_work <= CHEAP_RESET,
        waits_for_resets=trace.reset_work > COSTLY_RESET * trace.step_work,
    )
    shares = None
    if start.until_cut is not None:
        key, for_shares = jax.random.split(key)
        shares = jax.random.uniform(for_shares, (num_envs,))
    collector = Collector(task, policy, weights, first, plan, shares)
    draws = collector.draw(key, length, num_envs)
    if plan.draws_resets and trace.step_work <= CHEAP_STEP and not is_large:
        # On an accelerator, a cheap step costs only its kernels. `jit` traces it once for both.
        scan = functools.partial(jax.lax.scan, jax.jit(collector.step))
        unrolled = functools.partial(scan, unroll=STEPS_IN_A_TURN)
        end, rows = jax.lax.platform_dependent(start, draws, cpu=scan, default=unrolled)
    else:
        end, rows = jax.lax.scan(collector.step, start, draws)
    steps, end_value = collector.finish(rows, draws)
    steps = steps.replace(initial_carry=start.carry)
    return Rollout(steps=steps, end=end, end_value=end_value, cut=rows.cut)
