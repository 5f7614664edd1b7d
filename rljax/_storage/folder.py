"""The run folder: its files, its lock and its config.json. docs/formats.md describes them."""

import contextlib
import itertools
import json
import math
import re
import shlex
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from rljax._storage import settings as table
from rljax._storage.files import PathLike, is_url, write_atomically
from rljax._storage.migrations import VERSION
from rljax._storage.settings import Settings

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
_FILES = (
    *(CONFIG, METRICS, CHECKPOINT, SUMMARY, HISTORY, CURVE),
    *(RANKING, SWEEP_METRICS, HEATMAP, EVALUATIONS, BEST),
)
_MAX_CONFIG_BYTES = 2**20
_PACKAGES = ("rljax", "jax", "jaxlib", "optax")


def local(path: PathLike) -> Path:
    if is_url(path):
        raise ValueError(f"{path} is a URL, and run folders and pictures are on a local disk")
    return Path(path)


def check_free(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, not a folder")
    for name in _FILES:
        if (folder / name).exists():
            command = "train"
            with contextlib.suppress(OSError, ValueError):
                command, _ = read_config(folder)
            raise FileExistsError(
                f"{folder} already holds {name}, and a run is never overwritten. Choose another "
                f"--out, or continue a run with {resume_command(folder, command)}"
            )


def resume_command(folder: Path, command: str = "train") -> str:
    return f"`rljax {command} --resume {shlex.quote(str(folder))}`"


@contextlib.contextmanager
def create(out: Path | None, command: str, settings: Settings) -> Iterator[Path]:
    """Makes `out`, or a fresh folder under runs/, writes config.json and holds the lock."""
    folder = _fresh(command, settings) if out is None else out
    folder.mkdir(parents=True, exist_ok=True)
    with lock(folder):
        check_free(folder)
        write_config(folder, command, settings)
        yield folder


@contextlib.contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Makes this process the only writer. The system frees the lock however the process ends."""
    # Windows has none, and `import rljax` must work there.
    import fcntl

    with (folder / ".lock").open("a") as file:
        try:
            # Unlike flock, lockf is not inherited by a simulator's workers, which may outlive us.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise OSError(f"{folder} is in use: another rljax process is writing to it") from None
        for leftover in folder.glob(".rljax-*.partial"):
            leftover.unlink()
        yield


def read_config(folder: Path) -> tuple[str, Settings]:
    """Returns the command that made the folder, and its settings."""
    path = folder / CONFIG
    if not path.is_file():
        cause = f"it has no {CONFIG}" if folder.is_dir() else "there is no such folder"
        raise FileNotFoundError(f"{folder} is not a run folder: {cause}")
    try:
        if path.stat().st_size > _MAX_CONFIG_BYTES:
            raise ValueError(f"it is larger than {_MAX_CONFIG_BYTES} bytes")
        stored = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
        if not isinstance(stored, dict) or "version" not in stored:
            raise ValueError("it has no format version, so rljax did not write it")
        version = table.count("").read("version", stored.pop("version"))
        if version > VERSION:
            raise ValueError(f"its format version is above {VERSION}; it needs a newer rljax")
        if "command" not in stored:
            raise ValueError("it lacks command")
        command = table.Setting(str, "", table.BY_COMMAND).read("command", stored.pop("command"))
        return command, table.read_stored(command, stored, version)
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON in UTF-8: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def read_run(folder: Path) -> Settings:
    command, settings = read_config(folder)
    if command != "train":
        raise ValueError(
            f"{folder} holds a sweep and not one run; see its {RANKING} and {CURVE}. `rljax sweep "
            "--resume` continues it, and `rljax evaluate --best` plays its best run"
        )
    return settings


def read_sweep(folder: Path) -> Settings:
    command, settings = read_config(folder)
    if command != "sweep":
        raise ValueError(f"{folder} holds one run; continue it with {resume_command(folder)}")
    return settings


def weights_file(folder: Path, command: str, settings: Settings, best: bool = False) -> Path:
    """The checkpoint of one run: the last or the `best`, or a sweep's best run."""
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
    write_json(folder / CONFIG, {"version": VERSION, "command": command} | settings)


def record_start(folder: Path, steps: int, changes: dict[str, list[Any]]) -> None:
    """Adds a line to the history: where a process took the run up, and with what."""
    versions = {p.name: p.version for n in _PACKAGES for p in metadata.distributions(name=n)}
    path = folder / HISTORY
    earlier = path.read_bytes().rstrip() + b"\n" if path.is_file() else b""
    line = to_json({"steps": steps, "changes": changes, "versions": versions})
    write_atomically(path, earlier + f"{line}\n".encode())


def write_json(path: Path, values: dict[str, Any]) -> None:
    write_atomically(path, f"{to_json(values, indent=2)}\n".encode())


def to_json(values: dict[str, Any], indent: int | None = None) -> str:
    """Strict JSON, which has no NaN: such a value becomes null."""
    lost = [name for name, x in values.items() if isinstance(x, float) and not math.isfinite(x)]
    return json.dumps(values | dict.fromkeys(lost), indent=indent)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = {}
    for name, value in pairs:
        if name in values:
            raise ValueError(f"{name!r} is given twice")
        values[name] = value
    return values


def _fresh(command: str, settings: Settings) -> Path:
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
