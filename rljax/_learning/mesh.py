"""The placements on a mesh: with all the parameters on each device, or with them split."""

import contextlib
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from rljax._core.checks import is_traced
from rljax._core.records import PyTree
from rljax._core.trees import AxisName, is_key, name_of
from rljax._learning.compiler import is_compiling, jit
from rljax._learning.placement import Placement, Program, Role
from rljax._networks.units import is_units

# From a parameter's name in a checkpoint, below `params/`, and its shape.
ParamSpecs = Callable[[str, tuple[int, ...]], PartitionSpec]
Axes = str | Sequence[str] | None


def placement_for(
    mesh: Mesh | None, param_specs: ParamSpecs | None, batch_axes: Axes, axis_name: AxisName = None
) -> Placement:
    if mesh is None:
        if param_specs is not None or batch_axes is not None:
            raise ValueError("param_specs and batch_axes name the axes of a mesh, but mesh is None")
        return Placement(axis_name)
    check_mesh(mesh)
    if axis_name is not None:
        raise ValueError("axis_name is for your own shard_map or pmap, so it cannot go with mesh")
    if not isinstance(batch_axes, str | tuple | list | None):
        raise TypeError(f"batch_axes must be a name or a tuple of names, got {batch_axes!r}")
    axes = _names(mesh.axis_names if batch_axes is None else batch_axes)
    _check_axes("batch_axes", axes, mesh)
    return OnMesh(mesh, axes) if param_specs is None else Partitioned(mesh, axes, param_specs)


class OnMesh(Placement):
    """Each device has all the parameters and a part of the batch."""

    mesh: Mesh

    def __init__(self, mesh: Mesh, batch_axes: tuple[str, ...]) -> None:
        super().__init__(batch_axes or None)
        self.mesh, self.batch_axes = mesh, batch_axes
        self.process = jax.process_index() if mesh.is_multi_process else None
        self.num_copies = math.prod(mesh.shape[name] for name in batch_axes)

    def per_device(self, function: Program, inputs: Sequence[PyTree], outputs: PyTree) -> Program:
        in_specs, out_specs = jax.tree.map(self._spec, (tuple(inputs), outputs))
        # Unchecked, or no environment with a `lax.scan` from constants could run on a mesh.
        mapped = partial(jax.shard_map, in_specs=in_specs, out_specs=out_specs, check_vma=False)
        return self.without_copies(mapped, function, tuple(inputs))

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

    def _specs(self, roles: PyTree, tree: PyTree) -> PyTree:
        """The specs of `tree`, or of a prefix of it."""
        return jax.tree.map(self._spec, roles)

    def _constrain(self, roles: PyTree, tree: PyTree) -> PyTree:
        return jax.lax.with_sharding_constraint(tree, self._specs(roles, tree))

    def _place(self, roles: PyTree, tree: PyTree) -> PyTree:
        return put(tree, jax.tree.map(partial(NamedSharding, self.mesh), self._specs(roles, tree)))

    def _compile(self, function: Program, inputs: PyTree, outputs: PyTree) -> Program:
        """One program over global arrays, whose axes are all Auto, whatever the mesh's are."""
        mesh = self.mesh
        automatic = mesh.abstract_mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))

        def explicit_part(spec: PartitionSpec) -> NamedSharding:
            kept = (tuple(n for n in _names(axes) if n in mesh.explicit_axes) for axes in spec)
            return NamedSharding(mesh, PartitionSpec(*(axes or None for axes in kept)))

        def program(function: Program, *args: PyTree) -> PyTree:
            # As `jax.sharding.auto_axes`, which would want the results' specs before their shapes.
            with jax.sharding.use_abstract_mesh(automatic):
                if mesh.explicit_axes:
                    args = jax.sharding.reshard(args, PartitionSpec())
                result = self._constrain(outputs, function(*self._constrain(inputs, args)))
            if not mesh.explicit_axes:
                return result
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                specs = jax.tree.map(explicit_part, self._specs(outputs, result))
                return jax.sharding.reshard(result, specs)

        compiled = self.without_copies(lambda f: jit(partial(program, f)), function, inputs)
        return lambda *args: self._place(outputs, compiled(*self._place(inputs, args)))


class Partitioned(OnMesh):
    """The parameters are split too, so the compiler divides all the work among the devices."""

    splits_params = True

    def __init__(self, mesh: Mesh, batch_axes: tuple[str, ...], param_specs: ParamSpecs) -> None:
        if not callable(param_specs):
            raise TypeError(
                "param_specs must be a function from a parameter's (path, shape) to its "
                f"PartitionSpec, got {param_specs!r}"
            )
        super().__init__(mesh, batch_axes)
        self.axis_name, self.num_copies, self.num_shards = None, 1, self.num_copies
        self._param_specs, self.sample_axes = param_specs, batch_axes or None
        # The spec of each parameter that has been placed, by its name and shape.
        self._known: dict[tuple[str, tuple[int, ...]], PartitionSpec] = {}

    def per_device(self, function: Program, inputs: Sequence[PyTree], outputs: PyTree) -> Program:
        return function

    def pin(self, roles: PyTree, tree: PyTree) -> PyTree:
        return self._constrain(roles, tree)

    def for_acting(self, roles: PyTree, tree: PyTree) -> PyTree:
        """The same shards, as arrays of this process's own part of the mesh."""
        own = self.mesh.local_mesh.update(axis_types=(AxisType.Auto,) * len(self.mesh.axis_names))

        def local(x: jax.Array) -> jax.Array:
            sharding, shards = x.sharding.update(mesh=own), [s.data for s in x.addressable_shards]  # type: ignore[attr-defined]
            if sharding.shard_shape(x.shape) != shards[0].shape:
                raise ValueError(
                    "each process acts by itself in a host environment, so param_specs may only "
                    f"name axes within a process, but {sharding.spec} splits over several"
                )
            return jax.make_array_from_single_device_arrays(x.shape, sharding, shards)

        return jax.tree.map(local, self._place(roles, tree))

    def _specs(self, roles: PyTree, tree: PyTree) -> PyTree:
        params = self._known

        def of_part(role: Role, part: PyTree) -> PyTree:
            return jax.tree.map_with_path(
                lambda path, x: of_leaf(role, path, x), part, is_leaf=is_units
            )

        def of_leaf(role: Role, path: tuple[Any, ...], x: jax.Array) -> PartitionSpec:
            if is_units(x):
                return jax.tree.map(lambda _: PartitionSpec(), x)
            if role is Role.PARAMS:
                parameter = name_of(path), x.shape
                params[parameter] = self._param_spec(*parameter)
                return params[parameter]
            if role is Role.LIKE_PARAMS:
                # "0/mu/actor/kernel" is placed as "actor/kernel" is. That spec is known by now,
                # since `params` comes before `opt_state` in a state.
                endings = ((name_of(path[i:]), jnp.shape(x)) for i in range(len(path) + 1))
                return next((params[e] for e in endings if e in params), PartitionSpec())
            return self._spec(role)

        return jax.tree.map(of_part, roles, tree)

    def _param_spec(self, path: str, shape: tuple[int, ...]) -> PartitionSpec:
        spec = self._param_specs(path, shape)
        source = f"param_specs gives {spec!r} for {path!r} of shape {shape}"
        if not isinstance(spec, PartitionSpec) or len(spec) > len(shape):
            raise ValueError(
                f"{source}, but must give a PartitionSpec with no more entries than axes"
            )
        _check_axes(f"{source}, which", [name for axes in spec for name in _names(axes)], self.mesh)
        for size, axes in zip(shape, spec, strict=False):
            if size % (parts := math.prod(self.mesh.shape[name] for name in _names(axes))):
                raise ValueError(f"{source}, but {parts} devices do not divide the size {size}")
        return spec


def _names(axes: Axes) -> tuple[str, ...]:
    if axes is None:
        return ()
    return tuple(axes) if isinstance(axes, tuple | list) else (axes,)  # type: ignore[return-value]


def _check_axes(subject: str, names: Sequence[str], mesh: Mesh) -> None:
    if not set(names) <= set(mesh.axis_names) or len(set(names)) < len(names):
        raise ValueError(
            f"{subject} must name different axes of the mesh, {mesh.axis_names}, got {tuple(names)}"
        )


def check_mesh(mesh: Mesh) -> None:
    if not isinstance(mesh, Mesh):
        raise TypeError(
            f"mesh must be such as jax.sharding.Mesh(jax.devices(), 'batch'), got {mesh!r}"
        )


@contextlib.contextmanager
def outside_set_mesh() -> Iterator[None]:
    """Lifts a user's `jax.set_mesh`, under which no program may run on other devices."""
    with contextlib.ExitStack() as stack:
        # While tracing it cannot be lifted, and JAX says so with a `ValueError`.
        with contextlib.suppress(ValueError):
            if not jax.sharding.get_mesh().empty:
                stack.enter_context(jax.set_mesh(None))
        yield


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
