"""Derives what a trajectory lacks from the network, the baseline and the flags."""

from typing import Any

import jax
import jax.numpy as jnp

from rljax._algorithms import linear_baseline
from rljax._algorithms.trajectory import Trajectory, count_episode_steps, filled
from rljax._core.records import PyTree
from rljax._core.returns import shift_values
from rljax._core.trees import AxisName, is_float, repeat, same_structure, varying
from rljax._networks.contract import AnyNetwork, Network, apply_steps, first_carry, replay


def baseline_of(algorithm: Any) -> str | None:
    return getattr(algorithm, "baseline", "critic")


def complete(
    network: AnyNetwork, state: Any, trajectory: Trajectory, axis_name: AxisName = None
) -> Trajectory:
    """Fills masked rows and missing fields. XLA drops whatever no one goes on to read."""
    if trajectory.initial_carry is None:
        carry = repeat(first_carry(network), trajectory.reward.shape[1])
        trajectory = trajectory.replace(initial_carry=carry)
    elif isinstance(network, Network):
        raise ValueError("trajectory.initial_carry is set, but the network is not recurrent")
    steps = filled(varying(trajectory, axis_name))
    out, carries = replay(network, state.params, steps.obs, steps)
    action = _as_sampled(steps.action, out.distribution)
    steps = _setdefault(
        steps.replace(action=action),
        distribution=out.distribution,
        episode_step=count_episode_steps(steps.terminated | steps.truncated, steps.mask),
    )
    steps = _setdefault(steps, log_prob=steps.distribution.log_prob(action))

    baseline, next_value = baseline_of(state.algorithm), None
    if baseline == "linear":
        if state.baseline is None:
            raise ValueError("baseline='linear' needs a state that init made with that baseline")
        value = linear_baseline.predict(state.baseline, steps.obs, steps.episode_step)
        if steps.next_obs is not None:
            next_value = linear_baseline.predict(
                state.baseline, steps.next_obs, steps.episode_step + 1
            )
        steps = steps.replace(value=value, next_value=next_value)
    elif baseline is None or (out.value is None and steps.value is None):
        zeros = jnp.zeros_like(steps.reward)
        steps = steps.replace(value=zeros, next_value=zeros)
    else:
        if steps.next_obs is not None:
            next_value = apply_steps(network, state.params, steps.next_obs, carries).value
        steps = _setdefault(steps, value=out.value, next_value=next_value)
    if steps.next_value is None:
        steps = steps.replace(next_value=next_values_within(steps, steps.value))
    return steps


def next_values_within(steps: Trajectory, value: jax.Array) -> jax.Array:
    """Each step's successor's value; NaN where an episode is cut, so that the update is skipped."""
    unknown = jnp.full_like(value[0], jnp.nan)
    shifted = shift_values(value, unknown, mask=steps.mask)
    return jnp.where(steps.terminated, 0, jnp.where(steps.truncated, jnp.nan, shifted))


def _setdefault(steps: Trajectory, **values: PyTree) -> Trajectory:
    return steps.replace(**{k: x for k, x in values.items() if getattr(steps, k) is None})


def _as_sampled(action: PyTree, distribution: Any) -> PyTree:
    """Flattens logged actions of a scalar or matrix `Box` as the distribution holds them."""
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
