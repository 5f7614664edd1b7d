"""The layers of the built-in networks, and their orthogonal initialisation."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from rljax._core.records import PyTree

Layer = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Stands for a weight of this shape until `initialize` draws it."""

    shape: tuple[int, ...]
    gain: float


def layer(*shape: int, gain: float = math.sqrt(2)) -> PyTree:
    """The plan of a layer whose kernel has `shape`, outputs last."""
    return {"kernel": Kernel(shape, gain), "bias": jnp.zeros(shape[-1], jnp.float32)}


def initialize(key: jax.Array, plan: PyTree) -> PyTree:
    """Replaces each `Kernel` in `plan` with a scaled, random orthogonal matrix."""
    leaves, structure = jax.tree.flatten(plan)
    sizes = [math.prod(x.shape) if isinstance(x, Kernel) else 0 for x in leaves]
    # One draw for all layers: each further one would cost as much again to compile.
    noise, start = jax.random.normal(key, (sum(sizes),), jnp.float32), 0
    for i, (x, size) in enumerate(zip(leaves, sizes, strict=True)):
        if isinstance(x, Kernel):
            matrix = noise[start : start + size].reshape(-1, x.shape[-1])
            leaves[i], start = x.gain * orthonormalize(matrix).reshape(x.shape), start + size
    return jax.tree.unflatten(structure, leaves)


def orthonormalize(matrix: jax.Array) -> jax.Array:
    """Gram-Schmidt along the shorter axis. LAPACK's QR can deadlock under `vmap`."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthonormalize(matrix.T).T

    def step(turn: jax.Array, rows: jax.Array) -> jax.Array:
        # Each row has two turns; the second removes what rounding left of the earlier rows.
        i = turn // 2
        overlap = jnp.where(jnp.arange(len(rows)) < i, (rows * rows[i][None]).sum(1), 0)
        row = rows[i] - (rows * overlap[:, None]).sum(0)
        return jax.lax.dynamic_update_index_in_dim(rows, row * jax.lax.rsqrt((row**2).sum()), i, 0)

    return jax.lax.fori_loop(0, 2 * len(matrix), step, matrix)


def as_features(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Casts one observation entry to floats; `uint8` is read as pixels and brought to [0, 1]."""
    x = jnp.asarray(x)
    return x.astype(dtype) / 255 if x.dtype == jnp.uint8 else x.astype(dtype)


def dense(params: Layer, x: jax.Array) -> jax.Array:
    """`[inputs] -> [outputs]`, computed in the dtype of `x`."""
    return x @ params["kernel"].astype(x.dtype) + params["bias"].astype(x.dtype)


def convolve(params: Layer, image: jax.Array, stride: int) -> jax.Array:
    """`[H, W, C] -> [H', W', C']`, without padding."""
    kernel, bias = params["kernel"].astype(image.dtype), params["bias"].astype(image.dtype)
    out = jax.lax.conv_general_dilated(
        image[None], kernel, (stride, stride), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return out[0] + bias[None, None]


def gru_cell(params: dict[str, Layer], x: jax.Array, carry: jax.Array) -> jax.Array:
    """One step of a gated recurrent unit (Cho et al., 2014): `[inputs], [size] -> [size]`."""
    x_reset, x_keep, x_new = jnp.split(dense(params["input"], x), 3)
    h_reset, h_keep, h_new = jnp.split(dense(params["carry"], carry), 3)
    new = jnp.tanh(x_new + jax.nn.sigmoid(x_reset + h_reset) * h_new)
    return new + jax.nn.sigmoid(x_keep + h_keep) * (carry - new)
