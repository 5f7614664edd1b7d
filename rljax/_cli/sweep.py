"""`rljax sweep`: a grid of settings over several seeds, ranked."""

import math
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import rljax
from rljax._cli import borrowed, build, pictures, resume, standings
from rljax._cli.console import Progress, Stopped, say, status
from rljax._cli.scoring import Judge
from rljax._cli.skips import PATIENCE
from rljax._storage import folder as files
from rljax._storage import runs, tables
from rljax._storage.settings import Settings
from rljax._training import memory
from rljax._training.sweep import SweepResult
from rljax.envs._protocol import Env, HostEnv


def sweep(flags: Settings) -> None:
    out, folder = resume.take_folders(flags)
    if folder is None:
        _start(out, flags)
    else:
        _resume(folder, flags)


def _start(out: Path | None, flags: Settings) -> None:
    env = build.make_env("sweep", flags)
    settings = build.resolve("sweep", env, flags)
    build.check_effect(settings, flags)
    job = _Sweep(env, settings, flags)
    job.prepare(checkpoint=None)
    with files.create(out, "sweep", settings) as folder:
        files.record_start(folder, 0, {})
        job.finish(folder)


def _resume(folder: Path, flags: Settings) -> None:
    files.read_sweep(folder)
    with files.lock(folder):
        stored = files.read_sweep(folder)
        if stored["first_version"] == 1:
            raise ValueError(f"{folder} has format version 1, in which a sweep kept no checkpoint")
        changes = resume.changes(folder, "sweep", stored, flags)
        with files.blame_config(folder, also_flags=bool(changes)):
            job = _Sweep(runs.make_env(stored), stored | changes, flags)
        has_begun = (folder / files.CHECKPOINT).exists() or (folder / files.RANKING).exists()
        job.prepare(folder / files.CHECKPOINT if has_begun else None)
        if resume.take_up(folder, "sweep", stored, changes, job.steps):
            job.finish(folder)


class _Sweep:
    """A sweep's states, with the metrics of all its iterations so far."""

    def __init__(self, env: Env | HostEnv, settings: Settings, flags: Settings) -> None:
        if "eval_episodes" in flags and settings["opponent"] is None:
            raise ValueError("--eval-episodes has no effect on a sweep without --opponent")
        self.settings, self._grid = settings, runs.grid(settings)
        self._num_runs = len(self._grid) * settings["num_seeds"]
        iterations = settings["steps"] // runs.batch_size(settings)
        request = f"the metrics of {self._num_runs} runs of {iterations} iterations"
        needed = self._num_runs * iterations * memory.METRICS_BYTES
        memory.check_memory(needed, 1, request, "lower one of them")
        self._algorithms = runs.make_algorithms([settings | fields for fields, _ in self._grid])
        self._trainer = runs.make_trainer(env, settings)

    @property
    def steps(self) -> int:
        """Of each run."""
        iterations = sum(chunk["num_steps"].shape[-1] for chunk in self._chunks)
        return iterations * runs.batch_size(self.settings)

    def prepare(self, checkpoint: Path | None) -> None:
        """Makes the first states, or reads them, and compiles."""
        settings, start = self.settings, time.perf_counter()
        with status("compiling"):
            if checkpoint is None:
                self._result = jax.block_until_ready(self._from_start(0))
                self._chunks = [jax.device_get(self._result.metrics)]
            else:
                like = jax.eval_shape(lambda: self._from_start(1))
                saved = rljax.load(checkpoint, like=like)
                self._result, self._chunks = saved.run(0), [jax.device_get(saved.metrics)]
            opponent = borrowed.opponent(settings, jax.eval_shape(self._result.member, 0, 0))
        self._judge = Judge(self._trainer, settings["seed"], settings["eval_episodes"], opponent)
        self._compile_seconds = time.perf_counter() - start

    def finish(self, folder: Path) -> None:
        """Trains to the budget, then ranks and draws."""
        say(f"{len(self._grid)} settings x {self.settings['num_seeds']} seeds in {folder}")
        (folder / files.SUMMARY).unlink(missing_ok=True)
        before, again = self.steps, f"continue with {files.resume_command(folder, 'sweep')}"
        try:
            progress = self._loop(folder)
            if self.steps:
                self._report(folder, progress, before)
        except OSError as error:
            raise OSError(f"{error}; once that is mended, {again}") from error
        if progress.signal:
            message = f"stopped and saved; the ranking is that after {self.steps} steps; {again}"
            raise Stopped(progress.signal, message)
        _report_skips(np.asarray(self._whole().metrics["skipped_updates"]), self.settings)

    def _from_start(self, num_iterations: int) -> SweepResult:
        options = {name: self.settings[name] for name in ("num_seeds", "chunk_size")}
        if self.settings["swept_options"]:
            options["env_params"] = [env_params for _, env_params in self._grid]
        key = jax.random.key(self.settings["seed"])
        return rljax.sweep(
            key, self._trainer, self._algorithms, num_iterations=num_iterations, **options
        )

    def _loop(self, folder: Path) -> Progress:
        settings, batch, streak = self.settings, runs.batch_size(self.settings), 0
        with Progress(self.steps, settings["steps"], batch) as progress:
            self._save(folder)
            while streak < PATIENCE and (count := progress.next_chunk()):
                self._result = self._result.run(count)
                self._chunks.append(rows := jax.device_get(self._result.metrics))
                streak = streak + count if _is_all_skipped(rows["skipped_updates"], settings) else 0
                if time.monotonic() - self._saved_at >= settings["checkpoint_seconds"]:
                    self._save(folder)
                progress.advance(count * batch, rows)
            self._save(folder)
        return progress

    def _report(self, folder: Path, progress: Progress, before: int) -> None:
        result, axes = self._whole(), _axes(self.settings)
        points = [dict(zip(axes, [*a.values(), *b.values()], strict=True)) for a, b in self._grid]
        outcome = standings.of(result, self._judge)
        skips = np.asarray(result.metrics["skipped_updates"])
        columns = standings.columns(outcome.ranking, points, skips)
        steps = self._num_runs * (self.steps - before)
        summary = {
            "steps": self.steps,
            "best_index": outcome.best[0],
            "best_seed": outcome.best[1],
            "compile_seconds": self._compile_seconds,
            "train_seconds": progress.seconds,
            "steps_per_second": steps / progress.seconds if steps else None,
        }
        try:
            tables.write(folder / files.RANKING, columns)
            rljax.save(folder / files.SWEEP_METRICS, result.metrics)
            rljax.save(folder / files.BEST, result.member(*outcome.best))
            files.write_json(folder / files.SUMMARY, summary)
        finally:
            # Also on a full disk.
            say(f"{outcome.title}: the interquartile mean over seeds, and its 95% interval")
            standings.show(columns)
        env = self.settings["env"]
        pictures.draw_sweep(folder, env, axes, points, result.metrics, outcome.ranking)
        if math.isnan(outcome.ranking[0]["iqm"]):
            say("warning: no episode ended, so nothing is ranked; raise --steps")

    def _whole(self) -> SweepResult:
        self._chunks = [jax.tree.map(lambda *parts: np.concatenate(parts, -1), *self._chunks)]
        return self._result.replace(metrics=self._chunks[0])

    def _save(self, folder: Path) -> None:
        # States and metrics are in one file, so they cannot disagree.
        rljax.save(folder / files.CHECKPOINT, self._whole())
        self._saved_at = time.monotonic()


def _axes(settings: Settings) -> dict[str, list[Any]]:
    """The values that vary. An environment's option whose name is taken gets `env_` before it."""
    axes = {name: settings[name] for name in settings["swept_fields"]}
    for name, values in settings["swept_options"].items():
        while name in (*axes, *standings.OWN_COLUMNS, "ax"):
            name = f"env_{name}"
        axes[name] = values
    return axes


def _is_all_skipped(skips: np.ndarray, settings: Settings) -> bool:
    return bool(np.all(skips >= settings["num_epochs"] * settings["num_minibatches"]))


def _report_skips(skips: np.ndarray, settings: Settings) -> None:
    if _is_all_skipped(skips[..., -PATIENCE:], settings):
        raise FloatingPointError(
            "every run skips all its updates for a NaN or an infinity; `rljax train` with the same "
            "flags names the cause"
        )
    if count := skips.any(axis=-1).sum():
        say(f"warning: {count} runs skipped updates for a NaN or an infinity; see skipped_updates")
