"""From episodes of different lengths to one array and its mask."""

import functools
import numbers
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax._core import checks
from rljax._core.conventions import ArrayLike
from rljax._core.records import PyTree


def pad_episodes(
    episodes: Iterable[PyTree], *, length: int | None = None, multiple_of: int = 1, axis: int = 0
) -> tuple[PyTree, np.ndarray]:
    """Host-only: stacks episodes of different lengths, with zeros after each one's end.

    Args:
        episodes: `B` pytrees of one structure. The leaves of an episode of `t` steps are all
            `[t, ...]`; a list of numbers counts as an array.
        length: the padded length `T`, by default the longest episode's. An episode that does not
            fit is an error: nothing is cut.
        multiple_of: rounds `T` up, so that fewer shapes are compiled.
        axis: where time goes, 0 for `[T, B, ...]` or 1 for `[B, T, ...]`.

    Returns:
        A pytree of NumPy arrays, their dtypes kept, and the boolean mask, `[T, B]` or `[B, T]`.

    Example:
        >>> import rljax
        >>> batch, mask = rljax.pad_episodes([{"reward": [1, 2, 3]}, {"reward": [4]}], axis=1)
        >>> batch["reward"].tolist(), mask.tolist()
        ([[1, 2, 3], [4, 0, 0]], [[True, True, True], [True, False, False]])
    """
    checks.check_int("multiple_of", multiple_of)
    checks.check_int("axis", axis, 0)
    checks.check_choice("axis", int(axis), (0, 1))
    flat = [jax.tree.flatten_with_path(episode, _is_number_list) for episode in episodes]
    if not flat:
        raise ValueError("episodes is empty: there must be at least one")
    rows = [_read_episode(i, leaves) for i, (leaves, _) in enumerate(flat)]
    structure: Any = flat[0][1]
    for i, (_, other) in enumerate(flat):
        if structure != other:
            raise ValueError(f"episodes[{i}] is {other}, but episodes[0] is {structure}")
    lengths = np.array([len(next(iter(row.values()))) for row in rows])
    length = int(lengths.max()) if length is None else length
    checks.check_int("length", length, 0)
    if length < lengths.max():
        raise ValueError(
            f"length is {length}, but episodes[{lengths.argmax()}] has {lengths.max()} steps"
        )
    length += -length % multiple_of
    columns = [_stack(path, [row[path] for row in rows], length, axis) for path in rows[0]]
    mask = np.arange(length)[:, None] < lengths
    return jax.tree.unflatten(structure, columns), mask.T.copy() if axis else mask


def length_mask(lengths: ArrayLike, length: int, *, axis: int = 0) -> jax.Array:
    """The mask of padded sequences: `mask[t, b] = t < lengths[b]`.

    Args:
        lengths: `[...]`, each within [0, `length`].
        length: the padded length `T`, static.
        axis: where time goes in the result.

    Returns:
        Boolean `[T, ...]`, or `[B, T]` with `axis=1`.

    Example:
        >>> import rljax
        >>> rljax.length_mask([2, 1], 3, axis=1).tolist()
        [[True, True, False], [True, False, False]]
    """
    lengths = checks.as_array("lengths", lengths)
    checks.check_int("length", length, 0)
    known = checks.known_values(lengths).astype(float)
    checks.check_range("lengths", known, 0, length)
    if (known % 1).any():
        raise ValueError(f"lengths must be whole numbers, got {known[known % 1 != 0][0]}")
    return _length_mask(lengths, length, checks.check_axis(axis, (length, *lengths.shape)))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _length_mask(lengths: jax.Array, length: int, axis: int) -> jax.Array:
    index = jnp.arange(length, dtype=jnp.int32).reshape((length,) + (1,) * lengths.ndim)
    return jnp.moveaxis(index < lengths.astype(jnp.int32)[None], 0, axis)


def _is_number_list(node: Any) -> bool:
    if not isinstance(node, list):
        return False
    return not node or isinstance(node[0], numbers.Number | np.generic) or _is_number_list(node[0])


def _read_episode(i: int, leaves: list[tuple[Any, Any]]) -> dict[str, np.ndarray]:
    arrays = {}
    for path, leaf in leaves:
        name = jax.tree_util.keystr(path)
        arrays[name] = np.asarray(checks.as_array(f"episodes[{i}]{name}", leaf))
    steps = {x.shape[:1] for x in arrays.values()}
    if len(steps) != 1 or () in steps:
        shapes = ", ".join(f"{name} {x.shape}".strip() for name, x in arrays.items())
        raise ValueError(
            f"the arrays of episodes[{i}] must have one length along axis 0, got {shapes or None}"
        )
    return arrays


def _stack(path: str, arrays: list[np.ndarray], length: int, axis: int) -> np.ndarray:
    # An empty list has no dtype or step shape of its own, so it has no say in either.
    filled = {i: x for i, x in enumerate(arrays) if len(x)} or {0: arrays[0]}
    first, example = next(iter(filled.items()))
    dtype = np.result_type(*{x.dtype for x in filled.values()})
    shape = (len(arrays), length) if axis else (length, len(arrays))
    padded = np.zeros(shape + example.shape[1:], dtype)
    for i, x in filled.items():
        if x.shape[1:] != example.shape[1:]:
            raise ValueError(
                f"episodes[{i}]{path} {x.shape} and episodes[{first}]{path} {example.shape} may "
                "differ only along axis 0"
            )
        padded.swapaxes(0, axis)[: len(x), i] = x
    return padded
