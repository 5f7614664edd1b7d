"""The public face of training: it checks arguments, and hands the work to a runner."""

import functools
from typing import Any

import jax
from jax.sharding import Mesh

from rljax._acting.episodes import name_agents
from rljax._acting.normalizers import initial_obs_stats
from rljax._acting.play import Match
from rljax._acting.policy import Weights, like_example, picker
from rljax._acting.task import check_env_params
from rljax._algorithms.algorithm import Algorithm, Metrics, refuse_zero, with_arrays
from rljax._algorithms.schedules import at_iteration
from rljax._algorithms.trajectory import Trajectory, checked
from rljax._core.checks import as_key, check_choice, check_int, check_range
from rljax._core.records import PyTree, replace_unchecked
from rljax._core.returns.steps import Estimate
from rljax._core.spaces import check_space
from rljax._core.trees import repeat, size_in_bytes
from rljax._learning.mesh import Axes, ParamSpecs
from rljax._learning.placement import TRAJECTORY, Role
from rljax._learning.update import Updater
from rljax._networks.contract import AnyNetwork
from rljax._training import memory
from rljax._training.host import HostRunner
from rljax._training.iteration import STATE, WEIGHTS, Runner, Setup
from rljax._training.pure import PureRunner
from rljax._training.state import TrainState, as_env_params, weights_of
from rljax.envs._protocol import Env, HostEnv, can_stagger

# A `TrainState`, or anything else with its `.params` and `.obs_stats`.
HasWeights = Any


class Trainer:
    """Trains a network on an environment. It holds what is fixed; a `TrainState` holds the rest.

    Args:
        env: An `Env`, or a host environment from `rljax.envs`.
        network: A `Network` or `RecurrentNetwork` for `env.action_space`.
        num_envs: `B`, the number of environments, over all devices.
        rollout_length: `T`, the steps that each takes in one iteration.
        normalize_obs: Standardise observations by running statistics, within ±10. Your own
            network gets its integers unchanged.
        normalize_rewards: Divide rewards by the running deviation of the discounted return.
        reward_clip: Hold the scaled rewards within plus and minus this.
        mesh: Split the environments and the batch over this mesh.
        param_specs, batch_axes: Split the parameters over the mesh, and the batch over only some
            of its axes; see `Learner`.
        overlap: For a host environment, take the next rollout while the last one is learnt from.
            The policy that acts is then exactly one update old.
        unit_free: With `False`, `init` makes a state that scales as CleanRL does: a Gaussian in the
            task's own units, and normalisers with an ε of 1e-8 that leave integers alone.
        stagger: Put the copies at different points of their episodes, which short rollouts need.
            Each one's second episode is truncated at a random step, and is in no metric.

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
        param_specs: ParamSpecs | None = None,
        batch_axes: Axes = None,
        overlap: bool = False,
        unit_free: bool = True,
        stagger: bool = False,
    ) -> None:
        if not hasattr(env, "action_space"):
            raise TypeError(f"env must be an rljax.Env, such as rljax.envs.make gives, got {env!r}")
        check_space("env.action_space", env.action_space)
        check_int("num_envs", num_envs)
        check_int("rollout_length", rollout_length)
        check_choice("normalize_obs", normalize_obs, (False, True))
        check_choice("normalize_rewards", normalize_rewards, (False, True))
        check_choice("overlap", overlap, (False, True))
        check_choice("unit_free", unit_free, (False, True))
        check_choice("stagger", stagger, (False, True))
        check_range("reward_clip", reward_clip, 0)
        refuse_zero("reward_clip", reward_clip, "would make every reward 0")
        if reward_clip is not None and not normalize_rewards:
            raise ValueError(
                "reward_clip limits scaled rewards, so it needs normalize_rewards=True"
            )
        updater = Updater(network, mesh, param_specs, batch_axes)
        updater.placement.check_divides(f"num_envs={num_envs}", num_envs)
        setup = Setup(
            int(num_envs),
            int(rollout_length),
            normalize_obs,
            normalize_rewards,
            reward_clip,
            overlap,
            unit_free,
            stagger,
        )
        is_host = isinstance(env, HostEnv)
        if overlap and not is_host:
            raise ValueError("overlap is for a host environment, but env is pure JAX")
        if stagger and not can_stagger(env):
            raise ValueError(
                "stagger resets one copy at a time, which this simulator cannot do. Give it "
                "without a vector wrapper, or pass stagger=False"
            )
        kind: type[Runner] = HostRunner if is_host else PureRunner
        self._runner = kind(env, setup, updater)
        self._placement = updater.placement

    @property
    def env(self) -> Env | HostEnv:
        """The environment that it was given."""
        return self._runner.env

    @property
    def network(self) -> AnyNetwork:
        """The network that it was given."""
        return self._runner.updater.model.network

    @property
    def num_envs(self) -> int:
        """`B`, the number of environments."""
        return self._runner.setup.num_envs

    @property
    def rollout_length(self) -> int:
        """`T`, the steps that each takes in one iteration."""
        return self._runner.setup.rollout_length

    def init(
        self, key: jax.Array, algorithm: Algorithm, *, env_params: PyTree = None
    ) -> TrainState:
        """Returns the first state.

        `env_params` is any pytree for `env.with_params`. An `anneal` in it makes a curriculum.
        """
        arguments = as_key(key), with_arrays(algorithm), as_env_params(env_params)
        self._runner.check_run(arguments[1])
        check_env_params(self._runner.env, arguments[2])
        init = self._runner.init
        return self._placement.program("init", init, [Role.WHOLE] * 3, STATE)(*arguments)

    def run(self, state: TrainState, num_iterations: int) -> tuple[TrainState, Metrics]:
        """Collects and updates `num_iterations` times. Each metric has shape `[num_iterations]`.

        `state` stays usable. Runs of any length share one compiled program, and one of 0
        iterations only compiles it; on a host environment that ends the episodes under way.
        """
        state = self._checked(state)
        check_int("num_iterations", num_iterations, 0)
        check_env_params(self._runner.env, state.env_params)
        request = f"the metrics of num_iterations={num_iterations}"
        needed = num_iterations * self._runner.footprint.metrics
        memory.check_memory(needed, 1, request, "run in chunks")
        return self._runner.run(state, num_iterations)

    def collect(self, state: TrainState) -> tuple[TrainState, Trajectory]:
        """One rollout, with leaves `[T, B, ...]`: `obs` as the network saw it, rewards unscaled.

        Its `raw_obs` and `raw_next_obs` are as the task gave them. With `A` agents the leaves are
        `[T, B × A, ...]`, one environment's agents side by side.
        """
        state = self._checked(state)
        check_env_params(self._runner.env, state.env_params)
        return self._runner.collect(state)

    def update(self, state: TrainState, trajectory: Trajectory) -> tuple[TrainState, Metrics]:
        """Learns from what `collect` gave, once for each `collect`. The metrics are scalars."""
        state, runner = self._checked(state), self._runner

        def update(state: TrainState, trajectory: Trajectory) -> tuple[TrainState, Metrics]:
            state, metrics = runner.update(state, runner.updater.derive(state, trajectory))
            return state, name_agents(metrics)

        roles = [STATE, TRAJECTORY], (STATE, Role.WHOLE)
        program = self._placement.program("update", update, *roles)
        return program(state, _checked_steps(state, trajectory))

    def advantages(self, state: TrainState, trajectory: Trajectory) -> tuple[jax.Array, jax.Array]:
        """The advantages and the critic's targets that `update` would use, each `[T, B]`.

        They come from the scaled rewards, and are not yet standardised. The algorithm's
        `prepare` is called, and its changes to the state are dropped.
        """
        state, runner = self._checked(state), self._runner

        def estimate(state: TrainState, trajectory: Trajectory) -> Estimate:
            steps = runner.updater.derive(state, trajectory)
            _, batch, _ = runner.updater.estimate(state.key, state, steps, runner.scale_rewards)
            return Estimate(batch.advantage, batch.target)

        program = self._placement.program("advantages", estimate, [STATE, TRAJECTORY], Role.COLUMNS)
        return program(state, _checked_steps(state, trajectory))

    def evaluate(
        self,
        key: jax.Array,
        state: HasWeights,
        num_episodes: int = 100,
        *,
        greedy: bool = True,
        max_steps: int = 100_000,
        env_params: PyTree = None,
        opponent: HasWeights = None,
    ) -> Metrics:
        """Plays new episodes, each cut after `max_steps`, with `.params` and `.obs_stats`.

        Args:
            env_params: For `env.with_params`; by default the state's own.
            opponent: With several agents, `"random"` (uniform over legal actions) or another
                state. `state` then plays one agent, each in turn over the episodes, and the return
                is its own. The opponent plays all others, and always samples.

        Returns:
            `episode_return`, `episode_length`, `info/<name>`, `info_sum/<name>` and with several
            agents `agent_return/<i>`, each `[num_episodes]`. The return is NaN if an observation or
            a reward was not finite, and `info/<name>` if the last step did not report it.
        """
        key = as_key(key)
        check_int("num_episodes", num_episodes)
        match = self._match(state, greedy, max_steps, env_params, opponent)
        return self._runner.evaluate(key, match.replace(num_episodes=num_episodes))

    def record(
        self, key: jax.Array, state: HasWeights, max_steps: int = 1000, greedy: bool = True
    ) -> tuple[Trajectory, PyTree]:
        """Plays one episode, to be looked at. All leaves are `[max_steps, ...]`.

        Returns a trajectory of raw observations and the environment's actions, masked after the
        episode's end, and the environment's state before each step (`None` on the host).
        """
        key, match = as_key(key), self._match(state, greedy, max_steps)
        needed = max_steps * size_in_bytes(self._runner.example)
        memory.check_memory(needed, 1, f"max_steps={max_steps}", "lower it")
        return self._runner.record(key, match, max_steps)

    def act(
        self,
        key: jax.Array,
        state: HasWeights,
        obs: PyTree,
        carry: PyTree = None,
        *,
        greedy: bool = False,
    ) -> tuple[PyTree, PyTree]:
        """The action for one raw observation, and the next carry; `None` starts an episode.

        With `A` agents, all leaves start with `[A]`. A host environment's observation may be the
        simulator's own.
        """
        key, runner = as_key(key), self._runner
        agents, policy = runner.agents, runner.policy

        def act(key: jax.Array, weights: Weights, obs: PyTree, carry: PyTree) -> PyTree:
            first = repeat(policy.model.first_carry(), agents.count)
            if carry is not None and first is None:
                raise ValueError("carry is set, but the network is not recurrent")
            obs, rows = agents.to_rows(repeat((like_example(runner.example[1].obs, obs), carry), 1))
            _, *result = policy.act(
                weights, obs, first if carry is None else rows, picker(key, greedy)
            )
            return jax.tree.map(lambda x: x[0], agents.to_envs(tuple(result)))

        inputs = [Role.WHOLE, WEIGHTS, Role.WHOLE, Role.WHOLE]
        program = self._placement.program(("act", greedy), act, inputs, Role.WHOLE)
        return program(key, self._weights(state), runner.convert(obs), carry)

    def policy(self, state: HasWeights, *, critic: bool = True) -> tuple[AnyNetwork, PyTree]:
        """A network and its parameters that act on raw observations, without trainer or state.

        It is one agent's. Its distribution's `to_action` gives what the environment takes, within
        any `Box`. With `critic=False` its value is `None`, and it needs no `critic_only` entry.
        As for `act`, a host environment's observation may be the simulator's own.
        """
        check_choice("critic", critic, (False, True))
        policy, weights = self._runner.policy, self._weights(state)
        env, example = self._runner.env, self._runner.example_obs
        params = policy.model.as_given(weights.params, example)
        # Not the runner's `convert`, through which the policy would keep the simulators open.
        convert = env.convert if isinstance(env, HostEnv) else lambda obs: obs
        return policy.standalone(weights.replace(params=params), critic, example, convert)

    def _weights(self, state: HasWeights, argument: str = "state") -> Weights:
        """The parameters, and the statistics that they were trained under, by whichever trainer."""
        for name in ["params", "obs_stats"] if self._runner.setup.normalize_obs else ["params"]:
            if not hasattr(state, name):
                raise TypeError(f"{argument} must have .{name}, got a {type(state).__name__}")
        return Weights(params=state.params, obs_stats=getattr(state, "obs_stats", None))

    def _match(
        self,
        state: HasWeights,
        greedy: bool,
        max_steps: int,
        env_params: PyTree = None,
        opponent: HasWeights = None,
    ) -> Match:
        check_int("max_steps", max_steps)
        if env_params is None:
            env_params = getattr(state, "env_params", None)
        check_env_params(self._runner.env, env_params := as_env_params(env_params))
        if opponent is not None and self._runner.agents.count == 1:
            raise ValueError("opponent needs an environment with several agents, but env has one")
        if is_random := isinstance(opponent, str):
            check_choice("opponent, unless it is a state,", opponent, ["random"])
        return Match(
            weights=self._weights(state),
            env_params=at_iteration(env_params, getattr(state, "iteration", 0)),  # type: ignore[arg-type]
            max_steps=min(max_steps, 2**31 - 1),
            opponent=None if is_random or opponent is None else self._weights(opponent, "opponent"),
            against_random=is_random,
            greedy=greedy,
        )

    def _checked(self, state: TrainState) -> TrainState:
        """Refuses a state that a trainer with these options could not have made."""
        setup = self._runner.setup
        if not isinstance(state, TrainState):
            raise TypeError(
                "state must be what trainer.init gave, or the first of the pair that run gave, got "
                f"a {type(state).__name__}"
            )
        rows = state.actors.episode_step.shape
        if rows != (setup.num_envs * self._runner.agents.count,):
            raise ValueError(
                f"state holds {rows} environments × agents, but the trainer has "
                f"num_envs={setup.num_envs}"
            )
        for name, ours, theirs in [
            ("normalize_obs", self._has_obs_stats, state.obs_stats is not None),
            ("normalize_rewards", setup.normalize_rewards, state.reward_stats is not None),
            ("stagger", setup.stagger, state.actors.until_cut is not None),
        ]:
            if ours != theirs:
                raise ValueError(f"state was made with {name}={theirs}, but the trainer has {ours}")
        acting = (state.acting or weights_of(state)) if setup.overlap else None
        return self._runner.updater.widened(replace_unchecked(state, acting=acting))

    @functools.cached_property
    def _has_obs_stats(self) -> bool:
        # A lone array of integers has no statistics, whatever the option.
        setup, obs = self._runner.setup, self._runner.example_obs
        return setup.normalize_obs and jax.eval_shape(initial_obs_stats, obs) is not None


def _checked_steps(state: TrainState, trajectory: Trajectory) -> Trajectory:
    steps = checked(trajectory, state.algorithm.vtrace)
    # Normalised observations must not pass for raw ones.
    is_unknown = steps._raw is None and jax.tree.leaves(state.obs_stats)
    return steps.replace(_raw=()) if is_unknown else steps
