"""`rljax train`: a new run, or the rest of one."""

import contextlib
import time
from pathlib import Path

import jax
import numpy as np

import rljax
from rljax._cli import borrowed, build, pictures, resume, scoring, tensorboard
from rljax._cli.console import Progress, Stopped, say, status
from rljax._cli.skips import SkipWatch
from rljax._storage import folder as files
from rljax._storage import runs, tables
from rljax._storage.settings import Settings
from rljax._storage.tables import Columns
from rljax._training.state import TrainState
from rljax.envs._protocol import Env, HostEnv


def train(flags: Settings) -> None:
    out, folder = resume.take_folders(flags)
    if flags.get("devices", 1) is None:
        flags["devices"] = jax.local_device_count()
    if folder is None:
        _start(out, flags)
    else:
        _resume(folder, flags)


def _start(out: Path | None, flags: Settings) -> None:
    env = build.make_env("train", flags)
    settings = build.resolve("train", env, flags)
    build.check_effect(settings, flags)
    run = _Run(env, settings)
    run.prepare(checkpoint=None)
    # Only now, so that a refused request leaves no folder in the way of the next try.
    with files.create(out, "train", settings) as folder:
        files.record_start(folder, 0, {})
        run.finish(folder, run.no_rows, scoring.Evaluations(folder, settings["eval_every"], 0))


def _resume(folder: Path, flags: Settings) -> None:
    files.read_run(folder)
    with files.lock(folder):
        stored = files.read_run(folder)
        changes = resume.changes(folder, "train", stored, flags)
        settings = stored | changes
        with files.blame_config(folder, also_flags=bool(changes)):
            run = _Run(runs.make_env(settings), settings)
        has_begun = (folder / files.CHECKPOINT).exists() or (folder / files.METRICS).exists()
        run.prepare(folder / files.CHECKPOINT if has_begun else None)
        history, done = run.history(folder / files.METRICS), int(run.state.steps)
        evaluations = scoring.Evaluations(folder, settings["eval_every"], done)
        if resume.take_up(folder, "train", stored, changes, done):
            run.finish(folder, history, evaluations)


class _Run:
    """A trainer and its state."""

    def __init__(self, env: Env | HostEnv, settings: Settings) -> None:
        if settings["tensorboard"]:
            tensorboard.require()
        self.settings = settings
        self.trainer = runs.make_trainer(env, settings, settings["devices"])
        (self._algorithm,) = runs.make_algorithms([settings])
        # Only there can an iteration hold fewer live steps than the schedule foresees.
        self._on_host = isinstance(env, HostEnv)

    def prepare(self, checkpoint: Path | None) -> None:
        """Makes the first state, or reads it, and compiles."""
        settings, start = self.settings, time.perf_counter()
        with status("compiling"):
            self.state = self._first_state() if checkpoint is None else self._restore(checkpoint)
            opponent = borrowed.opponent(settings, self.state)
            self.no_rows = tables.to_columns(self.trainer.run(self.state, 0)[1], 0, 0)
        self._judge = scoring.Judge(
            self.trainer, settings["seed"], settings["eval_episodes"], opponent
        )
        self._compile_seconds = time.perf_counter() - start

    def history(self, path: Path) -> Columns:
        """The rows up to the state. Later ones were written after its save, and will come again."""
        if self.state.iteration == 0:
            return self.no_rows
        count, version = int(self.state.iteration), self.settings["first_version"]
        rows = tables.read(path, self.no_rows, count, version)
        if rows["steps"][-1] != self.state.steps:
            raise ValueError(f"{path} and {files.CHECKPOINT} disagree on the steps taken")
        return rows

    def finish(self, folder: Path, history: Columns, evaluations: scoring.Evaluations) -> None:
        """Trains to the budget, then evaluates and draws."""
        say(f"training in {folder}")
        (folder / files.SUMMARY).unlink(missing_ok=True)
        before, again = self.state.steps, f"continue with {files.resume_command(folder)}"
        try:
            progress = self._loop(folder, history, evaluations)
        except OSError as error:
            raise OSError(f"{error}; once that is mended, {again}") from error
        pictures.draw_run(folder)
        steps = self.state.steps
        if progress.signal:
            raise Stopped(progress.signal, f"stopped and saved at {steps} steps; {again}")
        say("saved; evaluating now. To skip that, press Ctrl-C, and see `rljax evaluate --help`")
        summary = scoring.with_opponent(self._judge.scores(self.state), self.settings["opponent"])
        summary |= {
            "compile_seconds": self._compile_seconds,
            "train_seconds": progress.seconds,
            "steps_per_second": (steps - before) / progress.seconds if steps > before else None,
        }
        files.write_json(folder / files.SUMMARY, summary)
        print(f"{folder}: {scoring.describe(summary)}")

    def _first_state(self) -> TrainState:
        state = self.trainer.init(jax.random.key(self.settings["seed"]), self._algorithm)
        if (source := self.settings["init_from"]) is None:
            return state
        try:
            return borrowed.with_weights_of(Path(source), state, self.settings)
        except ValueError as error:
            raise ValueError(f"--init-from: {error}") from error

    def _restore(self, path: Path) -> TrainState:
        with files.blame_config(path.parent):
            like = runs.blank_state(self.trainer, self._algorithm, {})
        return runs.with_settings(rljax.load(path, like=like), self._algorithm, self.settings)

    def _loop(self, folder: Path, history: Columns, evaluations: scoring.Evaluations) -> Progress:
        settings, metrics_path = self.settings, folder / files.METRICS
        watch = SkipWatch(settings["num_epochs"] * settings["num_minibatches"])
        with contextlib.ExitStack() as stack:
            steps = int(self.state.steps)
            progress = Progress(steps, settings["steps"], runs.batch_size(settings))
            stack.enter_context(progress)
            # The checkpoint comes first, so that metrics.csv never stands without one.
            self._save(folder)
            tables.write(metrics_path, history)
            if settings["tensorboard"]:
                log = tensorboard.Log(folder / "tensorboard", history)
                stack.callback(log.close)
            while watch.goes_on:
                if progress.done >= evaluations.due_at and not progress.signal:
                    self._save(folder)
                    evaluations.add(self.state, self._judge.scores(self.state))
                if not (count := progress.next_chunk(until=evaluations.due_at)):
                    break
                rows = self._train(1 if self._on_host else count, progress.done)
                tables.append(metrics_path, rows)
                if settings["tensorboard"]:
                    log.append(rows)
                watch.see(rows)
                if time.monotonic() - self._saved_at >= settings["checkpoint_seconds"]:
                    self._save(folder)
                progress.advance(int(rows["steps"][-1]) - progress.done, rows)
            self._save(folder)
        if not progress.signal:
            watch.finish(self.trainer, self.state)
        return progress

    def _train(self, num_iterations: int, steps: int) -> Columns:
        iteration = int(self.state.iteration)
        if self._on_host and self.settings["anneal_steps"] and steps:
            self._stretch_schedule(iteration * runs.batch_size(self.settings) / steps)
        self.state, metrics = self.trainer.run(self.state, num_iterations)
        return tables.to_columns(metrics, iteration, steps)

    def _stretch_schedule(self, stretch: float) -> None:
        """A schedule counts iterations, and a simulator may spend part of each on resets."""
        schedule = self.state.algorithm.learning_rate
        length = runs.anneal_iterations(self.settings) * stretch
        schedule = schedule.replace(
            num_iterations=np.asarray(length, schedule.num_iterations.dtype)
        )
        self.state = self.state.replace(
            algorithm=self.state.algorithm.replace(learning_rate=schedule)
        )

    def _save(self, folder: Path) -> None:
        # Every row that the checkpoint counts must be on the disk before it is.
        tables.sync(folder / files.METRICS)
        rljax.save(folder / files.CHECKPOINT, self.state)
        self._saved_at = time.monotonic()
