"""Jumanji's environments."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax._core.checks import check_range
from rljax._core.records import PyTree
from rljax._core.spaces import Box, Discrete
from rljax.envs._adapters.pure import base
from rljax.envs._adapters.pure.base import Adapter, features, foreign_code
from rljax.envs._adapters.spaces import Convert
from rljax.envs._protocol import Env, TimeStep
from rljax.envs._validation import MAX_INT, check_name, require
from rljax.envs._wrapper import has, layers

_TRAINING_WRAPPERS = [
    f"jumanji.wrappers.{name}Wrapper" for name in ("AutoReset", "Vmap", "VmapAutoReset")
]


def from_jumanji(env: Any) -> Env:
    """Adapts a Jumanji environment. Its observation becomes a dict and its `extras` the `info`.

    Multi-discrete actions become a tuple of `Discrete`, or, where the mask is over their
    combinations, one `Discrete` in row-major order. Several agents act as one, for the sum of
    their rewards. Reaching `env.time_limit` is a time limit, though most tasks report an end, and
    the observation's `step_count` is divided by it.

    Example:
        >>> import jumanji, rljax  # doctest: +SKIP
        >>> rljax.envs.from_jumanji(jumanji.make("Tetris-v0")).action_space  # doctest: +SKIP
        Discrete(n=40)
    """
    if not has(env, "action_spec"):
        raise TypeError(f"env must be a Jumanji environment, got {env!r}")
    chain = base.without_outer(layers(env, "action_spec"), _TRAINING_WRAPPERS)
    base.refuse_training_wrappers(chain, _TRAINING_WRAPPERS)
    with foreign_code():
        return _Jumanji(chain)


def make(name: str, /, **options: Any) -> Env:
    """A registered task; the options go to its constructor."""
    # Jumanji 1.1.2 imports dm-tree, and does not list it.
    jumanji = require("jumanji", "jumanji dm-tree")
    check_name("jumanji", name, jumanji.registered_environments())
    return from_jumanji(jumanji.make(name, **options))


class _Jumanji(Adapter):
    def __init__(self, chain: list[Any]) -> None:
        self._env = chain[0]
        self._limit = chain[-1].time_limit if has(chain[-1], "time_limit") else None
        check_range("time_limit", self._limit, 1, MAX_INT - 1)
        self._longer = None if self._limit is None else base.one_step_longer(chain, "time_limit")
        obs = jax.eval_shape(lambda: _to_dicts(self._env.reset(jax.random.key(0))[1].observation))
        mask = obs.get("action_mask") if isinstance(obs, dict) else None
        self.action_space, self._decode, self._split = _actions(self._env.action_spec, mask)

    def _reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        state, timestep = self._env.reset(key)
        return state, self._observe(timestep.observation)

    def _step(self, key: jax.Array, state: PyTree, action: PyTree) -> tuple[PyTree, TimeStep]:
        action = jnp.asarray(self._decode(action), self._env.action_spec.dtype)
        # Some tasks update their state in place, so each call gets containers of its own.
        after, timestep = self._env.step(jax.tree.map(jnp.asarray, state), action)
        # A true end is one that comes with more time too. The compiler shares the common work.
        longer = timestep if self._longer is None else self._longer.step(state, action)[1]
        terminated = longer.last() & jnp.all(longer.discount == 0)
        return after, TimeStep(
            obs=self._observe(timestep.observation),
            reward=jnp.sum(timestep.reward),
            terminated=terminated,
            truncated=timestep.last() & ~terminated,
            info=timestep.extras,
        )

    def _observe(self, observation: Any) -> PyTree:
        obs = features(_to_dicts(observation))
        if isinstance(obs, dict) and "action_mask" in obs:
            obs["action_mask"] = self._split(obs["action_mask"] != 0)
        if isinstance(obs, dict) and "step_count" in obs and self._limit is not None:
            # A count in the thousands would saturate a network.
            obs["step_count"] /= self._limit
        return obs


def _to_dicts(obs: Any) -> PyTree:
    if hasattr(obs, "_asdict"):
        obs = obs._asdict()
    elif dataclasses.is_dataclass(obs):
        obs = {field.name: getattr(obs, field.name) for field in dataclasses.fields(obs)}
    return {name: _to_dicts(x) for name, x in obs.items()} if isinstance(obs, Mapping) else obs


def _actions(spec: Any, mask: Any) -> tuple[PyTree, Convert, Convert]:
    """Our action space, a function to Jumanji's action, and one from its mask to ours."""
    if not hasattr(spec, "maximum"):
        raise ValueError(f"The action spec must be a bounded or discrete array, got {spec!r}")
    if jnp.issubdtype(spec.dtype, jnp.floating):
        return Box(spec.minimum, spec.maximum, spec.shape), lambda x: x, lambda _: None
    low = np.broadcast_to(spec.minimum, spec.shape)
    sizes = tuple(np.ravel(np.asarray(spec.maximum, int) - low + 1).tolist())
    if not spec.shape:
        return Discrete(sizes[0]), lambda x: x + low, lambda legal: legal

    joint = mask is not None and mask.shape == sizes
    by_branch = mask is not None and mask.shape[:-1] == spec.shape
    if mask is not None and joint == by_branch:
        raise ValueError(
            f"Cannot tell whether an action_mask of shape {mask.shape} is over each of the "
            f"branches {sizes} or over their combinations."
        )

    def stack(branches: PyTree) -> jax.Array:
        return jnp.stack(branches).reshape(spec.shape) + low

    if joint:
        return Discrete(mask.size), lambda x: stack(jnp.unravel_index(x, sizes)), jnp.ravel
    if by_branch:
        # MultiCVRP's spec allows one action more than its mask covers.
        sizes = tuple(min(size, mask.shape[-1]) for size in sizes)

    def split(legal: jax.Array) -> PyTree:
        return tuple(row[:n] for row, n in zip(legal.reshape(len(sizes), -1), sizes, strict=True))

    return tuple(map(Discrete, sizes)), stack, split
