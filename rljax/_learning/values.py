"""Each step's value and its successor's, and whatever else a trajectory leaves to the network."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from rljax._algorithms import linear_baseline
from rljax._algorithms.trajectory import (
    Trajectory,
    acting_steps,
    change_observations,
    chosen_steps,
    network_rows,
    step_spans,
)
from rljax._core.conventions import live_only
from rljax._core.records import PyTree
from rljax._core.returns import shift_values
from rljax._core.returns.steps import last_live
from rljax._core.scan import reverse_scan
from rljax._core.trees import is_float, same_structure, select, take_rows
from rljax._learning.batching import Batcher
from rljax._learning.filling import fill_inactive, fill_masked
from rljax._learning.state import LearnerState
from rljax._networks.model import storable


def with_values(
    batcher: Batcher, state: LearnerState, steps: Trajectory, end_value: jax.Array | None = None
) -> Trajectory:
    """Sets `value` and `next_value`, for every collector and for `Learner`.

    `steps.value` is the critic's, if there is one. A successor's value is the first there is of:

    1. `steps.next_value`.
    2. The next step's value, and a collector's `end_value`, `[T, B]`, at each episode's end and in
       the last row. That spares the critic the rest.
    3. The critic's value of `steps.next_obs`.
    """
    value, next_value, baseline = steps.value, steps.next_value, state.algorithm._baseline
    if baseline == "linear":
        predict = partial(linear_baseline.values, state.learned.get("baseline"))
        value, next_value, end_value = predict(steps.obs, steps.episode_step), None, None
        if steps.next_obs is not None:
            passes = 1 if steps.context is None else ~steps.context
            next_value = predict(steps.next_obs, steps.episode_step + passes)
    elif baseline is None or value is None:
        value = next_value = jnp.zeros_like(steps.reward)
    elif next_value is None and end_value is None and steps.next_obs is not None:
        next_value = batcher.map(
            lambda part: batcher.apply(state.params, part.next_obs, part, successors=True).value,
            # Each row's own successor. `without_context` picks those that count.
            fill_inactive(steps).replace(context=None),
        )

    if next_value is None:
        next_value = _next_values(steps, value, end_value)
    return steps.replace(value=value, next_value=next_value)


def _next_values(steps: Trajectory, value: jax.Array, end_value: jax.Array | None) -> jax.Array:
    """Within an episode the successor is the next step. Where it ends or is cut, it is not."""
    if end_value is None:
        # With nothing to bootstrap from, a NaN has the update skipped.
        end_value = jnp.where(steps.terminated, 0, jnp.nan)
    within = shift_values(value, jnp.zeros_like(value[0]), mask=steps.mask)
    return jnp.where(_is_end(steps), end_value, within)


def _is_end(steps: Trajectory) -> jax.Array:
    return steps.terminated | steps.truncated | last_live(steps.reward, steps.mask, 0)


def without_context(steps: Trajectory) -> Trajectory:
    """Masks the `context` rows. A chosen step gets their rewards, ends and successor."""
    if (chosen := chosen_steps(steps)) is None or steps.context is None:
        return steps
    ended = steps.terminated | steps.truncated
    end_value = live_only(steps.next_value, _is_end(steps))
    rows = [steps.reward, steps.terminated, steps.truncated, end_value]
    stacked = jnp.stack([x.astype(jnp.result_type(steps.reward, end_value)) for x in rows], -1)
    cut = jnp.broadcast_to((ended | jnp.roll(chosen, -1, 0))[..., None], stacked.shape)
    reward, terminated, truncated, end_value = jnp.unstack(reverse_scan(stacked, 1, cut), axis=-1)
    moved = dict(reward=reward, terminated=terminated > 0, truncated=truncated > 0)
    first, last, following = step_spans(steps)
    steps = steps.replace(**moved, mask=chosen, _ended=network_rows(steps).ended)
    is_final = take_rows(_is_end(steps), first)

    def with_successors(obs: PyTree, next_obs: PyTree) -> PyTree:
        return obs, select(is_final, take_rows(next_obs, last), take_rows(obs, following))

    steps = steps if steps.next_obs is None else change_observations(steps, with_successors)
    steps = fill_masked(steps)
    return steps.replace(next_value=_next_values(steps, steps.value, end_value))


def with_outputs(batcher: Batcher, params: PyTree, steps: Trajectory) -> Trajectory:
    """Fills in `distribution`, `log_prob` and `value`. XLA drops whatever no one reads."""

    def run(part: Trajectory) -> dict[str, PyTree]:
        out = batcher.apply(params, part.obs, part)
        action = _as_sampled(part.action, out.distribution)
        return {
            "distribution": storable(out.distribution),
            "log_prob": out.distribution.log_prob(action),
            "value": out.value,
        }

    steps = steps.replace(action=_as_sampled(steps.action, steps.distribution))
    if steps.distribution is not None and steps.log_prob is None:
        steps = steps.replace(log_prob=steps.distribution.log_prob(fill_inactive(steps).action))
    missing = [name for name in ("distribution", "log_prob", "value") if vars(steps)[name] is None]
    if not missing:
        return steps
    now = batcher.map(run, fill_inactive(steps))
    steps = steps.replace(**{name: now[name] for name in missing})
    return steps.replace(action=_as_sampled(steps.action, steps.distribution))


def with_vtrace(batcher: Batcher, state: LearnerState, steps: Trajectory) -> Trajectory:
    """Sets `log_ratio`, and puts the current critic's values in the place of older ones."""
    blank = steps.replace(distribution=None, log_prob=None, value=None)
    now = with_outputs(batcher, state.params, blank)
    steps = steps.replace(log_ratio=live_only(now.log_prob - steps.log_prob, acting_steps(steps)))
    if now.value is None:
        return steps
    end_value = steps.next_value if steps.next_obs is None else None
    return with_values(batcher, state, steps.replace(value=now.value, next_value=None), end_value)


def count_episode_steps(steps: Trajectory) -> jax.Array:
    """`[T, B]`: the chosen steps before each one since its episode, or the trajectory, began."""
    ended = steps.terminated | steps.truncated
    live = live_only(jnp.ones_like(ended, jnp.int32), chosen_steps(steps))
    before = live.cumsum(0) - live
    return before - jax.lax.cummax(jnp.where(jnp.roll(ended, 1, 0), before, 0), 0)


def _as_sampled(action: PyTree, distribution: Any) -> PyTree:
    """Flattens logged actions of a scalar or matrix `Box` as the distribution holds them."""
    if not hasattr(distribution, "mode"):
        return action
    sample = jax.eval_shape(distribution.mode)
    if not same_structure(action, sample):
        raise ValueError(
            f"trajectory.action must have the structure of the policy's samples, "
            f"{jax.tree.structure(sample)}, got {jax.tree.structure(action)}"
        )
    return jax.tree.map(
        lambda x, like: x.reshape(like.shape) if is_float(like) and x.size == like.size else x,
        action,
        sample,
    )
