"""`rljax.train` and `rljax.sweep`: the command's loop, for a trainer of your own."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from rljax._algorithms.algorithm import Algorithm
from rljax._core.checks import as_key, check_int, is_traced
from rljax._core.processes import lead, together
from rljax._core.records import PyTree
from rljax._learning.compiler import is_compiling
from rljax._learning.mesh import outside_set_mesh
from rljax._runs import folders, homes, identity, schema
from rljax._runs.evaluator import Evaluator
from rljax._runs.pacing import Stop, interruption, say, status
from rljax._runs.run import Run
from rljax._runs.schema import Settings
from rljax._runs.sweep import OWN_COLUMNS, Sweep, check_metrics_fit
from rljax._runs.tables import Columns
from rljax._storage import files
from rljax._storage.checkpoint import load
from rljax._storage.files import PathLike
from rljax._training import sweep as sweeps
from rljax._training.settings import varied
from rljax._training.state import TrainState
from rljax._training.sweep import SweepResult
from rljax._training.trainer import Trainer


def train(
    trainer: Trainer,
    state: TrainState,
    num_iterations: int,
    *,
    folder: PathLike | None = None,
    eval_every: int | None = None,
    eval_episodes: int | None = 100,
    max_steps: int = 100_000,
    opponent: Any = None,
    callback: Callable[[TrainState, Columns], bool | None] | None = None,
    tensorboard: bool = False,
    checkpoint_seconds: float = 30,
) -> tuple[TrainState, Columns]:
    """Host-only: `trainer.run(state, num_iterations)`, with a progress bar and a run folder.

    If the folder holds this run, the call goes on from its last save, so a job that was stopped
    just runs its script again. Another run is refused. Ctrl-C and SIGTERM save, and then go on as
    `KeyboardInterrupt` and `SystemExit(143)`. On several hosts, every process makes this call.

    Args:
        trainer: Any `Trainer`.
        state: The run's first state.
        num_iterations: The run's total. A larger one trains a finished run further.
        folder: A path or a URL for the metrics, the checkpoint, the evaluations and a picture.
            Of the arguments below, only `callback` works without one.
        eval_every: Evaluate at each multiple of this many environment steps, and keep the best
            state. The final state is always evaluated.
        eval_episodes: The episodes of each evaluation; `None` turns evaluation off.
        max_steps, opponent: As in `Trainer.evaluate`.
        callback: `callback(state, metrics)` gets each chunk of about half a second. If it returns
            `True`, the run is saved and returned. Its exception is raised after a save.
        tensorboard: Also log to `folder/tensorboard`. It needs tensorboardX.
        checkpoint_seconds: The time between saves.

    Returns:
        The last state, and the whole run's metrics as NumPy arrays `[iterations]`, with `steps`,
        the running total of environment steps.

    Example:
        >>> import jax, rljax, tempfile
        >>> env = rljax.envs.make("CartPole-v1")
        >>> trainer = rljax.Trainer(env, rljax.mlp(env.action_space), num_envs=4, rollout_length=8)
        >>> first = trainer.init(jax.random.key(0), rljax.PPO())
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     state, metrics = rljax.train(trainer, first, 2, folder=folder)
        ...     state, metrics = rljax.train(trainer, first, 3, folder=folder)
        >>> metrics["steps"].tolist()
        [32, 64, 96]
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer must be an rljax.Trainer, got {type(trainer).__name__}")
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback must be a function of (state, metrics), got {callback!r}")
    _check_call("train", state, num_iterations, folder)
    state = trainer._checked(state)
    trainer._match(state, True, 1, opponent=opponent)
    name = opponent if isinstance(opponent, str | None) else "another state"
    values = eval_every, eval_episodes, max_steps, name, tensorboard, checkpoint_seconds
    settings = _loop_settings(dict(zip(schema.OF_LOOP, values, strict=True)), folder)
    settings["steps"] = num_iterations * trainer.num_envs * trainer.rollout_length
    chunks: list[Columns] = []

    def after_chunk(rows: Columns) -> bool:
        chunks.append(rows)
        metrics = {name: x for name, x in rows.items() if name != "iteration"}
        answer = callback and callback(run.state, metrics)
        # A logger's own result is no answer.
        return getattr(answer, "dtype", type(answer)) == np.dtype(bool) and bool(answer)

    with _stoppable() as stop:
        start, first = time.perf_counter(), int(state.iteration)
        with status("compiling"):
            run = Run(Evaluator(trainer, settings, opponent), state, first)
        run.compile_seconds = time.perf_counter() - start
        if folder is None:
            run.finish(stop, after_chunk)
        else:
            parts = state.algorithm, state.env_params
            ours = identity.description(trainer, state, *parts, key=state.key, iteration=first)
            _finish_in(folder, "rljax.train", ours, run, state, stop, after_chunk)
    return run.state, _joined(run.no_rows, [run.history, *chunks])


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
    folder: PathLike | None = None,
) -> SweepResult:
    """Trains each algorithm from each of `num_seeds` seeds, spread over devices.

    Run `(i, j)` is the one that `trainer` makes of `algorithms[i]` from
    `jax.random.split(key, num_seeds)[j]`. Another sweep of the same shape compiles nothing.

    Args:
        key: The source of the seeds, which all settings share.
        trainer: One for a pure JAX environment, without a mesh.
        algorithms: Settings that differ only in the values of traced fields; see `grid`. A lone
            algorithm serves for one setting, or for each of `env_params`.
        num_seeds: Runs for each setting.
        num_iterations: Iterations for each run.
        chunk_size: The runs that a device works on at once, which bounds its memory. By default
            all of them on an accelerator; on a CPU eight small runs, or one large one.
        mesh: Deal the runs over every device of this mesh, on all hosts, and leave their states
            there. By default they go over this process's devices, and come back to the first.
        env_params: One pytree for each algorithm, as `Trainer.init` takes it.
        folder: Makes the call host-only. The sweep then has a progress bar, saves and ranks its
            runs there, and stops, goes on and refuses another sweep as `train` does.

    Returns:
        A `SweepResult`.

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
    options: Any = dict(
        num_seeds=num_seeds, chunk_size=chunk_size, mesh=mesh, env_params=env_params
    )
    if folder is None:
        return sweeps.sweep(key, trainer, algorithms, num_iterations=num_iterations, **options)
    _check_call("sweep with a folder", (key, algorithms, env_params), num_iterations, folder)
    with _stoppable() as stop, outside_set_mesh():
        start = time.perf_counter()
        with status("compiling"):
            first = sweeps.sweep(key, trainer, algorithms, num_iterations=0, **options)
        states, seconds = first.states, time.perf_counter() - start
        check_metrics_fit(trainer, states.iteration.size, num_iterations)
        stacked = first._layout().fetch((states.algorithm, states.env_params))
        parts = jax.tree.map(lambda x: x[:, 0], stacked)
        ours = identity.description(trainer, states, *parts, key=as_key(key), num_seeds=num_seeds)
        columns = {k: x for k, x in varied(*stacked).items() if np.ndim(x) == 1}
        points = [
            {f"{k}_" if k in OWN_COLUMNS else k: x[i] for k, x in columns.items()}
            for i in range(len(states.iteration))
        ]
        steps = num_iterations * trainer.num_envs * trainer.rollout_length
        job = Sweep(first, schema.DEFAULTS | ours | {"steps": steps}, points)
        job.compile_seconds = seconds
        _finish_in(folder, "rljax.sweep", ours, job, first, stop)
    return job.result


def _finish_in(
    place: PathLike, command: str, ours: Settings, job: Run | Sweep, like: Any, *loop: Any
) -> None:
    """Starts the job in a folder, goes on from its last save, or finds it complete."""
    # The callback may change the working directory.
    with homes.owning(files.absolute(place), partial(identity.check, command, ours)) as home:
        if checkpoint := folders.checkpoint_to_resume(home.path):
            job.move_to(load(checkpoint, like=like))
        job.open(home)
        done, total = job.done // job.batch, job.settings["steps"] // job.batch
        if total < done:
            raise ValueError(
                f"num_iterations={total} is the run's total, and {place} has already taken {done}"
            )
        if checkpoint and done == total and _is_summarised(home, job):
            return say(f"{place} is complete at {done} iterations, so nothing was trained")
        if checkpoint:
            say(f"resumed {place} at iteration {done} of {total}")
        lead(lambda: folders.record_start(home.path, command, ours, job.steps, {}))
        job.finish(*loop)
        if job.is_stopped:
            done = job.done // job.batch
            say(f"stopped and saved {place} at iteration {done}; the same call goes on from there")


def _is_summarised(home: homes.Home, job: Run | Sweep) -> bool:
    """Also by the evaluation that is now asked for."""
    summary = folders.read_summary(home.path, job.steps)
    if not summary or isinstance(job, Sweep) or job.settings["eval_episodes"] is None:
        return bool(summary)
    asked = [job.settings[name] for name in ("eval_episodes", "opponent")]
    return [summary.get(name) for name in ("eval_episodes", "eval_opponent")] == asked


@contextlib.contextmanager
def _stoppable() -> Iterator[Stop]:
    """Raises what a signal stands for, once the job has saved."""
    # One of several processes cannot leave without the others.
    with (stop := Stop()).listening(waits=jax.process_count() > 1):
        yield stop
        if number := stop.agree():
            raise interruption(number)


def _check_call(name: str, arrays: PyTree, num_iterations: int, folder: PathLike | None) -> None:
    if is_traced(arrays) or is_compiling():
        raise TypeError(f"{name} is host-only, so it cannot be called under jit or vmap")
    check_int("num_iterations", num_iterations, 0)
    if not (folder is None or (isinstance(folder, str | os.PathLike) and os.fspath(folder))):
        raise TypeError(f"folder must be a path or a URL, got {folder!r}")
    _check_alike({"num_iterations": int(num_iterations), "having a folder": folder is not None})


def _check_alike(values: Settings) -> None:
    for theirs in together(lambda: values):
        for name in (name for name in values if theirs[name] != values[name]):
            raise ValueError(f"{name} differs between the processes, which must make the same call")


def _loop_settings(given: Settings, folder: PathLike | None) -> Settings:
    """Checks the arguments of `train` that the command has as flags."""
    known, is_off = schema.RUN | schema.BY_COMMAND["train"], given["eval_episodes"] is None
    if is_off:
        del given["eval_episodes"]
    given = {name: known[name].read(name, x) for name, x in given.items()}
    for name in (name for name, x in given.items() if x != schema.DEFAULTS[name]):
        if folder is None:
            raise ValueError(f"{name} has no effect without a folder")
        if is_off and name in ("eval_every", "max_steps", "opponent"):
            raise ValueError(f"{name} has no effect with eval_episodes=None")
    _check_alike(given := {"eval_episodes": None} | given)
    return schema.DEFAULTS | given


def _joined(no_rows: Columns, chunks: list[Columns]) -> Columns:
    """As `Trainer.run` gives them, with 0 for an `info` name until a simulator reports it."""
    names = dict.fromkeys(name for rows in (no_rows, *chunks) for name in rows)
    metrics = {}
    for name in (name for name in names if name != "iteration"):
        parts = [np.ma.filled(rows.get(name, 0 * rows["steps"]), 0) for rows in chunks]
        dtype = no_rows[name].dtype if name in no_rows else np.float32
        metrics[name] = np.concatenate([x.astype(dtype) for x in parts])
    return metrics
