"""`--opponent`: another run's policy, and the copy of it that a run's folder keeps."""

from pathlib import Path
from typing import Any

import jax

import rljax
from rljax._core.processes import lead
from rljax._networks.units import without_units
from rljax._runs import folders, schema
from rljax._runs.homes import Home
from rljax._runs.pacing import say
from rljax._runs.schema import Settings
from rljax._training.state import TrainState


def load(settings: Settings, like: TrainState, run: Path | None) -> Any:
    """`like` gives a state's shapes. `run` began with this opponent, and may hold a copy of it."""
    name = settings["opponent"]
    if name is not None and like.actors.episode_step.size == settings["num_envs"]:
        raise ValueError(f"--opponent needs several agents, and {settings['env']} has one")
    if name in (None, "random"):
        return name
    if run and folders.has_opponent(run):
        copy = run / folders.OPPONENT
        try:
            return _load_opponent(copy, settings, like)
        except (ValueError, OSError) as error:
            raise ValueError(f"{error}; delete {copy} to use {name}") from error
    if run and not Path(name).exists():
        raise FileNotFoundError(
            f"{run} has no copy of its opponent, and {name} is gone; give --opponent the "
            "folder where that is now"
        )
    return _load_opponent(Path(name), settings, like)


def keep(home: Home, name: str | None, opponent: Any) -> None:
    """Copies it into the run's folder, since its own may move or train on."""
    if name is None or name == "random" or lead(lambda: folders.has_opponent(home.path)):
        return
    if (home.path / folders.EVALUATIONS).exists():
        say(
            f"warning: {home.name} had no copy of its opponent, and takes one now. If that has "
            f"trained on, the earlier rows of {folders.EVALUATIONS} are against other weights"
        )
    command, settings = folders.read_config(Path(name))
    weights = folders.CHECKPOINT if command == "train" else folders.BEST
    home.save(f"{folders.OPPONENT}/{weights}", opponent)
    # Last, since it marks the copy as whole.
    lead(lambda: folders.write_config(home.path / folders.OPPONENT, command, settings))


def _load_opponent(folder: Path, settings: Settings, like: TrainState) -> TrainState:
    _, theirs = folders.read_config(folder)
    for key in ("env", *schema.of_policy(theirs)):
        if theirs.get(key) != settings.get(key):
            raise ValueError(
                f"--opponent {folder} has {key} {theirs.get(key)}, and this run has "
                f"{settings.get(key)}: both play the same game with one kind of network"
            )
    _, other = rljax.load_run(folder)
    if _weight_shapes(other) != _weight_shapes(like):
        raise ValueError(
            f"--opponent {folder} has parameters of other shapes; see its env_option and baseline"
        )
    return other


def _weight_shapes(state: TrainState) -> list[tuple[int, ...]]:
    return [x.shape for x in jax.tree.leaves(without_units(state.params))]
