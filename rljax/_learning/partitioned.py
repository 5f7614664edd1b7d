"""The placement for parameters that are split over a mesh, and the choice among placements."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from rljax._core.records import PyTree
from rljax._core.trees import AxisName
from rljax._learning.compiler import jit
from rljax._learning.placement import OnMesh, Placement, Program, Role, check_mesh, put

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


class Partitioned(OnMesh):
    """One program sees the whole batch and all the parameters, and the compiler splits its work."""

    splits_params = True

    def __init__(self, mesh: Mesh, batch_axes: tuple[str, ...], param_specs: ParamSpecs) -> None:
        if not callable(param_specs):
            raise TypeError(
                "param_specs must be a function from a parameter's (path, shape) to its "
                f"PartitionSpec, got {param_specs!r}"
            )
        super().__init__(mesh, batch_axes)
        self.axis_name, self.num_copies, self.num_shards = None, 1, self.num_copies
        self._param_specs = param_specs

    def pin(self, roles: PyTree, tree: PyTree) -> PyTree:
        return jax.lax.with_sharding_constraint(tree, self._specs(roles, tree))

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

    def _compile(self, function: Program, inputs: PyTree, outputs: PyTree) -> Program:
        mesh = self.mesh
        automatic = mesh.abstract_mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))

        def explicit_part(spec: PartitionSpec) -> NamedSharding:
            kept = (tuple(n for n in _names(axes) if n in mesh.explicit_axes) for axes in spec)
            return NamedSharding(mesh, PartitionSpec(*(axes or None for axes in kept)))

        @jit
        def program(*args: PyTree) -> PyTree:
            # As `jax.sharding.auto_axes`, which would want the results' specs before their shapes.
            with jax.sharding.use_abstract_mesh(automatic):
                if mesh.explicit_axes:
                    args = jax.sharding.reshard(args, PartitionSpec())
                result = self.pin(outputs, function(*self.pin(inputs, args)))
            if not mesh.explicit_axes:
                return result
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                specs = jax.tree.map(explicit_part, self._specs(outputs, result))
                return jax.sharding.reshard(result, specs)

        return lambda *args: self._place(outputs, program(*self._place(inputs, args)))

    def _place(self, roles: PyTree, tree: PyTree) -> PyTree:
        specs = self._specs(roles, tree)
        return put(tree, jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), specs))

    def _specs(self, roles: PyTree, tree: PyTree) -> PyTree:
        """A spec for each leaf of `tree`."""
        params: dict[tuple[str, tuple[int, ...]], PartitionSpec] = {}

        def of_part(role: Role, part: PyTree) -> PyTree:
            return jax.tree.map_with_path(lambda path, x: of_leaf(role, path, x), part)

        def of_leaf(role: Role, path: tuple[Any, ...], x: jax.Array) -> PartitionSpec:
            if role is Role.PARAMS:
                parameter = _name(path), x.shape
                params[parameter] = self._param_spec(*parameter)
                return params[parameter]
            if role is Role.LIKE_PARAMS:
                # A moment's path ends in its parameter's. A state lists its parameters first.
                endings = ((_name(path[i:]), jax.numpy.shape(x)) for i in range(len(path) + 1))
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


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _names(axes: Axes) -> tuple[str, ...]:
    if axes is None:
        return ()
    return tuple(axes) if isinstance(axes, tuple | list) else (axes,)  # type: ignore[return-value]


def _check_axes(subject: str, names: Sequence[str], mesh: Mesh) -> None:
    if not set(names) <= set(mesh.axis_names) or len(set(names)) < len(names):
        raise ValueError(
            f"{subject} must name different axes of the mesh, {mesh.axis_names}, got {tuple(names)}"
        )
