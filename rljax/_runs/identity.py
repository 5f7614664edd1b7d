"""What makes two calls from Python the same run, as the config.json of its folder keeps it."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from rljax._algorithms.algorithm import Algorithm
from rljax._core.options import checksum, describe
from rljax._core.records import PyTree
from rljax._core.trees import is_float
from rljax._networks.architectures import arguments_of_built_in
from rljax._networks.units import without_units
from rljax._runs import folders
from rljax._runs.schema import Settings
from rljax._storage.processes import to_host
from rljax._training.state import TrainState
from rljax._training.trainer import Trainer

# Another device draws the same first weights only to rounding.
_TOLERANCE = 1e-4
_SHOWN = 3


def description(
    trainer: Trainer, state: TrainState, algorithm: Algorithm, env_params: PyTree, **more: Any
) -> Settings:
    """Of the first `state`, or a sweep's states. It is whole on process 0."""
    parts: Settings = {"env": trainer.env, "network": arguments_of_built_in(trainer.network)}
    parts |= vars(trainer._runner.setup) | {"algorithm": algorithm, "env_params": env_params} | more
    entries = {k: x for name, part in parts.items() for k, x in describe(name, part).items()}
    if entries["network"] is not None:
        entries["network"] = "built in"
    # The units are left out, since they may come from a simulator's first observations.
    weights = jax.tree.leaves(without_units((state.params, state.learned)))
    shapes = [np.shape(x) for x in (*weights, *jax.tree.leaves(state.actors.obs))]
    sketches = (_sketch(to_host(x, [0]), i) for i, x in enumerate(weights) if is_float(x))
    sketch = sum(sketches, np.zeros(3)).tolist()
    return entries | {"shapes": checksum(str(shapes).encode()), "weights": sketch}


def check(command: str, ours: Settings, folder: Path) -> None:
    """Refuses a folder that holds anything but this run."""
    if not (folder / folders.CONFIG).exists():
        folders.check_free(folder, "folder")
        names = (x.name for x in folder.glob("*") if not x.name.startswith((".lock", ".rljax-")))
        if other := min(names, default=None):
            raise FileExistsError(
                f"{folder} holds {other} and no run, so nothing is written there. Choose an empty "
                "or a new folder"
            )
        return
    author, theirs = folders.read_any_config(folder)
    if author != command:
        origin = author if author in folders.OF_PYTHON else f"the command `rljax {author}`"
        raise FileExistsError(f"{folder} holds a run of {origin}. Choose another folder")
    # A name that only one has is an option that came or went with the code.
    differing = [k for k, x in ours.items() if not _agree(k, x, theirs.get(k, x))]
    if differing:
        shown = [_in_words(name, theirs[name], ours[name]) for name in differing[:_SHOWN]]
        raise ValueError(
            f"{folder} holds another run: {'; '.join(shown)}. Choose another folder. To go on from "
            f"this one's state there, start with rljax.load('{folder / folders.CHECKPOINT}', like=)"
        )


def _agree(name: str, ours: Any, theirs: Any) -> bool:
    if name == "weights" and np.shape(theirs) == np.shape(ours):
        return np.allclose(np.asarray(theirs, float), ours, rtol=0, atol=_TOLERANCE)
    return bool(ours == theirs)


def _in_words(name: str, theirs: Any, ours: Any) -> str:
    if name in ("shapes", "weights"):
        return f"the first state's {name} differ"
    return f"{name} is {theirs!r} there and {ours!r} here"


def _sketch(x: np.ndarray, index: int) -> np.ndarray:
    """Three numbers that a change of direction or of size moves, and that rounding does not."""
    x = np.nan_to_num(np.ravel(x).astype(np.float32), posinf=0, neginf=0)
    angles, size = np.arange(x.size) + index / 2, np.linalg.norm(x.astype(float)) + 0.01
    return np.array([x @ np.cos(angles) / size, x @ np.sin(angles) / size, np.log(size)])
