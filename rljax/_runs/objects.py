"""From a run's settings to the library's objects, and from its folder to its state."""

import itertools
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rljax._algorithms.algorithm import Algorithm, adapted_fields
from rljax._algorithms.schedules import Schedule, anneal, is_schedule
from rljax._networks.contract import AnyNetwork
from rljax._runs import folders, homes, schema
from rljax._runs.schema import Settings
from rljax._storage.checkpoint import load
from rljax._storage.files import PathLike
from rljax._training.state import TrainState
from rljax._training.trainer import Trainer
from rljax.envs._make import make_stored
from rljax.envs._protocol import Env, HostEnv

OF_TRAINER = (
    *("num_envs", "rollout_length", "normalize_obs", "normalize_rewards", "reward_clip"),
    *("unit_free", "stagger"),
)


def load_run(folder: PathLike) -> tuple[Trainer, TrainState]:
    """Host-only: the trainer and the last state of a folder that `rljax train` wrote.

    For a folder of `rljax sweep`, the state is the best run of the best setting. The trainer is
    for one device, however many the run had. It runs no code from the folder.

    Example:
        >>> import rljax
        >>> rljax.load_run("runs/nowhere")
        Traceback (most recent call last):
        FileNotFoundError: runs/nowhere is not a run folder: there is no such folder
    """
    with homes.reading(folder) as local:
        return open_run(local)


def open_run(folder: Path, best: bool = False) -> tuple[Trainer, TrainState]:
    """With `best`, the state is that of the run's best evaluation. A sweep has no other."""
    command, settings = folders.read_config(folder)
    path = folders.weights_file(folder, command, settings, best)
    with folders.blame_config(folder):
        trainer = make_trainer(make_env(settings), settings)
        fields, options = grid(settings)[0]
        (algorithm,) = make_algorithms([settings | fields])
        like = blank_state(trainer, algorithm, options or None)
    state = load(path, like=like)
    is_latest = path.name == folders.CHECKPOINT
    return trainer, with_settings(state, algorithm) if is_latest else state


def blank_state(trainer: Trainer, algorithm: Algorithm, env_params: Any = None) -> TrainState:
    """A state's shapes, to load into, without the time that drawing its weights would take."""
    return jax.eval_shape(lambda: trainer.init(jax.random.key(0), algorithm, env_params=env_params))


def with_settings(state: TrainState, algorithm: Algorithm) -> TrainState:
    """The settings' hyperparameters win over the checkpoint's, but for those that adapt."""
    kept = {name: getattr(state.algorithm, name) for name in adapted_fields(algorithm)}
    return state.replace(algorithm=algorithm.replace(**kept) if kept else algorithm)


def schedules(algorithm: Algorithm) -> dict[str, Schedule]:
    return {name: x for name, x in vars(algorithm).items() if is_schedule(x)}


def grid(settings: Settings) -> list[tuple[Settings, Settings]]:
    """The algorithm's fields and the environment's options that vary, for each setting."""
    fields = {name: settings[name] for name in settings.get("swept_fields", ())}
    return list(itertools.product(_points(fields), _points(settings.get("swept_options", {}))))


def make_env(settings: Settings) -> Env | HostEnv:
    format_1 = settings["first_version"] == 1
    return make_stored(settings["env"], settings["env_option"], format_1=format_1)


def make_algorithms(runs: list[Settings]) -> list[Algorithm]:
    """One algorithm a run. An option that has no effect in any of them is refused."""
    algorithms, complaints = [], []
    for settings in runs:
        known = schema.FIELDS[settings["algorithm"]]
        fields = {name: x for name, x in settings.items() if name in known}
        fields["optimizer"] = schema.OPTIMIZERS[fields["optimizer"]]
        rate, warmup = fields["learning_rate"], settings["warmup_steps"]
        if settings["anneal_steps"] is not None and rate is not None:
            length, end = anneal_iterations(settings), rate * settings["anneal_to"]
            warmup = warmup and min(warmup / batch_size(settings), length)
            fields["learning_rate"] = anneal(rate, end, length, warmup=warmup)
            if (barrier := fields.get("barrier_coef")) is not None:
                fields["barrier_coef"] = anneal(barrier, barrier * settings["anneal_to"], length)
            if (growth := settings["horizon_growth"]) and (gamma := fields["gamma"]) is not None:
                fields["gamma"] = anneal(gamma, 1 - (1 - gamma) / growth, length)
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            algorithms.append(schema.ALGORITHMS[settings["algorithm"]](**fields))
        complaints.append({str(x.message) for x in caught if issubclass(x.category, UserWarning)})
    if always := set.intersection(*complaints):
        raise ValueError("; ".join(sorted(always)))
    return algorithms


def make_network(env: Env | HostEnv, settings: Settings) -> AnyNetwork:
    options = {name: settings[name] for name in schema.NETWORK if name in settings}
    options["activation"] = schema.ACTIVATIONS[options["activation"]]
    options["critic"] = has_critic(settings)
    return schema.NETWORKS[options.pop("network")](env.action_space, **options)


def make_trainer(env: Env | HostEnv, settings: Settings, num_devices: int = 1) -> Trainer:
    options = {name: settings[name] for name in OF_TRAINER}
    return Trainer(env, make_network(env, settings), mesh=make_mesh(num_devices), **options)


def make_mesh(count: int) -> jax.sharding.Mesh | None:
    if count > jax.device_count():
        raise ValueError(f"--devices is {count}, and there are {jax.device_count()}")
    return jax.sharding.Mesh(np.array(jax.devices()[:count]), ("devices",)) if count > 1 else None


def batch_size(settings: Settings) -> int:
    return settings["num_envs"] * settings["rollout_length"]


def anneal_iterations(settings: Settings) -> int:
    return max(settings["anneal_steps"] // batch_size(settings), 1)


def has_critic(settings: Settings) -> bool:
    return settings.get("baseline", "critic") == "critic"


def _points(axes: dict[str, list[Any]]) -> list[Settings]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
