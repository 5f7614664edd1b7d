"""What the adapters of pure JAX libraries share."""

import abc
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from rljax._core.records import PyTree
from rljax._core.spaces import Box
from rljax._core.trees import is_key
from rljax.envs._protocol import TimeStep
from rljax.envs._spaces import feature_dtype

# Parts of the names of wrappers that batch, reset or log, all of which the trainer does.
_TRAINING_WRAPPERS = ("AutoReset", "Vmap", "EvalWrapper")


class Adapter(abc.ABC):
    """An `Env` that evens out the types of a library's `_reset` and `_step`."""

    action_space: PyTree

    @abc.abstractmethod
    def _reset(self, key: jax.Array) -> tuple[PyTree, PyTree]: ...

    @abc.abstractmethod
    def _step(self, key: jax.Array, state: PyTree, action: PyTree) -> tuple[PyTree, TimeStep]: ...

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        env_state, obs = self._reset(key)
        return jax.tree.map(_cast, self._state_types, env_state), obs

    def step(self, key: jax.Array, env_state: PyTree, action: PyTree) -> tuple[PyTree, TimeStep]:
        # Casting also copies the containers, which Brax updates in place.
        env_state = jax.tree.map(_cast, self._state_types, env_state)
        env_state, timestep = self._step(key, env_state, action)
        return jax.tree.map(_cast, self._state_types, env_state), timestep.replace(
            reward=jnp.asarray(timestep.reward, jnp.float32),
            terminated=jnp.asarray(timestep.terminated, bool),
            truncated=jnp.asarray(timestep.truncated, bool),
            info=dict(_scalars(timestep.info or {})),
        )

    @functools.cached_property
    def _state_types(self) -> PyTree:
        """Dtypes that hold both states: a field reset to the integer 0 may later be a float."""

        def widest() -> PyTree:
            key = jax.random.key(0)
            start = self._reset(key)[0]
            zeros = jax.tree.map(_zeros_for, self.action_space)
            after = self._step(key, jax.tree.map(jnp.asarray, start), zeros)[0]
            return jax.tree.map(lambda x, y: jnp.where(True, x, y), start, after)

        return jax.eval_shape(widest)


def features(obs: PyTree) -> PyTree:
    """One observation as float32, but for uint8 images."""
    arrays = jax.tree.map(jnp.asarray, obs)
    return jax.tree.map(lambda x: x.astype(feature_dtype(x.dtype, x.ndim)), arrays)


def layers(env: Any, inner: str) -> list[Any]:
    """The wrappers and the environment, outermost first, less the outer training wrappers."""
    chain = [env]
    while inner in getattr(chain[-1], "__dict__", ()):
        chain.append(getattr(chain[-1], inner))
    while _is_for_training(chain[0]) and chain[1:]:
        del chain[0]
    for layer in filter(_is_for_training, chain):
        raise ValueError(
            f"env has a {type(layer).__name__} inside another wrapper. Leave it out: the trainer "
            "batches and resets the environment, and needs each episode's final observation."
        )
    return chain


def _is_for_training(layer: Any) -> bool:
    return any(part in type(layer).__name__ for part in _TRAINING_WRAPPERS)


def _zeros_for(part: Any) -> jax.Array:
    return jnp.zeros(part.shape, jnp.float32) if isinstance(part, Box) else jnp.zeros((), jnp.int32)


def _cast(like: jax.ShapeDtypeStruct, x: Any) -> Any:
    # A stored key keeps the kind, typed or raw, that the caller passed.
    return x if is_key(like) else jnp.asarray(x, like.dtype)


def _scalars(info: Mapping[str, Any]) -> Iterator[tuple[str, jax.Array]]:
    for name, value in info.items():
        if isinstance(value, Mapping):
            yield from ((f"{name}/{inner}", x) for inner, x in _scalars(value))
        elif jnp.isscalar(value) and not isinstance(value, str):
            yield name, jnp.asarray(value, jnp.float32)
