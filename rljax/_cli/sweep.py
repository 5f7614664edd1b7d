"""`rljax sweep`: a grid of settings over several seeds, ranked."""

import math
from pathlib import Path
from typing import Any

import jax
import numpy as np

import rljax
from rljax._algorithms.schedules import is_schedule
from rljax._cli import pictures
from rljax._cli.console import Failed, say, status
from rljax._cli.job import PATIENCE, Job
from rljax._core.records import replace_unchecked
from rljax._storage import folders, runs, tables
from rljax._storage.schema import FIELDS, Settings
from rljax._storage.tables import Columns
from rljax._training import memory
from rljax._training.ranking import MIN_SEEDS, rank
from rljax._training.settings import stack_algorithms
from rljax._training.state import TrainState
from rljax._training.sweep import SweepResult
from rljax.envs._protocol import Env, HostEnv

# The names that a varied setting must leave to the other columns of the ranking.
_OWN_COLUMNS = ("rank", "index", "iqm", "low", "high", "skipped_updates")
_SHOWN = 20


class Sweep(Job):
    """Holds every run's state, and the metrics of all iterations so far."""

    command = "sweep"
    stop_message = "stopped and saved; the ranking is that after {} steps"

    def __init__(self, env: Env | HostEnv, settings: Settings) -> None:
        super().__init__(env, settings)
        self._grid = runs.grid(settings)
        self.num_runs = len(self._grid) * settings["num_seeds"]
        self.title = f"{len(self._grid)} settings x {settings['num_seeds']} seeds"
        iterations = settings["steps"] // self.batch
        request = f"the metrics of {self.num_runs} runs of {iterations} iterations"
        needed = self.num_runs * iterations * self.trainer._runner.footprint.metrics
        memory.check_memory(needed, 1, request, "lower one of them")
        self._algorithms = runs.make_algorithms([settings | fields for fields, _ in self._grid])

    def compile(self, checkpoint: Path | None) -> TrainState:
        start = self._restore(checkpoint) if checkpoint else self._from_start(0)
        self._result = jax.block_until_ready(start.run(0) if checkpoint else start)
        self._chunks = [jax.device_get(start.metrics)]
        self.steps = start.metrics["num_steps"].shape[-1] * self.batch
        return jax.eval_shape(self._result.member, 0, 0)

    def train(self, num_iterations: int) -> Columns:
        # An error of the program surfaces only once its results are waited for.
        self._result = jax.block_until_ready(self._result.run(num_iterations))
        self._chunks.append(jax.device_get(self._result.metrics))
        self.steps += num_iterations * self.batch
        return self._chunks[-1]

    def write_checkpoint(self, path: Path) -> None:
        # States and metrics are in one file, so they cannot disagree.
        rljax.save(path, self._whole())

    def report(self, timings: dict[str, Any], is_stopped: bool) -> None:
        if self.steps:
            self._write_results(timings)
        if is_stopped:
            return
        skips = np.asarray(self._whole().metrics["skipped_updates"])
        if (skips[..., -PATIENCE:] >= self.updates_per_iteration).all():
            raise Failed(
                "every run skips all its updates for a NaN or an infinity; `rljax train` with one "
                "of these settings names the cause"
            )
        if n := skips.any(axis=-1).sum():
            say(f"warning: {n} runs skipped updates for a NaN or an infinity; see skipped_updates")
        if n := self._whole().metrics["lost_steps"].any(axis=-1).sum():
            say(f"warning: in {n} runs the environment gave a NaN or an infinity; see lost_steps")

    def report_complete(self) -> None:
        super().report_complete()
        # The results follow from the checkpoint, so any that were lost or edited come back.
        self._write_results(folders.read_summary(self.folder, self.steps) or {})

    def _whole(self) -> SweepResult:
        self._chunks = [jax.tree.map(lambda *parts: np.concatenate(parts, -1), *self._chunks)]
        return self._result.replace(metrics=self._chunks[0])

    def _from_start(self, num_iterations: int) -> SweepResult:
        options = {name: self.settings[name] for name in ("num_seeds", "chunk_size")}
        if self.settings["swept_options"]:
            options["env_params"] = [env_params for _, env_params in self._grid]
        key = jax.random.key(self.settings["seed"])
        return rljax.sweep(
            key, self.trainer, self._algorithms, num_iterations=num_iterations, **options
        )

    def _restore(self, path: Path) -> SweepResult:
        """Refuses a checkpoint whose runs are not those that the settings would label them as."""
        settings, folder = self.settings, path.parent
        with folders.blame_config(folder):
            like = jax.eval_shape(lambda: self._from_start(1))
        try:
            saved = rljax.load(path, like=like)
        except ValueError as error:
            raise ValueError(
                f"{error}. If {folders.CONFIG} was edited, put back num_seeds, num_envs, the "
                "network and the values that vary"
            ) from error
        states, wanted = saved.states, stack_algorithms(self._algorithms, settings["num_seeds"])
        pairs = {
            name: (getattr(states.algorithm, name), getattr(wanted, name))
            for name, field in FIELDS[settings["algorithm"]].items()
            if field.traced and settings[name] is not None
            if name not in runs.adapted_fields(settings)
        }
        for name in settings["swept_options"]:
            values = np.array([[options[name]] for _, options in self._grid])
            pairs[name] = states.env_params[name], values
        if iterations := saved.metrics["num_steps"].shape[-1]:
            length = np.asarray(states.steps) / (iterations * settings["num_envs"])
            pairs["rollout_length"] = length, np.array([[settings["rollout_length"]]])
        for name, pair in pairs.items():
            starts = (x.start if is_schedule(x) else x for x in pair)
            was, now = (np.asarray(x, np.float32)[:, 0] for x in starts)
            if (was != now).any():
                raise folders.edited(folder, name, _distinct(was), _distinct(now), folders.FIXED)
        algorithm = replace_unchecked(states.algorithm, **runs.schedules(wanted))
        return saved.replace(states=states.replace(algorithm=algorithm))

    def _scores(self, result: SweepResult) -> tuple[str, np.ndarray]:
        """By late training return, or, since that is always 0 in a zero-sum game, by play."""
        count, max_steps = self.settings["eval_episodes"], self.settings["max_steps"]
        if (opponent := self.evaluator.opponent) is None:
            return "late training return", result.scores(max_steps=max_steps)
        played = result.evaluate(self.evaluator.key, count, opponent=opponent, max_steps=max_steps)
        returns = played["episode_return"]
        return "return against the opponent", np.asarray(returns, float).mean(-1)

    def _write_results(self, timings: dict[str, Any]) -> None:
        folder, result, axes = self.folder, self._whole(), _axes(self.settings)
        with status("scoring the runs"):
            title, scores = self._scores(result)
        ranking = rank(scores)
        best = ranking[0]["index"]
        # Each seed of the best setting is ranked as if it were a setting.
        seed = rank(scores[best][:, None])[0]["index"]
        points = [dict(zip(axes, [*a.values(), *b.values()], strict=True)) for a, b in self._grid]
        columns = _columns(ranking, points, np.asarray(result.metrics["skipped_updates"]))
        summary = {"steps": self.steps, "best_index": best, "best_seed": seed}
        summary |= {name: x for name, x in timings.items() if name not in summary}
        try:
            tables.write(folder / folders.RANKING, columns)
            rljax.save(folder / folders.SWEEP_METRICS, result.metrics)
            rljax.save(folder / folders.BEST, result.member(best, seed))
            folders.write_json(folder / folders.SUMMARY, summary)
        finally:
            # Also on a full disk.
            interval = "and its 95% interval"
            if self.settings["num_seeds"] < MIN_SEEDS:
                interval = f"with no interval, which takes {MIN_SEEDS} seeds"
                del columns["low"], columns["high"]
            say(f"{title}: the interquartile mean over seeds, {interval}")
            _show(columns)
        pictures.draw_sweep(folder, self.settings["env"], axes, points, result.metrics, ranking)
        if math.isnan(ranking[0]["iqm"]):
            say("warning: no setting has a finite score, so their order means nothing")


def _axes(settings: Settings) -> dict[str, list[Any]]:
    """The values that vary. An environment's option whose name is taken gets `env_` before it."""
    axes = {name: settings[name] for name in settings["swept_fields"]}
    for name, values in settings["swept_options"].items():
        while name in (*axes, *_OWN_COLUMNS, "ax"):
            name = f"env_{name}"
        axes[name] = values
    return axes


def _distinct(values: np.ndarray) -> str:
    return " ".join(dict.fromkeys(map(str, values)))


def _columns(ranking: list[dict[str, Any]], points: list[Settings], skips: np.ndarray) -> Columns:
    order = [entry["index"] for entry in ranking]
    table = {"rank": 1 + np.arange(len(order)), "index": np.array(order)}
    table |= {name: np.array([points[i][name] for i in order], float) for name in points[0]}
    for name in ("iqm", "low", "high"):
        table[name] = np.array([entry[name] for entry in ranking], np.float32)
    return table | {"skipped_updates": skips.sum(axis=(1, 2))[order]}


def _show(table: Columns) -> None:
    shown = {name: x for name, x in table.items() if name != "index"}
    if not shown["skipped_updates"].any():
        del shown["skipped_updates"]
    texts = [[name, *(f"{x:.5g}" for x in values[:_SHOWN])] for name, values in shown.items()]
    widths = [max(map(len, column)) for column in texts]
    for row in zip(*texts, strict=True):
        print("  ".join(text.rjust(width) for text, width in zip(row, widths, strict=True)))
    if (rest := len(table["rank"]) - _SHOWN) > 0:
        print(f"and {rest} more in {folders.RANKING}")
