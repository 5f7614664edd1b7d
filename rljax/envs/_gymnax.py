"""gymnax's environments."""

import dataclasses
import inspect
from typing import Any

import jax
import jax.numpy as jnp

from rljax._core.records import PyTree
from rljax.envs._adapter import Adapter, features, foreign_code, layers, overrides
from rljax.envs._lookup import check_name, check_options, require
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
