"""Small arrays as one vector, since a compiled call pays for each of its arguments."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# A joined array may be copied out again at every call, which only pays for a small one.
MAX_SIZE = 4096

# The shape of each leaf that is joined, and `None` for the others.
Shapes = tuple[tuple[int, ...] | None, ...]


def shapes_to_join(leaves: list[Any]) -> Shapes:
    small = (getattr(x, "dtype", None) == np.float32 and x.size <= MAX_SIZE for x in leaves)
    return tuple(x.shape if fits else None for x, fits in zip(leaves, small, strict=True))


@partial(jax.jit, static_argnums=1)
def join(leaves: list[jax.Array], shapes: Shapes) -> list[jax.Array]:
    """The vector, then the other leaves."""
    small = [x.ravel() for x, shape in zip(leaves, shapes, strict=True) if shape is not None]
    others = [x for x, shape in zip(leaves, shapes, strict=True) if shape is None]
    return [jnp.concatenate([np.zeros(0, np.float32), *small]), *others]


def separate(joined: list[jax.Array], shapes: Shapes) -> list[jax.Array]:
    ends = np.cumsum([math.prod(shape) for shape in shapes if shape is not None], dtype=int)
    small, others = iter(jnp.split(joined[0], ends)), iter(joined[1:])
    return [next(others) if shape is None else next(small).reshape(shape) for shape in shapes]
