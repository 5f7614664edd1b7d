"""The loop of a run or a sweep, from Python and from the command: chunks, saves and stops."""

import abc
import contextlib
import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from rljax._algorithms.algorithm import Algorithm
from rljax._core.processes import lead, together
from rljax._runs import folders
from rljax._runs.homes import Home
from rljax._runs.pacing import Pacer, Stop, say
from rljax._runs.schema import Settings
from rljax._training.trainer import Trainer

# Iterations in a row without a single update after which a job is given up.
PATIENCE = 20
# Only within a chunk does a rollout overlap an update.
_OVERLAPPED_CHUNK = 8


class Job(abc.ABC):
    """Training, in a folder once `open` has given it one.

    Attributes:
        settings: The loop's own, and as `steps` the budget that `done` counts towards.
        steps: The environment steps of one run.
        done: The steps that count towards the budget.
        is_stopped: Whether a signal, or `after_chunk`, has ended the loop early.
    """

    home: Home | None = None
    num_runs, is_stopped, compile_seconds = 1, False, 0.0
    steps: int
    done: int

    def __init__(self, trainer: Trainer, algorithm: Algorithm, settings: Settings) -> None:
        self.trainer, self.settings = trainer, settings
        self.batch = trainer.num_envs * trainer.rollout_length
        self.updates_per_iteration = algorithm.num_epochs * algorithm.num_minibatches
        self.skipped_in_a_row = 0

    def open(self, home: Home) -> None:
        """Reads whatever else of the folder training goes on from, and writes nothing."""
        self.home = home

    def logging(self) -> contextlib.AbstractContextManager[object]:
        """A context around the loop, for what is written as training goes."""
        return contextlib.nullcontext()

    def before_chunk(self) -> float:
        """Does what is due between chunks. Returns the most iterations that the next may take."""
        return math.inf

    @abc.abstractmethod
    def train(self, num_iterations: int) -> Mapping[str, Any]:
        """Moves the state and the steps on, and returns the metrics. An error moves neither."""

    @abc.abstractmethod
    def write_checkpoint(self, home: Home) -> None: ...

    @abc.abstractmethod
    def report(self, timings: dict[str, Any]) -> None:
        """Writes and tells the results, once the loop has ended and saved."""

    def save(self) -> None:
        if self.home:
            self.write_checkpoint(self.home)
            self.home.upload()
        self._saved_at = time.monotonic()

    def finish(self, stop: Stop, after_chunk: Callable[[Any], bool] = lambda _: False) -> None:
        """Trains to the end of the budget, or until `after_chunk(metrics)` is true."""
        before, home = self.steps, self.home
        if home:
            lead(lambda: (home.path / folders.SUMMARY).unlink(missing_ok=True))
        shortest = _OVERLAPPED_CHUNK if self.trainer._runner.setup.overlap else 1
        pacer = Pacer(self.done, self.settings["steps"], self.batch, shortest)
        with stop.listening(), contextlib.closing(pacer):
            # The checkpoint comes first, so that no log ever stands without one.
            self.save()
            with self.logging():
                try:
                    self._loop(pacer, stop, after_chunk)
                except BaseException:
                    if not stop.is_forced:
                        self._save_after_error()
                    raise
                self.save()
        self.is_stopped |= bool(stop.agree())
        steps = self.num_runs * (self.steps - before)
        timings = {
            "compile_seconds": self.compile_seconds,
            "train_seconds": pacer.seconds,
            "steps_per_second": steps / pacer.seconds if steps else None,
        }
        self.report(timings)
        if home:
            home.upload()

    def _loop(self, pacer: Pacer, stop: Stop, after_chunk: Callable[[Any], bool]) -> None:
        while not (stop.agree() or self.is_stopped) and self.skipped_in_a_row < PATIENCE:
            limit = self.before_chunk()
            if stop.agree() or not (count := pacer.next_chunk(limit)):
                break
            metrics = self.train(count)
            for fewest in metrics["skipped_updates"].reshape(-1, count).min(axis=0):
                is_stuck = fewest >= self.updates_per_iteration
                self.skipped_in_a_row = self.skipped_in_a_row + 1 if is_stuck else 0
            seconds = self.settings["checkpoint_seconds"]
            if lead(lambda: time.monotonic() - self._saved_at) >= seconds:
                self.save()
            pacer.advance(self.done, metrics)
            is_enough = any(together(functools.partial(after_chunk, metrics)))
            self.is_stopped = is_enough and self.done + self.batch <= self.settings["steps"]

    def _save_after_error(self) -> None:
        try:
            self.save()
        # The first error is the one to report.
        except Exception as error:
            say(f"the run could not be saved, so its last save stands: {error}")
