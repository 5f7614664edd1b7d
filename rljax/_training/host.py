"""Training on a host environment: Python takes the rollout, and a program does the rest."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax._acting.episodes import LARGE_STEP_BYTES, Actors, Position, Rollout
from rljax._acting.host import Simulation, stack_by_name
from rljax._acting.play import Match
from rljax._acting.policy import Weights
from rljax._algorithms.algorithm import Metrics
from rljax._algorithms.trajectory import Trajectory
from rljax._core.checks import is_traced
from rljax._core.jaxprs import is_read
from rljax._core.processes import together
from rljax._core.records import PyTree
from rljax._core.trees import repeat, size_in_bytes
from rljax._learning.compiler import is_compiling
from rljax._learning.mesh import outside_set_mesh
from rljax._learning.placement import TRAJECTORY, Program, Role
from rljax._learning.update import Updater
from rljax._training.iteration import ROLLOUT, STATE, WEIGHTS, Runner, Setup
from rljax._training.state import TrainState, weights_of
from rljax.envs._protocol import HostEnv, TimeStep


class HostRunner(Runner):
    """On a mesh, each process steps its own share of the environments."""

    def __init__(self, env: HostEnv, setup: Setup, updater: Updater) -> None:
        super().__init__(env, setup, updater)
        self.placement.check_simulator()
        if setup.overlap and self.placement.splits_params:
            raise ValueError(
                "overlap acts with a whole copy of the parameters on one device, so it cannot go "
                "with param_specs"
            )
        self._simulation = Simulation(env, self.policy)
        self._reads_next_obs: dict[Any, bool] = {}

    @outside_set_mesh()
    def run(self, state: TrainState, num_iterations: int) -> tuple[TrainState, Metrics]:
        # To compile a run of 0 iterations, take one and drop it. The next starts new episodes.
        after, rows, count = self._ready(state), [], max(num_iterations, 1)
        keep_next_obs = self._needs_next_obs(after)
        key, rollout = self._act(*self._start(after), keep_next_obs)
        # The simulator stays on the caller's thread, so its errors and Ctrl-C arrive at once. An
        # overlapped update needs a thread of its own: what one thread dispatches runs in order.
        with ThreadPoolExecutor(1, "rljax-update") as pool:
            learn = _with_current_settings(self._learn)
            for _ in range(count - 1):
                if self.setup.overlap:
                    # Fetched first, or the copy would queue behind the update.
                    weights = jax.block_until_ready(self._for_acting(WEIGHTS, weights_of(after)))
                    update = pool.submit(learn, after, rollout)
                    key, rollout = self._act(key, rollout.end, weights, keep_next_obs, update)
                    after, metrics = update.result()
                else:
                    after, metrics = self._learn(after, rollout)
                    key, rollout = self._act(*self._start(after), keep_next_obs)
                rows.append(metrics)
        after, metrics = self._learn(after, rollout)
        metrics = {name: x[:num_iterations] for name, x in stack_by_name([*rows, metrics]).items()}
        return after if num_iterations else state, jax.device_put(metrics)

    @outside_set_mesh()
    def no_metrics(self, state: TrainState) -> Metrics:
        shapes = jax.eval_shape(self._iterate_blank, state.actors.obs, self._ready(state))[1]
        return {name: jnp.zeros(0, x.dtype) for name, x in shapes.items()}

    @outside_set_mesh()
    def collect(self, state: TrainState) -> tuple[TrainState, Trajectory]:
        state = self._ready(state)
        _, rollout = self._act(*self._start(state), keep_next_obs=True)
        program = self.placement.program(
            "observe", self.observe, [STATE, ROLLOUT], (STATE, TRAJECTORY)
        )
        return program(state, self._joined(state, rollout))

    @outside_set_mesh()
    def evaluate(self, key: jax.Array, match: Match) -> Metrics:
        return self._simulation.evaluate(*self._for_playing(key, match))

    @outside_set_mesh()
    def record(self, key: jax.Array, match: Match, max_steps: int) -> tuple[Trajectory, None]:
        return self._simulation.record(*self._for_playing(key, match), max_steps), None

    def reset(self, key: jax.Array, env_params: PyTree) -> tuple[PyTree, PyTree]:
        """A placeholder: the first rollout resets the simulator."""
        return None, self.env.example.obs

    def samples(self, actors: Actors) -> PyTree:
        return jax.tree.map(jnp.asarray, self.env.samples)

    def convert(self, obs: PyTree) -> PyTree:
        return self.env.convert(obs)

    @functools.cached_property
    def example(self) -> tuple[PyTree, TimeStep]:
        return None, jax.eval_shape(lambda x: x, self.env.example)

    def _ready(self, state: TrainState) -> TrainState:
        _refuse_tracers(state)
        # Before the first update nothing is older than the weights, which may have been loaded.
        is_new = self.setup.overlap and state.iteration == 0
        return state.replace(acting=weights_of(state)) if is_new else state

    def _start(self, state: TrainState) -> tuple[jax.Array, Position, Weights]:
        weights = state.acting or weights_of(state)
        key, weights = self._for_acting((Role.WHOLE, WEIGHTS), (state.key, weights))
        return key, self.placement.to_process(state.actors.position), weights

    def _act(
        self, key: jax.Array, start: Position, weights: Weights, keep_next_obs: bool, *busy: Future
    ) -> tuple[jax.Array, Rollout]:
        """The key that the next state will have, and this process's rollout."""
        next_key, keys = _rollout_keys(key, self.placement.process, self.placement.num_copies)
        length, rollouts = self.setup.rollout_length, []

        def act() -> list[str]:
            try:
                rollouts.append(
                    self._simulation.rollout(keys, weights, start, length, keep_next_obs)
                )
            finally:
                # The processes cannot talk while an update is using their connection.
                wait(busy)
            return list(rollouts[0].steps.info or ())

        # All must know of one's error, and of its `info` names, or they would run other programs.
        names = [act()] if self.placement.process is None else together(act)
        return next_key, _with_info(rollouts[0], set().union(*names))

    def _learn(self, state: TrainState, rollout: Rollout) -> tuple[TrainState, Metrics]:
        state, metrics = self._iterate(state, self._joined(state, rollout))
        return state, jax.device_get(metrics)

    @property
    def _iterate(self) -> Program:
        def iterate(state: TrainState, rollout: Rollout) -> tuple[TrainState, Metrics]:
            if (steps := rollout.steps).next_obs is None:
                # No one reads its numbers, but someone may read its shape.
                blank = jax.tree.map(jnp.zeros_like, steps.obs)
                rollout = rollout.replace(steps=steps.replace(next_obs=blank))
            return self.iterate(state, rollout)

        return self.placement.program("iterate", iterate, [STATE, ROLLOUT], (STATE, Role.WHOLE))

    def _joined(self, state: TrainState, rollout: Rollout) -> Rollout:
        """All processes' rollout, with every `info` name that the state knows."""
        rollout = _with_info(rollout, set(state.actors.info_sum or ()))
        self._simulation.info_names.update(rollout.steps.info or ())
        return self.placement.from_process(ROLLOUT, rollout)

    def _needs_next_obs(self, state: TrainState) -> bool:
        """Large observations are stored once, unless a trace shows that successors are read."""
        if size_in_bytes(self.example_obs) <= LARGE_STEP_BYTES:
            return True
        if (kind := jax.tree.structure(state)) not in self._reads_next_obs:
            flags, _ = is_read(self._iterate_blank, state.actors.obs, state)
            self._reads_next_obs[kind] = any(jax.tree.leaves(flags))
        return self._reads_next_obs[kind]

    def _iterate_blank(self, next_obs: PyTree, state: TrainState) -> tuple[TrainState, Metrics]:
        """An iteration to trace, without the simulator."""
        start, zeros = state.actors.position, jnp.zeros_like(state.actors.episode_return)
        sample = self.policy.outputs(weights_of(state), start.obs, start.carry)[0].distribution
        row = Trajectory(
            obs=start.obs,
            action=sample.mode(),
            reward=zeros,
            terminated=zeros > 0,
            truncated=zeros > 0,
            mask=zeros == 0,
            _lost=zeros > 0,
            next_obs=next_obs,
            info=state.actors.info_sum,
        )
        steps = repeat(row, self.setup.rollout_length).replace(initial_carry=start.carry)
        return self._iterate(state, Rollout(steps=steps, end=start, end_value=steps.reward))

    def _for_playing(self, key: jax.Array, match: Match) -> tuple[jax.Array, Match]:
        _refuse_tracers((key, match))
        key, weights = self.placement.for_acting((Role.WHOLE, WEIGHTS), (key, match.weights))
        return key, match.replace(weights=weights)

    def _for_acting(self, roles: PyTree, tree: PyTree) -> PyTree:
        """A key or weights, on the device that takes rollouts."""
        tree = self.placement.for_acting(roles, tree)
        return jax.device_put(tree, self._idle_device) if self.setup.overlap else tree

    @functools.cached_property
    def _idle_device(self) -> jax.Device:
        """One that the update leaves idle, or else the CPU: a GPU does one thing at a time."""
        mesh = self.placement.mesh
        busy = jax.local_devices()[:1] if mesh is None else mesh.local_devices
        idle = [device for device in jax.local_devices() if device not in busy]
        try:
            return (idle or jax.local_devices(backend="cpu"))[0]
        except RuntimeError:
            # JAX_PLATFORMS leaves the CPU out. The simulator still runs during the update.
            return busy[0]


def _with_current_settings(function: Callable[..., Any]) -> Callable[..., Any]:
    """Settings such as `with jax.default_matmul_precision(...)` hold for one thread alone."""
    settings = [(x, x.value) for x in vars(jax).values() if isinstance(x, type(jax.enable_x64))]

    def call(*args: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for setting, value in settings:
                if setting.value != value:
                    stack.enter_context(setting(value))
            return function(*args)

    return call


@functools.partial(jax.jit, static_argnums=(1, 2))
def _rollout_keys(key: jax.Array, process: int | None, num_copies: int) -> PyTree:
    """The next key as `Runner` draws it, and this process's keys for `Simulation.rollout`."""
    next_key, own = jax.random.split(key, 1 + 2 * num_copies)[:2]
    keys = key, next_key, own
    if process is not None:
        keys = tuple(jax.random.fold_in(key, process) for key in keys)  # type: ignore[assignment]
    return next_key, keys


def _with_info(rollout: Rollout, names: set[str]) -> Rollout:
    """NaN stands for the `names` that the simulator did not report."""
    steps = rollout.steps
    info = dict.fromkeys(names, np.full_like(steps.reward, np.nan)) | (steps.info or {})
    return rollout.replace(steps=steps.replace(info=info or None))


def _refuse_tracers(tree: PyTree) -> None:
    if is_traced(tree) or is_compiling():
        raise TypeError(
            "a host environment (Gymnasium, EnvPool) runs outside JAX, so its trainer cannot be "
            "called under jit or vmap"
        )
