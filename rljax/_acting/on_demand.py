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
    function: Function, inputs: PyTree, flags: jax.Array, old: PyTree, *, parts: int, may_wait: bool
) -> PyTree:
    """As `everywhere`, but computes only flagged rows, one of `parts` parts of the batch at a time.

    That takes a loop of unknown length, for which an accelerator must wait on the host. Unless
    it `may_wait`, it gets the plain form. So does a gradient, which such a loop lacks.
    """
    row = jax.tree.map(lambda x: x[0], inputs)
    traced, result = jax.make_jaxpr(function, return_shape=True)(row)

    # What `function` closes over becomes an argument, as a custom derivative requires.
    def call(constants: list[jax.Array], row: PyTree) -> PyTree:
        leaves = jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, constants))(*jax.tree.leaves(row))
        return jax.tree.unflatten(jax.tree.structure(result), leaves)

    def plain(constants: list[jax.Array], *arguments: PyTree) -> PyTree:
        return everywhere(partial(call, constants), *arguments)

    def looped(constants: list[jax.Array], *arguments: PyTree) -> PyTree:
        return _flagged_rows(partial(call, constants), math.ceil(len(flags) / parts), *arguments)

    @jax.custom_jvp
    def either(*arguments: PyTree) -> PyTree:
        if may_wait:
            return looped(*arguments)
        return jax.lax.platform_dependent(*arguments, cpu=looped, default=plain)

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
