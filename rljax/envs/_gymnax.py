"""gymnax's environments."""

import copy
import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from rljax._core.checks import as_array, check_range
from rljax._core.records import PyTree
from rljax._core.trees import is_float
from rljax.envs._adapter import Adapter, features, foreign_code, layers, overrides
from rljax.envs._lookup import check_name, check_options, require
from rljax.envs._params import check_params
from rljax.envs._protocol import Env, TimeStep
from rljax.envs._spaces import action_decoder, observation_encoder

_REQUIREMENT = '"gymnax>=1.1"'
_BOOKKEEPING = ("discount", "terminated", "truncated", "final_observation")


def from_gymnax(env: Any, params: Any = None) -> Env:
    """Adapts a gymnax environment; `params` defaults to its own and may hold tracers.

    Observations become float32, one-hot where discrete. A step that ends the task at the time
    limit has both flags set, and so counts as an end.

    Example:
        >>> import gymnax, rljax  # doctest: +SKIP
        >>> rljax.envs.from_gymnax(*gymnax.make("Acrobot-v1")).action_space  # doctest: +SKIP
        Discrete(n=3)
    """
    if not hasattr(env, "step_env"):
        raise TypeError(f"env must be a gymnax environment, got {env!r}")
    if not hasattr(env, "is_truncated"):
        packages = {cls.__module__.split(".")[0] for cls in type(layers(env, "_env")[-1]).__mro__}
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


class _Gymnax(Adapter):
    def __init__(self, env: Any, params: Any) -> None:
        self._env, self._params = env, params
        # Calling `step_env` would pass by a wrapper, or a subclass's own `step` or `reset`.
        self._wrapped = not hasattr(type(env), "step_env") or any(
            overrides(env, method, "gymnax") for method in ("reset", "step")
        )
        self.action_space, self._decode = action_decoder(env.action_space(params), jnp)
        try:
            self._encode = observation_encoder(env.observation_space(params), jnp)
        except NotImplementedError:
            self._encode = features

    def with_params(self, params: Mapping[str, Any]) -> "_Gymnax":
        """This task with some of its real-valued parameters, or its time limit, replaced."""
        reader = _Reader(self._params)
        self._env.action_space(reader)
        check_params(self._env.name, params, _real_fields(self._params), bounds=reader.names)
        for name, value in params.items():
            shape, expected = as_array(name, value).shape, jnp.shape(getattr(self._params, name))
            if shape != expected:
                raise ValueError(f"{name} must have shape {expected}, got {shape}")
            check_range(name, value)
        other = copy.copy(self)
        other._env, other._params = _with_gradients(self._env), self._params.replace(**params)
        # Shared, so that the task is not traced once more to find them.
        other._state_types = self._state_types
        return other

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


def _with_gradients(env: Any) -> Any:
    """gymnax stops gradients at each step, unless the task can be asked not to."""
    if "_env" not in vars(env):
        return env.with_transition_gradients() if env.supports_transition_gradients else env
    # A wrapper would forward the request, and return the task without itself.
    wrapper = object.__new__(type(env))
    vars(wrapper).update(vars(env), _env=_with_gradients(env._env))
    return wrapper
