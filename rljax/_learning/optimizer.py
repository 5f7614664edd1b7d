"""Applies an algorithm's Optax optimiser, at a learning rate that may change at every step."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from rljax._algorithms.algorithm import Real
from rljax._algorithms.optimizers import Elementwise
from rljax._core.records import PyTree
from rljax._core.trees import is_float, name_of
from rljax._learning.placement import Placement
from rljax._learning.state import LearnerState, current_algorithm

# Up to this many parameters, fewer operations are worth the copies that one flat vector takes.
MAX_PACKED = 2**18


class Optimizer:
    """It takes *packed* gradients: one vector if small, else the pytree itself.

    `params` are the trained ones, of which only the shapes count.
    """

    def __init__(self, state: LearnerState, params: PyTree, placement: Placement) -> None:
        self._packs = optax.tree.size(params) <= MAX_PACKED and not placement.splits_params
        self._state, self._like = state, params

    def pack(self, params: PyTree) -> PyTree:
        return ravel_pytree(params)[0] if self._packs else params

    def unpack(self, packed: PyTree) -> PyTree:
        return ravel_pytree(self._like)[1](packed) if self._packs else packed

    def for_loop(self, params: PyTree, opt_state: PyTree) -> tuple[PyTree, PyTree]:
        """The two as `step` takes them: packed too, if the optimiser cannot tell."""
        return self._converted(self.pack, params, opt_state)

    def from_loop(self, params: PyTree, opt_state: PyTree) -> tuple[PyTree, PyTree]:
        params, opt_state = self._converted(self.unpack, params, opt_state)
        # As it came, since parameters that a user has put in may have other units.
        structure = jax.tree.structure(self._state.opt_state)
        return params, jax.tree.unflatten(structure, jax.tree.leaves(opt_state))

    def tree_of(self, params: PyTree) -> PyTree:
        """From the parameters that `step` takes."""
        return self.unpack(params) if self._is_elementwise else params

    def init(self, params: PyTree) -> PyTree:
        def init(rate: jax.Array) -> PyTree:
            return self._build(rate).init(params)

        rate = current_algorithm(self._state).learning_rate
        with _explained():
            opt_state = init(rate)
        # `vmap` refuses to leave a result unmapped if it depends on the rate.
        axes = jax.tree.map_with_path(lambda path, _: 0 if _is_injected(path) else None, opt_state)
        try:
            jax.eval_shape(jax.vmap(init, out_axes=axes), jnp.stack([rate]))
        except ValueError:
            raise ValueError(
                "optimizer reads the learning rate only once, into its state, as optax.rprop "
                "does, so it would ignore a change. Scale its steps instead: "
                "`lambda rate: optax.chain(optax.rprop(1.0), optax.scale(rate))`"
            ) from None
        return opt_state

    def check(self, opt_state: PyTree) -> None:
        """Refuses moments that were made for other parameters."""
        first = jax.eval_shape(self.init, self._like)
        ours, theirs = (
            [(name_of(path), x.shape) for path, x in jax.tree.leaves_with_path(tree)]
            for tree in (first, opt_state)
        )
        if ours != theirs:
            raise ValueError(
                "state.opt_state was made for another optimizer, or for a network with other "
                "frozen leaves. Make a new state with init, and replace its params"
            )

    def step(
        self, rate: jax.Array, grads: PyTree, params: PyTree, opt_state: PyTree, **extras: Any
    ) -> tuple[PyTree, PyTree]:
        """The new parameters and state. `extras` serve line searches and plateau schedules."""
        with _explained():
            optimizer = optax.with_extra_args_support(self._build(rate))
            grads = grads if self._is_elementwise else self.unpack(grads)
            opt_state = self._renewed(opt_state, rate, params)
            updates, opt_state = optimizer.update(grads, opt_state, params, grad=grads, **extras)
            return optax.apply_updates(params, updates), opt_state

    def _converted(self, change: Any, params: PyTree, opt_state: PyTree) -> tuple[PyTree, PyTree]:
        if not self._is_elementwise:
            return params, opt_state
        moments, rest = opt_state
        moments = moments._replace(mu=change(moments.mu), nu=change(moments.nu))
        return change(params), (moments, rest)

    @functools.cached_property
    def _is_elementwise(self) -> bool:
        return isinstance(self._build(current_algorithm(self._state).learning_rate), Elementwise)

    def _build(self, rate: Real) -> optax.GradientTransformation:
        return current_algorithm(self._state).make_optimizer(rate)

    def _renewed(self, opt_state: PyTree, rate: jax.Array, params: PyTree) -> PyTree:
        """`optax.inject_hyperparams` keeps its arguments in the state, where they would go stale.

        Those that come from traced fields are set anew. Building it from NaNs shows which they are.
        """
        if not any(_is_injected(path) for path, _ in jax.tree.leaves_with_path(opt_state)):
            return opt_state

        def renew(path: tuple[Any, ...], old: Any, new: Any, marked: Any) -> jax.Array:
            return jnp.where(jnp.isnan(marked), new, old) if _is_injected(path) else old

        nans = jax.tree.map(lambda x: x * jnp.nan if is_float(x) else x, self._state)
        marked = current_algorithm(nans).make_optimizer(rate * jnp.nan).init(params)
        return jax.tree.map_with_path(renew, opt_state, self._build(rate).init(params), marked)


def _is_injected(path: tuple[Any, ...]) -> bool:
    return jax.tree_util.GetAttrKey("hyperparams") in path


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except jax.errors.ConcretizationTypeError as error:
        raise ValueError(
            "optimizer needs the learning rate as a Python number, but it is traced. Use "
            "rljax.anneal, or multiply a schedule by the rate, as in "
            "`lambda rate: optax.adam(lambda step: rate * schedule(step))`"
        ) from error
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            f"optimizer raised {type(error).__name__}: {error}. It gets the gradient, the "
            "parameters and Optax's `value`, `grad` and `value_fn`; one that needs more, as sam, "
            "sophia and lookahead do, is not supported"
        ) from error
