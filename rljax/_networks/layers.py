"""The layers of the built-in networks, and their orthogonal initialisation."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from rljax._core.records import PyTree
from rljax._networks import cpu_gradients

Layer = dict[str, jax.Array]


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
    for side, own_key in zip(
        sides, jax.random.split(key, len(sides)) if sides[1:] else [key], strict=True
    ):
        group = {i: shape for i, shape in shapes.items() if max(shape) == side}
        size = (len(group), max(map(min, group.values())), side)
        noise = jax.random.normal(own_key, size, jnp.float32)
        for (i, shape), rows in zip(group.items(), jax.vmap(orthonormalize)(noise), strict=True):
            matrix = rows[: shape[0]] if shape[1] == side else rows[: shape[1]].T
            leaves[i] = leaves[i].gain * matrix.reshape(leaves[i].shape)
    return jax.tree.unflatten(structure, leaves)


def orthonormalize(rows: jax.Array) -> jax.Array:
    """Gram-Schmidt on the rows of a wide matrix. LAPACK's QR can deadlock under `vmap`."""

    def step(turn: jax.Array, rows: jax.Array) -> jax.Array:
        i = turn % len(rows)
        overlap = (rows * rows[i][None]).sum(1, keepdims=True)
        index, square = jnp.arange(len(rows))[:, None], overlap[i][None]
        rows = rows - jnp.where(index > i, overlap / square, 0) * rows[i][None]
        return jnp.where(index == i, rows * jax.lax.rsqrt(square), rows)

    # The second pass removes what rounding left of the first.
    return jax.lax.fori_loop(0, 2 * len(rows), step, rows)


def as_features(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Casts one observation entry to floats; `uint8` is read as pixels and brought to [0, 1]."""
    x = jnp.asarray(x)
    return x.astype(dtype) / 255 if x.dtype == jnp.uint8 else x.astype(dtype)


def dense(params: Layer, x: jax.Array) -> jax.Array:
    """`[inputs] -> [outputs]`, computed in the dtype of `x`."""
    product = cpu_gradients.matmul if jax.default_backend() == "cpu" else jnp.matmul
    return product(x, params["kernel"].astype(x.dtype)) + params["bias"].astype(x.dtype)


def convolve(params: Layer, image: jax.Array, stride: int) -> jax.Array:
    """`[H, W, C] -> [H', W', C']`, without padding."""
    kernel, bias = params["kernel"].astype(image.dtype), params["bias"].astype(image.dtype)
    on_cpu = jax.default_backend() == "cpu"
    product = cpu_gradients.convolution if on_cpu else cpu_gradients.plain_convolution
    return product(image, kernel, stride) + bias[None, None]


def gru_cell(params: dict[str, Layer], x: jax.Array, carry: jax.Array) -> jax.Array:
    """One step of a gated recurrent unit (Cho et al., 2014): `[inputs], [size] -> [size]`."""
    x_reset, x_keep, x_new = jnp.split(dense(params["input"], x), 3)
    h_reset, h_keep, h_new = jnp.split(dense(params["carry"], carry), 3)
    new = jnp.tanh(x_new + jax.nn.sigmoid(x_reset + h_reset) * h_new)
    return new + jax.nn.sigmoid(x_keep + h_keep) * (carry - new)
