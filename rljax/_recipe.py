"""The recipe: a run's settings from its task's spaces, shapes and behaviour, never its name.

docs/recipe.md gives each choice's measured worth.
"""

import dataclasses
import inspect
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rljax._acting.agents import Agents
from rljax._acting.policy import random_action
from rljax._acting.task import Task, survey
from rljax._algorithms.algorithm import Algorithm
from rljax._core.checks import check_int
from rljax._core.records import PyTree
from rljax._core.spaces import Box, check_space
from rljax._core.trees import named_entries
from rljax._learning.mesh import placement_for
from rljax._networks.contract import RecurrentNetwork, split_action_mask
from rljax._storage import presets, runs, schema
from rljax._storage.schema import Settings
from rljax._training.trainer import Trainer
from rljax.envs._adapters.host.observations import channels_last
from rljax.envs._protocol import Env, HostEnv

STEPS = 1_000_000
# A picture has at least this many pixels a side; a board or a table has fewer cells.
PIXELS = 32
# Entries of an observation that, by their libraries' custom, only a critic may see.
PRIVILEGED = ("privileged_state", "world_state")
# The most random moves for which a task of several agents is watched.
MAX_MOVES = 1000


class Recipe(NamedTuple):
    """What `recipe` gives."""

    trainer: Trainer
    algorithm: Algorithm
    num_iterations: int


class Traits(NamedTuple):
    """What the settings follow from.

    Attributes:
        features: The shapes of one agent's observation, without its action mask.
        num_reals: The real numbers in an action.
        is_game: Whether there are several agents, whose rewards sum to 0.
        time_limit: With several agents, the length of episodes that only a time limit ends.
    """

    features: PyTree
    num_reals: int
    is_game: bool
    time_limit: int | None

    def numbers(self, unit_free: bool) -> list[jax.ShapeDtypeStruct]:
        """The entries that `normalize_obs` would standardise."""
        entries = jax.tree.leaves(self.features)
        kinds = [jnp.floating, jnp.integer] if unit_free else [jnp.floating]
        return [x for x in entries if any(jnp.issubdtype(x.dtype, kind) for kind in kinds)]

    @property
    def pictures(self) -> list[jax.ShapeDtypeStruct]:
        entries = jax.tree.leaves(self.features)
        return [x for x in entries if sum(n >= PIXELS for n in x.shape) >= 2]

    @property
    def privileged(self) -> list[str]:
        return [name for name in PRIVILEGED if name in named_entries(self.features)]


def recipe(env: Env | HostEnv, steps: float = STEPS, **trainer_options: Any) -> Recipe:
    """Host-only: the trainer, algorithm and number of iterations of `rljax train`.

    It is PPO with normalised layers, Muon, both normalisers and a rate that warms up and then
    falls. Its numbers may change between releases, so take `PPO()` as a paper's baseline.

    Args:
        env: Any environment that `Trainer` takes.
        steps: The budget of environment steps, which sets the schedule and the sizes.
        trainer_options: `Trainer`'s, such as `num_envs`, `mesh` or your own `network`. They win
            over the recipe's, and the rest are chosen to suit them.

    Example:
        >>> import rljax
        >>> env = rljax.envs.make("CartPole-v1")
        >>> trainer, algorithm, num_iterations = rljax.recipe(env, steps=5_000)
        >>> num_iterations, algorithm.optimizer is rljax.muon
        (2, True)
    """
    if not hasattr(env, "action_space"):
        raise TypeError(f"env must be an rljax.Env, such as rljax.envs.make gives, got {env!r}")
    check_space("env.action_space", env.action_space)
    steps = int(steps) if isinstance(steps, float) and steps.is_integer() else steps
    given = {x: trainer_options[x] for x in runs.OF_TRAINER if x in trainer_options}
    given["steps"] = steps
    for name in ("steps", "num_envs", "rollout_length"):
        check_int(name, given.get(name, 1))
    placement = placement_for(*map(trainer_options.get, ("mesh", "param_specs", "batch_axes")))
    given["devices"] = placement.num_copies * placement.num_shards
    if "network" in trainer_options:
        # Of the caller's own network, the other settings depend only on whether it has a memory.
        is_recurrent = isinstance(trainer_options["network"], RecurrentNetwork)
        given["network"] = "gru" if is_recurrent else "mlp"
    settings = complete(traits_of(env), given)
    if steps < (batch := runs.batch_size(settings)):
        raise ValueError(
            f"steps={steps} is less than one iteration, which takes {batch}; raise it, or lower "
            "num_envs or rollout_length"
        )
    options = {name: settings[name] for name in runs.OF_TRAINER} | trainer_options
    if "network" not in options:
        options["network"] = runs.make_network(env, settings)
    trainer = Trainer(env, **options)
    return Recipe(trainer, runs.make_algorithms([settings])[0], int(steps // batch))


def complete(task: Traits, given: Settings) -> Settings:
    """A new run's settings: the `given` ones, over the recipe's or a preset's, over the defaults.

    They are keyed as in config.json. Python and the command both come here, and add no default.
    """
    given = {name: schema.DEFAULTS[name] for name in ("algorithm", "devices")} | given
    chosen = _preset(task, given) if given.get("preset") else _choose(task, given)
    settings = _defaults(task, chosen["algorithm"], chosen["network"]) | chosen
    # What would have nothing to act on is off, unless it was asked for.
    if not task.numbers(settings["unit_free"]):
        settings["normalize_obs"] = False
    if not settings["normalize_rewards"]:
        settings["reward_clip"] = None
    return settings | given


def _defaults(task: Traits, algorithm: str, network: str) -> Settings:
    """What holds where neither the recipe nor a preset has a value."""
    options = inspect.signature(schema.NETWORKS[network]).parameters
    defaults = {name: options[name].default for name in schema.NETWORK if name in options}
    defaults |= {x.name: x.default for x in dataclasses.fields(schema.ALGORITHMS[algorithm])}
    defaults |= {name: defaults[name].__name__ for name in ("activation", "optimizer")}
    defaults |= {"hidden_sizes": list(defaults["hidden_sizes"]), "critic_only": task.privileged}
    return schema.DEFAULTS | defaults | {"opponent": "random" if task.is_game else None}


def _preset(task: Traits, given: Settings) -> Settings:
    """The `given` settings, and the others of the preset that they name."""
    name, algorithm = given["preset"], given["algorithm"]
    actions = "continuous" if task.num_reals else "discrete"
    preset = presets.NAMED[name].get(actions, {}).get(algorithm)
    if preset is None:
        raise ValueError(f"the preset {name} has no set-up for {algorithm} on {actions} actions")
    if task.pictures and "network" not in given:
        raise ValueError(
            f"the preset {name} has no set-up for pixels: its network is a 64-64 MLP. Leave the "
            "preset out, or keep its other settings with --network cnn"
        )
    # A rate that falls to 0 must end with the run.
    length = None if given.get("desired_kl") else (preset | given)["steps"]
    return preset | {"anneal_steps": length} | given


def _choose(task: Traits, given: Settings) -> Settings:
    """The `given` settings, and others that suit them and the task."""
    settings = dict(given)

    def default(**values: Any) -> None:
        settings.update(values | settings)

    devices = settings["devices"]
    default(steps=STEPS, num_envs=math.ceil(16 / devices) * devices)
    # A batch of 2,048 steps, or a thousandth of a larger budget.
    length = max(2048, settings["steps"] / 1000) / settings["num_envs"]
    default(rollout_length=_power_of_two(length, 32, 128))
    batch = runs.batch_size(settings)

    if "network" not in settings:
        settings["network"] = _network_for(task)
    numbers = task.numbers(settings.get("unit_free", True))
    are_pixels = all(x.dtype == jnp.uint8 and x in task.pictures for x in numbers)
    default(normalize_obs=not are_pixels, normalize_rewards=True)
    default(anneal_steps=None if settings.get("desired_kl") else settings["steps"], anneal_to=0.1)
    # In self-play, a small bonus gives a player that knows few openings.
    default(entropy_coef=0.0 if task.num_reals else 0.3 if task.is_game else 0.01)
    if settings["algorithm"] == "vpg":
        default(gae_lambda=0.95 if task.num_reals else 1.0)
        return settings

    if task.time_limit and task.time_limit < 100:
        # What lies past the limit is never seen, so a longer horizon rests on the critic's guesses.
        default(gamma=round(1 - 1 / max(task.time_limit, 20), 3))
    rate, warmup, growth = 5e-3, 64, None
    if task.num_reals > 1:
        # A robot's policy moves further at the same rate, since the KLs of its actions add up.
        # With a long horizon throughout it learns to stand still, and with a short one to dive.
        rate, warmup, growth = 2.5e-3, 16, None if "gamma" in settings else 5.0
    default(optimizer="muon", learning_rate=rate, num_epochs=2, gamma=Algorithm.gamma)
    if settings["anneal_steps"]:
        # Unless it starts gently, a fast learner stops exploring before it meets a rare reward.
        warmup = min(settings["anneal_steps"] // batch // 3, warmup)
        default(warmup_steps=warmup * batch, horizon_growth=growth)
    # Each device gives every minibatch a sample, which for a recurrent network is a whole sequence.
    samples = max(settings["num_envs"] // devices, 1)
    if "carry_size" not in schema.options_of(settings["network"]):
        samples *= settings["rollout_length"]
    default(num_minibatches=_power_of_two(math.sqrt(batch / 32), 4, min(samples, 32)))
    if task.num_reals > 1 and settings["network"] == "mlp":
        default(hidden_sizes=[128, 128])
    if settings.get("hidden_sizes") != [] or settings["network"] == "cnn":
        default(layer_norm=True, activation="relu")
    if task.num_reals and settings.get("continuous") != "beta":
        # σ is 1 for one number and 0.5 for six: the noise of many adds up.
        default(initial_log_scale=round(-0.39 * math.log(task.num_reals), 2) + 0.0)
    return settings


def _network_for(task: Traits) -> str:
    """`cnn` for pictures, which must be laid out as it reads them."""
    # An entry of two axes is as often a table as a picture.
    shapes = [x.shape for x in task.pictures if x.ndim > 2]
    for shape in shapes:
        if len(shape) > 3 or min(shape[:2]) < PIXELS or channels_last(shape, stacked=False):
            raise ValueError(
                f"the observation has a picture of shape {shape}, but cnn reads [height, width, "
                "channels]. Move its channels and any stacked frames to one last axis, as the "
                "Wrapper in docs/recipe.md does. If it is no picture, choose the network yourself, "
                "with network=rljax.mlp(env.action_space) or --network mlp"
            )
    return "cnn" if shapes else "mlp"


def traits_of(env: Env | HostEnv) -> Traits:
    boxes = [part for part in jax.tree.leaves(env.action_space) if isinstance(part, Box)]
    num_reals, agents = sum(box.low.size for box in boxes), Agents()
    if isinstance(env, HostEnv):
        obs = jax.eval_shape(lambda: env.example.obs)
    else:
        obs = jax.eval_shape(lambda: Task(env, agents).reset(jax.random.key(0))[1])
        # Tracing a simulator's step takes seconds, and a lone vector has no axis of agents.
        entries = jax.tree.leaves(obs)
        if len({x.shape[:1] for x in entries}) == 1 and (len(entries) > 1 or entries[0].ndim > 1):
            agents = Agents(survey(env).shapes[1].reward.shape)
    rank = len(agents.shape)
    own = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[rank:], x.dtype), obs)
    seen = _watch(Task(env, agents)) if agents.count > 1 else (False, None)  # type: ignore[arg-type]
    return Traits(split_action_mask(own)[0], num_reals, *seen)


def _watch(task: Task) -> tuple[bool, int | None]:
    """`Traits.is_game` and `Traits.time_limit`, from some episodes of random moves."""

    def move(now: PyTree) -> PyTree:
        key, env_state, obs, _, count, _, net, size = now
        key, for_action, for_step = jax.random.split(key, 3)
        action = random_action(for_action, task.env.action_space, obs)
        env_state, step = task.step(for_step, env_state, action)
        is_over = step.terminated | step.truncated | (count == MAX_MOVES)
        net, size = net + abs(step.reward.sum()), size + abs(step.reward).sum()
        is_cut = step.truncated & ~step.terminated
        return key, env_state, step.obs, is_over, count + 1, is_cut, net, size

    def play(key: jax.Array) -> PyTree:
        start = key, *task.reset(key), False, 0, False, 0.0, 0.0
        return jax.lax.while_loop(lambda now: ~now[3], move, start)[4:]

    keys = jax.random.split(jax.random.key(0), 16)
    lengths, are_cut, net, size = jax.jit(lambda keys: jax.lax.map(play, keys))(keys)
    return bool(net.sum() < 1e-4 * size.sum()), int(lengths.max()) if are_cut.all() else None


def _power_of_two(x: float, low: int, high: int) -> int:
    return min(max(2 ** round(math.log2(max(x, 1))), low), high)
