"""`rljax train`: one run."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import rljax
from rljax._cli import logs, pictures
from rljax._cli.console import Failed, say
from rljax._cli.evaluate import in_words
from rljax._cli.job import PATIENCE, Job
from rljax._storage import folders, runs, schema, tables
from rljax._storage.schema import Settings, flag
from rljax._storage.tables import Columns
from rljax._training.state import TrainState
from rljax.envs._protocol import Env, HostEnv


class Run(Job):
    command = "train"
    stop_message = "stopped and saved at {} steps"

    def __init__(self, env: Env | HostEnv, settings: Settings) -> None:
        if settings["tensorboard"]:
            logs.require_tensorboard()
        super().__init__(env, settings)
        (self._algorithm,) = runs.make_algorithms([settings])
        # Only there can an iteration hold fewer live steps than the schedule foresees.
        self._on_host = isinstance(env, HostEnv)
        self._iterations = self._skipped = self._lost = 0

    def compile(self, checkpoint: Path | None) -> TrainState:
        self.state = self._first_state() if checkpoint is None else self._restore(checkpoint)
        self.steps = int(self.state.steps)
        self._no_rows = tables.to_columns(self.trainer.run(self.state, 0)[1], 0, 0)
        return self.state

    def open(self, folder: Path) -> None:
        super().open(folder)
        self._metrics, version = folder / folders.METRICS, self.settings["first_version"]
        self._history = logs.read_history(self._metrics, self.state, self._no_rows, version)
        self._evaluations = logs.Evaluations(folder, self.evaluator, self.state)

    @contextlib.contextmanager
    def logging(self) -> Iterator[None]:
        tables.write(self._metrics, self._history)
        with contextlib.ExitStack() as stack:
            if self.settings["tensorboard"]:
                first = int(self.state.iteration) + 1 - len(self._history["steps"])
                self._board = logs.TensorBoard(self.folder / "tensorboard", first)
                stack.callback(self._board.close)
                self._board.append(self._history)
            yield

    def before_chunk(self) -> float:
        if self.steps >= self._evaluations.due_at:
            self.save()
            self._evaluations.add(self.state)
        return 1 if self._on_host else np.ceil((self._evaluations.due_at - self.steps) / self.batch)

    def train(self, num_iterations: int) -> Columns:
        state, iteration = self.state, int(self.state.iteration)
        if self._on_host and self.settings["anneal_steps"] and self.steps:
            # A schedule counts iterations, and a simulator may spend part of each on resets.
            length = runs.anneal_iterations(self.settings) * (iteration * self.batch / self.steps)
            stretched = {
                name: x.replace(num_iterations=np.asarray(length, x.num_iterations.dtype))
                for name, x in runs.schedules(state.algorithm).items()
            }
            state = state.replace(algorithm=state.algorithm.replace(**stretched))
        state, metrics = self.trainer.run(state, num_iterations)
        rows = tables.to_columns(metrics, iteration, self.steps)
        tables.append(self._metrics, rows)
        # Only now, so that the state saved after an error is one whose rows are written.
        self.state, self.steps = state, int(rows["steps"][-1])
        if self.settings["tensorboard"]:
            self._board.append(rows)
        self._count_skips(rows)
        return rows

    def write_checkpoint(self, path: Path) -> None:
        # Every row that the checkpoint counts must be on the disk before it is.
        tables.sync(self._metrics)
        rljax.save(path, self.state)

    def report(self, timings: dict[str, Any], is_stopped: bool) -> None:
        if is_stopped:
            return pictures.draw_run(self.folder)
        # A short run is given up too, if it ended after little but skips.
        if (stuck := self.skipped_in_a_row) >= PATIENCE or 2 * stuck > self._iterations:
            cause = _cause_of_skips(self.trainer, self.state)
            raise Failed(
                f"every update of the last {stuck} iterations was skipped: {cause}. The checkpoint "
                "holds the last finite weights"
            )
        if self._skipped:
            say(f"warning: {self._skipped} updates were skipped in all")
        pictures.draw_run(self.folder)
        say("saved; evaluating now. To skip that, press Ctrl-C, and see `rljax evaluate --help`")
        summary = self._evaluations.final(self.state) | timings
        folders.write_json(self.folder / folders.SUMMARY, summary)
        print(f"{self.folder}: {in_words(summary)}")

    def _first_state(self) -> TrainState:
        state = self.trainer.init(jax.random.key(self.settings["seed"]), self._algorithm)
        if (source := self.settings["init_from"]) is None:
            return state
        try:
            return _with_weights_of(Path(source), state, self.settings)
        except ValueError as error:
            raise ValueError(f"--init-from: {error}") from error

    def _restore(self, path: Path) -> TrainState:
        with folders.blame_config(path.parent):
            like = runs.blank_state(self.trainer, self._algorithm)
        return runs.with_settings(rljax.load(path, like=like), self._algorithm, self.settings)

    def _count_skips(self, rows: Columns) -> None:
        skipped = rows["skipped_updates"]
        if skipped.any() and not self._skipped:
            first = np.flatnonzero(skipped)[0]
            say(
                f"warning: iteration {rows['iteration'][first]} skipped {skipped[first]} of "
                f"{self.updates_per_iteration} updates for a NaN or an infinity; metrics.csv "
                "counts them in skipped_updates"
            )
        if (lost := rows["lost_steps"]).any() and not self._lost:
            first = np.flatnonzero(lost)[0]
            say(
                f"warning: in iteration {rows['iteration'][first]} the environment gave a NaN or "
                "an infinity. Such steps are left out, and metrics.csv counts them in lost_steps"
            )
        self._lost += int(lost.sum())
        self._iterations += len(skipped)
        self._skipped += int(skipped.sum())


def _with_weights_of(folder: Path, state: TrainState, settings: Settings) -> TrainState:
    """Returns `state` with that run's parameters and observation statistics."""
    command, theirs = folders.read_config(folder)
    path = folders.weights_file(folder, command, theirs)
    state = rljax.load(path, like=state, only=["params"])
    # Some can differ though every parameter has the same name and shape.
    for name in (*schema.of_policy(theirs), "normalize_obs"):
        if theirs[name] != settings.get(name):
            raise ValueError(
                f"{folder} was trained with {flag(name)} {theirs[name]}, and this run has "
                f"{settings.get(name)}"
            )
    return rljax.load(path, like=state, only=["obs_stats"])


def _cause_of_skips(trainer: rljax.Trainer, state: TrainState) -> str:
    def is_finite(*trees: Any) -> bool:
        return all(np.isfinite(x).all() for x in jax.tree.leaves(trees))

    steps = trainer.collect(state)[1]
    if not steps.mask.any():
        # A rollout keeps nothing of a lost step, but a recording does.
        seen = trainer.record(state.key, state, len(steps.mask), greedy=False)[0]
        what = "observation or reward" if is_finite(seen.reward) else "reward"
        what = what if is_finite(seen.obs, seen.next_obs) else "observation"
        return f"the environment gives a NaN or infinite {what}"
    if not is_finite(steps.action, steps.log_prob, steps.value):
        return "the network's output is not finite; in a new run, try a lower --learning-rate"
    return (
        "a loss or a gradient overflows; in a new run, try a lower --learning-rate, or "
        "--normalize-rewards"
    )
