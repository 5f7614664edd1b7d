"""`rljax sweep`: a grid of settings over several seeds, ranked."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

import rljax
from rljax._algorithms.algorithm import adapted_fields
from rljax._algorithms.schedules import is_schedule
from rljax._cli.console import show
from rljax._cli.job import Command
from rljax._core.records import replace_unchecked
from rljax._runs import folders, objects
from rljax._runs.evaluator import Evaluator
from rljax._runs.homes import Home
from rljax._runs.pacing import say
from rljax._runs.schema import FIELDS, Settings
from rljax._runs.sweep import OWN_COLUMNS, Sweep, check_metrics_fit
from rljax._runs.tables import Columns
from rljax._training.ranking import MIN_SEEDS
from rljax._training.settings import stack_algorithms
from rljax._training.state import TrainState
from rljax._training.sweep import SweepResult
from rljax.envs._protocol import Env, HostEnv

_SHOWN = 20


class Grid(Command):
    command = "sweep"
    stop_message = "stopped and saved; the ranking is that after {} steps"
    job: Sweep

    def __init__(self, env: Env | HostEnv, settings: Settings) -> None:
        super().__init__(env, settings)
        self._grid = grid = objects.grid(settings)
        self.title = f"{len(grid)} settings x {settings['num_seeds']} seeds"
        num_runs = len(grid) * settings["num_seeds"]
        check_metrics_fit(self.trainer, num_runs, settings["steps"] // self.batch)
        self._algorithms = objects.make_algorithms([settings | fields for fields, _ in grid])

    def compile(self, checkpoint: Path | None) -> TrainState:
        start = self._restore(checkpoint) if checkpoint else self._from_start(0)
        if checkpoint:
            start = start.run(0).replace(metrics=start.metrics)
        axes = _axes(self.settings)
        points = [dict(zip(axes, [*a.values(), *b.values()], strict=True)) for a, b in self._grid]
        self.job = job = _Shown(jax.block_until_ready(start), self.settings, points)
        job.axes, job.evaluator = axes, self.evaluator
        return jax.eval_shape(start.member, 0, 0)

    def report_complete(self, home: Home) -> None:
        super().report_complete(home)
        # The results follow from the checkpoint, so any that were lost or edited come back.
        self.job.write_results(folders.read_summary(home.path, self.job.steps) or {})
        home.upload()

    def _from_start(self, num_iterations: int) -> SweepResult:
        options = {name: self.settings[name] for name in ("num_seeds", "chunk_size")}
        if self.settings["swept_options"]:
            options["env_params"] = [env_params for _, env_params in self._grid]
        if jax.process_count() > 1:
            options["mesh"] = objects.make_mesh(jax.device_count())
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
            if name not in adapted_fields(wanted)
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
        algorithm = replace_unchecked(states.algorithm, **objects.schedules(wanted))
        return saved.replace(states=states.replace(algorithm=algorithm))


class _Shown(Sweep):
    """Prints its ranking."""

    evaluator: Evaluator

    def scores(self, result: SweepResult) -> np.ndarray:
        """By late training return, or, since that is always 0 in a zero-sum game, by play."""
        count, max_steps = self.settings["eval_episodes"], self.settings["max_steps"]
        if (opponent := self.evaluator.opponent) is None:
            return super().scores(result)
        played = result.evaluate(self.evaluator.key, count, opponent=opponent, max_steps=max_steps)
        return np.asarray(played["episode_return"], float).mean(-1)

    def tell(self, ranking: Columns) -> None:
        is_played = self.evaluator.opponent is not None
        title = "return against the opponent" if is_played else "late training return"
        interval = "and its 95% interval"
        if self.settings["num_seeds"] < MIN_SEEDS:
            interval = f"with no interval, which takes {MIN_SEEDS} seeds"
            del ranking["low"], ranking["high"]
        say(f"{title}: the interquartile mean over seeds, {interval}")
        _show(ranking)


def _axes(settings: Settings) -> dict[str, list[Any]]:
    """The values that vary. An environment's option whose name is taken gets `env_` before it."""
    axes = {name: settings[name] for name in settings["swept_fields"]}
    for name, values in settings["swept_options"].items():
        while name in (*axes, *OWN_COLUMNS, "ax"):
            name = f"env_{name}"
        axes[name] = values
    return axes


def _distinct(values: np.ndarray) -> str:
    return " ".join(dict.fromkeys(map(str, values)))


def _show(table: Columns) -> None:
    shown = {name: x for name, x in table.items() if name != "index"}
    if not shown["skipped_updates"].any():
        del shown["skipped_updates"]
    texts = [[name, *(f"{x:.5g}" for x in values[:_SHOWN])] for name, values in shown.items()]
    widths = [max(map(len, column)) for column in texts]
    for row in zip(*texts, strict=True):
        show("  ".join(text.rjust(width) for text, width in zip(row, widths, strict=True)))
    if (rest := len(table["rank"]) - _SHOWN) > 0:
        show(f"and {rest} more in {folders.RANKING}")
