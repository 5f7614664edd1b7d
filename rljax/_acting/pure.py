"""Rollouts and evaluation of a pure environment, inside the compiled program."""

from typing import Any

import jax
import jax.numpy as jnp

from rljax._acting.episodes import episode_metrics
from rljax._acting.policy import Policy, picker, with_noise
from rljax._acting.resets import plan_resets
from rljax._algorithms.algorithm import Metrics
from rljax._algorithms.trajectory import Trajectory
from rljax._core.records import PyTree
from rljax._core.spaces import Discrete
from rljax._core.trees import repeat, select, strong
from rljax._networks.contract import first_carry, reset_carry
from rljax._training.state import Actors
from rljax.envs._protocol import Env, TimeStep


class PureRunner:
    """Batches, steps and resets an `Env`."""

    def __init__(self, env: Env, policy: Policy) -> None:
        self.env, self.policy = env, policy

    def example(self) -> tuple[PyTree, TimeStep]:
        """The shapes of one environment's state and of one step."""

        def first_step(key: jax.Array) -> tuple[PyTree, TimeStep]:
            return self.step(key, self.reset(key)[0], zero_action(self.env.action_space))

        return jax.eval_shape(first_step, jax.eval_shape(jax.random.key, 0))

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        env_state, obs = self.env.reset(key)
        return strong((env_state, obs))

    def step(self, key: jax.Array, env_state: PyTree, action: PyTree) -> tuple[PyTree, TimeStep]:
        env_state, step = strong(self.env.step(key, env_state, action))
        if not isinstance(step, TimeStep):
            raise TypeError(f"env.step must return (env_state, rljax.TimeStep), got {step!r}")
        scalars = {name: getattr(step, name) for name in ("reward", "terminated", "truncated")}
        for name, x in (
            scalars | {f"info[{k!r}]": x for k, x in (step.info or {}).items()}
        ).items():
            if getattr(x, "shape", None) != ():
                raise ValueError(
                    f"env.step's {name} must be a scalar, got shape {jax.tree.map(jnp.shape, x)}"
                )
        return env_state, step.replace(
            reward=step.reward.astype(jnp.promote_types(step.reward.dtype, jnp.float32)),
            terminated=step.terminated.astype(bool),
            truncated=step.truncated.astype(bool),
        )

    def rollout(
        self, key: jax.Array, weights: PyTree, actors: Actors, length: int
    ) -> tuple[Actors, Trajectory]:
        """Takes `length` steps. The trajectory has raw observations, and `info` as its extras."""
        # Random numbers are far cheaper in one large draw than in a small one at each step.
        size = len(actors.episode_step)
        keys = jax.random.split(key, length * (1 + 2 * size))
        reset_keys, step_keys = keys[length:].reshape(2, length, size)
        noise = self.policy.noise(keys[:length], weights, actors.obs, actors.carry)
        resets, reset_ended = plan_resets(self.reset, reset_keys)

        def step(actors: Actors, inputs: Any) -> tuple[Actors, Trajectory]:
            noise, resets, keys = inputs
            distribution, carry = self.policy.distribution(weights, actors.obs, actors.carry)
            sample = with_noise(distribution, noise)
            action = self.policy.to_action(distribution, sample)
            env_state, result = jax.vmap(self.step)(keys, actors.env_state, action)
            ended = result.terminated | result.truncated
            env_state, obs = reset_ended(resets, ended, (env_state, result.obs))
            carry = reset_carry(self.policy.network, carry, ended)
            row = transition(actors.obs, sample, result).replace(distribution=distribution)
            return actors.replace(env_state=env_state, obs=obs, carry=carry), row

        return jax.lax.scan(step, actors, (noise, resets, step_keys))

    def evaluate(
        self, key: jax.Array, weights: PyTree, max_steps: Any, num_episodes: int, greedy: bool
    ) -> Metrics:
        """Plays one episode in each of `num_episodes` environments."""

        def step(loop: Any) -> Any:
            t, running, env_state, obs, carry, totals = loop
            keys = jax.random.split(jax.random.fold_in(step_key, t), num_episodes + 1)
            _, action, carry = self.policy.act(weights, obs, carry, picker(keys[0], greedy))
            new_state, result = jax.vmap(self.step)(keys[1:], env_state, action)
            returns, lengths = totals["episode_return"], totals["episode_length"]
            new = episode_metrics(returns + result.reward, lengths + 1, result.info)
            env_state, obs, totals = select(
                running, (new_state, result.obs, new), (env_state, obs, totals)
            )
            running &= ~(result.terminated | result.truncated)
            return t + 1, running, env_state, obs, carry, totals

        reset_key, step_key = jax.random.split(key)
        env_state, obs = jax.vmap(self.reset)(jax.random.split(reset_key, num_episodes))
        info = dict.fromkeys(self.example()[1].info or {}, jnp.float32(0))
        totals = episode_metrics(jnp.zeros((), float), jnp.int32(0), info)
        running, carry, totals = repeat(
            (True, first_carry(self.policy.network), totals), num_episodes
        )
        loop = 0, running, env_state, obs, carry, totals
        return jax.lax.while_loop(lambda x: (x[0] < max_steps) & x[1].any(), step, loop)[-1]


def transition(obs: PyTree, sample: PyTree, result: TimeStep, live: Any = None) -> Trajectory:
    """One row of a raw trajectory."""
    return Trajectory(
        obs=obs,
        action=sample,
        reward=result.reward,
        terminated=result.terminated,
        truncated=result.truncated,
        next_obs=result.obs,
        mask=live,
        extras=result.info,
    )


def zero_action(space: PyTree) -> PyTree:
    return jax.tree.map(
        lambda part: jnp.int32(0) if isinstance(part, Discrete) else jnp.zeros_like(part.low), space
    )
