"""A function of the few rows that need it, such as the reset of an episode that has ended."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from rljax._core.records import PyTree
from rljax._core.trees import select

Function = Callable[[PyTree], PyTree]


def everywhere(function: Function, inputs: PyTree, flags: jax.Array, old: PyTree) -> PyTree:
    """The plain form: `function` of each flagged row of `inputs`, and `old` in the other rows."""
    return select(flags, jax.vmap(function)(inputs), old)


def on_demand(
    function: Function,
    inputs: PyTree,
    flags: jax.Array,
    old: PyTree,
    *,
    parts: int,
    plain_up_to: float,
) -> PyTree:
    """As `everywhere`, but computes only flagged rows, one of `parts` parts of the batch at a time.

    That takes a loop of unknown length, for which an accelerator must wait on the host. So it gets
    the plain form for up to `plain_up_to` rows, counted over all the runs of a `vmap`. A gradient
    gets the plain form too, since such a loop has none.
    """
    row, num_rows = jax.tree.map(lambda x: x[0], inputs), len(flags)
    traced, result = jax.make_jaxpr(function, return_shape=True)(row)

    # What `function` closes over becomes an argument, as a custom derivative requires.
    def call(constants: list[jax.Array], row: PyTree) -> PyTree:
        leaves = jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, constants))(*jax.tree.leaves(row))
        return jax.tree.unflatten(jax.tree.structure(result), leaves)

    def plain(constants: list[jax.Array], *arguments: PyTree) -> PyTree:
        return everywhere(partial(call, constants), *arguments)

    def looped(constants: list[jax.Array], *arguments: PyTree) -> PyTree:
        return _flagged_rows(partial(call, constants), math.ceil(num_rows / parts), *arguments)

    def for_rows(count: int, *arguments: PyTree) -> PyTree:
        if count > plain_up_to:
            return looped(*arguments)
        return jax.lax.platform_dependent(*arguments, cpu=looped, default=plain)

    sized = jax.custom_batching.custom_vmap(lambda *arguments: for_rows(num_rows, *arguments))

    @sized.def_vmap
    def mapped(size: int, is_batched: PyTree, *arguments: PyTree) -> tuple[PyTree, PyTree]:
        axes = tuple(jax.tree.map(lambda batched: 0 if batched else None, is_batched))
        rows = jax.vmap(partial(for_rows, size * num_rows), axes)(*arguments)
        return rows, jax.tree.map(lambda _: True, rows)

    either = jax.custom_jvp(lambda *arguments: sized(*arguments))
    either.defjvp(partial(jax.jvp, plain))
    return either(list(traced.consts), inputs, flags, old)


def _flagged_rows(
    function: Function, size: int, inputs: PyTree, flags: jax.Array, old: PyTree
) -> PyTree:
    # A `lax.cond` would not do: under a sweep's `vmap` it runs both branches every time.
    flagged = jnp.nonzero(flags, size=len(flags) + size, fill_value=len(flags))[0]

    def part(i: jax.Array, current: PyTree) -> PyTree:
        rows = jax.lax.dynamic_slice_in_dim(flagged, i * size, size)

        def write(x: jax.Array, new: jax.Array) -> jax.Array:
            return x.at[rows].set(new if new.dtype == x.dtype else new.astype(x.dtype), mode="drop")

        taken = jax.tree.map(lambda x: x.at[rows].get(mode="clip"), inputs)
        return jax.tree.map(write, current, jax.vmap(function)(taken))

    return jax.lax.fori_loop(0, (flags.sum() + size - 1) // size, part, old)
