"""What the wrappers share: reading arguments under their old names, and calling the core."""

import functools
import math
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from rljax._core import checks
from rljax._core.conventions import float_dtype
from rljax._core.returns import shift_values, td_errors
from rljax._core.scan import reverse_scan


def shaped(name: str, value: Any, shape: tuple[int | None, ...]) -> Any:
    """`value` as an array, which must have `shape`. `None` stands for any size."""
    x = checks.as_array(name, value)
    expected = str(shape).replace("None", "any")
    message = f"{name} must have shape {expected}, got {x.shape}"
    chex.assert_shape(x, shape, custom_message=message, include_default_message=False)
    return x


def floats(name: str, value: Any, shape: tuple[int | None, ...] | None = None) -> jax.Array:
    """As `shaped`, in at least float32. Without `shape`, any will do."""
    x = checks.as_array(name, value) if shape is None else shaped(name, value, shape)
    return jnp.asarray(x, float_dtype(x))


def flags(name: str, value: Any, shape: tuple[int | None, ...]) -> jax.Array:
    """As `shaped`, for booleans or 0 and 1."""
    x = shaped(name, value, shape)
    checks.check_flags(name, checks.known_values(x))
    return jnp.asarray(x, bool)


def check_scalar(name: str, value: Any, low: float = 0, high: float = math.inf) -> None:
    """Refuses a coefficient that is no scalar, or is concrete and out of range."""
    checks.check_range(name, shaped(name, value, ()), low, high)


def check_indices(name: str, values: np.ndarray, high: int) -> None:
    """Refuses anything but `0, ..., high`."""
    bad = values[~np.isin(values, np.arange(high + 1))]
    if bad.size:
        raise ValueError(f"{name} must be whole numbers within [0, {high}], got {bad[0]}")


@functools.partial(jax.jit, static_argnames="axis")
def decayed_sum(x: jax.Array, decay: Any, ends: Any = None, axis: int = 0) -> jax.Array:
    """As `discounted_cumsum`, but the decay may pass 1, as the originals allow."""
    return reverse_scan(x, decay, ends, axis=axis)


def residuals(
    rewards: jax.Array, values: jax.Array, discount: Any, terminated: Any = None, axis: int = 0
) -> jax.Array:
    """The differentiable r + γV′ − V, where V′ is the next step's value, and 0 after the last."""
    check_scalar("discount", discount, high=1)
    terminated = jnp.zeros_like(rewards, bool) if terminated is None else terminated
    next_values = shift_values(values, 0.0, axis=axis)
    return td_errors(
        rewards, values, next_values, gamma=discount, terminated=terminated, stop_gradient=False
    )


def with_final_end(ends: jax.Array) -> jax.Array:
    """Flat end flags, with the batch's last step ending a sequence."""
    return ends.at[-1:].set(True)
