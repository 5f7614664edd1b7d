"""Brax's environments, and others with their interface."""

from typing import Any

import jax

from rljax._core.checks import check_range
from rljax._core.records import PyTree
from rljax._core.spaces import Box
from rljax.envs._adapter import Adapter, features, layers
from rljax.envs._lookup import check_name, require
from rljax.envs._protocol import Env, TimeStep

_REQUIREMENT = 'brax "mujoco<4" "mujoco-mjx<4"'


def from_brax(env: Any, *, episode_length: int | None = None) -> Env:
    """Adapts a Brax environment. Actions are in `[-1, 1]` and `state.metrics` is the `info`.

    The time limit is that of the environment's `EpisodeWrapper`, or without one `episode_length`,
    by default 1,000. Outer wrappers that batch or reset are taken off, because they lose the
    final observation and replay one start state.

    Example:
        >>> import brax.envs, rljax  # doctest: +SKIP
        >>> rljax.envs.from_brax(brax.envs.create("hopper")).action_space.shape  # doctest: +SKIP
        (3,)
    """
    if not hasattr(env, "action_size"):
        raise TypeError(f"env must be a Brax environment, got {env!r}")
    check_range("episode_length", episode_length, low=1)
    time_limit = require("brax.envs.wrappers.training", _REQUIREMENT).EpisodeWrapper
    chain = layers(env, "env")
    if not any(isinstance(layer, time_limit) for layer in chain):
        return _Brax(time_limit(chain[0], 1000 if episode_length is None else episode_length, 1))
    if episode_length is not None:
        raise ValueError("episode_length is already set by the environment's EpisodeWrapper.")
    return _Brax(chain[0])


def make(name: str, /, episode_length: int | None = None, **options: Any) -> Env:
    """A registered task; the other options go to its constructor."""
    envs = require("brax.envs", _REQUIREMENT)
    # Brax has no public list of its tasks.
    check_name("brax", name, envs._envs)
    return from_brax(envs.get_environment(name, **options), episode_length=episode_length)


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
