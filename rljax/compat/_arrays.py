"""What the wrappers share: reading arguments under their old names, and calling the core."""

import functools
from typing import Any

import chex
import jax
import jax.numpy as jnp

from rljax._core import checks
from rljax._core.conventions import float_dtype
from rljax._core.returns import discounted_cumsum, shift_values, td_errors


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


@functools.partial(jax.jit, static_argnames="axis")
def decayed_sum(x: jax.Array, decay: Any, ends: Any = None, axis: int = 0) -> jax.Array:
    """`discounted_cumsum` with a traced decay, which may pass 1 as the originals allow."""
    return discounted_cumsum(x, gamma=decay, ends=ends, axis=axis)


def residuals(
    rewards: jax.Array, values: jax.Array, discount: Any, terminated: Any = None, axis: int = 0
) -> jax.Array:
    """The differentiable r + γV′ − V, where V′ is the next step's value, and 0 after the last."""
    checks.check_range("discount", discount, 0, 1)
    terminated = jnp.zeros_like(rewards, bool) if terminated is None else terminated
    next_values = shift_values(values, 0.0, axis=axis)
    return td_errors(
        rewards, values, next_values, gamma=discount, terminated=terminated, stop_gradient=False
    )


def with_final_end(ends: jax.Array) -> jax.Array:
    """Flat end flags, with the batch's last step ending a sequence."""
    return ends.at[-1:].set(True)
