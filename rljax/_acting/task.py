"""One pure environment, with its results checked and given fixed types."""

import dataclasses
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from rljax._acting.agents import Agents
from rljax._core.jaxprs import work
from rljax._core.records import PyTree
from rljax._core.trees import with_fixed_dtypes
from rljax.envs._adapter import zero_action
from rljax.envs._agents import Shape, agent_axis
from rljax.envs._protocol import Env, TimeStep


@dataclasses.dataclass(frozen=True)
class Task:
    env: Env
    agents: Agents

    def under(self, env_params: PyTree) -> Self:
        """The same task under other numbers. Without any, `with_params` is never called."""
        if env_params is None:
            return self
        if not hasattr(self.env, "with_params"):
            name = type(self.env).__name__
            raise ValueError(
                f"env_params needs an environment with with_params, which {name} lacks"
            )
        return dataclasses.replace(self, env=self.env.with_params(env_params))

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        env_state, obs = self.env.reset(key)
        return with_fixed_dtypes((env_state, obs))

    def step(self, key: jax.Array, env_state: PyTree, action: PyTree) -> tuple[PyTree, TimeStep]:
        env_state, step = _step(self.env, key, env_state, action)
        self.agents.check(step)
        return env_state, step


class Survey(NamedTuple):
    """The shapes of an environment's state and of one step, and the `work` of its functions."""

    shapes: tuple[PyTree, TimeStep]
    reset_work: float
    step_work: float


def survey(env: Env) -> Survey:
    """Finds the agents too, and refuses a step whose axes do not fit them."""
    key = jax.eval_shape(jax.random.key, 0)
    reset, (env_state, obs) = jax.make_jaxpr(Task(env, Agents()).reset, return_shape=True)(key)

    @functools.cache
    def first_step(axis: Shape) -> Survey:
        def step(key: jax.Array, env_state: PyTree) -> tuple[PyTree, TimeStep]:
            return _step(env, key, env_state, zero_action(env.action_space, axis))

        traced, shapes = jax.make_jaxpr(step, return_shape=True)(key, env_state)
        return Survey(shapes, work(reset.jaxpr), work(traced.jaxpr))

    agents = Agents(agent_axis(lambda axis: first_step(axis).shapes[1], obs))
    # The observation comes first: if it lacks the axis, a row of actions may not even run.
    agents.check_obs(obs)
    traced = first_step(agents.shape)
    jax.eval_shape(agents.check, traced.shapes[1])
    return traced


def _step(env: Env, key: jax.Array, env_state: PyTree, action: PyTree) -> tuple[PyTree, TimeStep]:
    env_state, step = with_fixed_dtypes(env.step(key, env_state, action))
    if not isinstance(step, TimeStep):
        raise TypeError(f"env.step must return (env_state, rljax.TimeStep), got {step!r}")
    return env_state, step.replace(
        reward=step.reward.astype(jnp.promote_types(step.reward.dtype, jnp.float32)),
        terminated=step.terminated.astype(bool),
        truncated=step.truncated.astype(bool),
    )
