"""Episodes packed end to end, with static shapes."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from rljax._core.checks import check_time_axis
from rljax._core.conventions import ArrayLike, per_step


@per_step
def segment_ids(ends: ArrayLike, *, axis: int = 0) -> jax.Array:
    """The number of each step's episode, from 0 in each sequence.

    `ends` is `[T, ...]`, true at an episode's last step; the final step always ends one. `axis`
    is time. The result is int32 `[T, ...]`.

    Example:
        >>> import rljax
        >>> print(rljax.segment_ids([0, 1, 0, 0, 1, 0]))
        [0 0 1 1 1 2]
    """
    counts = ends.astype(jnp.int32)
    return lax.cumsum(counts, check_time_axis(axis, ends.shape)) - counts


@per_step
def segment_positions(ends: ArrayLike, *, axis: int = 0) -> jax.Array:
    """Each step's place in its episode, from 0: int32 `[T, ...]`. `ends` is as in `segment_ids`.

    Example:
        >>> import rljax
        >>> print(rljax.segment_positions([0, 1, 0, 0, 1, 0]))
        [0 1 0 1 2 0]
    """
    axis = check_time_axis(axis, ends.shape)
    index = lax.broadcasted_iota(jnp.int32, ends.shape, axis)
    return index - lax.cummax(jnp.where(jnp.roll(ends, 1, axis), index, 0), axis)


@per_step
def segment_lengths(ends: ArrayLike, *, axis: int = 0) -> jax.Array:
    """Episode lengths, int32 `[T, ...]`: slot `k` is episode `k`, then zeros follow.

    `ends` is as in `segment_ids`.

    Example:
        >>> import rljax
        >>> print(rljax.segment_lengths([0, 1, 0, 0, 1, 0]))
        [2 3 1 0 0 0]
    """
    return _add_into(segment_ids(ends, axis=axis), jnp.ones_like(ends, jnp.int32), axis)


@per_step
def segment_sum(x: ArrayLike, *, ends: ArrayLike, axis: int = 0) -> jax.Array:
    """Sums of `x` `[T, ...]` by episode, float `[T, ...]`: slot `k` is episode `k`, then zeros.

    `ends` is as in `segment_ids`. Indexing the result by those ids gives each step its episode's
    sum.

    Example:
        >>> import rljax
        >>> print(rljax.segment_sum([1, 2, 3, 4, 5, 6], ends=[0, 1, 0, 0, 1, 0]))
        [ 3. 12.  6.  0.  0.  0.]
    """
    axis = check_time_axis(axis, x.shape)
    index = lax.broadcasted_iota(jnp.int32, x.shape, axis)
    positions = segment_positions(ends, axis=axis)
    # One running float32 sum is 1% off after a million steps, so sum blocks, then blocks of those.
    block = math.ceil(x.shape[axis] ** (1 / 3))
    for size in (block, block**2):
        x = _add_into(index - positions % size, x, axis)
    return _add_into(segment_ids(ends, axis=axis), x, axis)


@per_step
def segment_decays(ends: ArrayLike, *, decay: ArrayLike, axis: int = 0) -> jax.Array:
    """`decay ** position`, float `[T, ...]`, such as the γ^t of a discounted objective.

    `ends` is as in `segment_ids`; `decay` is within [0, 1], a scalar or `[T, ...]`.

    Example:
        >>> import rljax
        >>> print(rljax.segment_decays([0, 1, 0, 0, 1, 0], decay=0.5))
        [1.   0.5  1.   0.5  0.25 1.  ]
    """
    positions = segment_positions(ends, axis=axis).astype(decay.dtype)
    # 0 ** 0 is kept out of the power, whose gradient there is NaN.
    return jnp.where(positions == 0, 1, decay ** jnp.maximum(positions, 1))


def _add_into(slots: jax.Array, x: jax.Array, axis: int) -> jax.Array:
    """Adds each step of `x` into the slot that it names, sequence by sequence."""

    def add(slots: jax.Array, x: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(x, slots, len(x), indices_are_sorted=True)

    for _ in x.shape[1:]:
        add = jax.vmap(add)
    return jnp.moveaxis(add(jnp.moveaxis(slots, axis, -1), jnp.moveaxis(x, axis, -1)), -1, axis)
