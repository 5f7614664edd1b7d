"""From flags to a new or a resumed run's settings. A flag that cannot take effect is refused."""

from pathlib import Path
from typing import Any

from rljax._algorithms.algorithm import adapted_fields
from rljax._runs import folders, objects, recipe, schema
from rljax._runs.schema import Settings, flag
from rljax._runs.traits import traits_of
from rljax.envs._protocol import Env, HostEnv

# `--resume` may change these, which leave the state alone.
_FREE = ("steps", "chunk_size", "devices", *schema.OF_LOOP)
_OF_SCHEDULE = ("anneal_steps", "anneal_to", "warmup_steps", "horizon_growth")
# Beside the algorithm's numbers, these leave the meaning and the layout of a run's state alone.
_OF_TRAINING = (
    *_OF_SCHEDULE,
    *("normalize_advantages", "num_epochs", "num_minibatches", "num_microbatches"),
)
# These say how a run began, and nothing reads them afterwards.
_RECORDS = ("preset", "init_from")
_LABELS = {"env": "the environment", "swept_options": "--env-option"}


def resolve(command: str, env: Env | HostEnv, flags: Settings) -> Settings:
    """A new run's config.json: the settings that the flags lead to, and that the command has."""
    task, inherited = traits_of(env), {} if flags.get("preset") else _inherited(flags)
    settings = recipe.resolve(command, task, flags, inherited)
    if flags.get("normalize_obs") and not task.numbers(settings["unit_free"]):
        raise ValueError("--normalize-obs has no effect: the observation has no float entry")
    return settings


def changes(folder: Path, command: str, flags: Settings) -> tuple[Settings, Settings]:
    """The settings that the run was trained with, and what the flags and config.json change.

    An edit of config.json counts as the flag would. One that cannot be honoured is refused.
    """
    stored = folders.read_settings(folder, command)
    if command == "sweep" and stored["first_version"] == 1:
        raise ValueError(f"{folder} has format version 1, in which a sweep kept no checkpoint")
    schema.check_flags_apply(flags, command, stored["algorithm"], stored["network"])
    trained = (folders.checkpoint_to_resume(folder) and folders.read_trained(folder)) or stored
    trained = trained | {name: stored[name] for name in _RECORDS if name in stored}
    changed = {name: x for name, x in (stored | flags).items() if x != trained.get(name)}
    for name, value in changed.items():
        if (cause := _obstacle(folder, command, trained, name, value)) is None:
            continue
        if name not in flags:
            raise folders.edited(folder, name, trained.get(name), value, cause)
        label = _LABELS.get(name, flag(name))
        raise ValueError(f"--resume cannot change {label} from {trained[name]} to {value}: {cause}")
    recipe.check_effect(trained | changed, flags)
    return trained, changed


def _inherited(flags: Settings) -> Settings:
    """The network of the run whose weights must fit, which today's recipe might not choose."""
    source = flags.get("init_from") or flags.get("opponent")
    if source in (None, "random"):
        return {}
    theirs = folders.read_config(Path(source))[1]
    names = schema.of_policy(theirs) + ["normalize_obs", "unit_free"] * bool(flags.get("init_from"))
    return {name: theirs[name] for name in names}


def _obstacle(folder: Path, command: str, trained: Settings, name: str, value: Any) -> str | None:
    """Why a setting cannot take a new value, if it cannot."""
    if name == "opponent" and (folder / folders.EVALUATIONS).exists():
        # A folder without a copy of its opponent must be told where that has moved.
        are_folders = not {trained[name], value} & {None, "random"}
        if folders.has_opponent(folder) or not are_folders:
            return f"the scores in {folders.EVALUATIONS} would not compare, unless you move it away"
    if name in _FREE:
        return None
    traced = [name for name, x in schema.FIELDS[trained["algorithm"]].items() if x.traced]
    if name not in (_OF_SCHEDULE if command == "sweep" else (*_OF_TRAINING, *traced)):
        return folders.FIXED
    if value is None or trained[name] is None:
        return "a change between None and a number alters the checkpoint's layout"
    if name in _OF_SCHEDULE and trained["anneal_steps"] is None:
        return "the run has no schedule"
    (algorithm,) = objects.make_algorithms([trained | objects.grid(trained)[0][0]])
    return "the run adapts it" if name in adapted_fields(algorithm) else None
