"""Weights from another run's folder: `--init-from` and `--opponent`."""

from pathlib import Path

import jax

import rljax
from rljax._cli import build
from rljax._storage import folder as files
from rljax._storage import runs
from rljax._storage import settings as table
from rljax._storage.settings import Settings, flag
from rljax._training.state import TrainState

Opponent = TrainState | str | None


def with_weights_of(folder: Path, state: TrainState, settings: Settings) -> TrainState:
    """Returns `state` with that run's parameters and observation statistics."""
    command, theirs = files.read_config(folder)
    path = files.weights_file(folder, command, theirs)
    state = rljax.load(path, like=state, only=["params"])
    # These can differ though every parameter has the same name and shape.
    for name in ("activation", "continuous", "critic_only", "normalize_obs"):
        if theirs[name] != settings[name]:
            raise ValueError(
                f"{folder} was trained with {flag(name)} {theirs[name]}, and this run has "
                f"{settings[name]}"
            )
    return rljax.load(path, like=state, only=["obs_stats"])


def opponent(settings: Settings, state: TrainState) -> Opponent:
    """What `Trainer.evaluate` takes. Of `state`, only the shapes are read."""
    if (name := settings["opponent"]) is None:
        return None
    if build.num_agents(runs.make_env(settings)) < 2:
        raise ValueError(f"--opponent needs several agents, and {settings['env']} has one")
    if name == "random":
        return name
    _, theirs = files.read_config(Path(name))
    for key in ("env", *table.NETWORK):
        if key != "initial_log_scale" and theirs.get(key) != settings.get(key):
            raise ValueError(
                f"--opponent {name} has {key} {theirs.get(key)}, and this run has "
                f"{settings.get(key)}: both play the same game with one kind of network"
            )
    _, other = rljax.load_run(name)
    if jax.tree.map(lambda x: x.shape, other.params) != jax.tree.map(
        lambda x: x.shape, state.params
    ):
        raise ValueError(
            f"--opponent {name} has parameters of other shapes; see its env_option and baseline"
        )
    return other
