"""A sweep in a folder: its checkpoint, its ranking and its pictures."""

import math
from typing import Any

import jax
import numpy as np

from rljax._core.processes import lead
from rljax._runs import folders, pictures, tables
from rljax._runs.homes import Home
from rljax._runs.job import PATIENCE, Job
from rljax._runs.pacing import Failed, say, status
from rljax._runs.schema import Settings
from rljax._runs.tables import Columns
from rljax._training import memory
from rljax._training.ranking import rank
from rljax._training.sweep import SweepResult
from rljax._training.trainer import Trainer

# The names that a varied setting must leave to the other columns of the ranking.
OWN_COLUMNS = ("rank", "index", "iqm", "low", "high", "skipped_updates")


def check_metrics_fit(trainer: Trainer, num_runs: int, iterations: int) -> None:
    request = f"the metrics of {num_runs} runs of {iterations} iterations"
    needed = num_runs * iterations * trainer._runner.footprint.metrics
    memory.check_memory(needed, 1, request, "lower one of them")


class Sweep(Job):
    """Holds every run's state, and the metrics of all iterations so far.

    Attributes:
        points: For each setting, the numbers that tell it from the others.
        axes: The values of each, if the settings are their grid.
    """

    def __init__(self, start: SweepResult, settings: Settings, points: list[Settings]) -> None:
        super().__init__(start._trainer, start.states.algorithm, settings)
        self.points, self.num_runs = points, start.states.iteration.size
        self.axes: Settings = {}
        self.move_to(start)

    def move_to(self, result: SweepResult) -> None:
        self._result, self._chunks = result, [jax.device_get(result.metrics)]
        self.done = self.steps = result.metrics["num_steps"].shape[-1] * self.batch

    @property
    def result(self) -> SweepResult:
        self._chunks = [jax.tree.map(lambda *parts: np.concatenate(parts, -1), *self._chunks)]
        return self._result.replace(metrics=self._chunks[0])

    def train(self, num_iterations: int) -> Columns:
        # An error of the program surfaces only once its results are waited for.
        self._result = jax.block_until_ready(self._result.run(num_iterations))
        self._chunks.append(jax.device_get(self._result.metrics))
        self.done = self.steps = self.steps + num_iterations * self.batch
        return self._chunks[-1]

    def write_checkpoint(self, home: Home) -> None:
        # States and metrics are in one file, so they cannot disagree.
        home.save(folders.CHECKPOINT, self.result)

    def report(self, timings: dict[str, Any]) -> None:
        if self.steps:
            self.write_results(timings)
        if self.is_stopped or not self.steps:
            return
        metrics = self._chunks[0]
        skips = np.asarray(metrics["skipped_updates"])
        if (skips[..., -PATIENCE:] >= self.updates_per_iteration).all():
            raise Failed(
                "every run skips all its updates for a NaN or an infinity; `rljax train` with one "
                "of these settings names the cause"
            )
        if n := skips.any(axis=-1).sum():
            say(f"warning: {n} runs skipped updates for a NaN or an infinity; see skipped_updates")
        if n := np.any(metrics["lost_steps"], axis=-1).sum():
            say(f"warning: in {n} runs the environment gave a NaN or an infinity; see lost_steps")

    def scores(self, result: SweepResult) -> np.ndarray:
        return result.scores(max_steps=self.settings["max_steps"])

    def tell(self, ranking: Columns) -> None:
        """From Python, the result has its own `ranking`."""

    def write_results(self, timings: dict[str, Any]) -> None:
        home, result = self.home, self.result
        assert home is not None
        with status("scoring the runs"):
            scores = self.scores(result)
        ranking = rank(scores)
        best = ranking[0]["index"]
        # Each seed of the best setting is ranked as if it were a setting.
        seed = rank(scores[best][:, None])[0]["index"]
        columns = _columns(ranking, self.points, np.asarray(result.metrics["skipped_updates"]))
        summary = {"steps": self.steps, "best_index": best, "best_seed": seed}
        summary |= {name: x for name, x in timings.items() if name not in summary}
        try:
            lead(lambda: tables.write(home.path / folders.RANKING, columns))
            home.save(folders.SWEEP_METRICS, result.metrics)
            home.save(folders.BEST, result.member(best, seed))
            lead(lambda: folders.write_json(home.path / folders.SUMMARY, summary))
        finally:
            # Also on a full disk.
            self.tell(columns)
        drawn = pictures.title(self.settings), self.axes, self.points, result.metrics, ranking
        lead(lambda: pictures.draw_sweep(home.path, *drawn))
        if math.isnan(ranking[0]["iqm"]):
            say("warning: no setting has a finite score, so their order means nothing")


def _columns(ranking: list[dict[str, Any]], points: list[Settings], skips: np.ndarray) -> Columns:
    order = [entry["index"] for entry in ranking]
    table = {"rank": 1 + np.arange(len(order)), "index": np.array(order)}
    table |= {name: np.array([points[i][name] for i in order], float) for name in points[0]}
    for name in ("iqm", "low", "high"):
        table[name] = np.array([entry[name] for entry in ranking], np.float32)
    return table | {"skipped_updates": skips.sum(axis=(1, 2))[order]}
