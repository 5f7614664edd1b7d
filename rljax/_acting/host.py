"""Rollouts and evaluation of a host environment, with the compiled policy."""

import contextlib
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from rljax._acting.episodes import episode_metrics
from rljax._acting.joined import Shapes, join, separate, shapes_to_join
from rljax._acting.policy import Policy, with_noise
from rljax._acting.pure import transition
from rljax._algorithms.algorithm import Metrics
from rljax._algorithms.trajectory import Trajectory
from rljax._core.checks import is_traced
from rljax._core.records import PyTree
from rljax._core.trees import repeat
from rljax._networks.contract import first_carry, reset_carry
from rljax._training.state import Actors
from rljax.envs._protocol import HostEnv, Simulator, TimeStep

# Evaluation opens no more copies than this; each may be a process of its own.
MAX_EVALUATION_ENVS = 16

# (randomness, step, distribution) -> sample
Pick = Callable[[PyTree, jax.Array, Any], PyTree]


class HostRunner:
    """Drives a `HostEnv`. The simulator lives here, since no state can hold it."""

    def __init__(self, env: HostEnv, policy: Policy) -> None:
        self.env, self.policy = env, policy
        self._simulator: Simulator | None = None
        # The key and observations of the one state that the simulator agrees with.
        self._position: list[bytes] | None = None
        self._draw = jax.jit(partial(_draw_noise, policy), static_argnums=4)
        # An argument that is already on the device is far cheaper to pass than an int.
        self._times = cache(lambda length: jax.device_put(list(range(length))))
        self._programs: dict[Any, Callable[..., Any]] = {}

    def example(self) -> tuple[PyTree, TimeStep]:
        return None, jax.eval_shape(lambda x: x, self.env.example)

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        """A placeholder: the first rollout resets the simulator."""
        return None, self.env.example.obs

    def resume(self, key: jax.Array, next_key: jax.Array, actors: Actors) -> Actors:
        """Starts new episodes unless `key`'s state is the one that the last rollout left."""
        _refuse_tracers((next_key, actors))
        size = len(actors.episode_step)
        if self._simulator is None:
            self._simulator = self.env.open(size)
            weakref.finalize(self, self._simulator.close)
        if self._position != _position(key, actors.obs):
            actors = jax.tree.map(np.zeros_like, actors).replace(
                obs=self._simulator.reset(_seed(key)),
                carry=repeat(first_carry(self.policy.network), size),
            )
        # An interrupted rollout leaves the simulator ahead of every state.
        self._position, self._next_key = None, next_key
        return actors

    def rollout(
        self, key: jax.Array, weights: PyTree, actors: Actors, length: int
    ) -> tuple[Actors, Trajectory]:
        """As `PureRunner.rollout`, after `resume`. Steps spent on a reset are masked."""
        assert self._simulator is not None
        obs, carry, rows = actors.obs, actors.carry, []
        ended = None if carry is None else np.zeros(len(actors.episode_step), bool)
        noise = self._draw(key, weights, obs, carry, length)
        act, step = self._actor(_with_noise, weights, noise), self._simulator.step
        for t in self._times(length):
            sample, action, carry = act(t, obs, carry, ended)
            result, next_obs, live = step(action)
            rows.append((obs, sample, vars(result), live))
            obs = next_obs
            if carry is not None:
                ended = result.terminated | result.truncated | ~live
        self._position = _position(self._next_key, obs)
        if carry is not None:
            carry = reset_carry(self.policy.network, carry, ended)
        seen, samples, results, live = jax.tree.map(lambda *x: np.array(x), *rows)
        steps = transition(seen, samples, TimeStep(**results), live)
        return actors.replace(obs=obs, carry=carry), steps

    def evaluate(
        self, key: jax.Array, weights: PyTree, max_steps: int, num_episodes: int, greedy: bool
    ) -> Metrics:
        """Plays rounds of one episode a copy: taking the first to end would favour short ones."""
        num_rounds = -(-num_episodes // MAX_EVALUATION_ENVS)
        size, keys = -(-num_episodes // num_rounds), jax.random.split(key, num_rounds)
        _refuse_tracers((keys, weights))
        with contextlib.closing(self.env.open(size)) as simulator:
            rounds = [self._play(simulator, size, key, weights, max_steps, greedy) for key in keys]
        return jax.device_put(jax.tree.map(lambda *x: np.concatenate(x)[:num_episodes], *rounds))

    def _play(
        self,
        simulator: Simulator,
        size: int,
        key: jax.Array,
        weights: PyTree,
        max_steps: int,
        greedy: bool,
    ) -> Metrics:
        obs, carry = simulator.reset(_seed(key)), repeat(first_carry(self.policy.network), size)
        running, act = np.ones(size, bool), self._actor(_mode if greedy else _fresh, weights, key)
        info = dict.fromkeys(self.env.example.info or {}, np.zeros(size, np.float32))
        totals: Any = episode_metrics(np.zeros(size), np.zeros(size, np.int32), info)
        for t in range(max_steps):
            _, action, carry = act(t, obs, carry, None)
            result, obs, _ = simulator.step(action)
            returns, lengths = totals["episode_return"], totals["episode_length"]
            new = episode_metrics(returns + result.reward, lengths + 1, result.info)
            totals = {name: np.where(running, new[name], x) for name, x in totals.items()}
            running = running & ~(result.terminated | result.truncated)
            if not running.any():
                break
        return totals

    def _actor(self, pick: Pick, weights: PyTree, randomness: PyTree) -> Callable[..., Any]:
        """Returns `act(t, obs, carry, ended) -> (sample, action, carry)`.

        Each array that goes in or out costs more than a small layer does. So the small constants
        go in as one, and an action that is the sample itself comes out once.
        """
        leaves, structure = jax.tree.flatten((weights, randomness))
        shapes = shapes_to_join(leaves)
        if (name := (pick, structure, shapes)) not in self._programs:
            self._programs[name] = jax.jit(partial(_act, self.policy, *name))
        program = partial(self._programs[name], join(leaves, shapes))

        def act(*args: Any) -> tuple[PyTree, PyTree, PyTree]:
            sample, action, carry = program(*args)
            if isinstance(sample, jax.Array):
                sample = np.asarray(sample)
            return sample, sample if action is None else action, carry

        return act


def _act(
    policy: Policy,
    pick: Pick,
    structure: Any,
    shapes: Shapes,
    joined: list[jax.Array],
    t: Any,
    obs: PyTree,
    carry: PyTree,
    ended: Any,
) -> tuple[PyTree, PyTree, PyTree]:
    weights, randomness = structure.unflatten(separate(joined, shapes))
    if ended is not None:
        carry = reset_carry(policy.network, carry, ended)
    sample, action, carry = policy.act(weights, obs, carry, partial(pick, randomness, t))
    return sample, None if action is sample else action, carry


def _draw_noise(
    policy: Policy, key: jax.Array, weights: PyTree, obs: PyTree, carry: PyTree, length: int
) -> PyTree:
    return policy.noise(jax.random.split(key, length), weights, obs, carry)


def _with_noise(noise: PyTree, t: jax.Array, distribution: Any) -> PyTree:
    return with_noise(distribution, jax.tree.map(lambda x: x[t], noise))


def _fresh(key: jax.Array, t: jax.Array, distribution: Any) -> PyTree:
    return distribution.sample(jax.random.fold_in(key, t))


def _mode(key: jax.Array, t: jax.Array, distribution: Any) -> PyTree:
    return distribution.mode()


_key_data = jax.jit(jax.random.key_data)


def _position(key: jax.Array, obs: PyTree) -> list[bytes]:
    # The key alone would not do: runs from one seed with different settings share their keys.
    return [np.asarray(x).tobytes() for x in jax.tree.leaves((_key_data(key), obs))]


def _seed(key: jax.Array) -> int:
    return int(jax.random.bits(key, dtype=np.uint32)) >> 2


def _refuse_tracers(tree: PyTree) -> None:
    if is_traced(tree):
        raise TypeError(
            "a host environment (Gymnasium, EnvPool) runs outside JAX, so its trainer cannot be "
            "called under jit or vmap"
        )
