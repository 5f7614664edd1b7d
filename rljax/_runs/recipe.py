"""From the settings that were given, in Python or as flags, to all the settings of a run."""

import re
from typing import Any, NamedTuple

import jax

from rljax._algorithms.algorithm import Algorithm
from rljax._core.checks import nearest
from rljax._core.spaces import check_space
from rljax._learning.mesh import placement_for
from rljax._networks.contract import RecurrentNetwork
from rljax._runs import objects, schema
from rljax._runs.choices import STEPS, complete
from rljax._runs.schema import Settings, flag
from rljax._runs.traits import Traits, traits_of
from rljax._training.trainer import Trainer
from rljax.envs._protocol import Env, HostEnv

_OF_PLACEMENT = ("mesh", "param_specs", "batch_axes")
# The command's settings that shape the trainer, the network or the algorithm.
_SETTINGS = {
    name: setting
    for table in (schema.RUN, schema.NETWORK, *schema.FIELDS.values())
    for name, setting in table.items()
    if name not in ("env_option", "seed", *schema.OF_LOOP)
} | {"devices": schema.BY_COMMAND["train"]["devices"]}
_NAMES = {x: name for name, x in (schema.ACTIVATIONS | schema.OPTIMIZERS).items()}


class Recipe(NamedTuple):
    """What `recipe` gives."""

    trainer: Trainer
    algorithm: Algorithm
    num_iterations: int


def recipe(env: Env | HostEnv, steps: float = STEPS, **settings: Any) -> Recipe:
    """Host-only: the trainer, algorithm and number of iterations of `rljax train`.

    It is PPO with normalised layers, Muon, both normalisers and a rate that warms up and then
    falls. Its numbers may change between releases, so take `PPO()` as a paper's baseline.

    Args:
        env: Any environment that `Trainer` takes.
        steps: The budget of environment steps, which sets the schedule and the sizes.
        settings: `Trainer`'s arguments, such as `num_envs`, `mesh` or your own `network`, and the
            command's settings of the network and the algorithm, named as in config.json. They win
            over the recipe's, and the rest are chosen to suit them.

    Example:
        >>> import rljax
        >>> env = rljax.envs.make("CartPole-v1")
        >>> trainer, algorithm, num_iterations = rljax.recipe(env, 5_000, gamma=0.9, network="gru")
        >>> num_iterations, trainer.num_envs, algorithm.gamma, algorithm.optimizer is rljax.muon
        (2, 16, 0.9, True)
    """
    if not hasattr(env, "action_space"):
        raise TypeError(f"env must be an rljax.Env, such as rljax.envs.make gives, got {env!r}")
    check_space("env.action_space", env.action_space)
    options = {x: settings.pop(x) for x in (*_OF_PLACEMENT, "overlap") if x in settings}
    implied: Settings = {"env": type(env).__name__}
    if not isinstance(settings.get("network", ""), str):
        options["network"] = settings.pop("network")
        for name in settings.keys() & schema.NETWORK.keys():
            raise ValueError(f"{name} is an option of a built-in network, but network is your own")
        # The other settings depend only on whether it has a memory.
        is_recurrent = isinstance(options["network"], RecurrentNetwork)
        implied |= {"network": "gru" if is_recurrent else "mlp", "critic_only": []}
        # Its distribution may be one that has no barrier.
        implied["barrier_coef"] = None
    given = {name: _read(name, x) for name, x in ({"steps": steps} | settings).items()}
    if "devices" in given:
        if "mesh" in options:
            raise ValueError("devices makes a mesh, so it cannot go with mesh")
        options["mesh"] = objects.make_mesh(given["devices"])
    placement = placement_for(*map(options.get, _OF_PLACEMENT))
    given["devices"] = placement.num_copies * placement.num_shards
    task = traits_of(env)
    try:
        chosen = resolve("train", task, given, implied)
    except ValueError as error:
        raise ValueError(_without_flags(str(error))) from None
    if "network" not in options:
        options["network"] = objects.make_network(env, chosen)
    trainer = Trainer(env, **options, **{name: chosen[name] for name in objects.OF_TRAINER})
    (algorithm,) = objects.make_algorithms([chosen])
    return Recipe(trainer, algorithm, chosen["steps"] // objects.batch_size(chosen))


def resolve(command: str, task: Traits, given: Settings, implied: Settings) -> Settings:
    """A new run's config.json. A `given` setting must take effect; an `implied` one need not."""
    chosen = complete(task, implied | given)
    algorithm, network = chosen["algorithm"], chosen["network"]
    schema.check_flags_apply(given, command, algorithm, network)
    fields = schema.FIELDS[algorithm]
    chosen["swept_fields"] = [x for x in given if x in fields and isinstance(given[x], list)]
    known = schema.applicable(command, algorithm, network)
    settings = schema.read_stored(command, {name: chosen[name] for name in known})
    check_effect(settings, given)
    return settings


def check_effect(settings: Settings, flags: Settings) -> None:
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
        ("value_coef", objects.has_critic(settings), "--baseline critic"),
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
    if settings["critic_only"] and (settings["shared"] or not objects.has_critic(settings)):
        raise ValueError(
            f"only a separate critic may see {', '.join(settings['critic_only'])}, and there is "
            "none. To show the actor everything, pass --critic-only with no name"
        )
    _check_steps(settings, flags)


def _check_steps(settings: Settings, flags: Settings) -> None:
    steps, batch = settings["steps"], objects.batch_size(settings)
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
    if falls_to_zero and steps // batch > objects.anneal_iterations(settings):
        raise ValueError(
            f"the learning rate is 0 after {settings['anneal_steps']} of the {steps} steps, so the "
            "rest would learn nothing; raise --anneal-steps or --anneal-to"
        )


def _read(name: str, value: Any) -> Any:
    """An argument of `recipe`, as config.json would hold it."""
    if name not in _SETTINGS:
        hint = " Give it to rljax.train." if name in schema.OF_LOOP else nearest(name, _SETTINGS)
        raise TypeError(f"recipe has no setting {name!r}.{hint}")
    if callable(value):
        if (value := next((_NAMES[x] for x in _NAMES if x is value), None)) is None:
            remedy = "a network of your own" if name in schema.NETWORK else "algorithm.replace"
            raise TypeError(f"{name} takes a number or a name here; for another kind, use {remedy}")
    elif name == "devices" and value == "all":
        value = jax.device_count()
    value = value.tolist() if hasattr(value, "tolist") else value
    return _SETTINGS[name].read(name, list(value) if isinstance(value, tuple) else value)


def _without_flags(message: str) -> str:
    """Spells `--num-envs 4` as `num_envs=4`."""

    def spell(match: re.Match[str]) -> str:
        word = match[2]
        value = f"={word!r}" if word and word.islower() else f"={word}" if word else ""
        return match[1].replace("-", "_") + value

    words = "|".join([*schema.NETWORKS, *schema.ALGORITHMS, "critic", "None"])
    message = message.replace("--critic-only with no name", "critic_only=[]")
    return re.sub(rf"--([a-z-]+)(?: (\d+|{words})\b)?", spell, message)
