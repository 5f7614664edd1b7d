"""Rollouts and updates as one program."""

import functools
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from rljax._acting.episodes import no_episodes, tally
from rljax._acting.host import HostRunner
from rljax._acting.policy import Policy, picker
from rljax._acting.pure import PureRunner
from rljax._acting.successors import with_values
from rljax._algorithms.algorithm import Algorithm, Metrics, with_arrays
from rljax._algorithms.schedules import at_iteration
from rljax._algorithms.trajectory import Trajectory, checked
from rljax._core.checks import check_choice, check_int, check_key, check_same_shape, is_traced
from rljax._core.records import PyTree
from rljax._core.spaces import check_space
from rljax._core.trees import repeat
from rljax._learning.estimate import complete
from rljax._learning.learner import Learner
from rljax._networks.contract import AnyNetwork, Network, first_carry
from rljax._training import memory, normalizers
from rljax._training.loop import capacity_for, first_rows, repeat_iteration
from rljax._training.normalizers import Counter, RunningStats
from rljax._training.sharding import REPLICATED, Layout
from rljax._training.state import Actors, TrainState, check_state
from rljax.envs._protocol import Env, HostEnv


class Trainer:
    """Trains a network on an environment. It holds what is fixed; a state holds what changes.

    Args:
        env: An `Env`, or a host environment from `rljax.envs`.
        network: A `Network` or `RecurrentNetwork` for `env.action_space`.
        num_envs: `B`, the number of environments, over all devices.
        rollout_length: `T`, the steps that each takes in one iteration.
        normalize_obs: Standardise float observations by running statistics, within ±10.
        normalize_rewards: Divide rewards by the running deviation of the discounted return.
        reward_clip: Hold the scaled rewards within plus and minus this.
        mesh: Split the environments and the batch over all the axes of this mesh.

    Example:
        >>> import jax, rljax
        >>> env = rljax.envs.make("CartPole-v1")
        >>> trainer = rljax.Trainer(env, rljax.mlp(env.action_space), num_envs=4, rollout_length=8)
        >>> state = trainer.init(jax.random.key(0), rljax.PPO())
        >>> state, metrics = trainer.run(state, num_iterations=3)
        >>> state.steps, metrics["episode_return"].shape
        (96, (3,))
    """

    def __init__(
        self,
        env: Env | HostEnv,
        network: AnyNetwork,
        *,
        num_envs: int = 4,
        rollout_length: int = 128,
        normalize_obs: bool = False,
        normalize_rewards: bool = False,
        reward_clip: float | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        if not hasattr(env, "action_space"):
            raise TypeError(f"env must be an rljax.Env, such as rljax.envs.make gives, got {env!r}")
        check_space("env.action_space", env.action_space)
        check_int("num_envs", num_envs)
        check_int("rollout_length", rollout_length)
        check_choice("normalize_obs", normalize_obs, (False, True))
        check_choice("normalize_rewards", normalize_rewards, (False, True))
        if isinstance(env, HostEnv) and mesh is not None:
            raise ValueError("mesh needs a pure JAX environment, but env runs on the host")
        self._num_envs, self._length = int(num_envs), int(rollout_length)
        self._normalize_obs, self._normalize_rewards = normalize_obs, normalize_rewards
        if reward_clip is not None and not normalize_rewards:
            raise ValueError(
                "reward_clip limits scaled rewards, so it needs normalize_rewards=True"
            )
        self._reward_clip = reward_clip
        self._layout = layout = Layout(mesh, num_envs)
        self._network, self._learner = network, Learner(network, layout.axis_name)
        self._policy = policy = Policy(network, env.action_space)
        self._runner = (
            HostRunner(env, policy) if isinstance(env, HostEnv) else PureRunner(env, policy)
        )
        self._programs: dict[Any, Callable[..., Any]] = {}

    def init(self, key: jax.Array, algorithm: Algorithm) -> TrainState:
        """Returns a state: the learner state's fields, `.obs_stats` and `.steps`."""
        check_key(key)
        program = self._program("init", self._init, (REPLICATED,) * 2, self._layout.state)
        return program(key, with_arrays(algorithm))

    def run(self, state: TrainState, num_iterations: int) -> tuple[TrainState, Metrics]:
        """Collects and updates `num_iterations` times. Each metric has shape `[num_iterations]`.

        `state` stays usable. Runs of up to 1,024 iterations share one compiled program, and one
        of 0 iterations only compiles it; on a host environment that ends the episodes under way.
        """
        self._check_state(state)
        check_int("num_iterations", num_iterations, 0)
        request = f"the metrics of num_iterations={num_iterations}"
        memory.check_memory(num_iterations * memory.METRICS_BYTES, 1, request, "run in chunks")
        if isinstance(self._runner, HostRunner):
            return self._run_on_host(state, num_iterations)
        specs = self._layout.state, REPLICATED
        if is_traced(state):
            scan = partial(jax.lax.scan, lambda s, _: self._iterate(s), length=num_iterations)
            return self._program(("scan", num_iterations), scan, specs[:1], specs)(state)
        capacity = capacity_for(num_iterations)
        loop = partial(repeat_iteration, self._iterate, capacity)
        state, metrics = self._program(("run", capacity), loop, specs, specs)(
            state, np.int32(num_iterations)
        )
        return state, first_rows(metrics, num_iterations)

    def collect(self, state: TrainState) -> tuple[TrainState, Trajectory]:
        """One rollout, with leaves `[T, B, ...]`: `obs` as the network saw it, rewards unscaled."""
        self._check_state(state)
        specs = self._layout.state, self._layout.trajectory
        if not isinstance(self._runner, HostRunner):
            return self._program("collect", self._collect, specs[:1], specs)(state)
        key, rollout_key, _ = self._program("split", self._layout.split)(state.key)
        state = state._with(key=key, actors=self._runner.resume(state.key, key, state.actors))
        rollout = self._runner.rollout(
            rollout_key, self._weights(state), state.actors, self._length
        )
        return self._program("record", self._record)(state, *rollout)

    def update(self, state: TrainState, trajectory: Trajectory) -> tuple[TrainState, Metrics]:
        """Learns from what `collect` gave, once for each `collect`. The metrics are scalars."""
        self._check_state(state)
        layout = self._layout
        specs = (layout.state, layout.trajectory), (layout.state, REPLICATED)
        return self._program("update", self._update, *specs)(state, checked(trajectory))

    def evaluate(
        self,
        key: jax.Array,
        state: Any,
        num_episodes: int = 100,
        *,
        greedy: bool = True,
        max_steps: int = 100_000,
    ) -> Metrics:
        """Plays new episodes, each cut after `max_steps`. Reads only `.params` and `.obs_stats`.

        Returns `episode_return`, `episode_length` and `info/<name>`, each `[num_episodes]`.
        """
        check_key(key)
        check_int("num_episodes", num_episodes)
        check_int("max_steps", max_steps)
        play: Any = partial(self._runner.evaluate, num_episodes=num_episodes, greedy=greedy)
        if isinstance(self._runner, PureRunner):
            needed = num_episodes * self._memory[1] / (self._num_envs * self._length)
            memory.check_memory(needed, 1, f"num_episodes={num_episodes}", "evaluate in parts")
            play = self._program(("evaluate", num_episodes, greedy), play, (REPLICATED,) * 3)
        return play(key, self._weights(state), min(max_steps, 2**31 - 1))

    def act(
        self, key: jax.Array, state: Any, obs: PyTree, carry: PyTree = None, *, greedy: bool = False
    ) -> tuple[PyTree, PyTree]:
        """The action for one raw observation, and the next carry; `None` starts an episode."""
        check_key(key)
        if carry is not None and isinstance(self._network, Network):
            raise ValueError("carry is set, but the network is not recurrent")

        def act(key: jax.Array, weights: PyTree, obs: PyTree, carry: PyTree) -> PyTree:
            expected = self._example[1].obs
            obs = jax.tree.map(lambda _, x: jnp.asarray(x), expected, obs)
            for x, like in zip(jax.tree.leaves(obs), jax.tree.leaves(expected), strict=True):
                check_same_shape(**{"obs": x, "one observation of env": like})
            carry = first_carry(self._network) if carry is None else carry
            obs, carry = repeat((obs, carry), 1)
            result = self._policy.act(weights, obs, carry, picker(key, greedy))
            return jax.tree.map(lambda x: x[0], result[1:])

        program = self._program(("act", greedy), act, (REPLICATED,) * 4)
        return program(key, self._weights(state), obs, carry)

    def policy(self, state: Any) -> tuple[AnyNetwork, PyTree]:
        """A network and its parameters that act on raw observations, without trainer or state.

        Its distribution's `to_action` gives what the environment takes, within any `Box`.
        """
        params, obs_stats = self._weights(state)
        if obs_stats is not None:
            params = {"params": params, "obs_stats": obs_stats}
        return self._policy.standalone(obs_stats is not None), params

    # What follows sees one device's environments, and runs inside a compiled program.

    def _init(self, key: jax.Array, algorithm: Algorithm) -> TrainState:
        layout, (_, example) = self._layout, self._example
        request = f"num_envs={self._num_envs} × rollout_length={self._length} with this network"
        local = 1 if layout.mesh is None else len(layout.mesh.local_devices)
        needed = sum(self._memory) * local / layout.size
        memory.check_memory(needed, local, request, "lower one of them")
        plan = memory.plan_bytes(algorithm, self._num_envs // layout.size * self._length)
        request = f"num_epochs={algorithm.num_epochs} on this batch"
        memory.check_memory(needed + plan * local, local, request, "lower it")

        keys, size = jax.random.split(key, 2 + self._num_envs), self._num_envs // layout.size
        key, params_key = keys[0], keys[1]
        env_state, obs = jax.vmap(self._runner.reset)(layout.own_rows(keys[2:]))
        _, first_obs = self._runner.reset(keys[2])  # The same on every device.
        obs_stats = normalizers.initial_obs_stats(first_obs) if self._normalize_obs else None
        if self._normalize_obs and not jax.tree.leaves(obs_stats):
            warnings.warn("normalize_obs has no effect: obs has no float entry", stacklevel=2)
        zeros = jnp.zeros(size, example.reward.dtype)
        return TrainState(
            **vars(self._learner._init(params_key, algorithm, first_obs)),
            obs_stats=obs_stats,
            reward_stats=RunningStats.like(zeros[0]) if self._normalize_rewards else None,
            key=key,
            actors=Actors(
                env_state=env_state,
                obs=obs,
                carry=repeat(first_carry(self._network), size),
                episode_step=jnp.zeros(size, jnp.int32),
                episode_return=zeros,
                discounted_return=zeros,
            ),
            episodes=no_episodes(example.info),
            step_count=Counter.zero(),
        )

    def _iterate(self, state: TrainState) -> tuple[TrainState, Metrics]:
        return self._update(*self._collect(state))

    def _collect(self, state: TrainState) -> tuple[TrainState, Trajectory]:
        key, rollout_key, _ = self._layout.split(state.key)
        rollout = self._runner.rollout(
            rollout_key, self._weights(state), state.actors, self._length
        )
        return self._record(state.replace(key=key), *rollout)

    def _record(
        self, state: TrainState, actors: Actors, raw: Trajectory
    ) -> tuple[TrainState, Trajectory]:
        """Counts a raw rollout into the state, and turns it into what the learner takes."""
        axis_name = self._layout.axis_name
        actors, episodes, episode_step = tally(actors, state.episodes, raw, axis_name)
        trajectory = raw.replace(
            obs=normalizers.normalize_obs(state.obs_stats, raw.obs),
            next_obs=normalizers.normalize_obs(state.obs_stats, raw.next_obs),
            episode_step=episode_step,
            initial_carry=state.actors.carry,
            extras=None,
        )
        # Values and log-probabilities are cheaper in one large batch than step by step.
        if isinstance(self._network, Network) and isinstance(self._runner, PureRunner):
            trajectory = with_values(self._network, state.params, trajectory)
        trajectory = complete(self._network, state, trajectory)
        return state.replace(
            actors=actors,
            episodes=episodes,
            obs_stats=normalizers.update_obs_stats(state.obs_stats, raw, axis_name),
            step_count=state.step_count.add(episodes["num_steps"]),
        ), trajectory

    def _update(self, state: TrainState, steps: Trajectory) -> tuple[TrainState, Metrics]:
        if state.reward_stats is not None:
            gamma = at_iteration(state.algorithm.gamma, state.iteration)
            returns, last = normalizers.running_returns(
                state.actors.discounted_return, steps, gamma
            )
            stats = state.reward_stats.update(returns, steps.mask, self._layout.axis_name)
            steps = steps.replace(reward=stats.scale(steps.reward, self._reward_clip))
            actors = state.actors.replace(discounted_return=last)
            state = state.replace(reward_stats=stats, actors=actors)
        key = self._layout.split(state.key)[2]
        state, metrics = self._learner._update(key, state, steps)
        return state, state.episodes | metrics

    # Host-side helpers.

    def _run_on_host(self, state: TrainState, num_iterations: int) -> tuple[TrainState, Metrics]:
        rows, update = [], self._program("update", self._update)
        for _ in range(num_iterations):
            state, metrics = update(*self.collect(state))
            rows.append(jax.device_get(metrics))
        if not rows:
            # To compile, take one iteration and drop it. The next starts new episodes.
            return state, first_rows(self._run_on_host(state, 1)[1], 0)
        return state, jax.device_put(jax.tree.map(lambda *x: np.stack(x), *rows))

    def _weights(self, state: Any) -> tuple[PyTree, PyTree]:
        """The parameters, and the statistics that they were trained under, by whichever trainer."""
        for name in ("params", "obs_stats")[: 1 + self._normalize_obs]:
            if not hasattr(state, name):
                raise TypeError(f"state must have .{name}, got a {type(state).__name__}")
        return state.params, getattr(state, "obs_stats", None)

    def _check_state(self, state: TrainState) -> None:
        check_state(state, self._num_envs, self._normalize_obs, self._normalize_rewards)

    def _program(
        self,
        name: Any,
        function: Callable[..., Any],
        in_specs: PyTree = None,
        out_specs: PyTree = REPLICATED,
    ) -> Callable[..., Any]:
        if name not in self._programs:
            self._programs[name] = self._layout.compile(function, in_specs, out_specs)
        return self._programs[name]

    @functools.cached_property
    def _example(self) -> tuple[PyTree, Any]:
        return self._runner.example()

    @functools.cached_property
    def _memory(self) -> tuple[int, int]:
        return memory.estimate(self._network, *self._example, self._num_envs, self._length)
