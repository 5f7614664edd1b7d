"""Action spaces. A space is a `Discrete`, a `Box`, or any pytree of them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax._core.checks import as_array, check_int, check_range, is_traced
from rljax._core.records import PyTree


@dataclasses.dataclass(frozen=True)
class Discrete:
    """The integers `0, ..., n - 1`. An action has shape `[]`.

    Example:
        >>> import rljax
        >>> rljax.Discrete(3).n
        3
    """

    n: int

    def __post_init__(self) -> None:
        check_int("n", self.n)
        object.__setattr__(self, "n", int(self.n))


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Box:
    """Real arrays of `shape` within `[low, high]`.

    The bounds are scalars or arrays that broadcast to `shape`, and may be infinite. Without
    `shape`, it is that of the bounds.

    Example:
        >>> import rljax
        >>> rljax.Box(-1.0, [1.0, 2.0], (2,)).low
        array([-1., -1.], dtype=float32)
    """

    low: Any
    high: Any
    shape: tuple[int, ...]

    def __init__(self, low: Any, high: Any, shape: Sequence[int] | None = None) -> None:
        # Bounds are traced when an environment is built inside a mapped function.
        xp: Any = jnp if is_traced((low, high)) else np
        low, high = as_array("low", low), as_array("high", high)
        check_range("low", low)
        check_range("high", high)
        # Some tasks write "unbounded" as the largest float64.
        with np.errstate(over="ignore"):
            low, high = xp.array(low, np.float32), xp.array(high, np.float32)
        for size in () if shape is None else np.ravel(np.array(shape, object)):
            check_int("each size in shape", size, 0)
        try:
            dims = np.broadcast_shapes(*([low.shape, high.shape] if shape is None else [shape]))
            low, high = xp.broadcast_to(low, dims), xp.broadcast_to(high, dims)
        except ValueError:
            raise ValueError(
                f"low {low.shape} and high {high.shape} do not broadcast to shape {shape}"
            ) from None
        if xp is np and (low > high).any():
            raise ValueError(f"low must not exceed high, got low {low} and high {high}")
        self.__dict__.update(low=low, high=high, shape=dims)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Box)
            and np.array_equal(self.low, other.low)
            and np.array_equal(self.high, other.high)
        )

    def __hash__(self) -> int:
        return hash(self.shape)


def check_space(name: str, space: PyTree) -> None:
    """Refuses anything but a `Discrete`, a `Box` or a pytree of them."""
    parts = jax.tree.leaves(space)
    if not parts or not all(isinstance(part, Discrete | Box) for part in parts):
        raise TypeError(
            f"{name} must be an rljax.Discrete, an rljax.Box or a pytree of them, got {space!r}. "
            "Another library's environment goes through rljax.envs.from_gymnasium or the like."
        )


def fit_to_space(space: PyTree, action: PyTree) -> PyTree:
    """Gives each continuous part of one action its `Box`'s shape and holds it within the bounds."""

    def fit(part: Discrete | Box, x: jax.Array) -> jax.Array:
        if isinstance(part, Discrete):
            return x
        return jnp.clip(x.reshape(part.shape), part.low, part.high)

    return jax.tree.map(fit, space, action)
