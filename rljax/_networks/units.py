"""The units of a built-in network's actions and integer inputs.

They give the weights their meaning, so they are among the parameters. They are never trained.
"""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from rljax._core.checks import is_traced
from rljax._core.records import PyTree, Record, static
from rljax._core.spaces import Box
from rljax._core.statistics import FloatCounter, RunningStats
from rljax._core.trees import AxisName

# An entry of more numbers is counted a step at a time, or the whole rollout would become floats.
MAX_AT_ONCE = 1024


class Units(Record):
    """A node of the parameters that no optimiser sees."""


def is_units(x: Any) -> bool:
    return isinstance(x, Units)


def without_units(params: PyTree) -> PyTree:
    """With `None` for each leaf of units."""

    def blank(x: Any) -> Any:
        return jax.tree.map(lambda _: None, x) if is_units(x) else x

    return jax.tree.map(blank, params, is_leaf=is_units)


class ActionUnits(Units):
    """A Gaussian's mean and σ are in `half_width`s, from `middle`. Both are of all boxes, flat."""

    middle: jax.Array
    half_width: jax.Array

    @classmethod
    def of(cls, boxes: list[Box]) -> Self | None:
        """`None` if all are 0 and 1, as for bounds of ±1 or none."""
        xp: Any = jnp if is_traced([(box.low, box.high) for box in boxes]) else np
        low, high = (
            xp.concatenate([vars(x)[end].ravel() for x in boxes]) for end in ("low", "high")
        )
        # Many tasks write "unbounded" as a huge number.
        is_finite = xp.maximum(abs(low), abs(high)) <= np.sqrt(np.finfo(np.float32).max)
        low, high = xp.where(is_finite, low, -1), xp.where(is_finite, high, 1)
        middle, half_width = (low + high) / 2, xp.where(high > low, (high - low) / 2, 1)
        if xp is np and not middle.any() and (half_width == 1).all():
            return None
        return cls(middle=jnp.float32(middle), half_width=jnp.float32(half_width))


class EntryUnits(Units):
    """How one integer entry of an observation becomes floats, so that a rollout keeps it small.

    Attributes:
        divisor: What the entry is divided by, if it is uint8.
        stats: Under `normalize_obs`, these standardise it instead; otherwise `None`.
        is_raw: With `stats`: 1 if they are ignored, as by weights that were trained without.
        kind: The entry's shape and dtype.
    """

    divisor: jax.Array
    stats: RunningStats | None = None
    is_raw: jax.Array | None = None
    kind: Any = static(None)

    @property
    def size(self) -> int:
        return math.prod(self.kind[0])

    def with_stats(self, x: jax.Array | None, mask: jax.Array | None) -> Self:
        """Seeded from `x`, `[T, B, ...]`. Without it, they only give all units one structure."""
        if self.stats is not None:
            return self
        stats = RunningStats.like(jnp.zeros(self.kind[0], jnp.float32))
        stats = stats.replace(count=FloatCounter(total=jnp.float32(0)))
        stats = stats if x is None else stats.seeded(x.reshape(x.shape[:2] + self.kind[0]), mask)
        return self.replace(stats=stats, is_raw=jnp.float32(x is None))

    def count(self, x: jax.Array | None, mask: jax.Array | None, axis_name: AxisName) -> Self:
        """Merges `x`, `[T, B, ...]`, into any statistics."""
        if self.stats is None or x is None:
            return self
        x = x.reshape(x.shape[:2] + self.kind[0])
        if self.size <= MAX_AT_ONCE:
            return self.replace(stats=self.stats.update(x, mask, axis_name))

        def step(stats: RunningStats, row: PyTree) -> tuple[RunningStats, None]:
            return stats.update(row[0], row[1], axis_name), None

        rows = jax.tree.map(lambda x: x[:, None], (x, mask))
        return self.replace(stats=jax.lax.scan(step, self.stats, rows)[0])


def entry_kind(x: Any) -> tuple[tuple[int, ...], str]:
    return jnp.shape(x), jnp.result_type(x).name


def first_entry_units(obs: PyTree) -> list[EntryUnits | None]:
    """For each entry. uint8 is taken for pixels, and brought to [0, 1]."""

    def units(x: Any) -> EntryUnits | None:
        if not jnp.issubdtype(dtype := jnp.result_type(x), jnp.integer):
            return None
        return EntryUnits(divisor=jnp.float32(255 if dtype == jnp.uint8 else 1), kind=entry_kind(x))

    return [units(x) for x in jax.tree.leaves(obs)]


def as_features(x: jax.Array, units: EntryUnits | None, dtype: Any) -> jax.Array:
    x = jnp.asarray(x)
    return (x if units is None else read_integers(x, jax.lax.stop_gradient(units))).astype(dtype)


# Jitted, so that `integers.py` can find each call in a trace.
@jax.jit
def read_integers(x: jax.Array, units: EntryUnits) -> jax.Array:
    raw = x.astype(jnp.float32) * (1 / units.divisor) if x.dtype == jnp.uint8 else x.astype(float)
    if units.stats is None:
        return raw
    return jnp.where(units.is_raw > 0, raw, units.stats.standardize(x))  # type: ignore[operator]
