"""What one run writes as it goes: metrics.csv with TensorBoard's log, and its evaluations."""

import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rljax._core.processes import lead
from rljax._runs import folders, tables
from rljax._runs.evaluator import Evaluator, Scores
from rljax._runs.homes import Home
from rljax._runs.pacing import say
from rljax._runs.tables import Columns
from rljax._storage.checkpoint import load
from rljax._training.ranking import weights
from rljax._training.state import TrainState


def read_history(path: Path, state: TrainState, no_rows: Columns, version: int) -> Columns:
    """The rows up to the state. Later ones were written after its save, and will come again."""
    count = int(state.iteration)
    with _dispensable():
        rows = tables.read(path, no_rows, count, version) if path.exists() else no_rows
        if not len(rows["steps"]):
            say(f"warning: {path} has no rows, and will begin at iteration {count + 1}")
        elif not _ends_at(rows, state):
            raise ValueError(f"{path} and {folders.CHECKPOINT} disagree on iteration {count}")
    return rows


class Evaluations:
    """evaluations.csv and best.safetensors.

    A state is saved before it is evaluated, and kept as the best before its row is written. So
    after a crash at any point, a restart finds the evaluation still due, and repeats it.
    """

    def __init__(self, home: Home, evaluator: Evaluator, state: TrainState) -> None:
        self._table, self._best = home.path / folders.EVALUATIONS, home.path / folders.BEST
        self._home = home
        self._evaluator, self._every = evaluator, evaluator.settings["eval_every"]
        self._best_score: float | None = None
        self._latest: Scores = {}
        with _dispensable():
            has_rows = self._every and self._table.exists()
            rows = tables.read_evaluations(self._table) if has_rows else []
            if self._every and self._best.exists():
                load(self._best, like=state)
        self._rows = [row for row in rows if row["steps"] <= state.steps]
        if self._rows and not self._best.exists():
            say(f"warning: {self._best} is missing, and will hold the best state from here on")

    @property
    def due_at(self) -> float:
        """The next multiple of `eval_every`, in steps."""
        last = self._rows[-1]["steps"] if self._rows else 0
        return (last // self._every + 1) * self._every if self._every else math.inf

    def add(self, state: TrainState) -> None:
        self._latest = scores = self._evaluator.scores(state)
        if self._best_score is None:
            self._best_score = self._play_best(state)
        if scores["eval_return_mean"] > self._best_score:
            self._home.save(folders.BEST, state)
            self._best_score = scores["eval_return_mean"]
        row = {"iteration": scores["iterations"]} | scores
        del row["iterations"]
        self._rows = [earlier for earlier in self._rows if earlier["steps"] < state.steps]
        self._rows.append({k: x for k, x in row.items() if not isinstance(x, bool | str)})
        names = dict.fromkeys(name for row in reversed(self._rows) for name in row)
        columns = {name: tables.to_column([row.get(name) for row in self._rows]) for name in names}
        lead(lambda: tables.write(self._table, columns))
        self._home.upload()

    def final(self, state: TrainState) -> Scores:
        """The last state's scores. Under `eval_every` it has a row too, and may be the best."""
        if not self._every:
            return self._evaluator.scores(state)
        if self._latest.get("iterations") != int(state.iteration):
            self.add(state)
        return self._latest

    def _play_best(self, like: TrainState) -> float:
        """The table may be stale, edited, or of another number of episodes."""
        if not self._best.exists():
            return -math.inf
        score = self._evaluator.scores(load(self._best, like=like))["eval_return_mean"]
        return -math.inf if math.isnan(score) else score


def require_tensorboard() -> Any:
    try:
        from tensorboardX import event_file_writer
    except ImportError:
        raise ImportError("tensorboard needs tensorboardX: pip install tensorboardX") from None
    return event_file_writer


class TensorBoard:
    """Writes on the calling thread: `SummaryWriter`'s own would die unseen on a full disk."""

    def __init__(self, folder: Path, first: int) -> None:
        """Starts the log again at the iteration `first`. That of any earlier ones is left alone."""
        suffix = ".rljax" if first == 1 else f".rljax-{first}"
        folder.mkdir(exist_ok=True)
        for old in folder.glob(f"events.out.tfevents.*{suffix}"):
            old.unlink()
        module = require_tensorboard()
        self._event = module.event_pb2.Event
        self._writer = module.EventsWriter(str(folder.absolute() / "events"), suffix)
        self.close = self._writer.close

    def append(self, columns: Columns) -> None:
        columns = {name: np.asarray(x) for name, x in columns.items()}
        names = [name for name in columns if name not in ("iteration", "steps")]
        is_measured = {name: weights(columns, name) > 0 for name in names}
        for row, steps in enumerate(columns["steps"]):
            event = self._event(wall_time=time.time(), step=int(steps))
            for name in names:
                if is_measured[name][row] and not math.isnan(columns[name][row]):
                    event.summary.value.add(tag=name, simple_value=float(columns[name][row]))
            self._writer.write_event(event)
        self._writer.flush()


def _ends_at(rows: Columns, state: TrainState) -> bool:
    """Whether the last row is the state's own, also after a spreadsheet has rounded it."""
    return bool(
        rows["steps"][-1] == state.steps
        and rows["num_episodes"][-1] == state.episodes["num_episodes"]
        and np.isclose(rows["episode_length"][-1], state.episodes["episode_length"], 0.01, 0.5)
    )


@contextlib.contextmanager
def _dispensable() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{error}. Mend that file, or move it away to go on without") from None
