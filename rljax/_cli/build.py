"""From flags to a new or a resumed run's settings. A flag that cannot take effect is refused."""

from pathlib import Path
from typing import Any

from rljax._recipe import complete, traits_of
from rljax._storage import folders, runs, schema
from rljax._storage.schema import Settings, flag
from rljax.envs._protocol import Env, HostEnv

# `--resume` may change these, which leave the state alone.
_FREE = (
    *("steps", "checkpoint_seconds", "tensorboard", "chunk_size", "devices"),
    *("eval_every", "eval_episodes", "max_steps", "opponent"),
)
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
    task = traits_of(env)
    chosen = complete(task, flags if flags.get("preset") else _inherited(flags) | flags)
    if flags.get("normalize_obs") and not task.numbers(chosen["unit_free"]):
        raise ValueError("--normalize-obs has no effect: the observation has no float entry")
    algorithm, network = chosen["algorithm"], chosen["network"]
    schema.check_flags_apply(flags, command, algorithm, network)
    fields = schema.FIELDS[algorithm]
    chosen["swept_fields"] = [x for x in flags if x in fields and isinstance(flags[x], list)]
    known = schema.applicable(command, algorithm, network)
    settings = schema.read_stored(command, {name: chosen[name] for name in known})
    _check_effect(settings, flags)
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
    _check_effect(trained | changed, flags)
    return trained, changed


def _check_effect(settings: Settings, flags: Settings) -> None:
    """Refuses a flag that would do nothing, and steps that would train nothing."""
    has_layers = settings["network"] != "mlp" or settings["hidden_sizes"]
    evaluates = "num_seeds" not in settings or settings["opponent"]
    for name, has_effect, need in [
        ("anneal_to", settings["anneal_steps"], "--anneal-steps"),
        ("warmup_steps", settings["anneal_steps"], "--anneal-steps"),
        ("horizon_growth", settings["anneal_steps"], "--anneal-steps"),
        ("horizon_growth", settings["gamma"] not in (1, [1]), "a --gamma below 1"),
        ("reward_clip", settings["normalize_rewards"], "--normalize-rewards"),
        ("activation", has_layers, "a hidden layer"),
        ("shared", has_layers, "a hidden layer"),
        ("value_coef", runs.has_critic(settings), "--baseline critic"),
        ("eval_episodes", evaluates, "--opponent, in a sweep"),
    ]:
        if flags.get(name) is not None and not has_effect:
            raise ValueError(f"{flag(name)} has no effect without {need}")
    limits = settings["max_grad_norm"]
    if 0 in (limits if isinstance(limits, list) else [limits]):
        raise ValueError(
            "--max-grad-norm 0 would shrink every gradient to nothing; for no limit, pass "
            "--max-grad-norm None to a new run, or 1e30 to `train --resume`"
        )
    if settings.get("desired_kl") is not None and settings["anneal_steps"]:
        raise ValueError("--desired-kl adapts the learning rate, so it takes no --anneal-steps")
    if settings["critic_only"] and (settings["shared"] or not runs.has_critic(settings)):
        raise ValueError(
            f"only a separate critic may see {', '.join(settings['critic_only'])}, and there is "
            "none. To show the actor everything, pass --critic-only with no name"
        )
    _check_steps(settings, flags)


def _check_steps(settings: Settings, flags: Settings) -> None:
    steps, batch = settings["steps"], runs.batch_size(settings)
    if steps < batch:
        raise ValueError(
            f"--steps {steps} is less than one iteration, which takes {batch} steps "
            f"(--num-envs {settings['num_envs']} x --rollout-length {settings['rollout_length']})"
        )
    if (every := flags.get("eval_every")) and every > steps - steps % batch:
        raise ValueError(
            f"--eval-every {every} has no effect: the run ends after {steps - steps % batch} steps"
        )
    falls_to_zero = settings["anneal_steps"] and not settings["anneal_to"]
    if falls_to_zero and steps // batch > runs.anneal_iterations(settings):
        raise ValueError(
            f"the learning rate is 0 after {settings['anneal_steps']} of the {steps} steps, so the "
            "rest would learn nothing; raise --anneal-steps or --anneal-to"
        )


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
    return "the run adapts it" if name in runs.adapted_fields(trained) else None
