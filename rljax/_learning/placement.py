"""Where arrays live and programs run. This is one device; `mesh.py` has the others.

A function is written once, and says by a `Role` what each of its arguments and results is. A
placement turns the roles into shardings, compiles the function, and keeps the program.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from rljax._algorithms.trajectory import Trajectory
from rljax._core.records import PyTree, Record, label_fields
from rljax._core.trees import AxisName
from rljax._learning.compiler import jit

Program = Callable[..., Any]


class Role(enum.Enum):
    WHOLE = "the same on every device"
    ROWS = "split along axis 0, which runs over environments"
    COLUMNS = "split along axis 1, since axis 0 is time"
    PARAMS = "the network's parameters"
    LIKE_PARAMS = "placed as the parameter of its name and shape, if there is one"


def roles_of_steps(kind: type[Trajectory]) -> PyTree:
    return label_fields(kind, Role.COLUMNS, initial_carry=Role.ROWS)


TRAJECTORY = roles_of_steps(Trajectory)


def roles_of(kind: type[Record]) -> PyTree:
    """The roles of a state's fields."""
    like_params = dict.fromkeys(("opt_state", "learned", "acting"), Role.LIKE_PARAMS)
    return label_fields(kind, Role.WHOLE, params=Role.PARAMS, actors=Role.ROWS, **like_params)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Argument:
    """Stands for a result that is this leaf of the arguments."""

    index: int


class Placement:
    """One device; with `axis_name`, one of those in a user's own `shard_map` or `pmap`.

    Attributes:
        axis_name: What a `per_device` function sums over to reach the rest of the batch.
        num_copies: The copies of such a function that run side by side, each on a part of it.
        num_shards: The parts, each on its own devices, of the batch that one copy sees.
        sample_axes: The mesh's axes that those parts lie along.
        avoids_copies: Whether a parameter that a program leaves alone comes back as the same array.
        splits_params: Whether no device may hold all the parameters.
        process: This process's index, if the mesh spans several.
    """

    mesh: Mesh | None = None
    process: int | None = None
    num_copies = num_shards = 1
    sample_axes: AxisName = None
    splits_params = avoids_copies = False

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

    def per_device(self, function: Program, inputs: Sequence[PyTree], outputs: PyTree) -> Program:
        """`function`, on each device's part of the batch if each has all the parameters."""
        return function

    # Inside such a function.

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
        def compile(function: Program) -> Program:
            return jit(functools.wraps(function)(lambda *args: function(*_unsplit(args))))

        return self.without_copies(compile, function, inputs)

    def without_copies(
        self, transform: Callable[[Program], Program], function: Program, inputs: PyTree
    ) -> Program:
        """`transform(function)`, which gives back a parameter that it left alone, and no copy."""
        if not self.avoids_copies:
            return transform(function)

        @transform
        def transformed(*args: PyTree) -> PyTree:
            roles = jax.tree.leaves(jax.tree.broadcast(inputs, args))
            pairs = enumerate(zip(jax.tree.leaves(args), roles, strict=True))
            places = {id(x): Argument(i) for i, (x, role) in pairs if role is Role.PARAMS}
            return jax.tree.map(lambda x: places.get(id(x), x), function(*args))

        def call(*args: PyTree) -> PyTree:
            leaves = jax.tree.leaves(args)
            return jax.tree.map(
                lambda x: jnp.asarray(leaves[x.index]) if isinstance(x, Argument) else x,
                transformed(*args),
                is_leaf=lambda x: isinstance(x, Argument),
            )

        return call


def entry(x: jax.Array, row: jax.Array, column: jax.Array) -> jax.Array:
    """`x[row, column]`, without bringing all of a sharded `x` to one device.

    XLA turns a lookup of one entry into a slice, which needs the whole array. So this looks up two.
    """
    return x[jnp.stack([row, 0]), jnp.stack([column, 0])][0]


def _unsplit(tree: PyTree) -> PyTree:
    """Inside a program: replicates arrays that are split over Explicit axes."""

    def whole(x: jax.Array) -> jax.Array:
        sharding = jax.typeof(x).sharding
        is_split = any(sharding.spec)
        return jax.sharding.reshard(x, sharding.update(spec=PartitionSpec())) if is_split else x

    return jax.tree.map(whole, tree)
