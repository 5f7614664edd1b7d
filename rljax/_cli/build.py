"""From flags to settings, and from settings to the library's objects."""

import dataclasses
import inspect
import warnings
from typing import Any

import jax
import numpy as np

import rljax
from rljax._cli import presets
from rljax._cli import settings as table
from rljax._cli.presets import Settings
from rljax._networks.contract import split_action_mask
from rljax._storage.migrations import VERSION
from rljax._training.normalizers import initial_obs_stats
from rljax._training.state import TrainState
from rljax.envs._protocol import HostEnv


def resolve(command: str, env: Any, flags: Settings) -> Settings:
    """Every setting of a new run: the flags, over the presets, over the library's defaults."""
    algorithm = (table.DEFAULTS | flags)["algorithm"]
    is_real = any(isinstance(part, rljax.Box) for part in jax.tree.leaves(env.action_space))
    actions = "continuous" if is_real else "discrete"
    if name := flags.get("preset"):
        preset = presets.NAMED[name].get(actions, {}).get(algorithm)
        if preset is None:
            raise ValueError(f"--preset {name} has no set-up for {algorithm} on {actions} actions")
    else:
        tuned = presets.BY_ENV.get(flags["env"].rpartition(":")[2], {}).get(algorithm, {})
        preset = presets.BY_ACTIONS[actions][algorithm] | tuned
    chosen = table.DEFAULTS | presets.COMMON | preset | flags
    obs = _observation(env)
    if not jax.tree.leaves(jax.eval_shape(initial_obs_stats, obs)):
        if flags.get("normalize_obs"):
            raise ValueError("--normalize-obs has no effect: the observation has no float entry")
        chosen["normalize_obs"] = False
    if not chosen["normalize_rewards"] and "reward_clip" not in flags:
        chosen["reward_clip"] = None
    network = chosen.get("network") or ("cnn" if _has_image(obs) else "mlp")
    table.check_flags_apply(flags, command, algorithm, network)

    options = inspect.signature(table.NETWORKS[network]).parameters
    defaults = {name: option.default for name, option in options.items()}
    defaults["hidden_sizes"] = list(defaults["hidden_sizes"])
    defaults["activation"] = defaults["activation"].__name__
    defaults |= {f.name: f.default for f in dataclasses.fields(table.ALGORITHMS[algorithm])}
    chosen = defaults | chosen | {"network": network}
    if chosen["anneal_steps"] == "steps":
        chosen["anneal_steps"] = chosen["steps"]
    known = table.applicable(command, algorithm, network)
    return table.read_stored(command, {name: chosen[name] for name in known}, VERSION)


def check_effect(settings: Settings, flags: Settings) -> None:
    """Refuses a flag that would do nothing, and steps that would train nothing."""
    has_layers = settings["network"] != "mlp" or settings["hidden_sizes"]
    for name, has_effect, need in [
        ("anneal_to", settings["anneal_steps"], "--anneal-steps"),
        ("reward_clip", settings["normalize_rewards"], "--normalize-rewards"),
        ("activation", has_layers, "a hidden layer"),
        ("shared", has_layers, "a hidden layer"),
        ("value_coef", _has_critic(settings), "--baseline critic"),
    ]:
        if flags.get(name) is not None and not has_effect:
            raise ValueError(f"{table.flag(name)} has no effect without {need}")
    steps, anneal_steps, batch = settings["steps"], settings["anneal_steps"], batch_size(settings)
    if steps < batch:
        raise ValueError(
            f"--steps {steps} is less than one iteration, which takes {batch} steps "
            f"(--num-envs {settings['num_envs']} x --rollout-length {settings['rollout_length']})"
        )
    if anneal_steps and not settings["anneal_to"] and steps // batch > _anneal_iterations(settings):
        raise ValueError(
            f"the learning rate is 0 after {anneal_steps} of the {steps} steps, so the rest would "
            "learn nothing; raise --anneal-steps or --anneal-to"
        )


def follow_steps(state: TrainState, settings: Settings, steps: int) -> TrainState:
    """Stretches the rate's schedule so that the next update reads it after `steps` live steps.

    A schedule counts iterations, and a simulator may spend part of each on resets.
    """
    if settings["anneal_steps"] is None or not steps:
        return state
    schedule = state.algorithm.learning_rate
    stretch = int(state.iteration) * batch_size(settings) / steps
    length = np.asarray(_anneal_iterations(settings) * stretch, schedule.num_iterations.dtype)
    schedule = schedule.replace(num_iterations=length)
    return state.replace(algorithm=state.algorithm.replace(learning_rate=schedule))


def batch_size(settings: Settings) -> int:
    return settings["num_envs"] * settings["rollout_length"]


def make_algorithms(runs: list[Settings]) -> list[rljax.Algorithm]:
    """One algorithm a run. An option that has no effect in any of them is refused."""
    algorithms, complaints = [], []
    for settings in runs:
        fields = {name: settings[name] for name in table.FIELDS[settings["algorithm"]]}
        rate = fields["learning_rate"]
        if settings["anneal_steps"] is not None and rate is not None:
            end = rate * settings["anneal_to"]
            fields["learning_rate"] = rljax.anneal(rate, end, _anneal_iterations(settings))
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            algorithms.append(table.ALGORITHMS[settings["algorithm"]](**fields))
        complaints.append({str(warning.message) for warning in caught})
    if always := set.intersection(*complaints):
        raise ValueError("; ".join(sorted(always)))
    return algorithms


def make_trainer(env: Any, settings: Settings) -> rljax.Trainer:
    options = {name: settings[name] for name in table.NETWORK if name in settings}
    options["activation"] = table.ACTIVATIONS[options["activation"]]
    options["critic"] = _has_critic(settings)
    network = table.NETWORKS[options.pop("network")](env.action_space, **options)
    names = ("num_envs", "rollout_length", "normalize_obs", "normalize_rewards", "reward_clip")
    taken = inspect.signature(rljax.Trainer).parameters
    return rljax.Trainer(env, network, **{name: settings[name] for name in names if name in taken})


def _anneal_iterations(settings: Settings) -> int:
    return max(settings["anneal_steps"] // batch_size(settings), 1)


def _has_critic(settings: Settings) -> bool:
    return settings.get("baseline", "critic") == "critic"


def _has_image(obs: Any) -> bool:
    # An entry of two axes is as often a table as a picture.
    return any(leaf.ndim == 3 for leaf in jax.tree.leaves(split_action_mask(obs)[0]))


def _observation(env: Any) -> Any:
    """The shapes and dtypes of one observation."""
    if isinstance(env, HostEnv):
        return jax.eval_shape(lambda: env.example.obs)
    return jax.eval_shape(lambda: env.reset(jax.random.key(0))[1])
