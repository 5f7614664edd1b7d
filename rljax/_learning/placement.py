"""Where arrays live and programs run: on one device, or on each device of a mesh.

A function is written once, and says by a `Role` what each of its arguments and results is. A
placement turns the roles into shardings, compiles the function, and keeps the program.
"""

import contextlib
import enum
import functools
import math
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rljax._algorithms.trajectory import Trajectory
from rljax._core.checks import is_traced
from rljax._core.records import PyTree, Record, label_fields
from rljax._core.trees import AxisName, is_key
from rljax._learning.compiler import is_compiling, jit

Program = Callable[..., Any]


class Role(enum.Enum):
    WHOLE = "the same on every device"
    ROWS = "split along axis 0, which runs over environments"
    COLUMNS = "split along axis 1, since axis 0 is time"
    PARAMS = "the network's parameters"
    LIKE_PARAMS = "placed as the parameter of its name and shape, if there is one"


TRAJECTORY = label_fields(Trajectory, Role.COLUMNS, initial_carry=Role.ROWS)


def roles_of(kind: type[Record]) -> PyTree:
    """The roles of a state's fields."""
    like_params = dict.fromkeys(("opt_state", "acting"), Role.LIKE_PARAMS)
    return label_fields(kind, Role.WHOLE, params=Role.PARAMS, actors=Role.ROWS, **like_params)


class Placement:
    """One device; with `axis_name`, one of those in a user's own `shard_map` or `pmap`.

    Attributes:
        axis_name: What a program sums over to reach the other devices' parts of the batch.
        num_copies: The copies of a program that run side by side, each on a part of the batch.
        num_shards: The parts, each on its own devices, of the batch that one copy sees.
        splits_params: Whether no device may hold all the parameters.
        process: This process's index, if the mesh spans several.
    """

    mesh: Mesh | None = None
    process: int | None = None
    num_copies = num_shards = 1
    splits_params = False

    def __init__(self, axis_name: AxisName = None) -> None:
        self.axis_name = axis_name
        self._programs: dict[Hashable, Program] = {}

    def program(
        self, name: Hashable, function: Program, inputs: Sequence[PyTree], outputs: PyTree
    ) -> Program:
        """`function`, compiled. `inputs` and `outputs` are pytree prefixes of roles."""
        return self.cached(name, lambda: self._compile(function, tuple(inputs), outputs))

    def cached(self, name: Hashable, build: Callable[[], Program]) -> Program:
        if name not in self._programs:
            self._programs[name] = build()
        return self._programs[name]

    def check_divides(self, what: str, size: int) -> None:
        if size % (parts := self.num_copies * self.num_shards):
            raise ValueError(
                f"{what} must be a multiple of the {parts} devices that split the batch"
            )

    # Inside a program.

    def own_rows(self, x: jax.Array) -> jax.Array:
        """This copy's part of an array with a row for each environment."""
        return x

    def own_key(self, key: jax.Array) -> jax.Array:
        if self.axis_name is None:
            return key
        return jax.random.fold_in(key, jax.lax.axis_index(self.axis_name))

    def pin(self, roles: PyTree, tree: PyTree) -> PyTree:
        """Tells the compiler where `tree` lives, if it has the choice."""
        return tree

    # On the host, for a simulator.

    def check_simulator(self) -> None:
        """Refuses a placement under which each process cannot step environments of its own."""

    def for_acting(self, roles: PyTree, tree: PyTree) -> PyTree:
        """Keys or weights, on devices that this process can use without the others."""
        return tree

    def to_process(self, tree: PyTree) -> PyTree:
        """This process's rows of `tree`, off the mesh."""
        return tree

    def from_process(self, roles: PyTree, tree: PyTree) -> PyTree:
        """Joins the processes' parts of `tree`."""
        return tree

    def _compile(self, function: Program, inputs: PyTree, outputs: PyTree) -> Program:
        return jit(functools.wraps(function)(lambda *args: function(*unsplit(args))))


class OnMesh(Placement):
    """Each device runs a copy of the program, with all the parameters and a part of the batch."""

    mesh: Mesh

    def __init__(self, mesh: Mesh, batch_axes: tuple[str, ...]) -> None:
        super().__init__(batch_axes or None)
        self.mesh, self.batch_axes = mesh, batch_axes
        self.process = jax.process_index() if mesh.is_multi_process else None
        self.num_copies = math.prod(mesh.shape[name] for name in batch_axes)

    def own_rows(self, x: jax.Array) -> jax.Array:
        if self.axis_name is None:
            return x
        return x.reshape(self.num_copies, -1, *x.shape[1:])[jax.lax.axis_index(self.axis_name)]

    def check_simulator(self) -> None:
        count = self.num_copies * self.num_shards
        parts: Any = self._sharding(Role.ROWS).devices_indices_map((count,)).items()
        holders = {(index[0].start, device.process_index) for device, index in parts}
        if len(holders) > count:
            raise ValueError(
                f"each process steps its own host environments, but batch_axes={self.batch_axes} "
                "would give two processes the same ones; name every axis that runs over processes"
            )

    def for_acting(self, roles: PyTree, tree: PyTree) -> PyTree:
        return local_copy(tree, self.mesh, self.mesh.local_devices[0])

    def to_process(self, tree: PyTree) -> PyTree:
        def local(x: jax.Array) -> np.ndarray:
            parts = {shard.index[0].start or 0: shard.data for shard in x.addressable_shards}
            return np.concatenate([parts[start] for start in sorted(parts)])

        return jax.tree.map(local, put(tree, self._sharding(Role.ROWS)))

    def from_process(self, roles: PyTree, tree: PyTree) -> PyTree:
        def join(role: Role, x: np.ndarray) -> jax.Array:
            return jax.make_array_from_process_local_data(self._sharding(role), np.asarray(x))

        return jax.tree.map(join, jax.tree.broadcast(roles, tree), tree)

    def _spec(self, role: Role) -> PartitionSpec:
        axes = self.batch_axes or None
        split = {Role.ROWS: PartitionSpec(axes), Role.COLUMNS: PartitionSpec(None, axes)}
        return split.get(role, PartitionSpec())

    def _sharding(self, role: Role) -> NamedSharding:
        return NamedSharding(self.mesh, self._spec(role))

    def _compile(self, function: Program, inputs: PyTree, outputs: PyTree) -> Program:
        in_specs, out_specs = jax.tree.map(self._spec, (inputs, outputs))
        # Unchecked, or no environment with a `lax.scan` from constants could run on a mesh.
        mapped = jit(
            jax.shard_map(
                function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
            )
        )
        shardings = jax.tree.map(self._sharding, inputs)
        return lambda *args: mapped(*put(args, shardings))


def check_mesh(mesh: Mesh) -> None:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, such as jax.make_mesh's, got {mesh!r}")


@contextlib.contextmanager
def outside_set_mesh() -> Iterator[None]:
    """Lifts a user's `jax.set_mesh`, under which no program may run on other devices."""
    with contextlib.ExitStack() as stack:
        # While tracing it cannot be lifted, and JAX says so with a `ValueError`.
        with contextlib.suppress(ValueError):
            if not jax.sharding.get_mesh().empty:
                stack.enter_context(jax.set_mesh(None))
        yield


def entry(x: jax.Array, row: jax.Array, column: jax.Array) -> jax.Array:
    """`x[row, column]`. For one entry XLA would gather all of a split array, but not for two."""
    return x[jnp.stack([row, 0]), jnp.stack([column, 0])][0]


def unsplit(tree: PyTree) -> PyTree:
    """Inside a program: replicates arrays that are split over Explicit axes."""

    def whole(x: jax.Array) -> jax.Array:
        sharding = jax.typeof(x).sharding
        is_split = any(sharding.spec)
        return jax.sharding.reshard(x, sharding.update(spec=PartitionSpec())) if is_split else x

    return jax.tree.map(whole, tree)


def local_copy(tree: PyTree, mesh: Mesh, device: jax.Device) -> PyTree:
    """All of `tree`, which may be split over `mesh`, on one of this process's devices."""
    whole = put(tree, NamedSharding(mesh, PartitionSpec()))
    return jax.tree.map(lambda x: jax.device_put(x.addressable_data(0), device), whole)


def put(tree: PyTree, shardings: PyTree) -> PyTree:
    """`jax.device_put`, which by itself takes no typed key and no NaN to another process."""
    if jax.process_count() == 1 or is_traced(tree) or is_compiling():
        return jax.device_put(tree, shardings)
    return jax.tree.map(_put_across_processes, tree, jax.tree.broadcast(shardings, tree))


def _put_across_processes(x: Any, sharding: NamedSharding) -> jax.Array:
    if is_key(x):
        data = _put_across_processes(jax.random.key_data(x), sharding)
        return jax.random.wrap_key_data(data, dtype=x.dtype)
    if sharding.is_fully_addressable or not getattr(x, "is_fully_addressable", True):
        return jax.device_put(x, sharding)
    x = np.asarray(x, jnp.result_type(x))
    try:
        # JAX compares what the processes put, so give it a checksum and not the whole array.
        jax.device_put(np.uint32(zlib.crc32(x.tobytes())), sharding.update(spec=PartitionSpec()))
    except AssertionError:
        raise ValueError(
            f"an argument of shape {x.shape} differs between the processes. Give all the same key "
            "and state, and join their own data with jax.make_array_from_process_local_data"
        ) from None
    return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index])
