"""One run: its metrics, its evaluations and its summary."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax._core.processes import lead
from rljax._runs import folders, logs, pictures, tables
from rljax._runs.evaluator import Evaluator, Scores, in_words
from rljax._runs.homes import Home
from rljax._runs.job import PATIENCE, Job
from rljax._runs.pacing import Failed, say
from rljax._runs.tables import Columns
from rljax._training.state import TrainState
from rljax._training.trainer import Trainer


class Run(Job):
    """Goes on from `state`, in a run that began at the iteration `first`.

    Attributes:
        history: The rows that the folder held.
    """

    _board: logs.TensorBoard

    def __init__(self, evaluator: Evaluator, state: TrainState, first: int = 0) -> None:
        super().__init__(evaluator.trainer, state.algorithm, evaluator.settings)
        if self.settings["tensorboard"]:
            logs.require_tensorboard()
        self.evaluator, self._first = evaluator, first
        self.history = self.no_rows = tables.to_columns(self.no_metrics(state), 0, 0)
        self._iterations = self._skipped = self._lost = 0
        self.move_to(state)

    def no_metrics(self, state: TrainState) -> Columns:
        return jax.device_get(self.trainer._runner.no_metrics(state))

    def move_to(self, state: TrainState) -> None:
        self.state, self.steps = state, int(state.steps)
        self.done = (int(state.iteration) - self._first) * self.batch

    def spell(self, setting: str) -> str:
        return setting

    def open(self, home: Home) -> None:
        super().open(home)
        self._metrics, version = home.path / folders.METRICS, self.settings["first_version"]
        if int(self.state.iteration) > self._first:
            self.history = logs.read_history(self._metrics, self.state, self.no_rows, version)
        self._evaluations = logs.Evaluations(home, self.evaluator, self.state)

    @contextlib.contextmanager
    def logging(self) -> Iterator[None]:
        def begin() -> None:
            tables.write(self._metrics, self.history)
            if self.settings["tensorboard"]:
                first = int(self.state.iteration) + 1 - len(self.history["steps"])
                self._board = logs.TensorBoard(self._metrics.with_name(folders.TENSORBOARD), first)
                stack.callback(self._board.close)
                self._board.append(self.history)

        with contextlib.ExitStack() as stack:
            if self.home:
                lead(begin)
            yield

    def before_chunk(self) -> float:
        if not self.home:
            return math.inf
        if self.steps >= self._evaluations.due_at:
            self.save()
            self._evaluations.add(self.state)
        return np.ceil((self._evaluations.due_at - self.steps) / self.batch)

    def train(self, num_iterations: int) -> Columns:
        state, metrics = self.trainer.run(self.state, num_iterations)
        rows = tables.to_columns(metrics, int(self.state.iteration), self.steps)
        if self.home:
            lead(lambda: tables.append(self._metrics, rows))
        # Only now, so that the state saved after an error is one whose rows are written.
        self.move_to(state)
        if self.settings["tensorboard"]:
            lead(lambda: self._board.append(rows))
        self._count_skips(rows)
        return rows

    def write_checkpoint(self, home: Home) -> None:
        # Every row that the checkpoint counts must be on the disk before it is.
        lead(lambda: tables.sync(self._metrics))
        home.save(folders.CHECKPOINT, self.state)

    def report(self, timings: dict[str, Any]) -> None:
        if not self.is_stopped:
            self._check_skips()
        if not (home := self.home):
            return
        lead(lambda: pictures.draw_run(home.path))
        if not self.is_stopped:
            summary = self.final_scores() | timings
            lead(lambda: folders.write_json(home.path / folders.SUMMARY, summary))
            if self.settings["eval_episodes"]:
                self.tell(f"{home.name}: {in_words(summary)}")

    def final_scores(self) -> Scores:
        if self.settings["eval_episodes"] is None:
            return {"steps": self.steps, "iterations": int(self.state.iteration)}
        return self._evaluations.final(self.state)

    def tell(self, result: str) -> None:
        say(result)

    def _check_skips(self) -> None:
        # A short run is given up too, if it ended after little but skips.
        if (stuck := self.skipped_in_a_row) >= PATIENCE or 2 * stuck > self._iterations:
            cause = _cause_of_skips(self.trainer, self.state, self.spell)
            raise Failed(
                f"every update of the last {stuck} iterations was skipped: {cause}"
                + ". The checkpoint holds the last finite weights" * bool(self.home)
            )
        if self._skipped:
            say(f"warning: {self._skipped} updates were skipped in all")

    def _count_skips(self, rows: Columns) -> None:
        skipped = rows["skipped_updates"]
        if skipped.any() and not self._skipped:
            first = np.flatnonzero(skipped)[0]
            say(
                f"warning: iteration {rows['iteration'][first]} skipped {skipped[first]} of "
                f"{self.updates_per_iteration} updates for a NaN or an infinity; the metric "
                "skipped_updates counts them"
            )
        if (lost := rows["lost_steps"]).any() and not self._lost:
            first = np.flatnonzero(lost)[0]
            say(
                f"warning: in iteration {rows['iteration'][first]} the environment gave a NaN or "
                "an infinity. Such steps are left out, and the metric lost_steps counts them"
            )
        self._lost += int(lost.sum())
        self._iterations += len(skipped)
        self._skipped += int(skipped.sum())


def _cause_of_skips(trainer: Trainer, state: TrainState, spell: Callable[[str], str]) -> str:
    def is_finite(*trees: Any) -> bool:
        return all(jnp.isfinite(x).all() for x in jax.tree.leaves(trees))

    steps = trainer.collect(state)[1]
    if not steps.mask.any():
        # A rollout keeps nothing of a lost step, but a recording does.
        seen = trainer.record(state.key, state, len(steps.mask), greedy=False)[0]
        what = "observation or reward" if is_finite(seen.reward) else "reward"
        what = what if is_finite(seen.obs, seen.next_obs) else "observation"
        return f"the environment gives a NaN or infinite {what}"
    remedy = f"in a new run, try a lower {spell('learning_rate')}"
    if not is_finite(steps.action, steps.log_prob, steps.value):
        return f"the network's output is not finite; {remedy}"
    return f"a loss or a gradient overflows; {remedy}, or {spell('normalize_rewards')}"
