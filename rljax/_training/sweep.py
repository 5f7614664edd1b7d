"""Many runs, over settings and seeds, in one compiled program."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from rljax._acting.host import HostRunner
from rljax._algorithms.algorithm import Algorithm, Metrics, with_arrays
from rljax._algorithms.schedules import is_schedule
from rljax._core.checks import check_int, is_traced
from rljax._core.records import PyTree, Record, static
from rljax._core.trees import repeat
from rljax._training import memory
from rljax._training.loop import capacity_for, first_rows, repeat_iteration
from rljax._training.ranking import rank
from rljax._training.spread import Spread
from rljax._training.state import TrainState
from rljax._training.trainer import Trainer

_ONE_SWEEP_EACH = "it changes the compiled program, so run one sweep for each value"


def grid(algorithm: Algorithm, /, **values: Sequence[Any]) -> list[Algorithm]:
    """Every combination of the given values of traced fields; the last field varies fastest.

    Example:
        >>> import rljax
        >>> settings = rljax.grid(rljax.PPO(), gamma=[0.9, 0.99], clip_epsilon=[0.1, 0.2])
        >>> [(ppo.gamma, ppo.clip_epsilon) for ppo in settings]
        [(0.9, 0.1), (0.9, 0.2), (0.99, 0.1), (0.99, 0.2)]
    """
    with_arrays(algorithm)
    for name, options in values.items():
        if name in algorithm._static:
            raise ValueError(f"{name} is a static field: {_ONE_SWEEP_EACH}")
        if name not in algorithm._traced:
            raise ValueError(
                f"{type(algorithm).__name__} has no field {name}; "
                f"its traced fields are {', '.join(algorithm._traced)}"
            )
        if np.ndim(options) == 0 or len(options) == 0:
            raise ValueError(f"{name} must be a list of one value or more, got {options!r}")
    settings = [
        algorithm.replace(**dict(zip(values, combination, strict=True)))
        for combination in itertools.product(*values.values())
    ]
    _check_alike(settings)
    return settings


class SweepResult(Record):
    """The leaves of `states` and of `metrics` start with the axes `[settings, seeds]`."""

    states: TrainState
    metrics: Metrics
    _trainer: Any = static(None)
    _chunk_size: int | None = static(None)

    def member(self, setting: int, seed: int) -> TrainState:
        """The state of one run, to evaluate, save or train on with the sweep's trainer."""
        sizes = self.states.iteration.shape
        for name, index, size in zip(("setting", "seed"), (setting, seed), sizes, strict=True):
            if not is_traced(index) and not -size <= index < size:
                raise IndexError(f"{name} {index} is out of range for a sweep of {size} {name}s")
        return _member(self.states, setting, seed)

    def run(self, num_iterations: int, algorithms: Sequence[Algorithm] | None = None) -> Self:
        """Trains every run on, with a new algorithm a setting if given. Has only new metrics."""
        check_int("num_iterations", num_iterations, 0)
        trainer, states, shape = self._trainer, self.states, self.states.iteration.shape
        if algorithms is not None:
            states = states.replace(algorithm=_stack(algorithms, shape[1]))
            if len(algorithms) != shape[0]:
                raise ValueError(
                    f"algorithms has {len(algorithms)} settings, but the sweep has {shape[0]}"
                )
        spread = Spread(shape, self._chunk_size, trainer._memory[1])
        capacity = capacity_for(num_iterations)
        _check_memory(trainer, spread, capacity)
        loop = partial(repeat_iteration, trainer._iterate, capacity)
        program = _program(
            trainer, ("sweep", capacity, spread), partial(spread.compile, loop, spread.chunk_size)
        )
        states, metrics = program(states, np.int32(num_iterations))
        return self.replace(states=states, metrics=first_rows(metrics, num_iterations))

    def ranking(self, metric: str = "episode_return", *, last: float = 0.1) -> list[dict[str, Any]]:
        """Host-only: the settings, highest first, by the interquartile mean over seeds.

        A run's score is the mean of `metric` over the `last` part of the iterations; for an
        episode metric, over the episodes that ended in it. Each row has the setting's `index`, its
        `iqm`, and `low` and `high`, a 95% bootstrap interval. A run that finished no episode, or
        whose score is not finite, counts as the worst; where that decides a figure, it is NaN.
        """
        return rank(jax.device_get(self.metrics), metric, last)


def sweep(
    key: jax.Array,
    trainer: Trainer,
    algorithms: Sequence[Algorithm],
    *,
    num_seeds: int,
    num_iterations: int,
    chunk_size: int | None = None,
) -> SweepResult:
    """Trains each algorithm from each of `num_seeds` seeds, spread over all local devices.

    Run `(i, j)` is the one that `trainer` makes of `algorithms[i]` from
    `jax.random.split(key, num_seeds)[j]`. Another sweep of the same shape compiles nothing.

    Args:
        key: The source of the seeds, which all settings share.
        trainer: One for a pure JAX environment, without a mesh.
        algorithms: Settings that differ only in the values of traced fields; see `grid`.
        num_seeds: Runs for each setting.
        num_iterations: Iterations for each run.
        chunk_size: The runs that a device works on at once, which bounds its memory. By default
            all of them on an accelerator; on a CPU eight small runs, or one large one.

    Returns:
        A result with `.metrics` (each `[settings, seeds, iterations]`), `.states`,
        `.member(i, j)`, `.ranking()` and `.run(num_iterations, algorithms=None)`.

    Example:
        >>> import jax, rljax
        >>> env = rljax.envs.make("CartPole-v1")
        >>> trainer = rljax.Trainer(env, rljax.mlp(env.action_space), rollout_length=8)
        >>> settings = rljax.grid(rljax.VPG(), learning_rate=[1e-3, 1e-2])
        >>> key = jax.random.key(0)
        >>> result = rljax.sweep(key, trainer, settings, num_seeds=3, num_iterations=5)
        >>> result.metrics["episode_return"].shape
        (2, 3, 5)
    """
    check_int("num_seeds", num_seeds)
    check_int("num_iterations", num_iterations, 0)
    if isinstance(trainer._runner, HostRunner):
        raise ValueError("sweep needs a pure JAX environment, but the trainer's runs on the host")
    if trainer._layout.mesh is not None:
        raise ValueError(
            "sweep spreads its runs over the devices itself: give it a trainer without a mesh"
        )
    settings = _stack(algorithms, num_seeds)
    spread = Spread((len(algorithms), num_seeds), chunk_size, trainer._memory[1])
    _check_memory(trainer, spread, capacity_for(num_iterations))

    def init(setting: PyTree) -> TrainState:
        return trainer._init(*setting)

    # One at a time on a CPU: a user's orthogonal initialiser can deadlock LAPACK under vmap.
    size = 1 if jax.default_backend() == "cpu" else spread.chunk_size
    program = _program(trainer, ("sweep init", spread), partial(spread.compile, init, size))
    states = program((_seeds(key, spread.shape), settings))
    result = SweepResult(states=states, metrics={}, _trainer=trainer, _chunk_size=chunk_size)
    return result.run(num_iterations)


def _program(trainer: Trainer, name: Any, build: Callable[[], Any]) -> Any:
    if name not in trainer._programs:
        trainer._programs[name] = build()
    return trainer._programs[name]


@jax.jit
def _member(states: TrainState, setting: Any, seed: Any) -> TrainState:
    return jax.tree.map(lambda x: x[setting, seed], states)


@partial(jax.jit, static_argnums=1)
def _seeds(key: jax.Array, shape: tuple[int, int]) -> jax.Array:
    return repeat(jax.random.split(key, shape[1]), shape[0])


def _stack(algorithms: Sequence[Algorithm], num_seeds: int) -> Algorithm:
    """One algorithm with leaves `[settings, seeds, ...]`."""
    if not isinstance(algorithms, Sequence) or not algorithms:
        raise ValueError(
            f"algorithms must be a list of one or more, as from rljax.grid, got {algorithms!r}"
        )
    settings = [with_arrays(algorithm) for algorithm in algorithms]
    _check_alike(settings)
    xp: Any = jnp if is_traced(settings) else np

    def stack(*values: Any) -> Any:
        return xp.broadcast_to(
            xp.stack(values)[:, None], (len(values), num_seeds, *values[0].shape)
        )

    return jax.tree.map(stack, *settings)


def _check_alike(settings: Sequence[Algorithm]) -> None:
    def kind(value: Any) -> str:
        return "None" if value is None else "a schedule" if is_schedule(value) else "a number"

    first = settings[0]
    for other in settings[1:]:
        if type(other) is not type(first):
            names = f"{type(first).__name__} and {type(other).__name__}"
            raise ValueError(f"algorithms mixes {names}; run one sweep for each")
        for name in first._static:
            if getattr(first, name) != getattr(other, name):
                raise ValueError(f"{name} is a static field, and differs: {_ONE_SWEEP_EACH}")
        for name in first._traced:
            a, b = kind(getattr(first, name)), kind(getattr(other, name))
            if a != b:
                raise ValueError(
                    f"{name} is {a} in one setting and {b} in another, which compile differently; "
                    "write a constant as anneal(x, x, 1), or run one sweep for each kind"
                )


def _check_memory(trainer: Trainer, spread: Spread, capacity: int) -> None:
    state, working = trainer._memory
    runs, devices = spread.shape[0] * spread.shape[1], spread.num_devices
    needed = (
        runs * (2 * state + capacity * memory.METRICS_BYTES) + devices * spread.chunk_size * working
    )
    remedy = "lower chunk_size, the number of runs or the batch"
    memory.check_memory(needed, devices, f"a sweep of {runs} runs", remedy)
