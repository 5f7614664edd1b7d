"""Actions to try an environment with, what a first step shows of its agents, and its checks."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax._core.records import PyTree
from rljax._core.spaces import Box, Discrete
from rljax._core.trees import named_entries
from rljax.envs._protocol import TimeStep

Shape = tuple[int, ...]


def zero_action(space: PyTree, leading: Shape) -> PyTree:
    """An action of zeros, with the axes `leading` in front."""

    def zeros(part: Box | Discrete) -> jax.Array:
        if isinstance(part, Box):
            return jnp.zeros((*leading, *part.shape), jnp.float32)
        return jnp.zeros(leading, jnp.int32)

    return jax.tree.map(zeros, space)


def random_action(source: Any, space: PyTree, obs: PyTree, leading: Shape = ()) -> PyTree:
    """A random action that is legal, if any is. It and `obs` have the axes `leading` in front.

    `source` is a key, or on the host a NumPy generator. A `Box` gets a standard normal within its
    bounds, or from a key a uniform draw wherever both bounds are finite.
    """
    structure: Any
    parts, structure = jax.tree.flatten(space)
    mask, on_host = named_entries(obs).get("action_mask"), isinstance(source, np.random.Generator)
    masks = [None] * len(parts) if mask is None else structure.flatten_up_to(mask)

    def draw(own: Any, part: Discrete | Box, legal: Any) -> Any:
        if isinstance(part, Discrete):
            shape = (*leading, part.n)
            scores = own.random(shape) if on_host else jax.random.uniform(own, shape)
            return (scores + (0 if legal is None else legal != 0)).argmax(-1).astype("int32")
        shape = (*leading, *part.shape)
        if on_host:
            return np.asarray(np.clip(own.normal(size=shape), part.low, part.high), np.float32)
        low, high = (jnp.broadcast_to(x, shape) for x in (part.low, part.high))
        uniform = jax.random.uniform(own, shape, jnp.float32, low, high)
        normal = jnp.clip(jax.random.normal(own, shape, jnp.float32), low, high)
        return jnp.where(jnp.isfinite(high - low), uniform, normal)

    sources = [source] * len(parts) if on_host else jax.random.split(source, len(parts))
    return structure.unflatten(map(draw, sources, parts, masks))


def check_step(step: Any, agents: Shape) -> None:
    """Refuses one environment's step if an array has the wrong axes. Only its shapes count."""
    scalars = {"terminated": step.terminated, "truncated": step.truncated}
    scalars |= {f"info[{name!r}]": x for name, x in (step.info or {}).items()}
    for name, x in scalars.items():
        if (shape := getattr(x, "shape", type(x).__name__)) != ():
            raise ValueError(f"env.step's {name} must be a scalar, got {shape}")
    if step.reward.shape != agents:
        wanted = f"have shape {agents}, as the actions do" if agents else "be a scalar"
        raise ValueError(f"env.step's reward must {wanted}, got {step.reward.shape}")
    check_rows(step.obs, agents)


def check_rows(obs: PyTree, agents: Shape) -> None:
    """Likewise for an observation, which has a row for each agent."""
    for path, x in jax.tree.leaves_with_path(obs):
        if x.shape[: len(agents)] != agents:
            raise ValueError(
                f"env.step's reward must be a scalar, got shape {agents}. Or, with an agent for "
                "each reward, every leaf of obs must start with that axis, but "
                f"obs{jax.tree_util.keystr(path)} has shape {x.shape}"
            )
    active = named_entries(obs).get("active")
    if agents and active is not None and active.shape != agents:
        raise ValueError(f"obs['active'] must have shape {agents}, got {active.shape}")


def agent_axis(first_step: Callable[[Shape], TimeStep], obs: PyTree) -> Shape:
    """`(A,)` for `A` agents, or else `()`. If no form of action works, raises the first error.

    The reward shows the agents, but only to an action that the step takes. So we try one action,
    then one for each row of `obs`. `first_step(axis)` gives the shapes that follow such an action.
    """
    shapes, errors, misfits = [x.shape for x in jax.tree.leaves(obs)], {}, []
    for axis in dict.fromkeys([(), *(shape[:1] for shape in shapes)]):
        try:
            step = first_step(axis)
        except Exception as error:
            errors[axis] = error
            continue
        if axis and () in errors and not step.reward.shape:
            raise ValueError(
                f"env.step's reward must have shape {axis}, as the actions do, got (). Or, if "
                f"there is one agent: given one action, step raised {errors[()]!r}"
            ) from errors[()]
        # A step that needs a row of actions has agents, whatever its reward says.
        found = step.reward.shape if step.reward.ndim == 1 and not axis else axis
        # A lone action may pass by broadcasting, and then leave the observation without its rows.
        if [x.shape for x in jax.tree.leaves(step.obs)] == shapes:
            return found
        misfits.append(found)
    if misfits:
        return misfits[0]
    first = errors.pop(())
    for axis, other in errors.items():
        first.add_note(
            f"With an action for each of {math.prod(axis)} agents, step raised {other!r}"
        )
    raise first
