"""Returns over a fixed number of steps."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from rljax._core import checks
from rljax._core.conventions import ArrayLike, per_step
from rljax._core.returns.steps import (
    any_end,
    constant,
    last_live,
    one_step_returns,
    step_index,
)
from rljax._core.scan import Span


@per_step
def n_step_returns(
    rewards: ArrayLike,
    next_values: ArrayLike,
    *,
    n: int,
    gamma: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    axis: int = 0,
    stop_gradient: bool = True,
) -> jax.Array:
    """Returns over `n` live steps, or fewer where the episode or the sequence ends first.

        G[t] = r[t] + γ r[t+1] + ... + γ^(n−1) r[t+n−1] + γ^n V'[t+n−1]

    The last term is dropped at a terminal. `n` is a static integer of at least 1, the other
    arguments are those of `gae`, and the result is `[T, ...]`. The work grows as `T log n`.

    Example:
        >>> import rljax
        >>> print(rljax.n_step_returns([1, 1, 1], [8, 8, 8], n=2, gamma=0.5, terminated=[0, 0, 1]))
        [3.5 1.5 1. ]
    """
    checks.check_int("n", n)
    axis = checks.check_time_axis(axis, rewards.shape)
    length = rewards.shape[axis]
    ends = any_end(terminated, truncated) | last_live(rewards, mask, axis)
    one_step = one_step_returns(rewards, next_values, gamma, terminated)
    cut = ends if mask is None else ends | ~mask
    steps = Span(jnp.where(cut, one_step, rewards), jnp.where(cut, 0, gamma), cut)
    index = step_index(rewards.shape, axis)
    if mask is not None:
        index = lax.cummin(jnp.where(mask, index, length - 1), axis, reverse=True)

    def double(carry: tuple[jax.Array, Span, jax.Array], bit: jax.Array) -> tuple[Any, None]:
        returns, span, successor = carry
        later_returns, later_span, later_successor = jax.tree.map(
            lambda a: jnp.take_along_axis(a, successor, axis, mode="clip"), carry
        )
        returns = jnp.where(bit, span.apply(later_returns), returns)
        return (returns, span.join(later_span), later_successor), None

    # Spans of 1, 2, 4, ... steps go in front of the one-step return, by the bits of n − 1.
    extra = int(min(n, length)) - 1
    bits = jnp.array([extra >> i & 1 for i in range(extra.bit_length())], bool)
    carry = (jnp.where(cut, steps.total, one_step), steps, jnp.roll(index, -1, axis))
    (returns, _, _), _ = lax.scan(double, carry, bits)
    return constant(returns, stop_gradient)
