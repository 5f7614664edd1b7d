"""Maps a function over a table of runs, on all local devices and in chunks."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rljax._core.checks import check_int, is_traced
from rljax._core.records import PyTree
from rljax._core.trees import merge_axes, split_axis
from rljax._training.cpu import jit

# On a CPU, mapping saves overhead for a few small runs. Beyond that it only overflows the cache.
SMALL_RUN_BYTES, SMALL_RUNS_AT_ONCE = 2**20, 8


@dataclasses.dataclass(frozen=True)
class Spread:
    """How runs of `shape`, `[settings, seeds]`, are dealt out. The last one pads the table."""

    shape: tuple[int, int]
    max_chunk_size: int | None
    working_bytes: int

    def __post_init__(self) -> None:
        if self.max_chunk_size is not None:
            check_int("chunk_size", self.max_chunk_size)

    @property
    def num_runs(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def num_devices(self) -> int:
        return min(jax.local_device_count(), self.num_runs)

    @property
    def chunk_size(self) -> int:
        """The size within the limit that needs the least padding."""
        share = -(-self.num_runs // self.num_devices)
        on_cpu = SMALL_RUNS_AT_ONCE if self.working_bytes <= SMALL_RUN_BYTES else 1
        limit = self.max_chunk_size or (on_cpu if jax.default_backend() == "cpu" else share)
        return -(-share // -(-share // limit))

    def compile(self, function: Callable[..., PyTree], size: int) -> Callable[..., PyTree]:
        """Maps `function(run, *shared)` over leaves `[settings, seeds, ...]`, `size` at a time."""
        mesh = Mesh(np.array(jax.local_devices()[: self.num_devices]), ("runs",))
        by_run, padding = PartitionSpec("runs"), -self.num_runs % (self.num_devices * size)

        @jax.shard_map(
            mesh=mesh, in_specs=(by_run, PartitionSpec()), out_specs=by_run, check_vma=False
        )
        def work(runs: PyTree, shared: Any) -> PyTree:
            return jax.lax.map(
                lambda run: function(run, *shared), runs, batch_size=size if size > 1 else None
            )

        @jit
        def deal(table: PyTree, shared: Any) -> PyTree:
            rows = np.minimum(np.arange(self.num_runs + padding), self.num_runs - 1)
            runs = jax.tree.map(lambda x: x[rows] if padding else x, merge_axes(table))
            return work(runs, shared)

        @jax.jit
        def unpack(runs: PyTree) -> PyTree:
            return split_axis(jax.tree.map(lambda x: x[: self.num_runs], runs), self.shape)

        def program(table: PyTree, *shared: Any) -> PyTree:
            if is_traced(table):
                return unpack(deal(table, shared))
            # Copied whole, since cutting it up out here would compile once for each leaf's shape.
            runs = deal(jax.device_put(table, NamedSharding(mesh, PartitionSpec())), shared)
            # On one device, a member is an ordinary state that any other program can take.
            return unpack(jax.device_put(runs, jax.local_devices()[0]))

        return program
