"""Shuffles a batch into minibatches and standardises their advantages."""

import jax
import jax.numpy as jnp

from rljax._algorithms.algorithm import Algorithm
from rljax._algorithms.trajectory import Batch
from rljax._core.masks import normalize
from rljax._core.segments import segment_ids, segment_sum
from rljax._core.trees import AxisName


def shuffle(
    key: jax.Array, size: int, num_epochs: int, num_minibatches: int
) -> tuple[jax.Array, jax.Array]:
    """A key and `n` indices for each of `num_epochs * num_minibatches`; `size` stands for padding.

    The samples are laid out in `num_minibatches` rows and each column is rotated at random. Every
    sample then lands in one minibatch an epoch, each as likely as another, with no sort.
    """
    columns = -(-size // num_minibatches)
    # One draw serves both, since each further one costs a tenth of a second to compile.
    keys = jax.random.split(key, num_epochs * (num_minibatches + columns))
    keys, bits = keys[: -num_epochs * columns], jax.random.key_data(keys[-num_epochs * columns :])
    turns = (bits[:, 0] >> 2).astype(jnp.int32).reshape(num_epochs, 1, columns)
    row = (turns + jnp.arange(num_minibatches)[None, :, None]) % num_minibatches
    column = jnp.arange(columns)[None, None]
    # The rows from `full` on lack their last sample, so no minibatch lacks more than one.
    full = size - (columns - 1) * num_minibatches
    indices = row * (columns - 1) + jnp.minimum(row, full) + column
    indices = jnp.where((row >= full) & (column == columns - 1), size, indices)
    return keys, indices.reshape(-1, columns)


def take(batch: Batch, indices: jax.Array) -> Batch:
    """The minibatch at `indices`: single steps of a flat batch, else whole sequences."""
    axis = batch.reward.ndim - 1
    size = batch.reward.shape[axis]

    def gather(axis: int, tree: Batch) -> Batch:
        return jax.tree.map(lambda x: jnp.take(x, indices, axis, mode="clip"), tree)

    minibatch = gather(axis, batch.replace(initial_carry=None))
    minibatch = minibatch.replace(initial_carry=gather(0, batch.initial_carry))
    if batch.mask is None:
        return minibatch
    return minibatch.replace(mask=minibatch.mask & jnp.expand_dims(indices < size, range(axis)))


def standardized(algorithm: Algorithm, batch: Batch, axis_name: AxisName) -> jax.Array:
    """The advantages, normalised and then made positive as the algorithm asks."""
    x, mask = batch.advantage, batch.mask
    if algorithm.normalize_advantages == "episode":
        x = _normalize_episodes(x, batch.terminated | batch.truncated, mask)
    elif algorithm.normalize_advantages != "none":
        x = normalize(x, mask, axis_name=axis_name)
    if getattr(algorithm, "positive_advantages", False):
        least = jnp.min(jax.lax.stop_gradient(x), where=mask, initial=jnp.inf)
        least = least if axis_name is None else jax.lax.pmin(least, axis_name)
        x = x - least if mask is None else jnp.where(mask, x - least, 0)
    return x


def _normalize_episodes(x: jax.Array, ends: jax.Array, mask: jax.Array | None) -> jax.Array:
    live = jnp.ones_like(ends) if mask is None else mask
    ids = segment_ids(ends)

    def total(x: jax.Array) -> jax.Array:
        return jnp.take_along_axis(segment_sum(jnp.where(live, x, 0), ends=ends), ids, 0)

    count = jnp.maximum(total(jnp.ones_like(x)), 1)
    # The second pass removes the first one's rounding, so that equal advantages give zeros.
    for _ in range(2):
        x = x - total(x) / count
    return jnp.where(live, x / (jnp.sqrt(total(x**2) / count) + 1e-8), 0)
