"""The layers' products, with derivatives in forms that XLA's CPU backend runs faster.

The values are those of the plain operations. Only the arrangement of the derivatives differs, and
but for a narrow layer's, only in a program that is compiled for a CPU.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

# Up to this many outputs, a product with each column beats one with the matrix. On a GPU it
# fuses with the layer before, which spares writing that layer's gradient.
NARROW = 4

Pair = tuple[jax.Array, jax.Array]


def plain_convolution(image: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        image[None], kernel, (stride, stride), "VALID", dimension_numbers=layout
    )[0]


@jax.custom_jvp
def matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`[inputs] @ [inputs, outputs]`."""
    return x @ kernel


@matmul.defjvp
def _matmul_jvp(primals: Pair, tangents: Pair) -> Pair:
    x, kernel = primals
    if 1 < kernel.shape[1] <= NARROW:
        return x @ kernel, _by_columns(primals, tangents)
    return x @ kernel, _whole((x if kernel.shape[1] == 1 else _batch_last(x), kernel), tangents)


def _whole(primals: Pair, tangents: Pair) -> jax.Array:
    (x, kernel), (dx, d_kernel) = primals, tangents
    return dx @ kernel + x @ d_kernel


def _by_columns(primals: Pair, tangents: Pair) -> jax.Array:
    (x, kernel), (dx, d_kernel) = primals, tangents
    columns = zip(jnp.unstack(kernel, axis=1), jnp.unstack(d_kernel, axis=1), strict=True)
    return jnp.stack([dx @ column + x @ d_column for column, d_column in columns])


@jax.custom_batching.custom_vmap
def _stored_transposed(x: jax.Array) -> jax.Array:
    return x


@_stored_transposed.def_vmap
def _store_batch(size: int, batched: list[bool], x: jax.Array) -> tuple[jax.Array, bool]:
    # A kernel's gradient sums over the batch, and XLA's fast product needs that axis stored last.
    stored = lax.platform_dependent(
        x, cpu=lambda x: lax.optimization_barrier(x.T).T, default=lambda x: x
    )
    return stored, True


_batch_last = jax.custom_jvp(_stored_transposed)
_batch_last.defjvps(lambda dx, _, __: dx)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def convolution(image: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """`[H, W, C]` with `[size, size, C, outputs]`, unpadded."""
    return plain_convolution(image, kernel, stride)


@convolution.defjvp
def _convolution_jvp(stride: int, primals: Pair, tangents: Pair) -> Pair:
    # Inside a loop, XLA runs a convolution's own gradient with no library, tens of times slower.
    def by_patches(image: jax.Array, kernel: jax.Array) -> jax.Array:
        size = len(kernel)
        for axis in (1, 0):
            span = image.shape[axis] - size + 1
            shifts = [lax.slice_in_dim(image, i, i + span, stride, axis) for i in range(size)]
            image = jnp.concatenate(shifts, -1)
        return image @ kernel.reshape(-1, kernel.shape[-1])

    plain = partial(plain_convolution, stride=stride)
    return plain(*primals), lax.platform_dependent(
        cpu=lambda: jax.jvp(by_patches, primals, tangents)[1],
        default=lambda: jax.jvp(plain, primals, tangents)[1],
    )
