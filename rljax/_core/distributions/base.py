"""What every distribution shares: the interface, and the reading of parameters."""

import math
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp

from rljax._core import checks
from rljax._core.conventions import float_dtype
from rljax._core.distributions.fields import Extensible
from rljax._core.records import PyTree
from rljax._core.trees import is_key

# One of ours, or a user's own pytree with the same methods.
AnyDistribution = TypeVar("AnyDistribution")


class Distribution(Extensible):
    """A pytree whose parameters start with the batch shape, so it can be mapped and indexed."""

    def sample(self, key: jax.Array) -> PyTree:
        """Draws one value for each batch element, in the form that `log_prob` takes."""
        return self._sample(self._noise(key))

    def mode(self) -> PyTree:
        """The greedy value, in the form that `log_prob` takes."""
        raise NotImplementedError

    def log_prob(self, x: PyTree) -> jax.Array:
        """The log-probability of `x`, which is shaped like a sample. Has the batch shape."""
        raise NotImplementedError

    def entropy(self) -> jax.Array:
        """The entropy in nats. Has the batch shape."""
        raise NotImplementedError

    def kl(self, other: Self) -> jax.Array:
        """KL(self || other), for a distribution of the same kind and shape. Has the batch shape."""
        if type(other) is not type(self):
            raise TypeError(
                f"kl needs two distributions of one kind, got {type(self).__name__} and "
                f"{type(other).__name__}"
            )
        return self._kl(other)

    def to_action(self, x: PyTree) -> PyTree:
        """Turns a sample or the mode into what the environment takes."""
        return jnp.asarray(x)

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return getattr(self, self._parameters[0]).shape[:-1]

    def _noise(self, key: jax.Array) -> PyTree:
        """Randomness that depends on shapes alone, so a rollout can draw it before its loop."""
        raise NotImplementedError

    def _sample(self, noise: PyTree) -> PyTree:
        raise NotImplementedError

    def _kl(self, other: Self) -> jax.Array:
        raise NotImplementedError

    def _barrier(self) -> jax.Array | None:
        """KL(uniform over the legal actions || self) of the discrete parts, if there are any."""
        return None


def is_distribution(x: Any) -> bool:
    return isinstance(x, Distribution)


def draw_noise(distribution: Distribution, key: jax.Array) -> PyTree:
    """The randomness of one sample. Only shapes are read, so a rollout draws it before its loop.

    For a distribution with a `sample` of its own, the noise is the key.
    """
    return key if _has_own_sample(distribution) else distribution._noise(key)


def sample_from_noise(distribution: Distribution, noise: PyTree) -> PyTree:
    """`distribution.sample(key)`, given `draw_noise(distribution, key)`."""
    if _has_own_sample(distribution):
        return distribution.sample(noise)
    return distribution._sample(noise)


def _has_own_sample(distribution: Distribution) -> bool:
    return getattr(type(distribution), "sample", None) is not Distribution.sample


def fill_rows(distribution: AnyDistribution, keep: jax.Array) -> AnyDistribution:
    """Puts constant, valid parameters in the rows where `keep`, of the batch shape, is false.

    There no value or gradient is NaN, and the action 0 has a finite log-probability. A leaf that
    does not start with the batch shape belongs to no row, and stays as it is.
    """

    def fill(path: tuple[Any, ...], leaf: jax.Array) -> jax.Array:
        if jnp.shape(leaf)[: keep.ndim] != keep.shape or is_key(leaf):
            return leaf
        # One is a valid value of every parameter, once the lower bound is below it.
        value = jax.tree_util.keystr(path[-1:], simple=True) != "low"
        rows = jnp.expand_dims(keep, range(keep.ndim, jnp.ndim(leaf)))
        return jnp.where(rows, leaf, jnp.asarray(value, jnp.result_type(leaf)))

    return jax.tree.map_with_path(fill, distribution)


def batch_of(dist: Distribution) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(dist._batch_shape, jnp.float32)


def as_parameters(**named: Any) -> list[jax.Array]:
    """The arguments as floats of one dtype, at least float32, each in the shape of the first."""
    arrays = {name: checks.as_array(name, x) for name, x in named.items()}
    dtype = float_dtype(*(x for x in arrays.values() if x.ndim))
    first, like = next(iter(arrays.items()))
    checks.check_shapes(
        like.ndim > 0, f"{first} needs a last axis for the event, got shape {like.shape}"
    )
    return [
        broadcast_parameter(name, jnp.asarray(x, dtype), **{first: like})
        for name, x in arrays.items()
    ]


def broadcast_parameter(name: str, x: jax.Array, **named: jax.Array) -> jax.Array:
    """Repeats a scalar or one event over the shape of the one named array; refuses the rest."""
    (like,) = named.values()
    one_event = x.ndim <= like.ndim and x.size == math.prod(x.shape[-1:]) == like.shape[-1]
    if x.shape not in ((), like.shape) and not one_event:
        checks.check_same_shape(**named, **{name: x})
    return jnp.broadcast_to(x, like.shape)
