"""Brax's environments, and MuJoCo Playground's, which have their interface."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from rljax._core.checks import check_int, check_range
from rljax._core.records import PyTree
from rljax._core.spaces import Box
from rljax.envs._adapters.pure import base, warp
from rljax.envs._adapters.pure.base import Adapter, features, flatten, foreign_code, full_name
from rljax.envs._protocol import Env, TimeStep
from rljax.envs._validation import MAX_INT, check_name, check_options, require
from rljax.envs._wrapper import has, layers

# (model, keys) -> (models, in_axes)
Randomize = Callable[[PyTree, jax.Array], tuple[PyTree, PyTree]]

_leaf_name = functools.partial(jax.tree_util.keystr, simple=True, separator=".")
_REQUIREMENT = 'brax "mujoco<4" "mujoco-mjx<4"'
_BRAX, _PLAYGROUND = "brax.envs.wrappers.training", "mujoco_playground._src.wrapper"
_TRAINING_WRAPPERS = (
    *(f"{_BRAX}.{name}Wrapper" for name in ("AutoReset", "Eval", "Vmap")),
    f"{_PLAYGROUND}.BraxAutoResetWrapper",
)
_RANDOMIZING_WRAPPERS = (
    f"{_BRAX}.DomainRandomizationVmapWrapper",
    f"{_PLAYGROUND}.BraxDomainRandomizationVmapWrapper",
)


def from_brax(
    env: Any, *, episode_length: int | None = None, randomize: Randomize | None = None
) -> Env:
    """Adapts a Brax or MuJoCo Playground task. Actions are in `[-1, 1]`; `metrics` is the `info`.

    The time limit and the action repeat are those of the environment's `EpisodeWrapper`. Without
    one they are those of a Playground task's configuration, or else 1,000 and 1, and
    `episode_length` replaces the limit. The libraries' outer wrappers that batch or reset are
    taken off, because they lose the final observation and replay one start state.

    `randomize(model, keys) -> (models, in_axes)` draws the physics anew for each episode. As in
    both libraries, it returns a batch of one model for each key, and a model that holds 0 for each
    batched leaf and `None` for the others.

    Example:
        >>> import brax.envs, rljax  # doctest: +SKIP
        >>> rljax.envs.from_brax(brax.envs.create("hopper")).action_space.shape  # doctest: +SKIP
        (3,)
    """
    if not has(env, "action_size"):
        raise TypeError(f"env must be a Brax environment, got {env!r}")
    check_range("episode_length", episode_length, 1, MAX_INT)
    if randomize is not None and not callable(randomize):
        raise TypeError(f"randomize must be a function of (model, keys), got {randomize!r}")
    refuse_new_mujoco(env)
    limited = _with_time_limit(layers(env, "action_size"), episode_length)
    adapter = _Brax(limited) if randomize is None else _Randomized(limited, randomize)
    task = layers(env, "action_size")[-1]
    return warp.Warp(adapter, task) if warp.uses_warp(task) else adapter


def make(
    name: str,
    /,
    episode_length: int | None = None,
    randomize: Randomize | None = None,
    **options: Any,
) -> Env:
    """A registered task; the other options go to its constructor."""
    envs = require("brax.envs", _REQUIREMENT)
    # Brax has no public list of its tasks.
    check_name("brax", name, envs._envs)
    task = envs.get_environment(name, **options)
    return from_brax(task, episode_length=episode_length, randomize=randomize)


def make_playground(name: str, /, randomize: Randomize | bool | None = None, **options: Any) -> Env:
    """A Playground task. The other options override its configuration, nested or with dots.

    `randomize=True` takes the task's own randomiser.
    """
    registry = require("mujoco_playground", "playground").registry
    suites = registry.dm_control_suite, registry.locomotion, registry.manipulation
    check_name("playground", name, [task for suite in suites for task in suite.ALL_ENVS])
    if randomize is True and (randomize := registry.get_domain_randomizer(name)) is None:
        raise ValueError(
            f"playground:{name} has no randomiser of its own. In Python, pass a function of "
            "(model, keys) as randomize."
        )

    config = registry.get_default_config(name).lock()
    known = dict(flatten(config.to_dict(), "."))
    # Playground's own default is Warp, which has not been timed through rljax on a GPU.
    overrides = ({"impl": "jax"} if "impl" in known else {}) | dict(flatten(options, "."))
    check_options(f"playground:{name}", overrides, known)
    for option, value in overrides.items():
        try:
            config.update_from_flattened_dict({option: value})
        except TypeError:
            raise ValueError(
                f"playground:{name}'s option {option!r} must be like its default, "
                f"{known[option]!r}, got {value!r}"
            ) from None
    return from_brax(registry.load(name, config), randomize=randomize or None)


def refuse_new_mujoco(env: Any) -> None:
    """Brax's own physics read a field of the model that MuJoCo 4 has dropped."""
    task = layers(env, "action_size")[-1]
    model = getattr(getattr(task, "sys", None), "mj_model", None)
    uses_brax = getattr(task, "backend", None) in ("generalized", "positional", "spring")
    if uses_brax and model is not None and not hasattr(model, "geom_solmix"):
        version = require("mujoco", _REQUIREMENT).__version__
        raise ImportError(
            f"Brax's {type(task).__name__} needs a MuJoCo before 4, but {version} is installed: "
            f"pip install {_REQUIREMENT}"
        )


def _with_time_limit(chain: list[Any], episode_length: int | None) -> Any:
    """The environment under an `EpisodeWrapper`, and under nothing that batches or resets."""
    for layer in chain:
        if any(full_name(cls) in _RANDOMIZING_WRAPPERS for cls in type(layer).__mro__):
            raise ValueError(
                f"env has a {type(layer).__name__}, which holds one fixed batch of models. Leave "
                "it out, and pass its function of (model, keys) as from_brax(env, randomize=...)."
            )
    time_limit = require(_BRAX, _REQUIREMENT).EpisodeWrapper
    limited = any(isinstance(layer, time_limit) for layer in chain)
    if limited and episode_length is not None:
        raise ValueError("episode_length is already set by the environment's EpisodeWrapper.")

    chain = base.without_outer(chain, _TRAINING_WRAPPERS)
    if type(chain[0]) is time_limit:
        # Both libraries' training setups batch beneath the time limit.
        length, repeat = chain[0].episode_length, chain[0].action_repeat
        chain, limited = base.without_outer(chain[1:], _TRAINING_WRAPPERS), False
    else:
        # Playground keeps its configuration private.
        config = getattr(chain[-1], "_config", None)
        length = episode_length or getattr(config, "episode_length", 1000)
        repeat = getattr(config, "action_repeat", 1)
    base.refuse_training_wrappers(chain, _TRAINING_WRAPPERS)
    check_range("episode_length", length, 1, MAX_INT)
    check_int("action_repeat", repeat)
    return chain[0] if limited else time_limit(chain[0], length, repeat)


class _Brax(Adapter):
    def __init__(self, env: Any) -> None:
        self._env = env
        self.action_space = Box(-1.0, 1.0, (env.action_size,))

    def _reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        state = self._env.reset(key)
        return state, features(state.obs)

    def _step(self, key: jax.Array, state: PyTree, action: PyTree) -> tuple[PyTree, TimeStep]:
        state = self._env.step(state, action)
        # `truncation` is set only where the time limit is the sole cause of `done`.
        truncated = state.info["truncation"] != 0
        return state, TimeStep(
            obs=features(state.obs),
            reward=state.reward,
            terminated=(state.done != 0) & ~truncated,
            truncated=truncated,
            info=state.metrics,
        )


class _Randomized(_Brax):
    """Its state is the task's own, and this episode's values of the model's randomised leaves."""

    def __init__(self, env: Any, randomize: Randomize) -> None:
        super().__init__(env)
        self._task, self._randomize = layers(env, "action_size")[-1], randomize
        # Where Playground and Brax keep the model; their own wrappers swap it there too.
        self._field = "_mjx_model" if hasattr(self._task, "_mjx_model") else "sys"
        if not hasattr(self._task, self._field):
            raise ValueError("randomize needs a task with a model, in `sys` or `mjx_model`.")
        self._nominal = getattr(self._task, self._field)
        # The leaves that are not batched may have been changed too, so they come from a draw.
        with foreign_code():
            self._models, drawn = self._draw(jax.random.key(0))
        if not drawn:
            raise ValueError("randomize returned in_axes with no batched leaf, so nothing varies.")

    def _reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        model_key, key = jax.random.split(key)
        drawn = self._draw(model_key)[1]
        with self._physics(drawn):
            state, obs = super()._reset(key)
        return (state, drawn), obs

    def _step(self, key: jax.Array, state: PyTree, action: PyTree) -> tuple[PyTree, TimeStep]:
        state, drawn = state
        with self._physics(drawn):
            state, timestep = super()._step(key, state, action)
        return (state, drawn), timestep

    def _draw(self, key: jax.Array) -> tuple[PyTree, dict[str, jax.Array]]:
        """A batch of one model, and its batched leaves by name, without the batch axis."""
        result = self._randomize(self._nominal, key[None])
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"randomize must return (models, in_axes), got a {type(result)}")
        models, in_axes = result
        leaves = jax.tree.leaves_with_path(models)
        structure: Any = jax.tree.structure(models)
        drawn = {}
        for (path, x), axis in zip(leaves, structure.flatten_up_to(in_axes), strict=True):
            if axis is not None:
                name = _leaf_name(path)
                if jnp.ndim(x) == 0 or x.shape[axis] != 1:
                    raise ValueError(
                        f"randomize must return one model for each key, but for one key its {name} "
                        f"has shape {jnp.shape(x)}. Take the batch's size from the keys."
                    )
                drawn[name] = jnp.squeeze(x, axis)
        return models, drawn

    @contextlib.contextmanager
    def _physics(self, drawn: dict[str, jax.Array]) -> Iterator[None]:
        model = jax.tree.map_with_path(lambda path, x: drawn.get(_leaf_name(path), x), self._models)
        setattr(self._task, self._field, model)
        try:
            yield
        finally:
            setattr(self._task, self._field, self._nominal)
