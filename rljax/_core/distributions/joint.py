"""The distribution of an action that has several parts."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from rljax._core import checks
from rljax._core.distributions.base import (
    Distribution,
    batch_of,
    draw_noise,
    is_distribution,
    sample_from_noise,
)
from rljax._core.records import PyTree


class Joint(Distribution):
    """Independent distributions taken together, for multi-discrete and hybrid actions.

    A sample has the structure of `parts`. `log_prob`, `entropy` and `kl` are sums over the parts.

    Args:
        parts: any pytree of distributions that have one batch shape.

    Example:
        >>> import rljax
        >>> gear, steer = rljax.Categorical([0.0, 0.0]), rljax.Normal([0.0, 0.0], 0.0)
        >>> dist = rljax.Joint({"gear": gear, "steer": steer})
        >>> print(f"{dist.log_prob(dist.mode()):.4f} {dist.entropy():.4f}")
        -2.5310 3.5310
    """

    parts: PyTree

    def __init__(self, parts: PyTree) -> None:
        named = jax.tree.leaves_with_path(parts, is_leaf=is_distribution)
        if not named or not all(is_distribution(part) for _, part in named):
            kinds = [type(part).__name__ for _, part in named]
            raise TypeError(f"parts must be a pytree of one or more distributions, got {kinds}")
        checks.check_same_shape(
            **{
                f"batch of parts{jax.tree_util.keystr(path)}": batch_of(part)
                for path, part in named
            }
        )
        self._set(parts=parts)

    def mode(self) -> PyTree:
        """Each part's mode."""
        return jax.tree.map(lambda part: part.mode(), self.parts, is_leaf=is_distribution)

    def log_prob(self, x: PyTree) -> jax.Array:
        """The sum of the parts' log-probabilities of `x`, which has the structure of `parts`."""
        return _total(self._map(lambda part, x: part.log_prob(x), x=x))

    def entropy(self) -> jax.Array:
        """The sum of the parts' entropies."""
        return _total(self._map(lambda part, _: part.entropy(), parts=self.parts))

    def to_action(self, x: PyTree) -> PyTree:
        """Each part's action."""
        return self._map(lambda part, x: part.to_action(x), x=x)

    def _kl(self, other: Self) -> jax.Array:
        return _total(self._map(lambda p, q: p.kl(q), other=other.parts))

    def _noise(self, key: jax.Array) -> PyTree:
        parts, structure = self._split()
        keys = jax.random.split(key, len(parts))
        return structure.unflatten(draw_noise(part, keys[i]) for i, part in enumerate(parts))

    def _sample(self, noise: PyTree) -> PyTree:
        return self._map(sample_from_noise, noise=noise)

    def _split(self) -> tuple[list[Distribution], Any]:
        return jax.tree.flatten(self.parts, is_leaf=is_distribution)

    def _map(self, function: Any, **named: PyTree) -> PyTree:
        """Applies `function(part, piece)` to each part and its piece of the one named tree."""
        ((name, tree),) = named.items()
        parts, structure = self._split()
        try:
            pieces = structure.flatten_up_to(tree)
        except ValueError as error:
            raise ValueError(f"{name} must have the structure of parts, {structure}") from error
        return structure.unflatten(map(function, parts, pieces))


def _total(tree: PyTree) -> jax.Array:
    return jax.tree.reduce(jnp.add, tree)
