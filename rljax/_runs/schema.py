"""Every setting of a run: its type and its help. Flags and config.json pass the same checks."""

import dataclasses
import inspect
import json
import math
import re
from collections.abc import Callable, Collection
from typing import Any

import jax

from rljax._algorithms.optimizers import adam, muon
from rljax._algorithms.ppo import PPO
from rljax._algorithms.vpg import VPG
from rljax._core.checks import nearest
from rljax._networks.architectures import cnn, gru, mingru, mlp
from rljax._storage import migrations

Settings = dict[str, Any]
MAX_SWEPT = 10_000
ALGORITHMS: dict[str, Any] = {"ppo": PPO, "vpg": VPG}
NETWORKS: dict[str, Callable[..., Any]] = {x.__name__: x for x in (mlp, cnn, gru, mingru)}
OPTIMIZERS = {"adam": adam, "muon": muon}
ACTIVATIONS = {name: getattr(jax.nn, name) for name in ("tanh", "relu", "elu", "gelu", "silu")}


@dataclasses.dataclass(frozen=True)
class Setting:
    """`kind` is `bool`, `int`, `float`, `str`, a `list` of `item`s, or a `dict` of any JSON."""

    kind: type
    help: str
    choices: Collection[str] = ()
    optional: bool = False
    low: float = -math.inf
    high: float = math.inf
    traced: bool = False
    item: type = int
    default: Any = None

    def read(self, name: str, value: Any) -> Any:
        """Returns a flag's text or a JSON value as `kind`. Errors call the setting `name`."""
        if self.kind is list and isinstance(value, list):
            return [dataclasses.replace(self, kind=self.item).read(name, item) for item in value]
        if self.kind is dict and isinstance(value, dict):
            return {key: self._entry(f"{name} {key}", value[key]) for key in sorted(value)}
        if self.optional and str(value).lower() == "none":
            return None
        if self.kind in (int, float):
            return self._number(name, value)
        if not isinstance(value, self.kind):
            wanted = {bool: "true or false", str: "text", list: "a list", dict: "an object"}
            raise ValueError(f"{name} must be {wanted[self.kind]}, got {value!r}")
        if self.choices and (value := str(value).lower()) not in self.choices:
            raise ValueError(f"{name} must be one of {', '.join(self.choices)}, got {value!r}")
        return value

    def _entry(self, name: str, value: Any) -> Any:
        if self.traced:
            return Setting(list, "", item=float).read(f"{name}, which is swept,", value)
        try:
            json.dumps(value, allow_nan=False)
        except ValueError:
            raise ValueError(f"{name} must be finite, got {value!r}") from None
        return value

    def _number(self, name: str, value: Any) -> Any:
        try:
            number = float(str(value))
        except ValueError:
            number = math.nan
        # Beyond this a number is infinite in float32.
        if not abs(number) < 3.4e38 or (self.kind is int and not number.is_integer()):
            wanted = "a whole number" if self.kind is int else "a finite number"
            raise ValueError(f"{name} must be {wanted}{' or None' * self.optional}, got {value!r}")
        if not self.low <= number <= self.high:
            limit = f"at least {self.low}" if number < self.low else f"at most {self.high}"
            raise ValueError(f"{name} must be {limit}, got {value}")
        return self.kind(number)


def count(help: str, low: int = 1, high: int = 2**31 - 1, **options: Any) -> Setting:
    return Setting(int, help, low=low, high=high, **options)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _fields(algorithm: Any) -> dict[str, Setting]:
    """A setting for each field, with help from the `Attributes:` sections."""
    docs = "\n".join(inspect.cleandoc(cls.__doc__ or "") for cls in algorithm.__mro__)
    helps = dict(re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", docs, re.MULTILINE))
    settings = {}
    for field in dataclasses.fields(algorithm):
        text = " ".join(helps.get(field.name, "").replace("`", "").split())
        if not field.metadata.get("static"):
            settings[field.name] = Setting(float, text, optional=True, traced=True)
        elif type(field.default) is int:
            settings[field.name] = count(text)
        elif field.name == "optimizer":
            settings[field.name] = Setting(str, "Muon is the recipe's.", OPTIMIZERS)
        else:
            optional = "None" in str(field.type)
            settings[field.name] = Setting(type(field.default), text, optional=optional)
    return settings


ENV = Setting(str, "A built-in task such as CartPole-v1, or another such as gymnasium:Hopper-v5.")
# These two tables have no flags.
ORIGIN = {"first_version": count("The format version at the start.", high=migrations.VERSION)}
SWEPT = {
    "swept_fields": Setting(list, "The algorithm's fields that vary, slowest first.", item=str),
    "swept_options": Setting(dict, "The values of each environment option that does.", traced=True),
}
RUN = {
    "env_option": Setting(dict, "The task's options, as JSON or bare words. Twice is swept."),
    "algorithm": Setting(str, "The default is ppo.", ALGORITHMS, default="ppo"),
    "preset": Setting(str, "Start from a published set-up.", ("cleanrl",), optional=True),
    "steps": count("The run's total of environment steps, which is never exceeded.", high=2**53),
    "seed": count("The default is 0.", low=0, high=2**32 - 1, default=0),
    "num_envs": count("Copies of the environment that step together."),
    "rollout_length": count("Steps of each copy between updates."),
    "stagger": Setting(
        bool, "Put the copies at different points of their episodes.", default=False
    ),
    "normalize_obs": Setting(bool, "Standardise observations by running statistics."),
    "normalize_rewards": Setting(bool, "Scale rewards by the running deviation of the return."),
    "reward_clip": Setting(float, "A limit on the scaled rewards.", optional=True, low=0),
    "anneal_steps": count(
        "The learning rate and any barrier_coef fall over this many steps; None for constants.",
        high=2**53,
        optional=True,
    ),
    "anneal_to": Setting(float, "The fraction of the learning rate that is left.", low=0, high=1),
    "warmup_steps": count(
        "Over the first this many of those, the rate rises from 0.", 0, 2**53, optional=True
    ),
    "horizon_growth": Setting(
        float,
        "Over all of those, gamma rises linearly until 1 / (1 - gamma) is this many times as "
        "large; None for a constant, which is the default if you give --gamma.",
        optional=True,
        low=1,
    ),
    "unit_free": Setting(
        bool,
        "Learn alike in any units. Without, actions and normalisers are scaled as in CleanRL.",
        default=True,
    ),
    "eval_episodes": count("The episodes of each evaluation; 100 by default.", default=100),
    "max_steps": count(
        "An evaluation cuts each episode off after this many steps; 100,000 by default.",
        default=100_000,
    ),
    "opponent": Setting(
        str,
        "Evaluate against a random player, or another run's folder; None for self-play. For "
        "zero-sum games the default is random.",
        optional=True,
    ),
    "checkpoint_seconds": Setting(float, "Time between saves; 30 by default.", low=0, default=30.0),
}
NETWORK = {
    "network": Setting(str, "By default cnn for pictures and mlp otherwise.", NETWORKS),
    "hidden_sizes": Setting(list, "The width of each hidden layer.", low=1, high=2**31 - 1),
    "activation": Setting(str, "Applied after each hidden layer.", ACTIVATIONS),
    "layer_norm": Setting(bool, "Normalise each hidden layer before its activation."),
    "shared": Setting(bool, "Let actor and critic share all but their last layer."),
    "critic_only": Setting(
        list,
        "Entries of the observation that the actor does not see; by default world_state and "
        "privileged_state, where present.",
        item=str,
    ),
    "carry_size": count("The width of gru's or mingru's recurrent unit."),
    "continuous": Setting(str, "The distribution of real actions.", ("normal", "tanh", "beta")),
    "state_dependent_scale": Setting(bool, "Make a Gaussian's scale an output of the network."),
    "initial_log_scale": Setting(float, "Where the logarithm of a Gaussian's scale starts."),
}
FIELDS = {name: _fields(algorithm) for name, algorithm in ALGORITHMS.items()}
BY_COMMAND = {
    "train": {
        "devices": count(
            "Devices to split the environments over; by default 1, or all of several hosts.",
            high=2**16,
            default=1,
        ),
        "init_from": Setting(str, "Start from the weights of this run's folder.", optional=True),
        "eval_every": count(
            "Evaluate at each multiple of this many steps and at the end, and keep the best state.",
            high=2**53,
            optional=True,
        ),
        "tensorboard": Setting(
            bool, "Also log to DIR/tensorboard; needs tensorboardX.", default=False
        ),
    },
    "sweep": {
        "num_seeds": count("Runs of each setting; 8 by default.", default=8),
        "chunk_size": count("Runs processed at once, to bound memory.", optional=True),
    },
}
# These shape the loop and its evaluations, and leave the state alone.
OF_LOOP = (
    "eval_every",
    "eval_episodes",
    "max_steps",
    "opponent",
    "tensorboard",
    "checkpoint_seconds",
)
DEFAULTS: Settings = {
    name: setting.default
    for name, setting in (RUN | BY_COMMAND["train"] | BY_COMMAND["sweep"]).items()
} | {"first_version": migrations.VERSION, "env_option": {}, "swept_options": {}}


def applicable(command: str, algorithm: str, network: str) -> dict[str, Setting]:
    """The settings that such a run has, in the order of config.json."""
    of_command = BY_COMMAND[command] | (SWEPT if command == "sweep" else {})
    return ORIGIN | {"env": ENV} | RUN | FIELDS[algorithm] | options_of(network) | of_command


def options_of(network: str) -> dict[str, Setting]:
    names = {"network", *inspect.signature(NETWORKS[network]).parameters}
    return {name: setting for name, setting in NETWORK.items() if name in names}


def of_policy(settings: Settings) -> list[str]:
    """Those of a run's network settings that its weights depend on for their meaning."""
    only_a_start = set() if settings["state_dependent_scale"] else {"initial_log_scale"}
    return [name for name in NETWORK if name in settings and name not in only_a_start]


def check_flags_apply(flags: Settings, command: str, algorithm: str, network: str) -> None:
    known = applicable(command, algorithm, network)
    for name in flags:
        if name not in known:
            owner = f"--network {network}" if name in NETWORK else f"--algorithm {algorithm}"
            raise ValueError(f"{flag(name)} is no setting of {owner}")


def read_stored(command: str, stored: Settings, version: int = migrations.VERSION) -> Settings:
    """Checks the settings of a config.json of that format version: all are there, and no other."""
    algorithm = RUN["algorithm"].read("algorithm", stored.get("algorithm"))
    network = NETWORK["network"].read("network", stored.get("network"))
    known = applicable(command, algorithm, network)
    defaults = {field.name: field.default for field in dataclasses.fields(ALGORITHMS[algorithm])}
    stored = migrations.upgrade_settings(stored, version, known, defaults)
    if extra := [name for name in stored if name not in known]:
        raise ValueError(f"{extra[0]!r} is no setting of this run.{nearest(extra[0], known)}")
    if missing := [name for name in known if name not in stored]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    settings = {}
    for name, setting in known.items():
        if command == "sweep" and setting.traced and isinstance(stored[name], list):
            settings[name] = [setting.read(name, value) for value in stored[name]]
        else:
            settings[name] = setting.read(name, stored[name])
    if command == "sweep":
        _check_grid(settings)
    return settings


def _check_grid(settings: Settings) -> None:
    lists = [name for name in FIELDS[settings["algorithm"]] if isinstance(settings[name], list)]
    if sorted(lists) != sorted(settings["swept_fields"]):
        raise ValueError(f"swept_fields must name the fields that hold lists, {lists}")
    axes = [*(settings[name] for name in lists), *settings["swept_options"].values()]
    if not 1 <= (size := math.prod(map(len, axes))) <= MAX_SWEPT:
        raise ValueError(f"these values make {size} settings, and a sweep takes 1 to {MAX_SWEPT}")
