"""Equal branches of an action are computed as one array, so a program does not grow with them."""

from collections.abc import Hashable, Iterable

import jax
import jax.numpy as jnp
import numpy as np

from rljax._core.records import PyTree

# The places of equal branches among all of them.
Group = tuple[int, ...]

# Fewer equal branches than this are left apart, since they compile soon enough.
MIN_GROUP = 8


def group_equal(kinds: Iterable[Hashable]) -> list[Group]:
    """Groups the indices of each common kind. Every other index is a group of its own."""
    groups: dict[Hashable, list[int]] = {}
    for index, kind in enumerate(kinds):
        groups.setdefault(kind, []).append(index)
    common = [tuple(group) for group in groups.values() if len(group) >= MIN_GROUP]
    return common + [(i,) for group in groups.values() if len(group) < MIN_GROUP for i in group]


def stack(trees: list[PyTree], axis: int = 0) -> PyTree:
    """Stacks equal pytrees along a new `axis`. A lone one stays as it is, and gains no axis."""

    def join(*leaves: jax.Array) -> jax.Array | np.ndarray:
        # What is on the host stays there, so that its values can still be checked.
        on_host = all(isinstance(x, np.ndarray) for x in leaves)
        return np.stack(leaves, axis) if on_host else jnp.stack(leaves, axis)

    return trees[0] if len(trees) == 1 else jax.tree.map(join, *trees)


def unstack(tree: PyTree, count: int, axis: int = 0) -> list[PyTree]:
    """Undoes `stack` of `count` pytrees."""
    if count == 1:
        return [tree]
    leaves, structure = jax.tree.flatten(tree)
    columns = [jnp.unstack(x, axis=axis) for x in leaves]
    return [jax.tree.unflatten(structure, row) for row in zip(*columns, strict=True)]
