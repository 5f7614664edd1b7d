"""`rljax plot`, and the pictures that runs and sweeps leave in their folders."""

import importlib.util
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rljax import plot as drawing
from rljax._cli.console import say
from rljax._storage import folders, tables
from rljax._storage.files import write_atomically
from rljax._storage.schema import Settings
from rljax._training.ranking import OF_SKIPS

# These do not make two runs different experiments.
_INCIDENTAL = (
    *("seed", "steps", "preset", "first_version", "checkpoint_seconds", "tensorboard", "devices"),
    *("eval_every", "eval_episodes", "max_steps", "opponent"),
)
_FORMATS = (".png", ".svg", ".pdf")
_MAX_CURVES = 10


def plot(flags: Settings) -> None:
    paths = list({path.resolve(): path for path in map(folders.local, flags["folders"])}.values())
    metric = flags.get("metric", "episode_return")
    is_own = len(paths) == 1 and "metric" not in flags
    out = folders.local(flags.get("out", paths[0] / folders.CURVE if is_own else "curves.png"))
    if out.suffix.lower() not in _FORMATS:
        raise ValueError(f"--out must end in {', '.join(_FORMATS)}, got {out}")
    _draw_runs(paths, metric, out)
    print(out)


def draw_run(folder: Path) -> None:
    if _can_draw():
        _draw_runs([folder], "episode_return", folder / folders.CURVE)


def draw_sweep(
    folder: Path, env: str, axes: Settings, points: list[Settings], metrics: Any, ranking: Any
) -> None:
    if not _can_draw():
        return
    best = [entry["index"] for entry in ranking[:_MAX_CURVES]]
    labels = [_label(points[i]) for i in best] if axes else None
    ax = _new_axes(wide=len(best) > 4)
    drawing.curves({name: x[best] for name, x in metrics.items()}, labels=labels, ax=ax)
    part = f": the best {len(best)} of {len(points)} settings" if len(best) < len(points) else ""
    _save(ax, env + part, folder / folders.CURVE)
    if len(axes) == 2:
        _save(drawing.heatmap(ranking, ax=_new_axes(), **axes), env, folder / folders.HEATMAP)


def _draw_runs(paths: Sequence[Path], metric: str, out: Path) -> None:
    groups: dict[str, tuple[Settings, list[Path], list[tables.Columns]]] = {}
    for folder in paths:
        stored = folders.read_settings(folder, "train")
        settings = {name: x for name, x in stored.items() if name not in _INCIDENTAL}
        _, members, runs = groups.setdefault(json.dumps(settings), (settings, [], []))
        members.append(folder)
        runs.append(_read(folder, metric, is_optional=tables.is_info(metric)))
    every_run = [run for _, _, runs in groups.values() for run in runs]
    if not any(metric in run for run in every_run):
        # This names the columns that there are.
        _read(paths[0], metric, is_optional=False)
    for run in every_run:
        # An empty cell is no measurement, where a NaN would count as the worst.
        is_empty = np.ma.getmaskarray(run.setdefault(metric, np.ma.masked_all(len(run["steps"]))))
        run["num_episodes"] = np.where(is_empty, 0, run["num_episodes"])
    every = [settings for settings, _, _ in groups.values()]
    differing = [k for k, x in every[0].items() if any(other.get(k, x) != x for other in every)]
    labels = []
    for settings, members, _ in groups.values():
        # With many differences, or none that all runs have, a folder's name says more.
        is_telling = 0 < len(differing) <= 3 and all(name in settings for name in differing)
        name = _label({k: settings[k] for k in differing}) if is_telling else str(members[0])
        name = settings["algorithm"] if len(groups) == 1 else name
        labels.append(name + (f" ({len(members)} runs)" if len(members) > 1 else ""))
    ax = _new_axes(wide=len(labels) > 4)
    drawing.curves([runs for _, _, runs in groups.values()], metric=metric, labels=labels, ax=ax)
    _save(ax, ", ".join(dict.fromkeys(settings["env"] for settings in every)), out)


def _read(folder: Path, metric: str, is_optional: bool) -> tables.Columns:
    needed = [] if is_optional else [metric]
    run = tables.read(folder / folders.METRICS, needed, optional=(metric, *OF_SKIPS))
    # A curve adds `num_steps` up, and the rows may begin in the middle of the run.
    if metric != "num_steps":
        run["num_steps"] = np.diff(run["steps"], prepend=0)
    return run


def _label(values: Settings) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def _can_draw() -> bool:
    if importlib.util.find_spec("matplotlib") is None:
        say("no picture was drawn; for one, pip install matplotlib")
        return False
    return True


def _new_axes(wide: bool = False) -> Any:
    try:
        # Not pyplot, which would look for a display.
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("plot needs matplotlib: pip install matplotlib") from None
    return Figure(figsize=(10.5 if wide else 8, 4.5), dpi=120, layout="constrained").subplots()


def _save(ax: Any, title: str, path: Path) -> None:
    ax.set_title(title, parse_math=False)
    ax.figure.savefig(picture := io.BytesIO(), format=path.suffix[1:].lower())
    write_atomically(path, picture.getvalue())
