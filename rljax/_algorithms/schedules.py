"""Hyperparameters that change over training."""

from typing import Any

import jax
import jax.numpy as jnp

from rljax._core.checks import check_range
from rljax._core.records import PyTree, Record


class Schedule(Record):
    """What `anneal` returns. All three fields are traced."""

    start: Any
    end: Any
    num_iterations: Any

    def __call__(self, iteration: Any) -> jax.Array:
        done = jnp.minimum(jnp.asarray(iteration, float) / self.num_iterations, 1)
        value = (1 - done) * self.start + done * self.end
        # Rounding must not carry a discount past 1.
        return jnp.clip(value, jnp.minimum(self.start, self.end), jnp.maximum(self.start, self.end))


def anneal(start: Any, end: Any, num_iterations: Any) -> Schedule:
    """A linear schedule for any traced field of an algorithm.

    Update `i`, counted from 0, uses `start + (end - start) * min(i / num_iterations, 1)`. All
    three arguments are scalars and traced, so they can be swept.

    Example:
        >>> import rljax
        >>> ppo = rljax.PPO(learning_rate=rljax.anneal(1.0, 0.0, 4))
        >>> [float(ppo.learning_rate(i)) for i in (0, 1, 4, 9)]
        [1.0, 0.75, 0.0, 0.0]
    """
    check_range("start", start)
    check_range("end", end)
    check_range("num_iterations", num_iterations, 1)
    return Schedule(start=start, end=end, num_iterations=num_iterations)


def is_schedule(x: Any) -> bool:
    return isinstance(x, Schedule)


def at_iteration(tree: PyTree, iteration: jax.Array) -> PyTree:
    """Replaces each schedule in `tree` with its value."""
    return jax.tree.map(lambda x: x(iteration) if is_schedule(x) else x, tree, is_leaf=is_schedule)
