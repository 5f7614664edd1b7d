"""Maps a function over a table of runs, on several devices and in chunks."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rljax._core.checks import check_int, is_traced
from rljax._core.records import PyTree
from rljax._core.trees import merge_axes, split_axis
from rljax._learning.compiler import jit
from rljax._learning.mesh import check_mesh, local_copy, put

# On a CPU, mapping saves overhead for a few small runs. Beyond that it only overflows the cache.
SMALL_RUN_BYTES, SMALL_RUNS_AT_ONCE = 2**19, 8


@dataclasses.dataclass(frozen=True)
class RunLayout:
    """How runs of `shape`, `[settings, seeds]`, are dealt out. The last one pads the table.

    Without a `mesh` they go over this process's devices, and the results come back to the first.
    """

    shape: tuple[int, int]
    max_chunk_size: int | None
    working_bytes: float
    mesh: Mesh | None

    def __post_init__(self) -> None:
        if self.max_chunk_size is not None:
            check_int("chunk_size", self.max_chunk_size)
        if self.mesh is not None:
            check_mesh(self.mesh)

    @property
    def num_runs(self) -> int:
        return math.prod(self.shape)

    @property
    def devices(self) -> list[jax.Device]:
        return (
            jax.local_devices()[: self.num_runs] if self.mesh is None else [*self.mesh.devices.flat]
        )

    @property
    def local_devices(self) -> list[jax.Device]:
        return self.devices if self.mesh is None else self.mesh.local_devices

    @property
    def on_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"

    @property
    def chunk_size(self) -> int:
        """The size within the limit that needs the least padding."""
        share = math.ceil(self.num_runs / len(self.devices))
        cpu_limit = SMALL_RUNS_AT_ONCE if self.working_bytes <= SMALL_RUN_BYTES else 1
        limit = self.max_chunk_size or (cpu_limit if self.on_cpu else share)
        num_chunks = math.ceil(share / limit)
        return math.ceil(share / num_chunks)

    def compile(self, function: Callable[..., PyTree], size: int) -> Callable[..., PyTree]:
        """Maps `function(run, *shared)` over leaves `[settings, seeds, ...]`, `size` at a time."""
        at_rest, padding = self._at_rest(), -self.num_runs % (len(self.devices) * size)
        by_run = PartitionSpec(at_rest.mesh.axis_names)

        @jax.shard_map(
            mesh=at_rest.mesh, in_specs=(by_run, PartitionSpec()), out_specs=by_run, check_vma=False
        )
        def work(runs: PyTree, shared: PyTree) -> PyTree:
            def of_run(run: PyTree) -> PyTree:
                return function(run, *shared)

            if size == 1:
                return jax.lax.map(of_run, runs)
            # Not by `lax.map`'s own batches, which fail on an empty array, as MuJoCo's states hold.
            chunks = split_axis(runs, (len(jax.tree.leaves(runs)[0]) // size, size))
            return merge_axes(jax.lax.map(jax.vmap(of_run), chunks))

        @jit
        def deal(table: PyTree, shared: PyTree) -> PyTree:
            rows = np.minimum(np.arange(self.num_runs + padding), self.num_runs - 1)
            runs = jax.tree.map(lambda x: x[rows] if padding else x, merge_axes(table))
            return work(runs, shared)

        @partial(jax.jit, out_shardings=None if self.mesh is None else at_rest)
        def unpack(runs: PyTree) -> PyTree:
            return split_axis(jax.tree.map(lambda x: x[: self.num_runs], runs), self.shape)

        def program(table: PyTree, *shared: PyTree) -> PyTree:
            if is_traced(table):
                return unpack(deal(table, shared))
            runs = deal(put(table, at_rest), put(shared, at_rest.update(spec=PartitionSpec())))
            # On one device, a member is an ordinary state that any other program can take.
            return unpack(jax.device_put(runs, self.devices[0]) if self.mesh is None else runs)

        return program

    def fetch(self, tree: PyTree) -> PyTree:
        """A whole copy, on this process's first device, of arrays that may be on the mesh."""
        if self.mesh is None or is_traced(tree):
            return tree
        return local_copy(tree, self._at_rest().mesh, jax.local_devices()[0])  # type: ignore[arg-type]

    def _at_rest(self) -> NamedSharding:
        """Where the table lies between calls. On a mesh, it is split as far as its sizes divide."""
        devices = np.array(self.devices)
        if self.mesh is None:
            # Copied whole, since cutting it up would compile once for each leaf's shape.
            return NamedSharding(Mesh(devices, ("runs",)), PartitionSpec())
        settings = math.gcd(self.shape[0], len(devices))
        seeds = math.gcd(self.shape[1], len(devices) // settings)
        mesh = Mesh(devices.reshape(settings, seeds, -1), ("settings", "seeds", "copies"))
        return NamedSharding(mesh, PartitionSpec("settings", "seeds"))
