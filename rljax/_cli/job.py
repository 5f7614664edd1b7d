"""What `rljax train` and `rljax sweep` share: starting or resuming, and the exit status."""

import abc
import time
from pathlib import Path
from typing import ClassVar

import jax

from rljax import envs
from rljax._cli import build, opponents
from rljax._cli.console import describe
from rljax._core.processes import lead, together
from rljax._runs import folders, homes, objects
from rljax._runs.evaluator import Evaluator
from rljax._runs.homes import Home
from rljax._runs.job import Job
from rljax._runs.pacing import Failed, Stop, say, status
from rljax._runs.schema import Settings, flag
from rljax._storage.files import is_url
from rljax._training.state import TrainState
from rljax.envs._protocol import Env, HostEnv


class Command(abc.ABC):
    """Builds a job from settings, and sees it to its end."""

    command: ClassVar[str]
    stop_message: ClassVar[str]
    title = "training"
    job: Job

    def __init__(self, env: Env | HostEnv, settings: Settings) -> None:
        self.settings, self.batch = settings, objects.batch_size(settings)
        self.trainer = objects.make_trainer(env, settings, settings.get("devices", 1))
        self.evaluator = Evaluator(self.trainer, settings, None)

    @abc.abstractmethod
    def compile(self, checkpoint: Path | None) -> TrainState:
        """Makes or reads the state, sets `job` and compiles. Returns the shapes of one run."""

    def report_complete(self, home: Home) -> None:
        """For a `--resume` with nothing left to train."""
        say(
            f"{home.name} is complete at {self.job.steps} steps; a larger --steps trains it further"
        )

    @classmethod
    def main(cls, flags: Settings) -> int:
        """Returns the exit status."""
        out, old = (x and _tidy(x) for x in (flags.pop("out", None), flags.pop("resume", None)))
        is_shared = jax.process_count() > 1 and cls.command == "train"
        if is_shared and flags.setdefault("devices", None) not in (None, jax.device_count()):
            raise ValueError(
                f"--devices is {flags['devices']}, but {jax.process_count()} processes train on "
                f"all their {jax.device_count()} devices: pass --devices all"
            )
        if flags.get("devices", 1) is None:
            flags["devices"] = jax.device_count()
        if old is None:
            return cls._start(out, flags)
        if out and out != old and Path(out).resolve() != Path(old).resolve():
            raise ValueError("--resume continues a run in place; to branch off, copy its folder")
        return cls._resume(old, flags)

    @classmethod
    def _start(cls, out: str | None, flags: Settings) -> int:
        def check_free() -> None:
            with homes.reading(out or "", [folders.CONFIG]) as folder:
                folders.check_free(folder)

        if out:
            lead(check_free)
        if "env" not in flags:
            example = f"`rljax {cls.command} CartPole-v1`"
            raise ValueError(f"{cls.command} needs an environment, as in {example}, or --resume")
        env = envs.make(flags["env"], **flags.get("env_option", {}))
        self = cls(env, together(lambda: build.resolve(cls.command, env, flags))[0])
        self._prepare(checkpoint=None, opponent_of=None)
        # Only now, so that a refused request leaves no folder in the way of the next try.
        place = out or lead(lambda: str(folders.fresh(cls.command, self.settings)))
        with homes.owning(place, folders.check_free) as home:
            lead(lambda: folders.record_start(home.path, cls.command, self.settings, 0, {}))
            self.job.open(home)
            return self._finish(home)

    @classmethod
    def _resume(cls, place: str, flags: Settings) -> int:
        with homes.owning(place, lambda folder: folders.read_settings(folder, cls.command)) as home:
            trained, changes = build.changes(folder := home.path, cls.command, flags)
            with folders.blame_config(folder, also_flags=bool(changes.keys() & flags.keys())):
                self = cls(objects.make_env(trained), trained | changes)
            checkpoint = folders.checkpoint_to_resume(folder)
            self._prepare(checkpoint, opponent_of=None if "opponent" in changes else folder)
            self.job.open(home)
            if self._take_up(home, trained, changes):
                return self._finish(home)
            self.report_complete(home)
            return 0

    def _prepare(self, checkpoint: Path | None, opponent_of: Path | None) -> None:
        start = time.perf_counter()
        with status("compiling"):
            like = self.compile(checkpoint)
            self.evaluator.opponent = opponents.load(self.settings, like, opponent_of)
        self.job.compile_seconds = time.perf_counter() - start

    def _take_up(self, home: Home, trained: Settings, changes: Settings) -> bool:
        """Stores the changes, unless the job is complete: then False."""
        folder, done, budget = home.path, self.job.steps, self.settings["steps"]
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
            lead(lambda: folders.drop_opponent(folder))
        pairs = {name: [trained[name], x] for name, x in changes.items()}
        lead(lambda: folders.record_start(folder, self.command, self.settings, done, pairs))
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

    def _finish(self, home: Home) -> int:
        say(f"{self.title} in {home.name}")
        stop, again = Stop(), folders.resume_command(home.name, self.command)
        try:
            opponents.keep(home, self.settings["opponent"], self.evaluator.opponent)
            self.job.finish(stop)
        except Failed:
            raise
        # A simulator may also give up with `sys.exit`.
        except (Exception, SystemExit) as error:
            message = f"{describe(error)}; once that is mended, continue with {again}"
            raise Failed(message) from error
        if stop.signal:
            say(f"{self.stop_message.format(self.job.steps)}; continue with {again}")
        return 128 + stop.signal if stop.signal else 0


def _tidy(place: str) -> str:
    return place if is_url(place) else str(Path(place))
