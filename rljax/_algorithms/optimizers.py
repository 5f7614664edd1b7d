"""The optimisers that rljax brings: Adam and Muon, from Optax's parts."""

import re
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rljax._core.records import PyTree
from rljax._core.trees import name_of

MOMENTUM = 0.95
# A matrix is small if its short side squared, times its long side, is at most this.
SMALL_WORK = 2**24


class Elementwise(optax.GradientTransformation):
    """Adam treats each number alone, so within an update it may take them all as one vector."""


def adam(learning_rate: Any) -> optax.GradientTransformation:
    """Adam with ε = 1e-5."""
    # Without the ε under the root, a meta-gradient would be NaN wherever a gradient is 0.
    return Elementwise(*optax.adam(learning_rate, eps=1e-5, eps_root=1e-30))


def muon(learning_rate: Any) -> optax.GradientTransformation:
    """Muon (Jordan et al., 2024) for the matrices, and Adam for the rest.

    A leaf of two axes is a matrix `[m, n]`, and one of three is a stack of them. A leaf of more is
    a convolution, whose last axis is `n`. With G a matrix's gradient and M = U Σ Vᵀ its Nesterov
    momentum, the step is about

        −learning_rate · 0.2 √max(m, n) · U Vᵀ · min(1, 20 ‖G‖ / ‖M‖)

    which has the size of Adam's (Liu et al., 2025), so that one rate serves both. The last factor
    is 1 unless the gradient has died away and left only its momentum. A built-in network's last
    layers, `head/kernel` and `heads/<i>/kernel`, are left to Adam, with which they learn sooner.

    Example:
        >>> import jax.numpy as jnp, rljax
        >>> ppo = rljax.PPO(optimizer=rljax.muon, learning_rate=3e-3)
        >>> optimizer, grads = rljax.muon(1.0), {"kernel": 1000 * jnp.eye(25)}
        >>> steps, _ = optimizer.update(grads, optimizer.init(grads))
        >>> round(float(steps["kernel"][0, 0]))
        -1
    """
    momentum = optax.trace(MOMENTUM, nesterov=True)

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        momenta, state = momentum.update(grads, state)
        leaves, structure = jax.tree.flatten(momenta)
        stacks = [[_wide_matrices(x) for x in own] for own in (leaves, jax.tree.leaves(grads))]
        steps = jax.lax.platform_dependent(*stacks, cpu=_apart, default=_in_one_batch)
        return jax.tree.unflatten(structure, map(_as_leaf, steps, leaves)), state

    parts = {
        "muon": optax.chain(optax.GradientTransformation(momentum.init, update)),
        "adam": optax.scale_by_adam(eps_root=1e-30, nesterov=True),
    }
    labels = partial(jax.tree.map_with_path, _label)
    return optax.chain(optax.partition(parts, labels), optax.scale_by_learning_rate(learning_rate))


def _label(path: tuple[Any, ...], x: jax.Array) -> str:
    # A type of node would mark a head better, but hooks rebuild heads as plain dicts.
    is_head = re.search(r"(^|/)(head|heads/\d+)/kernel$", name_of(path))
    return "muon" if x.ndim > 1 and not is_head else "adam"


def _wide_matrices(x: jax.Array) -> jax.Array:
    """A leaf as `[count, short side, long side]`."""
    x = x if x.ndim == 3 else x.reshape(1, -1, x.shape[-1])
    return x.mT if x.shape[1] > x.shape[2] else x


def _as_leaf(x: jax.Array, like: jax.Array) -> jax.Array:
    scaled = 0.2 * x.shape[2] ** 0.5 * x.astype(like.dtype)
    return (scaled if x.shape[2] == like.shape[-1] else scaled.mT).reshape(like.shape)


def _apart(momenta: list[jax.Array], grads: list[jax.Array]) -> list[jax.Array]:
    return [_orthogonal(x, grad, unroll=False) for x, grad in zip(momenta, grads, strict=True)]


def _in_one_batch(momenta: list[jax.Array], grads: list[jax.Array]) -> list[jax.Array]:
    """On an accelerator, a small matrix costs only its kernels. Zeros around it change nothing."""
    small = [i for i, x in enumerate(momenta) if x.shape[1] ** 2 * x.shape[2] <= SMALL_WORK]
    steps = {i: _orthogonal(x, grads[i]) for i, x in enumerate(momenta) if i not in small}
    if small:
        sides = np.max([momenta[i].shape[1:] for i in small], 0)

        def padded(stacks: list[jax.Array]) -> jax.Array:
            gaps = {i: [(0, n) for n in (0, *sides - stacks[i].shape[1:])] for i in small}
            return jnp.concatenate([jnp.pad(stacks[i], gaps[i]) for i in small])

        ends = np.cumsum([len(momenta[i]) for i in small])
        parts = jnp.split(_orthogonal(padded(momenta), padded(grads)), ends[:-1])
        for i, x in zip(small, parts, strict=True):
            steps[i] = x[:, : momenta[i].shape[1], : momenta[i].shape[2]].astype(momenta[i].dtype)
    return [steps[i] for i in range(len(momenta))]


@partial(jax.jit, static_argnames="unroll")
def _orthogonal(momentum: jax.Array, grad: jax.Array, unroll: bool = True) -> jax.Array:
    """Five Newton-Schulz steps, which bring all but the tiniest singular values near 1."""
    size, fresh = (jnp.stack([momentum, grad]) ** 2).sum((2, 3), keepdims=True) + 1e-30
    x = momentum * jax.lax.rsqrt(size)
    # A GPU adds a constant inside a product's kernel, but a large one would swell the program.
    xp: Any = np if x.shape[1] ** 3 <= SMALL_WORK else jnp
    eye = xp.eye(x.shape[1], dtype=x.dtype)[None]

    def step(_: jax.Array, x: jax.Array) -> jax.Array:
        gram = x @ x.mT
        return (gram @ (2.0315 * gram - 4.7750 * eye) + 3.4445 * eye) @ x

    x = jax.lax.fori_loop(0, 5, step, x, unroll=unroll)
    return x * jnp.minimum(jnp.sqrt(fresh / size) / (1 - MOMENTUM), 1)
