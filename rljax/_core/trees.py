"""Operations on whole pytrees of arrays."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from rljax._core.records import PyTree

AxisName = Hashable | None


def is_float(x: jax.Array) -> bool:
    """Whether `x` holds real numbers, of any precision."""
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def is_key(x: Any) -> bool:
    """Whether `x` holds typed random keys."""
    return hasattr(x, "dtype") and bool(jnp.issubdtype(x.dtype, jax.dtypes.prng_key))


def same_structure(a: PyTree, b: PyTree) -> bool:
    structure: Any = jax.tree.structure(a)
    return bool(structure == jax.tree.structure(b))


def named_entries(tree: PyTree) -> dict[Any, PyTree]:
    """The children of a dict, named tuple, dataclass or other node, by name; none for an array."""
    if isinstance(tree, Mapping):
        return dict(tree)
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is not tree)
    return {jax.tree_util.keystr(path, simple=True): x for path, x in children if path}


def name_of(path: tuple[Any, ...]) -> str:
    """A leaf's path as `frozen` and `param_specs` get it, such as `"actor/dense/0/kernel"`."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def widen(tree: PyTree) -> PyTree:
    """Makes half-precision leaves float32, in which small steps still add up."""
    return jax.tree.map(lambda x: x.astype(jnp.float32) if is_half(x) else x, tree)


def is_half(x: Any) -> bool:
    return hasattr(x, "dtype") and is_float(x) and x.dtype.itemsize < 4


def size_in_bytes(tree: PyTree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def select(flags: Any, new: PyTree, old: PyTree) -> PyTree:
    """`new` where `flags`, else `old`, in `old`'s dtypes. `flags` covers the leading axes."""

    def pick(a: jax.Array, b: jax.Array) -> jax.Array:
        where = flags.reshape(flags.shape + (1,) * (max(a.ndim, b.ndim) - flags.ndim))
        a, b = (jnp.broadcast_to(x, jnp.broadcast_shapes(a.shape, b.shape)) for x in (a, b))
        return jnp.where(where, a if a.dtype == b.dtype else a.astype(b.dtype), b)

    return jax.tree.map(pick, new, old)


def overlay(tree: PyTree, part: PyTree) -> PyTree:
    """`tree` with the leaves of `part`, which has `None` for the others."""
    return jax.tree.map(lambda old, new: old if new is None else new, tree, part)


def repeat(tree: PyTree, count: int) -> PyTree:
    """Stacks `count` copies of each leaf on a new leading axis."""
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *jnp.shape(x))), tree)


def take_rows(tree: PyTree, rows: jax.Array) -> PyTree:
    """`x[rows[t, b], b]` of each leaf `[T, B, ...]`."""
    return jax.tree.map(lambda x: jax.vmap(lambda x, i: x[i], 1, 1)(x, rows), tree)


def merge_axes(tree: PyTree) -> PyTree:
    """Reshapes each leaf from `[T, B, ...]` to `[T * B, ...]`."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def split_axis(tree: PyTree, shape: tuple[int, ...]) -> PyTree:
    """Reshapes the leading axis of each leaf to `shape`."""
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), tree)


def sum_over_devices(tree: PyTree, axis_name: AxisName) -> PyTree:
    """Sums over `axis_name`, if there is one."""
    return tree if axis_name is None else jax.lax.psum(tree, axis_name)


def varying(tree: PyTree, axis_name: AxisName) -> PyTree:
    """Tells `shard_map` that each device has its own copy, so gradients stay local."""
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    manual = jax.sharding.get_abstract_mesh().manual_axes

    def cast(x: jax.Array) -> jax.Array:
        already = jax.typeof(x).manual_axis_type.varying
        missing = tuple(name for name in names if name in manual and name not in already)
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree)


def with_fixed_dtypes(tree: PyTree) -> PyTree:
    """Makes each leaf an array of a fixed dtype. A weak one would change, and so compile twice."""

    def fix(x: jax.Array) -> jax.Array:
        return x.astype(x.dtype) if jax.typeof(x).weak_type else x

    return jax.tree.map(lambda x: fix(jnp.asarray(x)), tree)
