"""Argument checks and conversions, with messages that name the argument."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import chex
import jax
import numpy as np


def is_traced(tree: Any) -> bool:
    """Whether any leaf is a tracer, whose value is unknown until the program runs."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def check_same_shape(**arrays: Any) -> None:
    """Refuses arrays of different shapes; `None` is passed over."""
    given = {name: x for name, x in arrays.items() if x is not None}
    shapes = ", ".join(f"{name} {tuple(x.shape)}" for name, x in given.items())
    chex.assert_equal_shape(
        list(given.values()),
        custom_message=f"expected one and the same shape, got {shapes}",
        include_default_message=False,
    )


def check_range(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> None:
    """Refuses NaN or a concrete value outside `[low, high]`; tracers and `None` pass."""
    if value is None or is_traced(value):
        return
    values = np.asarray(value)
    if values.dtype.kind in "OSU":
        raise TypeError(f"{name} must be a number, got {value!r}")
    bad = ~((values >= low) & (values <= high))
    if bad.any():
        raise ValueError(f"{name} must be within [{low}, {high}], got {values[bad].flat[0]}")


def check_int(name: str, value: Any, low: int = 1) -> None:
    """Refuses anything but a Python or NumPy integer of at least `low`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < low:
        raise ValueError(f"{name} must be a static integer of at least {low}, got {value!r}")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Refuses a value that is none of `choices`."""
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
