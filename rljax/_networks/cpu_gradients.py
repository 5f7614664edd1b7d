"""The layers' products, with derivatives in forms that XLA's CPU backend runs faster.

The values are those of the plain operations. Only the arrangement of the derivatives differs.
"""

from functools import partial

import jax
import jax.numpy as jnp

# Up to this many outputs, a product with each column beats one with the matrix.
NARROW = 4


def plain_convolution(image: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        image[None], kernel, (stride, stride), "VALID", dimension_numbers=layout
    )[0]


@jax.custom_jvp
def matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`[inputs] @ [inputs, outputs]`."""
    return x @ kernel


@matmul.defjvp
def _matmul_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (x, kernel), (dx, d_kernel) = primals, tangents
    if 1 < kernel.shape[1] <= NARROW:
        columns = zip(jnp.unstack(kernel, axis=1), jnp.unstack(d_kernel, axis=1), strict=True)
        return x @ kernel, jnp.stack([dx @ column + x @ d_column for column, d_column in columns])
    return x @ kernel, dx @ kernel + (x if kernel.shape[1] == 1 else _batch_last(x)) @ d_kernel


@jax.custom_batching.custom_vmap
def _stored_transposed(x: jax.Array) -> jax.Array:
    return x


# A kernel's gradient sums over the batch, and XLA's fast product needs that axis last in memory.
_stored_transposed.def_vmap(lambda _, __, x: (jax.lax.optimization_barrier(x.T).T, True))
_batch_last = jax.custom_jvp(_stored_transposed)
_batch_last.defjvps(lambda dx, _, __: dx)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def convolution(image: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """`[H, W, C]` with `[size, size, C, outputs]`, unpadded."""
    return plain_convolution(image, kernel, stride)


@convolution.defjvp
def _convolution_jvp(stride: int, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    # Inside a loop, XLA runs a convolution's own gradient with no library, tens of times slower.
    def by_patches(image: jax.Array, kernel: jax.Array) -> jax.Array:
        size = len(kernel)
        for axis in (1, 0):
            span = image.shape[axis] - size + 1
            shifts = [jax.lax.slice_in_dim(image, i, i + span, stride, axis) for i in range(size)]
            image = jnp.concatenate(shifts, -1)
        return image @ kernel.reshape(-1, kernel.shape[-1])

    return plain_convolution(primals[0], primals[1], stride), jax.jvp(
        by_patches, primals, tangents
    )[1]
