"""Cuts a batch into minibatches and microbatches, with no sample leaving its device."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from rljax._algorithms.trajectory import Steps, Trajectory, network_rows, step_spans
from rljax._core.conventions import live_only
from rljax._core.records import PyTree, label_fields
from rljax._core.trees import take_rows
from rljax._learning.placement import Placement, Role
from rljax._networks.contract import Output
from rljax._networks.model import Model


def shuffle(
    key: jax.Array, size: int, num_epochs: int, num_minibatches: int
) -> tuple[jax.Array, jax.Array]:
    """A key and `n` indices for each of `num_epochs * num_minibatches`; `size` stands for padding.

    The samples are laid out in `num_minibatches` rows and each column is rotated at random. Every
    sample then lands in one minibatch an epoch, each as likely as another, with no sort.
    """
    columns = math.ceil(size / num_minibatches)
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


@dataclasses.dataclass(frozen=True)
class Batcher:
    """Handles a model's samples: single steps on `axis` 0, or whole sequences on `axis` 1.

    That axis holds the placement's shards one after another, and an index picks from each.
    `num_parts` counts the microbatches in a whole batch.
    """

    model: Model
    placement: Placement
    num_parts: int

    @property
    def axis(self) -> int:
        return self.model.sample_axis

    def apply(
        self, params: PyTree, obs: PyTree, samples: Trajectory, successors: bool = False
    ) -> Output:
        """Runs the network along `obs`, as it ran when `samples` were collected."""
        if not successors:
            return self.model.outputs(params, obs, network_rows(samples))
        if samples.context is None or self.axis == 0:
            return self.model.successors(params, obs, network_rows(samples))
        # The memory has read the context after a step, too, before it meets the successor.
        first, last, _ = step_spans(samples)
        out = self.model.successors(params, take_rows(obs, first), network_rows(samples))
        return take_rows(out, last)

    def has_critic(self, params: PyTree, steps: Trajectory) -> bool:
        def value(params: PyTree, steps: Trajectory) -> jax.Array | None:
            samples = self.to_samples(steps)
            return self.apply(params, samples.obs, samples).value

        return jax.eval_shape(value, params, steps) is not None

    def to_samples(self, steps: PyTree) -> PyTree:
        """From leaves `[T, B, ...]`."""

        def flatten(x: jax.Array) -> jax.Array:
            by_shard = self._by_shard(x, 1).swapaxes(0, 1)
            return by_shard.reshape(x.shape[0] * x.shape[1], *x.shape[2:])

        return steps if self.axis else jax.tree.map(flatten, steps)

    def _to_steps(self, samples: PyTree, shape: tuple[int, int]) -> PyTree:
        """Back to leaves `[T, B, ...]`."""
        shards = self.placement.num_shards

        def unflatten(x: jax.Array) -> jax.Array:
            by_shard = x.reshape(shards, shape[0], shape[1] // shards, *x.shape[1:])
            return by_shard.swapaxes(0, 1).reshape(*shape, *x.shape[1:])

        return samples if self.axis else jax.tree.map(unflatten, samples)

    def size(self, samples: Trajectory) -> int:
        """The samples in one shard."""
        return samples.reward.shape[self.axis] // self.placement.num_shards

    def take(self, samples: Steps, indices: jax.Array) -> Steps:
        """The samples at `indices`. One past the end is masked, if the batch has a mask."""

        def gather(axis: int, tree: PyTree) -> PyTree:
            def of_leaf(x: jax.Array) -> jax.Array:
                picked = jnp.take(self._by_shard(x, axis), indices, axis + 1, mode="clip")
                return jax.lax.collapse(picked, axis, axis + 2)

            return jax.tree.map(of_leaf, tree)

        part = gather(self.axis, samples.replace(initial_carry=None))
        part = part.replace(initial_carry=gather(0, samples.initial_carry))
        if part.mask is not None:
            is_real = jnp.tile(indices < self.size(samples), self.placement.num_shards)
            zeroed = {name: vars(part)[name] for name in ("mask", "reward", "active", "weight")}
            is_real = jnp.expand_dims(is_real, range(self.axis))
            part = part.replace(**jax.tree.map(lambda x: live_only(x, is_real), zeroed))
        role = Role.COLUMNS if self.axis else Role.ROWS
        return self.placement.pin(label_fields(type(part), role, initial_carry=Role.ROWS), part)

    def map(self, function: Callable[[Steps], PyTree], steps: Steps) -> PyTree:
        """`function` of each microbatch's samples, so in its memory. Leaves are `[T, B, ...]`."""
        samples = self.to_samples(steps)
        size, axis = self.size(samples), self.axis
        part_size = math.ceil(size / self.num_parts)
        if part_size == size:
            return self._to_steps(function(samples), steps.reward.shape)

        def join(parts: jax.Array) -> jax.Array:
            by_shard = jnp.moveaxis(self._by_shard(parts, axis + 1), 0, axis + 1)
            padded = jax.lax.collapse(by_shard, axis + 1, axis + 3)
            exact = jax.lax.slice_in_dim(padded, 0, size, axis=axis + 1)
            return jax.lax.collapse(exact, axis, axis + 2)

        indices = jnp.arange(math.ceil(size / part_size) * part_size).reshape(-1, part_size)
        parts = jax.lax.map(lambda i: function(self.take(samples, i)), indices)
        return self._to_steps(jax.tree.map(join, parts), steps.reward.shape)

    def _by_shard(self, x: jax.Array, axis: int) -> jax.Array:
        shards = self.placement.num_shards
        return x.reshape(*x.shape[:axis], shards, x.shape[axis] // shards, *x.shape[axis + 1 :])
