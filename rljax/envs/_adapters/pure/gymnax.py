"""gymnax's environments."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from rljax._core.checks import as_array, check_range, is_traced
from rljax._core.records import PyTree
from rljax._core.trees import is_float, named_entries
from rljax.envs._adapters.pure import base
from rljax.envs._adapters.pure.base import Adapter, features, foreign_code, full_name
from rljax.envs._adapters.spaces import action_decoder, non_pixels, observation_encoder
from rljax.envs._probing import zero_action
from rljax.envs._protocol import Env, HasSpace, TimeStep
from rljax.envs._validation import check_name, check_numbers, check_options, check_params, require
from rljax.envs._wrapper import copy_with, defines, has, layers, owner

_REQUIREMENT = '"gymnax>=1.1"'
_BOOKKEEPING = ("discount", "terminated", "truncated", "final_observation")
_BASE = "gymnax.environments.environment.Environment"


def from_gymnax(env: Any, params: Any = None) -> Env:
    """Adapts a gymnax environment; `params` defaults to its own and may hold tracers.

    Observations become float32, one-hot where discrete. A step that ends the task at the time
    limit has both flags set, and so counts as an end.

    Example:
        >>> import gymnax, rljax  # doctest: +SKIP
        >>> rljax.envs.from_gymnax(*gymnax.make("Acrobot-v1")).action_space  # doctest: +SKIP
        Discrete(n=3)
    """
    if not has(env, "step_env"):
        raise TypeError(f"env must be a gymnax environment, got {env!r}")
    if not has(env, "is_truncated"):
        task = layers(env, "step_env")[-1]
        packages = {cls.__module__.split(".")[0] for cls in type(task).__mro__}
        if "gymnax" in packages:
            raise ImportError(
                f"This gymnax cannot tell a time limit from an end: pip install {_REQUIREMENT}"
            )
        way_out = "Give it gymnax's is_truncated(state, params), or write an rljax.Env."
        if "craftax" in packages:
            way_out = 'Use rljax.envs.make("craftax:NAME") for a Craftax task.'
        raise TypeError(
            f"env, a {type(env).__name__}, is like a gymnax environment but is none, and cannot "
            f"tell a time limit from an end. {way_out}"
        )
    with foreign_code():
        return _Gymnax(env, env.default_params if params is None else params)


def make(name: str, /, **options: Any) -> Env:
    """A registered task; an option goes to its constructor or to its parameters."""
    gymnax = require("gymnax", _REQUIREMENT)
    check_name("gymnax", name, gymnax.registered_envs)
    env, params = gymnax.make(name)
    fields = {field.name for field in dataclasses.fields(params)}
    arguments = inspect.signature(type(env)).parameters.keys()
    check_options(f"gymnax:{name}", options, fields | arguments)
    if given := {option: options[option] for option in options.keys() & arguments}:
        env, params = gymnax.make(name, **given)
    return from_gymnax(env, params.replace(**{k: options[k] for k in options.keys() & fields}))


def refuse_unread_options(env: Any, options: Mapping[str, Any]) -> None:
    """Refuses `make`'s options if they are all parameters that the task never reads."""
    if options and options.keys() <= set(_real_fields(env._params)):
        env._refuse_unread(options, env._env.default_params)


class _Gymnax(Adapter, HasSpace):
    def __init__(self, env: Any, params: Any) -> None:
        self._env, self._params = env, params
        check_numbers(named_entries(params))
        self._wrapped = _works_in_step(layers(env, "step_env"))
        self._is_read: dict[tuple[str, ...], bool] = {}
        self.action_space, self._decode = action_decoder(env.action_space(params), jnp)
        space = base.if_implemented(lambda: env.observation_space(params))
        self._encode = features if space is None else observation_encoder(space, jnp)
        self.non_pixels = frozenset() if space is None else non_pixels(space)

    def with_params(self, params: Mapping[str, Any]) -> "_Gymnax":
        """This task with some of its real-valued parameters, or its time limit, replaced."""
        reader = _Reader(self._params)
        self._env.action_space(reader)
        check_params(self._env.name, params, _real_fields(self._params), bounds=reader.names)
        for name, value in params.items():
            shape, expected = as_array(name, value).shape, jnp.shape(getattr(self._params, name))
            if shape != expected:
                raise ValueError(f"{name} must have shape {expected}, got {shape}")
            check_range(name, value, 1 if name == "max_steps_in_episode" else -np.inf)
        self._refuse_unread(params, self._params)
        changed = self._params.replace(**params)
        return self._replace(_env=_with_gradients(self._env), _params=changed)

    def _refuse_unread(self, params: Mapping[str, Any], old: Any) -> None:
        def differs(name: str) -> bool:
            a, b = params[name], getattr(old, name)
            return is_traced((a, b)) or not np.array_equal(np.asarray(a, "f"), np.asarray(b, "f"))

        changed = tuple(sorted(filter(differs, params))) or tuple(sorted(params))
        if changed and not self._reads_any(changed):
            raise ValueError(
                f"{self._env.name} never reads {' or '.join(changed)}, so the task would stay the "
                "same. gymnax derives no parameter from another: set those that its step uses, "
                "such as CartPole's total_mass for masscart."
            )

    def _reads_any(self, names: tuple[str, ...]) -> bool:
        """Whether any of these parameters reaches a result of `reset` or `step`."""

        @foreign_code()
        def play(values: dict[str, jax.Array]) -> PyTree:
            env, key = copy_with(self, _params=self._params.replace(**values)), jax.random.key(0)
            start = env._reset(key)
            state = jax.tree.map(jnp.asarray, start[0])
            return start, env._step(key, state, zero_action(self.action_space, ()))

        if names not in self._is_read:
            jaxpr = jax.make_jaxpr(play)({x: getattr(self._params, x) for x in names}).jaxpr
            self._is_read[names] = any(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1])
        return self._is_read[names]

    def _reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        obs, state = (self._env.reset if self._wrapped else self._env.reset_env)(key, self._params)
        return state, self._encode(obs)

    def _step(self, key: jax.Array, state: PyTree, action: PyTree) -> tuple[PyTree, TimeStep]:
        arguments = key, state, self._decode(action), self._params
        if self._wrapped:
            obs, state, reward, terminated, truncated, info = self._env.step(*arguments)
            final, ended = info["final_observation"], jnp.logical_or(terminated, truncated)
            obs = jax.tree.map(lambda x, y: jnp.where(ended, x, y), final, obs)
        else:
            obs, state, reward, terminated, info = self._env.step_env(*arguments)
            truncated = self._env.is_truncated(state, self._params)
        return state, TimeStep(
            obs=self._encode(obs),
            reward=reward,
            terminated=terminated,
            truncated=truncated,
            info={name: x for name, x in info.items() if name not in _BOOKKEEPING},
        )


class _Reader:
    """Stands in for a task's parameters, and notes which of them are read."""

    def __init__(self, params: Any) -> None:
        self._params, self.names = params, set[str]()

    def __getattr__(self, name: str) -> Any:
        self.names.add(name)
        return getattr(self._params, name)


def _real_fields(params: Any) -> list[str]:
    """Whole numbers may index or count, so of those only the time limit can vary."""

    def is_real(field: dataclasses.Field) -> bool:
        value = getattr(params, field.name)
        real = isinstance(value, float) or (hasattr(value, "dtype") and is_float(value))
        return real or field.type in (float, "float") or field.name == "max_steps_in_episode"

    fields = dataclasses.fields(params)
    return [x.name for x in fields if x.metadata.get("pytree_node", True) and is_real(x)]


def _works_in_step(chain: list[Any]) -> bool:
    """Whether to call `reset` and `step`, as `reset_env` and `step_env` would pass a layer by."""
    # A layer that is a whole task calls the next as it sees fit.
    whole = [i for i, layer in enumerate(chain) if owner(layer, "__getattr__") is None]
    chain = chain[: whole[0] + 1] if whole else chain
    outer, inner = [], []
    for layer in chain:
        for method in ("reset", "step"):
            cls = owner(layer, method)
            if cls is not None and full_name(cls) != _BASE:
                outer.append(f"{cls.__name__}.{method}")
            elif cls is None and defines(layer, f"{method}_env"):
                inner.append(f"{type(layer).__name__}.{method}_env")
    if outer and inner:
        raise ValueError(
            f"env has {outer[0]} and {inner[0]}, and a call to either would pass by the other. Do "
            "all the wrappers' work in `reset` and `step`, or use rljax.envs.Wrapper."
        )
    return bool(outer) or not (inner or defines(chain[0], "step_env"))


def _with_gradients(env: Any) -> Any:
    """gymnax stops gradients at each step, unless the task can be asked not to."""
    # A wrapper would forward the request, and return the task without itself.
    chain = layers(env, "step_env")
    task = chain[-1]
    if not (defines(task, "with_transition_gradients") and task.supports_transition_gradients):
        return env
    return base.around(chain, task.with_transition_gradients())
