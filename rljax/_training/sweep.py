"""Many runs, over settings and seeds, in one compiled program."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from rljax._acting.episodes import is_episodic
from rljax._acting.task import check_env_params
from rljax._algorithms.algorithm import Algorithm, Metrics, adapted_fields
from rljax._core.checks import as_key, check_choice, check_int, is_traced
from rljax._core.records import PyTree, Record, static
from rljax._core.trees import repeat, size_in_bytes
from rljax._learning.mesh import outside_set_mesh
from rljax._learning.placement import entry
from rljax._training import memory
from rljax._training.layout import RunLayout
from rljax._training.pure import MAX_BLOCK, PureRunner
from rljax._training.ranking import is_fair, late_means, rank
from rljax._training.settings import stack_algorithms, stack_env_params, varied
from rljax._training.state import TrainState, as_env_params
from rljax._training.trainer import Trainer

# The rows of metrics, over all runs, that one call of the program has room for.
MAX_ROWS = 2**16


class SweepResult(Record):
    """What `sweep` gives. One of its runs is called a member.

    Attributes:
        states: Every member's `TrainState`. The leaves start with the axes `[settings, seeds]`.
        metrics: Each one is `[settings, seeds, iterations]`.
    """

    states: TrainState
    metrics: Metrics
    _trainer: Any = static(None)
    _chunk_size: int | None = static(None)
    _mesh: Mesh | None = static(None)
    # Where each setting started, in the fields that training adapts and so overwrites.
    _starts: tuple[tuple[str, tuple[Any, ...]], ...] = static(())

    def replace(self, **changes: Any) -> Self:
        """A copy with other `states` or `metrics`."""
        # Other states may be in another order.
        return super().replace(**{"_starts": ()} | changes if "states" in changes else changes)

    @outside_set_mesh()
    def member(self, setting: int, seed: int) -> TrainState:
        """The state of one run, to evaluate, save or train on with the sweep's trainer.

        On a mesh of several hosts, every process must ask for it.
        """
        for name, index, size in zip(
            ("setting", "seed"), (setting, seed), self._shape, strict=True
        ):
            if not is_traced(index) and not -size <= index < size:
                raise IndexError(f"{name} {index} is out of range for a sweep of {size} {name}s")
        return self._layout().fetch(_member(self.states, setting, seed))

    @outside_set_mesh()
    def run(
        self,
        num_iterations: int,
        algorithms: Sequence[Algorithm] | None = None,
        *,
        append: bool = False,
    ) -> Self:
        """Trains every run on, with a new algorithm a setting if given.

        The result has only the new metrics. With `append` they follow this result's, so that a
        sweep that is run in chunks can be plotted and ranked whole.
        """
        check_int("num_iterations", num_iterations, 0)
        check_choice("append", append, (False, True))
        states, starts, (num_settings, num_seeds) = self.states, self._starts, self._shape
        if algorithms is not None:
            stacked = stack_algorithms(algorithms, num_seeds)
            states, starts = states.replace(algorithm=stacked), _adapted_starts(stacked)
            if len(algorithms) != num_settings:
                raise ValueError(
                    f"algorithms has {len(algorithms)} settings, but the sweep has {num_settings}"
                )
        runner, layout = self._trainer._runner, self._layout()
        _check_memory(runner, layout, states.algorithm, num_iterations)

        def program(name: Any, function: Any) -> Any:
            build = partial(layout.compile, function, layout.chunk_size)
            return runner.placement.cached((name, layout), build)

        capacity = max(1, min(MAX_BLOCK, MAX_ROWS // layout.num_runs))
        states, metrics = runner.repeat(program, capacity, states, num_iterations)
        metrics = layout.fetch(metrics)
        metrics = _joined(self.metrics, metrics) if append else metrics
        return self.replace(states=states, metrics=metrics, _starts=starts)

    @outside_set_mesh()
    def evaluate(self, key: jax.Array, num_episodes: int = 100, **options: Any) -> Metrics:
        """`Trainer.evaluate` of every member, with the same `key` and `options`.

        Each entry is `[settings, seeds, num_episodes]`.
        """
        keys = repeat(repeat(as_key(key), self._shape[1]), self._shape[0])
        return self._play(keys, num_episodes, **options)

    @outside_set_mesh()
    def scores(
        self, metric: str = "episode_return", *, last: float = 0.1, max_steps: int = 100_000
    ) -> np.ndarray:
        """Host-only: each member's score, `[settings, seeds]`, which is what `ranking` ranks.

        It is the mean of `metric` over the `last` part of the iterations; for an episode metric,
        over the episodes that ended in it. If that part is too short to see long and short
        episodes fairly, the member is played instead, as by `trainer.evaluate(member.key, member,
        greedy=False, max_steps=max_steps)`. With no measurement the score is NaN.
        """
        check_int("max_steps", max_steps)
        metrics = jax.device_get(self.metrics)
        scores = late_means(metrics, metric, last)
        num_envs = self._trainer._runner.setup.num_envs
        if not is_episodic(metric) or (fair := is_fair(metrics, last, num_envs)).all():
            return scores
        played = jax.device_get(self._play(self.states.key, 100, greedy=False, max_steps=max_steps))
        # As in training, an episode that the simulator broke is left out.
        played["num_episodes"] = np.isfinite(played["episode_return"])
        return np.where(fair, scores, late_means(played, metric, 1))

    def ranking(
        self, metric: str = "episode_return", *, last: float = 0.1, lowest_first: bool = False
    ) -> list[dict[str, Any]]:
        """Host-only: the settings, highest first, by the interquartile mean of their `scores`.

        Each row has the setting's `index`, its `iqm`, `low` and `high`, a 95% interval that is NaN
        with fewer than three seeds, and as `setting` all that differs between settings,
        `env_params` too. A score that is not finite counts as the worst; where that decides a
        figure, it is NaN. With `lowest_first`, as for a loss, the lowest is the best.
        """
        check_choice("lowest_first", lowest_first, (False, True))
        rows = rank(self.scores(metric, last=last), lowest_first)
        algorithm, env_params = self._layout().fetch(
            (self.states.algorithm, self.states.env_params)
        )
        columns = varied(algorithm, env_params)
        kept = {name: x for name, x in columns.items() if name not in adapted_fields(algorithm)}
        columns = {name: list(x) for name, x in self._starts} | kept
        return [row | {"setting": {k: x[row["index"]] for k, x in columns.items()}} for row in rows]

    @property
    def _shape(self) -> Any:
        return self.states.iteration.shape

    def _layout(self) -> RunLayout:
        working = self._trainer._runner.footprint.working(self.states.algorithm)
        return RunLayout(self._shape, self._chunk_size, working, self._mesh)

    def _play(self, keys: jax.Array, num_episodes: int, **options: Any) -> Metrics:
        trainer, runner, layout = self._trainer, self._trainer._runner, self._layout()
        # A chunk plays until its longest episode ends, which a CPU gains nothing by.
        size = 1 if layout.on_cpu else layout.chunk_size
        check_int("num_episodes", num_episodes)
        each = size * len(layout.local_devices) * size_in_bytes(runner.example)
        needed = num_episodes * (each + layout.num_runs * runner.footprint.metrics)
        request = f"num_episodes={num_episodes} for each of {layout.num_runs} runs"
        memory.check_memory(needed, len(layout.local_devices), request, "evaluate in parts")

        arrays = {"env_params": as_env_params(options.pop("env_params", None))}
        check_env_params(runner.env, arrays["env_params"])
        if not isinstance(options.get("opponent"), str | None):
            arrays["opponent"] = trainer._weights(options.pop("opponent"), "opponent")

        def play(run: tuple[jax.Array, TrainState], arrays: dict[str, PyTree]) -> Metrics:
            return trainer.evaluate(*run, num_episodes, **options, **arrays)

        name = "evaluate", layout, num_episodes, *((k, x, type(x)) for k, x in options.items())
        program = runner.placement.cached(name, partial(layout.compile, play, size))
        return layout.fetch(program((keys, self.states), arrays))


@outside_set_mesh()
def sweep(
    key: jax.Array,
    trainer: Trainer,
    algorithms: Algorithm | Sequence[Algorithm],
    *,
    num_seeds: int,
    num_iterations: int,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    env_params: Sequence[PyTree] | None = None,
) -> SweepResult:
    """`rljax.sweep`, without a folder."""
    key = as_key(key)
    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer must be an rljax.Trainer, got {type(trainer).__name__}")
    check_int("num_seeds", num_seeds)
    check_int("num_iterations", num_iterations, 0)
    if not isinstance(runner := trainer._runner, PureRunner):
        raise ValueError("sweep needs a pure JAX environment, but the trainer's runs on the host")
    if runner.placement.mesh is not None:
        raise ValueError(
            "sweep spreads its runs over the devices itself: give it a trainer without a mesh, "
            "and give the mesh to sweep"
        )
    if isinstance(algorithms, Algorithm):
        algorithms = [algorithms] * (len(env_params) if isinstance(env_params, Sequence) else 1)
    stacked = stack_algorithms(algorithms, num_seeds)
    shape = len(algorithms), num_seeds
    layout = RunLayout(shape, chunk_size, runner.footprint.working(stacked), mesh)
    _check_memory(runner, layout, stacked, num_iterations)
    runner.check_run(stacked)
    stacked_params = stack_env_params(env_params, shape)
    for setting in env_params or ():
        check_env_params(runner.env, as_env_params(setting))
    if layout.chunk_size > 1 and "rbg" in str(key.dtype):
        warnings.warn(
            "rbg keys draw other numbers under vmap, so a member will not equal its lone run; "
            "use JAX's default keys, or chunk_size=1",
            stacklevel=2,
        )

    # One at a time on a CPU: a user's orthogonal initialiser can deadlock LAPACK under vmap.
    size = 1 if layout.on_cpu else layout.chunk_size
    build = partial(layout.compile, lambda run: runner.init(*run), size)
    init = runner.placement.cached(("init", layout), build)
    states = init((_seeds(key, shape), stacked, stacked_params))
    kept: dict[str, Any] = dict(_trainer=trainer, _chunk_size=chunk_size, _mesh=mesh)
    result = SweepResult(states=states, metrics={}, _starts=_adapted_starts(stacked), **kept)
    return result.run(num_iterations)


def _adapted_starts(stacked: Algorithm) -> tuple[tuple[str, tuple[Any, ...]], ...]:
    columns = varied(stacked, None) if (adapted := adapted_fields(stacked)) else {}
    return tuple((name, tuple(x)) for name, x in columns.items() if name in adapted)


def _joined(old: Metrics, new: Metrics) -> Metrics:
    if differ := sorted(old.keys() ^ new.keys()):
        raise ValueError(f"append needs the same metrics, but the algorithms differ in {differ}")
    # With JAX, each new length would compile.
    xp: Any = jnp if is_traced((old, new)) else np
    return {name: xp.concatenate([old[name], x], -1) for name, x in new.items()}


@jax.jit
def _member(states: TrainState, setting: jax.Array, seed: jax.Array) -> TrainState:
    return jax.tree.map(lambda x: entry(x, setting, seed), states)


@partial(jax.jit, static_argnums=1)
def _seeds(key: jax.Array, shape: tuple[int, int]) -> jax.Array:
    return repeat(jax.random.split(key, shape[1]), shape[0])


def _check_memory(
    runner: PureRunner, layout: RunLayout, algorithm: Algorithm, num_iterations: int
) -> None:
    local, footprint = len(layout.local_devices), runner.footprint
    each = 2 * footprint.state + num_iterations * footprint.metrics
    needed = layout.num_runs * each * local / len(layout.devices)
    needed += local * layout.chunk_size * (layout.working_bytes + footprint.shuffle(algorithm))
    remedy = "lower chunk_size, the number of runs, the batch or num_epochs"
    memory.check_memory(needed, local, f"a sweep of {layout.num_runs} runs", remedy)
