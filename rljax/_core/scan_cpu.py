"""The recurrence of `scan.py`, arranged for XLA's CPU backend. It has no derivative of its own."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax


def scan_in_place(x: jax.Array, decay: jax.Array, cut: jax.Array, axis: int) -> jax.Array:
    """`reverse_scan` without a mask. `decay` is a scalar or, like `cut`, has the shape of `x`."""
    if 0 < axis < x.ndim - 1:
        return _time_first(x, decay, cut, axis)
    scan = jax.custom_batching.custom_vmap(functools.partial(_scan_tiles, axis=axis))

    # Mapped as it stands, each slice would become a gather, ten times as slow.
    @scan.def_vmap
    def mapped(size: int, batched: list[bool], *arrays: jax.Array) -> tuple[jax.Array, bool]:
        def spread(a: jax.Array, is_batched: bool) -> jax.Array:
            if is_batched and a.ndim == 1:
                a = jnp.expand_dims(a, range(1, x.ndim + 1))
            return jnp.broadcast_to(a, (size, *x.shape)) if a.ndim else a

        xs, decays, cuts = map(spread, arrays, batched)
        return _time_first(xs, decays, cuts, axis + 1), True

    return scan(x, decay, cut)


def _time_first(x: jax.Array, decay: jax.Array, cut: jax.Array, axis: int) -> jax.Array:
    x, decay, cut = (jnp.moveaxis(a, axis, 0) if a.ndim else a for a in (x, decay, cut))
    return jnp.moveaxis(scan_in_place(x, decay, cut, 0), 0, axis)


def _scan_tiles(x: jax.Array, decay: jax.Array, cut: jax.Array, axis: int) -> jax.Array:
    """Overwrites `x` with its sums, a few sequences at a time, and transposes nothing.

    `axis` is the first or the last. With time first, a step takes a whole row. With time last it
    takes up to 8 sequences: XLA compiles a loop whose step touches under 1 KiB into one kernel.
    """
    shape, length = x.shape, x.shape[axis]
    count = math.prod(shape) // length
    if axis == 0:
        order, width = ("time", "lane"), count
    else:
        # A lane holds neighbouring sequences end to end, so a sharded batch stays sharded. With
        # an axis of their own, the loop would take nearly twice as long.
        order, width = ("lane", "time"), max(n for n in range(1, 9) if count % n == 0)
    sizes = {"time": x.size // width, "lane": width}
    # XLA would copy the array to change the layout of an axis of size 1.
    axes = [name for name in order if sizes[name] > 1]
    size = [width if name == "lane" else 1 for name in axes]
    x, decay, cut = (a.reshape([sizes[n] for n in axes]) if a.ndim else a for a in (x, decay, cut))

    def scan_tile(tile: jax.Array, y: jax.Array) -> jax.Array:
        def step(i: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            y, later = carry
            corner = {"time": (tile + 1) * length - 1 - i, "lane": 0}
            # Unsigned, so that no step checks for a negative index.
            start = [jnp.uint32(corner[name]) for name in axes]
            x_t, decay_t, cut_t = (
                lax.dynamic_slice(a, start, size) if a.ndim else a for a in (y, decay, cut)
            )
            y_t = jnp.where(cut_t, x_t, x_t + decay_t * later)
            return lax.dynamic_update_slice(y, y_t, start), y_t

        return lax.fori_loop(0, length, step, (y, jnp.zeros_like(y, shape=size)))[0]

    return lax.fori_loop(0, count // width, scan_tile, x).reshape(shape)
