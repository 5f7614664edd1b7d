"""A step that the simulator got wrong is *lost*: it is masked, and costs no other step."""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp

from rljax._algorithms.trajectory import Trajectory, change_observations
from rljax._core.conventions import live_only
from rljax._core.records import PyTree
from rljax._core.returns import shift_values
from rljax._core.trees import is_float, repeat, select
from rljax._learning.filling import fill_masked

# So few numbers are tested one by one. A reduction would cost an accelerator a kernel each step.
FEW_NUMBERS = 16


def is_broken(steps: Trajectory, xp: Any = jnp) -> Any:
    """Whether a number that a step needs is not finite. `xp` is NumPy, or JAX's."""

    def both(x: Any, successor: Any) -> Any:
        if not is_float(x):
            return None
        ends = steps.terminated.reshape(shape + (1,) * (x.ndim - len(shape)))
        return xp.isfinite(x) & (ends | xp.isfinite(successor))

    shape, next_obs = steps.reward.shape, steps.obs if steps.next_obs is None else steps.next_obs
    return ~_all((xp.isfinite(steps.reward), jax.tree.map(both, steps.obs, next_obs)), shape, xp)


def lost_among(steps: Trajectory, broken: Any, xp: Any = jnp) -> Any:
    """What follows from an action that is not finite is the network's fault, and skips updates."""
    is_ours = ~_is_finite(steps.action, broken.shape, xp) & _is_finite(steps.obs, broken.shape, xp)
    return broken & ~(is_ours if steps.active is None else is_ours & steps.active)


def with_lost(steps: Trajectory) -> Trajectory:
    """Marks the lost steps of a user's trajectory, as a collector marks its own."""
    lost = lost_among(steps, is_broken(steps))
    if steps.next_obs is None:
        is_blind = ~_is_finite(steps.obs, lost.shape)
        lost |= _comes_next(is_blind, steps.mask) & ~(steps.terminated | steps.truncated)
    lost = live_only(lost, steps.mask)
    return steps.replace(_lost=lost if steps._lost is None else lost | steps._lost)


def contained(steps: Trajectory, has_memory: bool) -> Trajectory:
    """Ends an episode at each lost step. It stays live for now, as a successor to be valued."""

    def made_finite(obs: PyTree, next_obs: PyTree) -> PyTree:
        if any(map(is_float, jax.tree.leaves(next_obs))):
            next_obs = select(_is_finite(next_obs, steps.reward.shape), next_obs, obs)
        if has_memory:
            # Attention would spread a NaN over the whole sequence.
            obs = jax.tree.map(
                lambda x: jnp.where(jnp.isfinite(x), x, 0) if is_float(x) else x, obs
            )
        return obs, next_obs

    return change_observations(steps, made_finite).replace(truncated=steps.truncated | steps._lost)


def without_lost(steps: Trajectory, first_carry: PyTree) -> Trajectory:
    """Masks the lost steps, once all have their values. The end moves to the step before."""
    lost, carry = live_only(steps._lost, steps.mask), steps.initial_carry
    live = jnp.ones_like(lost) if steps.mask is None else steps.mask
    if carry is not None:
        is_first = (lost & (live.cumsum(0) == 1)).any(0)
        carry = select(is_first, repeat(first_carry, len(is_first)), carry)
    is_blank = steps.terminated & ~jnp.isfinite(steps.next_value)
    return fill_masked(
        steps.replace(
            mask=live & ~lost,
            context=None if steps.context is None else steps.context & ~lost,
            truncated=steps.truncated | (_comes_next(lost, steps.mask) & ~steps.terminated),
            next_value=jnp.where(is_blank, steps.value, steps.next_value),
            initial_carry=carry,
        )
    )


def _comes_next(flags: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Whether the next live step is flagged."""
    x = flags.astype(jnp.float32)
    return shift_values(x, jnp.zeros_like(x[0]), mask=mask) > 0


def _is_finite(tree: PyTree, shape: tuple[int, ...], xp: Any = jnp) -> Any:
    return _all([xp.isfinite(x) for x in jax.tree.leaves(tree) if is_float(x)], shape, xp)


def _all(flags: PyTree, shape: tuple[int, ...], xp: Any) -> Any:
    """Over all leaves, and all axes but the leading ones, which have `shape`."""
    parts = [xp.ones(shape, bool)]
    for x in jax.tree.leaves(flags):
        x = x.reshape(*shape, size := math.prod(x.shape[len(shape) :]))
        parts += [x[..., i] for i in range(size)] if size <= FEW_NUMBERS else [x.all(-1)]
    return functools.reduce(operator.and_, parts)
