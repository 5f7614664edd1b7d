"""Gives agents of different sizes one shape, where that loses and adds nothing."""

from collections.abc import Hashable, Mapping

import jax
import jax.numpy as jnp

from rljax._core.records import PyTree
from rljax._core.spaces import Discrete
from rljax._core.trees import same_structure


def shared_action_space(spaces: Mapping[Hashable, PyTree]) -> PyTree:
    """The agents' one action space. Among `Discrete` it is the largest, which a mask narrows."""
    if all(isinstance(space, Discrete) for space in spaces.values()):
        return Discrete(max(space.n for space in spaces.values()))
    (first, space), *others = spaces.items()
    for agent, other in others:
        if other != space:
            raise ValueError(
                f"{first} has the actions {space} but {agent} has {other}. Agents share a network, "
                "and only Discrete actions can be padded exactly."
            )
    return space


def stack_padded(views: Mapping[Hashable, PyTree]) -> PyTree:
    """The agents' arrays as `[A, ...]`. Shorter vectors are filled up with zeros."""
    (first, view), *others = views.items()
    for agent, other in others:
        if not same_structure(view, other) or not all(
            x.shape == y.shape or x.ndim == y.ndim == 1
            for x, y in zip(jax.tree.leaves(view), jax.tree.leaves(other), strict=True)
        ):
            shapes = [jax.tree.map(jnp.shape, x) for x in (view, other)]
            raise ValueError(
                f"{first} observes {shapes[0]} but {agent} observes {shapes[1]}. Agents share a "
                "network, and only vectors can be padded exactly."
            )

    def stack(*rows: jax.Array) -> jax.Array:
        size = max(x.size for x in rows)
        return jnp.stack([x if x.size == size else jnp.pad(x, (0, size - x.size)) for x in rows])

    return jax.tree.map(stack, *views.values())
