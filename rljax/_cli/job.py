"""What `train` and `sweep` share: starting or resuming, the loop, and what a stop leaves."""

import abc
import contextlib
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import jax

from rljax import envs
from rljax._cli import build
from rljax._cli.console import Failed, Pacer, describe, say, status
from rljax._cli.evaluate import Evaluator
from rljax._storage import folders, runs
from rljax._storage.schema import Settings, flag
from rljax._training.state import TrainState
from rljax.envs._protocol import Env, HostEnv

# Iterations in a row without a single update after which a job is given up.
PATIENCE = 20
# A simulator may also give up with `sys.exit`.
_ERRORS = (Exception, SystemExit)


class Job(abc.ABC):
    """Training that lives in a folder: one run, or a sweep. `steps` are those of one run."""

    command: ClassVar[str]
    stop_message: ClassVar[str]
    title = "training"
    folder: Path
    steps: int

    def __init__(self, env: Env | HostEnv, settings: Settings) -> None:
        self.settings, self.batch = settings, runs.batch_size(settings)
        self.trainer = runs.make_trainer(env, settings, settings.get("devices", 1))
        self.updates_per_iteration = settings["num_epochs"] * settings["num_minibatches"]
        self.num_runs, self.skipped_in_a_row = 1, 0

    @abc.abstractmethod
    def compile(self, checkpoint: Path | None) -> TrainState:
        """Makes or reads the state, sets `steps` and compiles. Returns the shapes of one run."""

    def open(self, folder: Path) -> None:
        """Reads whatever else of the folder training goes on from, and writes nothing."""
        self.folder = folder

    def logging(self) -> contextlib.AbstractContextManager[object]:
        """A context around the loop, for what is written as training goes."""
        return contextlib.nullcontext()

    def before_chunk(self) -> float:
        """Does what is due between chunks. Returns the most iterations that the next may take."""
        return math.inf

    @abc.abstractmethod
    def train(self, num_iterations: int) -> Mapping[str, Any]:
        """Moves the state and `steps` on, and returns the metrics. An error moves neither."""

    @abc.abstractmethod
    def write_checkpoint(self, path: Path) -> None: ...

    @abc.abstractmethod
    def report(self, timings: dict[str, Any], is_stopped: bool) -> None:
        """Writes and prints the results, once the loop has ended and saved."""

    def report_complete(self) -> None:
        """For a `--resume` with nothing left to train."""
        say(f"{self.folder} is complete at {self.steps} steps; a larger --steps trains it further")

    def save(self) -> None:
        self.write_checkpoint(self.folder / folders.CHECKPOINT)
        self._saved_at = time.monotonic()

    @classmethod
    def main(cls, flags: Settings) -> int:
        """Returns the exit status."""
        if jax.process_count() > 1:
            raise ValueError(
                f"`rljax {cls.command}` runs in one process, and JAX has {jax.process_count()}, as "
                "on a pod slice. Give it one host alone; to train on several, use Python with a "
                "mesh over all of them (docs/devices.md)"
            )
        out, old = (folders.local(flags.pop(x)) if x in flags else None for x in ("out", "resume"))
        if flags.get("devices", 1) is None:
            flags["devices"] = jax.local_device_count()
        if old is None:
            return cls._start(out, flags)
        if out and out.resolve() != old.resolve():
            raise ValueError("--resume continues a run in place; to branch off, copy its folder")
        return cls._resume(old, flags)

    @classmethod
    def _start(cls, out: Path | None, flags: Settings) -> int:
        if out:
            folders.check_free(out)
        if "env" not in flags:
            example = f"`rljax {cls.command} CartPole-v1`"
            raise ValueError(f"{cls.command} needs an environment, as in {example}, or --resume")
        env = envs.make(flags["env"], **flags.get("env_option", {}))
        job = cls(env, build.resolve(cls.command, env, flags))
        job._prepare(checkpoint=None, opponent_of=None)
        # Only now, so that a refused request leaves no folder in the way of the next try.
        with folders.create(out, cls.command, job.settings) as folder:
            job.open(folder)
            return job._finish()

    @classmethod
    def _resume(cls, folder: Path, flags: Settings) -> int:
        # A lock would leave its file in a folder that is no run's.
        folders.read_settings(folder, cls.command)
        with folders.lock(folder):
            trained, changes = build.changes(folder, cls.command, flags)
            with folders.blame_config(folder, also_flags=bool(changes.keys() & flags.keys())):
                job = cls(runs.make_env(trained), trained | changes)
            checkpoint = folders.checkpoint_to_resume(folder)
            job._prepare(checkpoint, opponent_of=None if "opponent" in changes else folder)
            job.open(folder)
            if job._take_up(trained, changes):
                return job._finish()
            job.report_complete()
            return 0

    def _prepare(self, checkpoint: Path | None, opponent_of: Path | None) -> None:
        start = time.perf_counter()
        with status("compiling"):
            like = self.compile(checkpoint)
            self.evaluator = Evaluator(self.trainer, self.settings, like, opponent_of)
        self._compile_seconds = time.perf_counter() - start

    def _take_up(self, trained: Settings, changes: Settings) -> bool:
        """Stores the changes, unless the job is complete: then False."""
        folder, done, budget = self.folder, self.steps, self.settings["steps"]
        if budget < done:
            raise ValueError(f"--steps is the run's total, and {folder} has already taken {done}")
        if budget - done < self.batch:
            is_summarised = folders.read_summary(folder, done) and "opponent" not in changes
            # These still shape a final evaluation that is yet to come.
            used = () if is_summarised else ("eval_episodes", "max_steps", "opponent")
            if unused := changes.keys() - {"steps", *used}:
                raise ValueError(
                    f"{flag(min(unused))} would have no effect: {folder} has no iteration left "
                    f"after {done} of its {budget} steps. Raise --steps"
                )
            if is_summarised:
                return False
        if "opponent" in changes:
            folders.drop_opponent(folder)
        pairs = {name: [trained[name], x] for name, x in changes.items()}
        folders.record_start(folder, self.command, self.settings, done, pairs)
        folders.write_config(folder, self.command, self.settings)
        for name, value in changes.items():
            say(f"{flag(name)} changes from {trained[name]} to {value} at step {done}")
        if changes.keys() & {"chunk_size", "devices"}:
            say("from here on, the numbers are not bit for bit those of an unbroken run")
        end, left = self.settings["anneal_steps"], self.settings["anneal_to"]
        if end and left < 1 and budget - max(done, end - end % self.batch) >= self.batch:
            say(
                f"after step {end}, where its schedule ends, the learning rate stays at {left:g} "
                f"of its start; --anneal-steps {budget} would stretch that over the whole run"
            )
        return True

    def _finish(self) -> int:
        say(f"{self.title} in {self.folder}")
        before, again = self.steps, folders.resume_command(self.folder, self.command)
        try:
            (self.folder / folders.SUMMARY).unlink(missing_ok=True)
            self.evaluator.keep_opponent(self.folder)
            with Pacer(self.steps, self.settings["steps"], self.batch) as pacer:
                # The checkpoint comes first, so that no log ever stands without one.
                self.save()
                with self.logging():
                    self._loop(pacer)
            steps = self.num_runs * (self.steps - before)
            timings = {
                "compile_seconds": self._compile_seconds,
                "train_seconds": pacer.seconds,
                "steps_per_second": steps / pacer.seconds if steps else None,
            }
            self.report(timings, is_stopped=bool(pacer.signal))
        except Failed:
            raise
        except _ERRORS as error:
            message = f"{describe(error)}; once that is mended, continue with {again}"
            raise Failed(message) from error
        if pacer.signal:
            say(f"{self.stop_message.format(self.steps)}; continue with {again}")
        return 128 + pacer.signal if pacer.signal else 0

    def _loop(self, pacer: Pacer) -> None:
        """Saves at its end, also after an error. Only a second Ctrl-C goes without."""
        try:
            while not pacer.signal and self.skipped_in_a_row < PATIENCE:
                if not (count := pacer.next_chunk(self.before_chunk())):
                    break
                metrics = self.train(count)
                for fewest in metrics["skipped_updates"].reshape(-1, count).min(axis=0):
                    is_stuck = fewest >= self.updates_per_iteration
                    self.skipped_in_a_row = self.skipped_in_a_row + 1 if is_stuck else 0
                if time.monotonic() - self._saved_at >= self.settings["checkpoint_seconds"]:
                    self.save()
                pacer.advance(self.steps, metrics)
        except _ERRORS:
            try:
                self.save()
            # The first error is the one to report.
            except Exception as error:
                say(f"the run could not be saved, so its last save stands: {describe(error)}")
            raise
        self.save()
