"""`rljax train`: a new run, or the rest of one."""

import contextlib
import json
import time
from pathlib import Path
from typing import Any

import jax

import rljax
from rljax._cli import build, pictures, tables, tensorboard
from rljax._cli import folder as files
from rljax._cli import settings as table
from rljax._cli.console import Progress, Stopped, say, status
from rljax._cli.evaluate import describe, scores
from rljax._cli.presets import Settings
from rljax._cli.settings import flag
from rljax._cli.skips import SkipWatch
from rljax._cli.tables import Columns
from rljax.envs._protocol import HostEnv

# Beside the algorithm's numbers, the settings that leave the state's meaning and layout alone.
_CHANGEABLE = (
    *("steps", "anneal_steps", "anneal_to", "checkpoint_seconds", "tensorboard"),
    *("num_epochs", "num_minibatches", "normalize_advantages"),
)


def train(flags: Settings) -> None:
    out, resume = flags.pop("out", None), flags.pop("resume", None)
    if resume is None:
        _start(out, flags)
    elif out is None or Path(out).resolve() == Path(resume).resolve():
        _resume(Path(resume), flags)
    else:
        raise ValueError("--resume continues a run in place; to branch off, copy its folder first")


def _start(out: str | None, flags: Settings) -> None:
    if "env" not in flags:
        raise ValueError("train needs an environment, as in `rljax train CartPole-v1`, or --resume")
    if out is not None:
        files.check_free(Path(out))
    env = rljax.envs.make(flags["env"])
    settings = build.resolve("train", env, flags)
    build.check_effect(settings, flags)
    run = _Run(env, settings)
    # Only now, so that a refused request leaves no folder in the way of the next try.
    with files.create(out, "train", settings) as folder:
        files.record_start(folder, 0, {})
        run.finish(folder, run.no_rows)


def _resume(folder: Path, flags: Settings) -> None:
    files.read_run(folder)
    with files.lock(folder):
        stored = files.read_run(folder)
        changes = _changes(stored, flags)
        settings = stored | changes
        build.check_effect(settings, flags)
        with files.blame_config(folder, also_flags=bool(changes)):
            run = _Run(rljax.envs.make(settings["env"]), settings)
        if (folder / files.CHECKPOINT).exists() or (folder / files.METRICS).exists():
            run.restore(folder / files.CHECKPOINT)
        history = run.history(folder / files.METRICS)
        done = run.state.steps
        if settings["steps"] < done:
            raise ValueError(f"--steps is the run's total, and {folder} has already taken {done}")
        if settings["steps"] - done < build.batch_size(settings):
            if unused := changes.keys() - {"steps"}:
                raise ValueError(
                    f"{flag(min(unused))} would have no effect: {folder} has no iteration left "
                    f"after {done} of its {settings['steps']} steps. Raise --steps"
                )
            if _is_summarised(folder, done):
                say(f"{folder} is complete at {done} steps; a larger --steps trains it further")
                return
        for name, value in changes.items():
            say(f"{flag(name)} changes from {stored[name]} to {value} at step {done}")
        files.record_start(folder, done, {name: [stored[name], x] for name, x in changes.items()})
        files.write_config(folder, "train", settings)
        run.finish(folder, history)


def _changes(stored: Settings, flags: Settings) -> Settings:
    """The flags that differ from a stored run. One that cannot be honoured is refused."""
    table.check_flags_apply(flags, "train", stored["algorithm"], stored["network"])
    fields = table.FIELDS[stored["algorithm"]]
    changes = {name: value for name, value in flags.items() if value != stored[name]}
    for name, value in changes.items():
        if name not in _CHANGEABLE and not (name in fields and fields[name].traced):
            cause = "it is fixed when a run starts"
        elif value is None or stored[name] is None:
            cause = "a change between None and a number alters the checkpoint's layout"
        elif name == "kl_coef" and stored["kl_coef_target"] is not None:
            cause = "the run adapts it"
        else:
            continue
        label = "the environment" if name == "env" else flag(name)
        raise ValueError(f"--resume cannot change {label} from {stored[name]} to {value}: {cause}")
    return changes


def _is_summarised(folder: Path, steps: int) -> bool:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        return json.loads((folder / files.SUMMARY).read_bytes())["steps"] == steps
    return False


class _Run:
    """A compiled trainer and its state."""

    def __init__(self, env: Any, settings: Settings) -> None:
        if settings["tensorboard"]:
            tensorboard.require()
        self.settings, self.trainer = settings, build.make_trainer(env, settings)
        # Only there can an iteration hold fewer live steps than the schedule foresees.
        self._on_host = isinstance(env, HostEnv)
        (algorithm,) = build.make_algorithms([settings])
        start = time.perf_counter()
        with status("compiling"):
            self.state: Any = self.trainer.init(jax.random.key(settings["seed"]), algorithm)
            self.no_rows = tables.to_columns(self.trainer.run(self.state, 0)[1], 0, 0)
        self.compile_seconds = time.perf_counter() - start

    def restore(self, path: Path) -> None:
        """Takes the state from a checkpoint, and the hyperparameters from the settings."""
        algorithm, saved = self.state.algorithm, rljax.load(path, like=self.state)
        if self.settings.get("kl_coef_target") is not None:
            algorithm = algorithm.replace(kl_coef=saved.algorithm.kl_coef)
        self.state = saved.replace(algorithm=algorithm)

    def history(self, path: Path) -> Columns:
        """The rows up to the state. Later ones were written after its save, and will come again."""
        if self.state.iteration == 0:
            return self.no_rows
        rows = tables.read(path, self.no_rows, int(self.state.iteration))
        if rows["steps"][-1] != self.state.steps:
            raise ValueError(f"{path} and {files.CHECKPOINT} disagree on the steps taken")
        return rows

    def finish(self, folder: Path, history: Columns) -> None:
        """Trains to the budget, then evaluates and draws."""
        say(f"training in {folder}")
        (folder / files.SUMMARY).unlink(missing_ok=True)
        before, again = self.state.steps, f"continue with {files.resume_command(folder)}"
        try:
            progress = self._loop(folder, history)
        except OSError as error:
            raise OSError(f"{error}; once that is mended, {again}") from error
        pictures.draw_run(folder)
        steps = self.state.steps
        if progress.signal:
            raise Stopped(progress.signal, f"stopped and saved at {steps} steps; {again}")
        say("saved; evaluating now. To skip that, press Ctrl-C, and see `rljax evaluate --help`")
        summary = scores(self.trainer, self.state, self.settings["seed"]) | {
            "compile_seconds": self.compile_seconds,
            "train_seconds": progress.seconds,
            "steps_per_second": (steps - before) / progress.seconds if steps > before else None,
        }
        files.write_json(folder / files.SUMMARY, summary)
        print(f"{folder}: {describe(summary)}")

    def _loop(self, folder: Path, history: Columns) -> Progress:
        settings, metrics_path = self.settings, folder / files.METRICS
        watch = SkipWatch(settings["num_epochs"] * settings["num_minibatches"])
        with contextlib.ExitStack() as stack:
            progress = Progress(self.state.steps, settings["steps"], build.batch_size(settings))
            stack.enter_context(progress)
            # The checkpoint comes first, so that metrics.csv never stands without one.
            self._save(folder)
            tables.write(metrics_path, history)
            if settings["tensorboard"]:
                log = tensorboard.Log(folder / "tensorboard", history)
                stack.callback(log.close)
            for count in progress.chunks(singly=self._on_host):
                if self._on_host:
                    self.state = build.follow_steps(self.state, settings, progress.done)
                state, metrics = self.trainer.run(self.state, count)
                rows = tables.to_columns(metrics, int(self.state.iteration), progress.done)
                tables.append(metrics_path, rows)
                if settings["tensorboard"]:
                    log.append(rows)
                self.state = state
                progress.advance(int(rows["steps"][-1]) - progress.done, rows)
                if not watch.goes_on(rows):
                    break
                if time.monotonic() - self._saved_at >= settings["checkpoint_seconds"]:
                    self._save(folder)
            self._save(folder)
        if not progress.signal:
            watch.finish(self.trainer, self.state)
        return progress

    def _save(self, folder: Path) -> None:
        # Every row that the checkpoint counts must be on the disk before it is.
        tables.sync(folder / files.METRICS)
        rljax.save(folder / files.CHECKPOINT, self.state)
        self._saved_at = time.monotonic()
