"""`rljax train`: one run."""

from pathlib import Path

import jax
import numpy as np

import rljax
from rljax._cli.console import show
from rljax._cli.job import Command
from rljax._runs import folders, logs, objects, schema
from rljax._runs.evaluator import Scores
from rljax._runs.pacing import say
from rljax._runs.run import Run
from rljax._runs.schema import Settings, flag
from rljax._runs.tables import Columns
from rljax._training.state import TrainState
from rljax.envs._protocol import Env, HostEnv


class Train(Command):
    command = "train"
    stop_message = "stopped and saved at {} steps"

    def __init__(self, env: Env | HostEnv, settings: Settings) -> None:
        if settings["tensorboard"]:
            logs.require_tensorboard()
        super().__init__(env, settings)
        (self._algorithm,) = objects.make_algorithms([settings])

    def compile(self, checkpoint: Path | None) -> TrainState:
        state = self._first_state() if checkpoint is None else self._restore(checkpoint)
        self.job = _InSteps(self.evaluator, state)
        return state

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
            like = objects.blank_state(self.trainer, self._algorithm)
        return objects.with_settings(rljax.load(path, like=like), self._algorithm)


class _InSteps(Run):
    """The command's budget is of live steps, and a simulator may spend some others on resets."""

    def no_metrics(self, state: TrainState) -> Columns:
        # This also compiles a host environment's programs, before anything is timed.
        return jax.device_get(self.trainer.run(state, 0)[1])

    def move_to(self, state: TrainState) -> None:
        super().move_to(state)
        self.done = self.steps

    def before_chunk(self) -> float:
        limit = super().before_chunk()
        return 1 if isinstance(self.trainer.env, HostEnv) else limit

    def train(self, num_iterations: int) -> Columns:
        state, settings = self.state, self.settings
        if isinstance(self.trainer.env, HostEnv) and settings["anneal_steps"] and self.steps:
            # A schedule counts iterations.
            stretch = int(state.iteration) * self.batch / self.steps
            length = objects.anneal_iterations(settings) * stretch
            stretched = {
                name: x.replace(num_iterations=np.asarray(length, x.num_iterations.dtype))
                for name, x in objects.schedules(state.algorithm).items()
            }
            self.state = state.replace(algorithm=state.algorithm.replace(**stretched))
        return super().train(num_iterations)

    def spell(self, setting: str) -> str:
        return flag(setting)

    def final_scores(self) -> Scores:
        say("saved; evaluating now. To skip that, press Ctrl-C, and see `rljax evaluate --help`")
        return super().final_scores()

    def tell(self, result: str) -> None:
        show(result)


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
