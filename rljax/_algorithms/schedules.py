"""Hyperparameters that change over training."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from rljax._core.checks import check_choice, check_range, is_traced
from rljax._core.conventions import ArrayLike
from rljax._core.records import PyTree, Record, static


class Schedule(Record):
    """What `anneal` returns. The fields are its arguments."""

    start: ArrayLike
    end: ArrayLike
    num_iterations: ArrayLike
    warmup: ArrayLike | None = None
    curve: str = static("linear")

    def __call__(self, iteration: ArrayLike) -> jax.Array:
        i = jnp.asarray(iteration, float)
        if self.warmup is None:
            return self._along_curve(i / self.num_iterations)
        # The selects keep 0 / 0 out of a phase of no length.
        rising, rest = i < self.warmup, self.num_iterations - self.warmup
        done = jnp.where(rest > 0, (i - self.warmup) / jnp.where(rest > 0, rest, 1), 1)
        rise = self.start * i / jnp.where(rising, self.warmup, 1)
        return jnp.where(rising, rise, self._along_curve(done))

    def _along_curve(self, done: jax.Array) -> jax.Array:
        done = jnp.minimum(done, 1)
        if self.curve == "cosine":
            done = (1 - jnp.cos(jnp.pi * done)) / 2
        value = (1 - done) * self.start + done * self.end
        # Rounding must not carry a discount past 1.
        return jnp.clip(value, jnp.minimum(self.start, self.end), jnp.maximum(self.start, self.end))


def anneal(
    start: ArrayLike,
    end: ArrayLike,
    num_iterations: ArrayLike,
    *,
    warmup: ArrayLike | None = None,
    curve: str = "linear",
) -> Schedule:
    """A schedule from `start` to `end`, for any traced field of an algorithm.

    With w = `warmup` and f = min((i − w) / (num_iterations − w), 1), update i, from 0, uses

        start · i / w                                 while i < w, and then
        start + (end − start) · f                     if curve is "linear"
        start + (end − start) · (1 − cos(π f)) / 2    if curve is "cosine"

    The numbers are scalars and traced, so they can be swept. `curve` is static.

    Example:
        >>> import rljax
        >>> ppo = rljax.PPO(learning_rate=rljax.anneal(1.0, 0.0, 4))
        >>> [float(ppo.learning_rate(i)) for i in (0, 1, 4, 9)]
        [1.0, 0.75, 0.0, 0.0]
        >>> rate = rljax.anneal(1.0, 0.0, 5, warmup=2, curve="cosine")
        >>> [round(float(rate(i)), 2) for i in range(6)]
        [0.0, 0.5, 1.0, 0.75, 0.25, 0.0]
    """
    check_range("start", start)
    check_range("end", end)
    check_range("num_iterations", num_iterations, 1)
    check_range("warmup", warmup, 0, math.inf if is_traced(num_iterations) else num_iterations)
    check_choice("curve", curve, ("linear", "cosine"))
    return Schedule(start=start, end=end, num_iterations=num_iterations, warmup=warmup, curve=curve)


def is_schedule(x: Any) -> bool:
    return isinstance(x, Schedule)


def at_iteration(tree: PyTree, iteration: jax.Array) -> PyTree:
    """Replaces each schedule in `tree` with its value."""
    return jax.tree.map(lambda x: x(iteration) if is_schedule(x) else x, tree, is_leaf=is_schedule)
