"""Learning curves from run folders, and the pictures that runs and sweeps leave there."""

import importlib.util
import io
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rljax import plot as drawing
from rljax._runs import folders, schema, tables
from rljax._runs.pacing import say
from rljax._runs.schema import Settings
from rljax._storage.files import write_atomically
from rljax._training.ranking import OF_SKIPS

# These do not make two runs different experiments.
_INCIDENTAL = (
    *("seed", "steps", "preset", "first_version", "devices", *schema.OF_LOOP),
    *("key", "weights"),
)
_MAX_CURVES = 10


def draw_run(folder: Path) -> None:
    if _can_draw():
        draw_runs({str(folder): folder}, "episode_return", folder / folders.CURVE)


def draw_sweep(
    folder: Path, env: str, axes: Settings, points: list[Settings], metrics: Any, ranking: Any
) -> None:
    if not _can_draw():
        return
    best = [entry["index"] for entry in ranking[:_MAX_CURVES]]
    labels = [_label(points[i]) for i in best] if points[0] else None
    ax = _new_axes(wide=len(best) > 4)
    drawing.curves({name: x[best] for name, x in metrics.items()}, labels=labels, ax=ax)
    part = f": the best {len(best)} of {len(points)} settings" if len(best) < len(points) else ""
    _save(ax, env + part, folder / folders.CURVE)
    if len(axes) == 2:
        _save(drawing.heatmap(ranking, ax=_new_axes(), **axes), env, folder / folders.HEATMAP)


def draw_runs(paths: Mapping[str, Path], metric: str, out: Path) -> None:
    """`paths` has each folder under the name that the user knows it by."""
    groups: dict[str, tuple[Settings, list[str], list[tables.Columns]]] = {}
    for own, folder in paths.items():
        command, stored = folders.read_any_config(folder)
        if command != "rljax.train":
            stored = folders.read_settings(folder, "train")
        settings = {name: x for name, x in stored.items() if name not in _INCIDENTAL}
        _, members, runs = groups.setdefault(json.dumps(settings), (settings, [], []))
        members.append(own)
        runs.append(_read(folder, metric, is_optional=tables.is_info(metric)))
    every_run = [run for _, _, runs in groups.values() for run in runs]
    if not any(metric in run for run in every_run):
        # This names the columns that there are.
        _read(next(iter(paths.values())), metric, is_optional=False)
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
        name = _label({k: settings[k] for k in differing}) if is_telling else members[0]
        name = str(settings.get("algorithm")) if len(groups) == 1 else name
        labels.append(name + (f" ({len(members)} runs)" if len(members) > 1 else ""))
    ax = _new_axes(wide=len(labels) > 4)
    drawing.curves([runs for _, _, runs in groups.values()], metric=metric, labels=labels, ax=ax)
    _save(ax, ", ".join(dict.fromkeys(map(title, every))), out)


def title(settings: Settings) -> str:
    """The task's name, or else its class, from inside any wrappers."""
    names = [x for k, x in settings.items() if re.fullmatch(r"env(\.env|\.task)*(\.name)?", k)]
    return str(settings.get("env.name", names[-1] if names else ""))


def _read(folder: Path, metric: str, is_optional: bool) -> tables.Columns:
    needed = [] if is_optional else [metric]
    return tables.read(folder / folders.METRICS, needed, optional=(metric, *OF_SKIPS))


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


def _save(ax: Any, text: str, path: Path) -> None:
    ax.set_title(text, parse_math=False)
    ax.figure.savefig(picture := io.BytesIO(), format=path.suffix[1:].lower())
    write_atomically(path, picture.getvalue())
