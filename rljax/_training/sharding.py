"""Where a trainer's arrays live on a mesh: environments are split, all else is replicated."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rljax._algorithms.trajectory import Trajectory
from rljax._core.records import PyTree, Record
from rljax._core.trees import is_key
from rljax._training.cpu import jit
from rljax._training.state import TrainState

REPLICATED = PartitionSpec()


class Layout:
    """The partition specs of states and trajectories. Without a mesh it changes nothing."""

    def __init__(self, mesh: Mesh | None, num_envs: int) -> None:
        if mesh is not None and not isinstance(mesh, Mesh):
            raise TypeError(
                f"mesh must be a jax.sharding.Mesh, such as jax.make_mesh's, got {mesh!r}"
            )
        self.mesh, self.size = mesh, 1 if mesh is None else mesh.size
        self.axis_name = axes = None if mesh is None else tuple(mesh.axis_names)
        if num_envs % self.size:
            raise ValueError(
                f"num_envs={num_envs} must be a multiple of the mesh's {self.size} devices"
            )
        self.state = _specs(TrainState, REPLICATED, actors=PartitionSpec(axes))
        self.trajectory = _specs(
            Trajectory, PartitionSpec(None, axes), initial_carry=PartitionSpec(axes)
        )

    def compile(self, function: Callable[..., Any], in_specs: PyTree, out_specs: PyTree) -> Any:
        """Jits a function of one device's part of the arguments."""
        mesh = self.mesh
        if mesh is None:
            return jit(function)
        # Unchecked, or no environment with a `lax.scan` from constants could run on a mesh.
        mapped = jit(
            jax.shard_map(
                function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
            )
        )
        shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), in_specs)
        place = _put_across_hosts if mesh.is_multi_process else jax.device_put
        return lambda *args: mapped(*place(args, shardings))

    def own_rows(self, x: jax.Array) -> jax.Array:
        """This device's part of an array with a row for each environment."""
        if self.axis_name is None:
            return x
        return x.reshape(self.size, -1, *x.shape[1:])[jax.lax.axis_index(self.axis_name)]

    def split(self, key: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The state's next key, and one each for the rollout and the update of this device."""
        keys = jax.random.split(key, 1 + 2 * self.size)
        own = self.own_rows(keys[1:])
        return keys[0], own[0], own[1]


def _put_across_hosts(tree: PyTree, shardings: PyTree) -> PyTree:
    """`jax.device_put`, which takes no typed key to another process's devices."""
    plain = jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, tree)
    return jax.tree.map(
        lambda x, old: jax.random.wrap_key_data(x, dtype=old.dtype) if is_key(old) else x,
        jax.device_put(plain, shardings),
        tree,
    )


def _specs(record: type[Record], default: PartitionSpec, **special: PartitionSpec) -> Any:
    return record._unflatten((), [special.get(name, default) for name in record._traced])
