"""What `--resume` may change, and what is left to do."""

import contextlib
import json
from pathlib import Path

from rljax._cli import build
from rljax._cli.console import say
from rljax._storage import folder as files
from rljax._storage import runs
from rljax._storage import settings as table
from rljax._storage.settings import Settings, flag

# These leave the state alone.
_FREE = (
    *("steps", "checkpoint_seconds", "tensorboard", "chunk_size", "devices"),
    *("eval_every", "eval_episodes", "opponent"),
)
# Beside the algorithm's numbers, these leave the meaning and the layout of a run's state alone.
_OF_TRAINING = (
    *("anneal_steps", "anneal_to", "normalize_advantages"),
    *("num_epochs", "num_minibatches", "num_microbatches"),
)
_LABELS = {"env": "the environment", "swept_options": "--env-option"}


def take_folders(flags: Settings) -> tuple[Path | None, Path | None]:
    """Takes `--out` and `--resume` out of the flags."""
    out, resume = (files.local(flags.pop(x)) if x in flags else None for x in ("out", "resume"))
    if out and resume and out.resolve() != resume.resolve():
        raise ValueError("--resume continues a run in place; to branch off, copy its folder first")
    if out and not resume:
        files.check_free(out)
    return out, resume


def changes(folder: Path, command: str, stored: Settings, flags: Settings) -> Settings:
    """The flags that differ from a stored run. One that cannot be honoured is refused."""
    table.check_flags_apply(flags, command, stored["algorithm"], stored["network"])
    traced = [name for name, x in table.FIELDS[stored["algorithm"]].items() if x.traced]
    changed = {name: value for name, value in flags.items() if value != stored[name]}
    for name, value in changed.items():
        if name == "opponent" and (folder / files.EVALUATIONS).exists():
            cause = f"the scores in {files.EVALUATIONS} would not compare"
        elif name in _FREE:
            continue
        elif command == "sweep" or name not in (*_OF_TRAINING, *traced):
            cause = "it is fixed when a run starts"
        elif value is None or stored[name] is None:
            cause = "a change between None and a number alters the checkpoint's layout"
        elif name in runs.adapted_fields(stored):
            cause = "the run adapts it"
        else:
            continue
        label = _LABELS.get(name, flag(name))
        raise ValueError(f"--resume cannot change {label} from {stored[name]} to {value}: {cause}")
    build.check_effect(stored | changed, flags)
    return changed


def take_up(folder: Path, command: str, stored: Settings, changed: Settings, done: int) -> bool:
    """Stores the changes, unless the run is complete after its `done` steps: then False."""
    settings = stored | changed
    if settings["steps"] < done:
        raise ValueError(f"--steps is the run's total, and {folder} has already taken {done}")
    if settings["steps"] - done < runs.batch_size(settings):
        is_summarised = _is_summarised(folder, done)
        # These two still shape a final evaluation that is yet to come.
        used = {"steps"} if is_summarised else {"steps", "eval_episodes", "opponent"}
        if unused := changed.keys() - used:
            raise ValueError(
                f"{flag(min(unused))} would have no effect: {folder} has no iteration left "
                f"after {done} of its {settings['steps']} steps. Raise --steps"
            )
        if is_summarised:
            say(f"{folder} is complete at {done} steps; a larger --steps trains it further")
            return False
    files.record_start(folder, done, {name: [stored[name], x] for name, x in changed.items()})
    files.write_config(folder, command, settings)
    for name, value in changed.items():
        say(f"{flag(name)} changes from {stored[name]} to {value} at step {done}")
    return True


def _is_summarised(folder: Path, steps: int) -> bool:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        return json.loads((folder / files.SUMMARY).read_bytes())["steps"] == steps
    return False
