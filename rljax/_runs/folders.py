"""The run folder: its files, its lock and its config.json. docs/formats.md describes them."""

import contextlib
import itertools
import json
import math
import re
import shlex
import shutil
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from rljax._runs import schema
from rljax._runs.schema import Settings
from rljax._storage.files import PathLike, is_url, write_atomically
from rljax._storage.migrations import VERSION

CONFIG = "config.json"
METRICS = "metrics.csv"
CHECKPOINT = "checkpoint.safetensors"
SUMMARY = "summary.json"
HISTORY = "history.jsonl"
CURVE = "curve.png"
RANKING = "ranking.csv"
SWEEP_METRICS = "metrics.safetensors"
HEATMAP = "heatmap.png"
EVALUATIONS = "evaluations.csv"
BEST = "best.safetensors"
OPPONENT = "opponent-copy"
_RESULTS = (METRICS, CHECKPOINT, SUMMARY, RANKING, SWEEP_METRICS, EVALUATIONS, BEST)
TENSORBOARD = "tensorboard"
_FILES = (CONFIG, *_RESULTS, HISTORY, CURVE, HEATMAP, OPPONENT)
# Copied in this order, a folder can go on wherever the copying stops.
IN_ORDER = (
    *(CONFIG, HISTORY, METRICS, CHECKPOINT, OPPONENT, BEST, EVALUATIONS),
    *(RANKING, SWEEP_METRICS, TENSORBOARD, CURVE, HEATMAP, SUMMARY),
)
# What config.json has as its `command` if it only describes a run, which cannot be built from it.
OF_PYTHON = ("rljax.train", "rljax.sweep")
FIXED = "it is fixed when a run starts"
_MAX_CONFIG_BYTES = 2**20
# Where a lock is only a file, filelock needs a second try to clear that of a dead process.
_LOCK_SECONDS = 1
_PACKAGES = ("rljax", "jax", "jaxlib", "optax")


def local(path: PathLike) -> Path:
    if is_url(path):
        raise ValueError(f"{path} is a URL, and this must be on a local disk")
    return Path(path)


def check_free(folder: Path, argument: str = "--out") -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, not a folder")
    for name in _FILES:
        if (folder / name).exists():
            other_way = ""
            # Without a readable config.json, nothing can be resumed.
            with contextlib.suppress(OSError, ValueError):
                command, _ = read_config(folder)
                other_way = f", or continue this one with {resume_command(folder, command)}"
            raise FileExistsError(
                f"{folder} already holds {name}, and a run is never overwritten. Choose another "
                f"{argument}{other_way}"
            )


def resume_command(folder: PathLike, command: str) -> str:
    return f"`rljax {command} --resume {shlex.quote(str(folder))}`"


@contextlib.contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Makes this process the only writer."""
    # Here, so that `import rljax` need not wait for it.
    import filelock

    path = folder / ".lock"
    # In a folder of links, this one leads to another folder's lock.
    if path.is_symlink():
        path.unlink()
    try:
        held = filelock.FileLock(path).acquire(timeout=_LOCK_SECONDS)
    except filelock.Timeout:
        raise OSError(
            f"{folder} is in use: another rljax process is writing to it. If none is, on any "
            f"machine, delete {path}"
        ) from None
    except OSError as error:
        raise OSError(f"{path} cannot be locked: {error}") from error
    with held:
        for leftover in folder.glob(".rljax-*.partial"):
            leftover.unlink()
        yield


def read_config(folder: Path) -> tuple[str, Settings]:
    """Returns the command that made the folder, and its settings."""
    command, settings = read_any_config(folder)
    if command in OF_PYTHON:
        raise ValueError(
            f"{folder} was written by {command}, and only that script can build its run. To go on, "
            f"run the script again. To use what it saved, call rljax.load('{folder / CHECKPOINT}', "
            f"like={'state' if command == 'rljax.train' else 'result'}) there"
        )
    return command, settings


def read_any_config(folder: Path) -> tuple[str, Settings]:
    """For a folder from Python, the settings are the run's description."""
    path = folder / CONFIG
    if not path.is_file():
        cause = f"it has no {CONFIG}" if folder.is_dir() else "there is no such folder"
        raise FileNotFoundError(f"{folder} is not a run folder: {cause}{_spare_config(folder)}")
    try:
        if path.stat().st_size > _MAX_CONFIG_BYTES:
            raise ValueError(f"it is larger than {_MAX_CONFIG_BYTES} bytes")
        return _parse_config(json.loads(path.read_bytes(), object_pairs_hook=_without_repeats))
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(
            f"{path} is not valid JSON in UTF-8: {error}{_spare_config(folder)}"
        ) from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def read_trained(folder: Path) -> Settings | None:
    """The settings of the latest start, which an edit of config.json leaves as they were.

    None if the history does not tell: it is optional, and its early releases held no settings.
    """
    path = folder / HISTORY
    for line in reversed(path.read_bytes().splitlines() if path.is_file() else []):
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            return _parse_config(json.loads(line)["config"])[1]
    return None


def edited(folder: Path, name: str, trained: Any, now: Any, cause: str) -> ValueError:
    return ValueError(
        f"{folder / CONFIG} has {name} {now}, but the run was trained with {trained}, and {cause}. "
        "Put that back, or start a new run"
    )


def read_summary(folder: Path, steps: int) -> dict[str, Any] | None:
    """None unless it is whole and of a run that took `steps`. It can always be made again."""
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError, KeyError, RecursionError):
        summary = json.loads((folder / SUMMARY).read_bytes())
        if summary["steps"] == steps and "train_seconds" in summary:
            return summary
    return None


def checkpoint_to_resume(folder: Path) -> Path | None:
    """None for a run that ended before its first save. Starting any other again would undo it."""
    path = folder / CHECKPOINT
    if path.exists():
        return path
    if results := [name for name in _RESULTS if (folder / name).exists()]:
        raise FileNotFoundError(
            f"No such file: {path}, though the folder holds {results[0]}. Put it back, or start a "
            "new run"
        )
    return None


def read_settings(folder: Path, command: str) -> Settings:
    """Refuses a folder that the other command wrote."""
    author, settings = read_config(folder)
    if author == command:
        return settings
    if author == "train":
        again = resume_command(folder, author)
        raise ValueError(f"{folder} holds one run; continue it with {again}")
    ways = ". `rljax sweep --resume` continues it, and `rljax evaluate --best` plays its best"
    raise ValueError(
        f"{folder} holds a sweep and not one run; see its {RANKING} and {CURVE}"
        + ways * (settings["first_version"] > 1)
    )


def has_opponent(folder: Path) -> bool:
    return (folder / OPPONENT / CONFIG).exists()


def drop_opponent(folder: Path) -> None:
    copy = folder / OPPONENT
    if copy.is_symlink():
        copy.unlink()
    elif copy.exists():
        shutil.rmtree(copy)


def weights_file(folder: Path, command: str, settings: Settings, best: bool = False) -> Path:
    """The checkpoint of one run: the last or the `best`, or a sweep's best run."""
    trained = read_trained(folder) or settings
    for name in schema.NETWORK:
        if trained.get(name) != settings.get(name):
            raise edited(folder, name, trained.get(name), settings.get(name), FIXED)
    if command == "train" and not best:
        return folder / CHECKPOINT
    if (folder / BEST).exists():
        return folder / BEST
    if command == "train":
        cause = "a run keeps one once --eval-every has evaluated it"
    elif settings["first_version"] == 1:
        cause = "in format version 1 a sweep kept no weights"
    else:
        cause = f"the sweep is not ranked yet; continue it with {resume_command(folder, command)}"
    raise FileNotFoundError(f"{folder} has no {BEST}: {cause}")


@contextlib.contextmanager
def blame_config(folder: Path, also_flags: bool = False) -> Iterator[None]:
    """Names config.json in the errors of whatever is built from it."""
    try:
        yield
    except (ValueError, TypeError) as error:
        source = f"{folder / CONFIG}{' with these flags' * also_flags}"
        raise ValueError(f"{source}: {error}") from error


def write_config(folder: Path, command: str, settings: Settings) -> None:
    write_json(folder / CONFIG, _config(command, settings))


def record_start(
    folder: Path, command: str, settings: Settings, steps: int, changes: dict[str, list[Any]]
) -> None:
    """Writes config.json, and in the history where a process took the run up, and with what."""
    # A folder is a run's once it has this, and an edit of it is found against the history.
    if not (folder / CONFIG).exists():
        write_config(folder, command, settings)
    versions = {p.name: p.version for n in _PACKAGES for p in metadata.distributions(name=n)}
    path = folder / HISTORY
    earlier = path.read_bytes().strip().splitlines() if path.is_file() else []
    line = {"steps": steps, "changes": changes, "versions": versions}
    line["config"] = _config(command, settings)
    write_atomically(path, b"\n".join([*earlier, to_json(line).encode(), b""]))
    write_config(folder, command, settings)


def write_json(path: Path, values: dict[str, Any]) -> None:
    write_atomically(path, f"{to_json(values, indent=2)}\n".encode())


def to_json(values: dict[str, Any], indent: int | None = None) -> str:
    """Strict JSON, which has no NaN: such a value becomes null."""
    lost = [name for name, x in values.items() if isinstance(x, float) and not math.isfinite(x)]
    return json.dumps(values | dict.fromkeys(lost), indent=indent)


def _config(command: str, settings: Settings) -> dict[str, Any]:
    return {"version": VERSION, "command": command} | settings


def _parse_config(stored: Any) -> tuple[str, Settings]:
    if not isinstance(stored, dict) or "version" not in stored:
        raise ValueError("it has no format version, so rljax did not write it")
    version = schema.count("").read("version", stored.pop("version"))
    if version > VERSION:
        raise ValueError(f"its format version is above {VERSION}; it needs a newer rljax")
    if "command" not in stored:
        raise ValueError("it lacks command")
    if stored["command"] in OF_PYTHON:
        return stored.pop("command"), stored
    command = schema.Setting(str, "", schema.BY_COMMAND).read("command", stored.pop("command"))
    return command, schema.read_stored(command, stored, version)


def _spare_config(folder: Path) -> str:
    return f'; the last line of {HISTORY} has a copy, as "config"' if read_trained(folder) else ""


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = {}
    for name, value in pairs:
        if name in values:
            raise ValueError(f"{name!r} is given twice")
        values[name] = value
    return values


def fresh(command: str, settings: Settings) -> Path:
    """A new folder under runs/."""
    parts = [settings["env"], settings["algorithm"], *["sweep"] * (command == "sweep")]
    stem = re.sub(r"[^\w.-]", "-", "-".join(parts))
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        folder = Path("runs", f"{stem}-{number}")
        # Of two processes that start together, mkdir lets only one have the name.
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
