"""The layers of the built-in networks, and their orthogonal initialisation."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from rljax._core.records import PyTree
from rljax._networks import cpu_gradients

Layer = dict[str, jax.Array]

# Up to this many rows² × columns, a matrix is small enough for a loop over its rows.
GRAM_SCHMIDT_WORK = 2**20


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Stands for a weight of this shape until `initialize` draws it."""

    shape: tuple[int, ...]
    gain: float

    @property
    def matrix(self) -> tuple[int, int]:
        return math.prod(self.shape[:-1]), self.shape[-1]


def layer(*shape: int, gain: float = math.sqrt(2)) -> PyTree:
    """The plan of a layer whose kernel has `shape`, outputs last."""
    return {"kernel": Kernel(shape, gain), "bias": jnp.zeros(shape[-1], jnp.float32)}


def initialize(key: jax.Array, plan: PyTree) -> PyTree:
    """Replaces each `Kernel` in `plan` with a scaled, random orthogonal matrix."""
    leaves, structure = jax.tree.flatten(plan)
    shapes = {i: x.matrix for i, x in enumerate(leaves) if isinstance(x, Kernel)}
    # Matrices with the same longer side are made together, which compiles far sooner.
    sides = sorted({max(shape) for shape in shapes.values()})
    keys = jax.random.split(key, len(sides)) if len(sides) > 1 else [key]
    for side, own_key in zip(sides, keys, strict=True):
        counts = {i: min(shape) for i, shape in shapes.items() if max(shape) == side}
        drawn = _orthonormal_rows(own_key, list(counts.values()), side)
        for i, rows in zip(counts, drawn, strict=True):
            matrix = rows if shapes[i][1] == side else rows.T
            leaves[i] = leaves[i].gain * matrix.reshape(leaves[i].shape)
    return jax.tree.unflatten(structure, leaves)


def _orthonormal_rows(key: jax.Array, counts: list[int], side: int) -> list[jax.Array]:
    """For each count, that many random orthonormal rows of length `side`."""
    noise = jax.random.normal(key, (len(counts), max(counts), side), jnp.float32)
    small = [i for i, count in enumerate(counts) if count * count * side <= GRAM_SCHMIDT_WORK]
    rows = {i: _qr(noise[i, :count]) for i, count in enumerate(counts) if i not in small}
    if small:
        together = jax.vmap(_gram_schmidt)(noise[np.array(small), : max(counts[i] for i in small)])
        rows |= {i: together[n, : counts[i]] for n, i in enumerate(small)}
    return [rows[i] for i in range(len(counts))]


# One matrix at a time, since LAPACK's batched QR can deadlock.
@jax.custom_batching.sequential_vmap
def _qr(rows: jax.Array) -> jax.Array:
    """What `_gram_schmidt` gives, far faster for a large matrix."""
    q, r = jnp.linalg.qr(rows.T)
    return jnp.where(jnp.diag(r)[:, None] < 0, -q.T, q.T)


def _gram_schmidt(rows: jax.Array) -> jax.Array:
    """Makes the rows of a wide matrix orthonormal, each in turn. A sweep runs it as one batch."""

    def step(turn: jax.Array, rows: jax.Array) -> jax.Array:
        i = turn % len(rows)
        overlap = (rows * rows[i][None]).sum(1, keepdims=True)
        index, square = jnp.arange(len(rows))[:, None], overlap[i][None]
        rows = rows - jnp.where(index > i, overlap / square, 0) * rows[i][None]
        return jnp.where(index == i, rows * jax.lax.rsqrt(square), rows)

    # The second pass removes what rounding left of the first.
    return jax.lax.fori_loop(0, 2 * len(rows), step, rows)


def layer_norm(x: jax.Array) -> jax.Array:
    """Gives the last axis mean 0 and variance 1 (Ba et al., 2016), with no gain and no offset."""
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    wide = wide - wide.mean(-1, keepdims=True)
    return (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype)


def dense(params: Layer, x: jax.Array) -> jax.Array:
    """`[inputs] -> [outputs]`, computed in the dtype of `x`."""
    kernel, bias = params["kernel"].astype(x.dtype), params["bias"].astype(x.dtype)
    return cpu_gradients.matmul(x, kernel) + bias


def convolve(params: Layer, image: jax.Array, stride: int) -> jax.Array:
    """`[H, W, C] -> [H', W', C']`, without padding."""
    kernel, bias = params["kernel"].astype(image.dtype), params["bias"].astype(image.dtype)
    return cpu_gradients.convolution(image, kernel, stride) + bias[None, None]
