"""What the adapters of pure JAX libraries share."""

import abc
import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp

from rljax._core.checks import as_key
from rljax._core.records import PyTree
from rljax._core.trees import is_key
from rljax.envs._adapters.spaces import feature_dtype
from rljax.envs._probing import zero_action
from rljax.envs._protocol import TimeStep
from rljax.envs._wrapper import copy_with

T = TypeVar("T")


@contextlib.contextmanager
def foreign_code() -> Iterator[None]:
    """Runs a library's task under JAX's default rules, whatever stricter ones the user has set.

    Its matrix products are at full precision, unless the user has chosen one: an accelerator's
    default rounds their inputs, which changes the physics.
    """
    precision = getattr(jax.config, "jax_default_matmul_precision", None) or "highest"
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision(precision),
    ):
        yield


class Adapter(abc.ABC):
    """An `Env` that evens out the types of a library's `_reset` and `_step`."""

    action_space: PyTree
    # `(A,)` where `A` agents act at once.
    _agent_axis: tuple[int, ...] = ()

    @abc.abstractmethod
    def _reset(self, key: jax.Array) -> tuple[PyTree, PyTree]: ...

    @abc.abstractmethod
    def _step(self, key: jax.Array, state: PyTree, action: PyTree) -> tuple[PyTree, TimeStep]: ...

    @foreign_code()
    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        env_state, obs = self._reset(as_key(key))
        return self._cast(env_state), obs

    @foreign_code()
    def step(self, key: jax.Array, env_state: PyTree, action: PyTree) -> tuple[PyTree, TimeStep]:
        # Casting also copies the containers, which Brax updates in place.
        env_state, timestep = self._step(as_key(key), self._cast(env_state), action)
        return self._cast(env_state), timestep.replace(
            reward=jnp.asarray(timestep.reward, jnp.float32).reshape(self._agent_axis),
            terminated=jnp.asarray(timestep.terminated, bool).reshape(()),
            truncated=jnp.asarray(timestep.truncated, bool).reshape(()),
            info={
                name: jnp.asarray(x, jnp.float32)
                for name, x in flatten(timestep.info or {}, "/")
                if jnp.isscalar(x) and not isinstance(x, str)
            },
        )

    def _replace(self, **attributes: Any) -> Self:
        """A copy. It shares the state's dtypes, so that the task is not traced again for them."""
        return copy_with(self, _state_types=self._state_types, _built_with=None, **attributes)

    def _cast(self, state: PyTree) -> PyTree:
        types = self._state_types
        return jax.tree.map(lambda t, x: x if is_key(t) else jnp.asarray(x, t.dtype), types, state)

    @functools.cached_property
    def _state_types(self) -> PyTree:
        """Dtypes that hold both states: a field reset to the integer 0 may later be a float."""

        @foreign_code()
        def widest() -> PyTree:
            key = jax.random.key(0)
            start = self._reset(key)[0]
            zeros = zero_action(self.action_space, self._agent_axis)
            after = self._step(key, jax.tree.map(jnp.asarray, start), zeros)[0]
            return jax.tree.map(lambda x, y: jnp.where(True, x, y), start, after)

        return jax.eval_shape(widest)


def features(obs: PyTree) -> PyTree:
    """One observation as float32, but for uint8 images."""
    arrays = jax.tree.map(jnp.asarray, obs)
    return jax.tree.map(lambda x: x.astype(feature_dtype(x.dtype, x.ndim)), arrays)


def if_implemented(function: Callable[[], T]) -> T | None:
    """`None` for a library's stub, which raises a bare `NotImplementedError`. JAX's own say why."""
    try:
        return function()
    except NotImplementedError as error:
        if error.args:
            raise
        return None


def flatten(nested: Mapping[str, Any], separator: str) -> Iterator[tuple[str, Any]]:
    """The innermost entries, under their joined names."""
    for name, value in nested.items():
        if hasattr(value, "items"):
            yield from ((f"{name}{separator}{inner}", x) for inner, x in flatten(value, separator))
        else:
            yield name, value


def around(chain: list[Any], innermost: Any) -> Any:
    """Copies of the chain's wrappers, around another environment than its last."""
    if len(chain) == 1:
        return innermost
    names = [name for name, x in vars(chain[0]).items() if x is chain[1]]
    return copy_with(chain[0], **dict.fromkeys(names, around(chain[1:], innermost)))


def one_step_longer(chain: list[Any], limit: str) -> Any:
    """A copy of the wrapped environment, in which the last layer's `limit` comes a step later."""
    return around(chain, copy_with(chain[-1], **{limit: getattr(chain[-1], limit) + 1}))


def full_name(cls: type) -> str:
    """Tells a library's class from a user's of the same name, without importing the library."""
    return f"{cls.__module__}.{cls.__name__}"


def without_outer(chain: list[Any], training: Collection[str]) -> list[Any]:
    """Takes off the library's own outer wrappers that batch or reset, as the trainer does both."""
    return list(itertools.dropwhile(lambda layer: full_name(type(layer)) in training, chain))


def refuse_training_wrappers(chain: list[Any], training: Collection[str]) -> None:
    """Refuses those that cannot be taken off without losing a user's code."""
    for layer in chain:
        for cls in type(layer).__mro__:
            if full_name(cls) in training:
                where = "inside another wrapper" if cls is type(layer) else f"({cls.__name__})"
                raise ValueError(
                    f"env has a {type(layer).__name__} {where}. Leave it out: the trainer batches "
                    "and resets the environment, and needs each episode's final observation."
                )
