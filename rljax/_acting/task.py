"""One pure environment, with its results checked and given fixed types."""

import dataclasses
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from rljax._acting.agents import Agents
from rljax._algorithms.schedules import is_schedule
from rljax._core.checks import check_range, is_traced
from rljax._core.jaxprs import work
from rljax._core.records import PyTree
from rljax._core.trees import is_float, with_fixed_dtypes
from rljax.envs._probing import Shape, agent_axis, check_rows, check_step, zero_action
from rljax.envs._protocol import Env, HostEnv, TimeStep
from rljax.envs._wrapper import with_params


@dataclasses.dataclass(frozen=True)
class Task:
    env: Env
    agents: Agents

    def under(self, env_params: PyTree) -> Self:
        """The same task under other numbers. Without any, `with_params` is never called."""
        if env_params is None:
            return self
        return dataclasses.replace(self, env=with_params(self.env, env_params))

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        env_state, obs = self.env.reset(key)
        return with_fixed_dtypes((env_state, obs))

    def step(self, key: jax.Array, env_state: PyTree, action: PyTree) -> tuple[PyTree, TimeStep]:
        env_state, step = _step(self.env, key, env_state, action)
        check_step(step, self.agents.shape)
        return env_state, step


def check_env_params(env: Env | HostEnv, env_params: PyTree) -> None:
    """Host-only: refuses a NaN, and any value that `env.with_params` refuses when it can see it.

    Inside a program the values are tracers, so this is their only check. It takes one setting,
    not a sweep's stack, and tries each schedule at its extremes. Traced leaves pass.
    """
    if env_params is None:
        return
    if isinstance(env, HostEnv):
        raise ValueError("env_params needs a pure JAX environment, but env runs on the host")
    leaves = jax.tree.leaves(env_params)
    if leaves and all(map(is_traced, leaves)):
        return
    # Under a caller's `jit`, concrete values stay concrete.
    with jax.ensure_compile_time_eval():
        points = [jax.tree.map(jnp.asarray, point) for point in _extremes(env_params)]
    for point in points:
        for path, x in jax.tree.leaves_with_path(point):
            if is_float(x):
                check_range(f"env_params{jax.tree_util.keystr(path)}", x)
        with_params(env, point)


def _extremes(env_params: PyTree) -> list[PyTree]:
    """The parameters at their schedules' first values, starts and ends."""
    leaves, structure = jax.tree.flatten(env_params, is_leaf=is_schedule)
    if not any(map(is_schedule, leaves)):
        return [env_params]

    def values(x: PyTree) -> tuple[PyTree, ...]:
        if not is_schedule(x):
            return x, x, x
        rises = x.warmup is not None and not is_traced(x.warmup) and np.asarray(x.warmup) > 0
        return 0.0 if rises else x.start, x.start, x.end

    return [
        jax.tree.unflatten(structure, point) for point in zip(*map(values, leaves), strict=True)
    ]


class EnvTrace(NamedTuple):
    """The shapes of an environment's state and of one step, and the `work` of its functions."""

    shapes: tuple[PyTree, TimeStep]
    reset_work: float
    step_work: float


def trace_env(env: Env) -> EnvTrace:
    """Finds the agents too, and refuses a step whose axes do not fit them."""
    key = jax.eval_shape(jax.random.key, 0)
    reset, (env_state, obs) = jax.make_jaxpr(Task(env, Agents()).reset, return_shape=True)(key)

    @functools.cache
    def first_step(axis: Shape) -> EnvTrace:
        def step(key: jax.Array, env_state: PyTree) -> tuple[PyTree, TimeStep]:
            return _step(env, key, env_state, zero_action(env.action_space, axis))

        traced, shapes = jax.make_jaxpr(step, return_shape=True)(key, env_state)
        return EnvTrace(shapes, work(reset.jaxpr), work(traced.jaxpr))

    agents = Agents(agent_axis(lambda axis: first_step(axis).shapes[1], obs))
    # The observation comes first: if it lacks the axis, a row of actions may not even run.
    check_rows(obs, agents.shape)
    traced = first_step(agents.shape)
    check_step(traced.shapes[1], agents.shape)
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
