"""Overwrites the rows that must not matter, so that no network or loss ever sees what they held."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from rljax._algorithms.trajectory import Steps, Trajectory, change_observations, network_rows
from rljax._core.conventions import live_only
from rljax._core.distributions.base import fill_rows
from rljax._core.trees import is_float, select
from rljax._learning.placement import entry
from rljax._networks.contract import is_action_mask


def fill_masked(steps: Trajectory) -> Trajectory:
    """Overwrites masked rows with a live one, which any network and loss can take.

    They get no reward, no flag and no weight. One that is `context` keeps its observations.
    """
    if steps.mask is None:
        return steps
    mask, carry = steps.mask, steps.initial_carry
    time = jnp.argmax(mask.any(1))
    column = jnp.argmax(mask[time])

    def fill(keep: jax.Array, x: jax.Array) -> jax.Array:
        row = entry(x, time, column)
        row = jnp.where(jnp.isfinite(row), row, 0) if is_float(x) else row
        return select(keep, x, row[None, None])

    read = mask if steps.context is None else mask | steps.context
    seen = {x: vars(steps)[x] for x in ("obs", "next_obs", "_raw")}
    zeroed = {x: vars(steps)[x] for x in ("reward", "terminated", "truncated", "active", "weight")}
    return jax.tree.map(partial(fill, mask), steps.replace(initial_carry=None)).replace(
        **jax.tree.map(lambda x: live_only(x, mask), zeroed),
        **jax.tree.map(partial(fill, read), seen),
        mask=mask,
        context=steps.context,
        _ended=steps._ended,
        _lost=steps._lost,
        # A column with nothing to read is padding, and so is its carry.
        initial_carry=select(read.any(0), carry, jax.tree.map(jnp.zeros_like, carry)),
    )


def with_own_pictures(filled: Trajectory, obs: Any) -> Trajectory:
    """Puts a simulator's pictures back. Any network can take them, and a copy would be large."""

    def pick(path: tuple[Any, ...], own: jax.Array, x: jax.Array) -> jax.Array:
        return own if x.dtype == jnp.uint8 and x.ndim > 3 and not is_action_mask(path) else x

    return change_observations(filled, lambda x, y: (jax.tree.map_with_path(pick, obs, x), y))


def fill_inactive(steps: Trajectory) -> Trajectory:
    """Overwrites all that an inactive step or a `context` row says about its action."""
    active, distribution, log_prob = network_rows(steps).active, steps.distribution, steps.log_prob
    if active is None:
        return steps

    def allow_all(path: tuple[Any, ...], x: jax.Array) -> jax.Array:
        keep = active if steps.context is None else active | steps.context
        return select(keep, x, jnp.ones_like(x)) if is_action_mask(path) else x

    action = select(active, steps.action, jax.tree.map(jnp.zeros_like, steps.action))
    if distribution is not None and log_prob is not None:
        # It agrees with the network's constant distribution there, or with ones from `unroll`.
        # One row serves for all, which XLA would take minutes to fold for a large vocabulary.
        row, zero = jax.tree.map(lambda x: jnp.zeros_like(x[:1, :1]), (distribution, action))
        constant = fill_rows(row, jnp.zeros((1, 1), bool))
        filler = constant.log_prob(zero) if hasattr(constant, "log_prob") else 1.0
        log_prob = jnp.where(active, log_prob, filler)
    steps = change_observations(steps, lambda x, y: (jax.tree.map_with_path(allow_all, x), y))
    return steps.replace(
        action=action,
        distribution=fill_rows(distribution, active),
        log_prob=log_prob,
    )


def with_weight(steps: Steps) -> Steps:
    """For an algorithm's eyes. The learner itself keeps `None` for equal weights, which is free."""
    if steps.weight is not None:
        return steps
    return steps.replace(weight=live_only(jnp.ones_like(steps.reward), steps.mask))
