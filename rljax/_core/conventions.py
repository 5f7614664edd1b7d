"""The conventions that every per-step array function shares, applied in one place."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rljax._core import checks

P = ParamSpec("P")
R = TypeVar("R")

# A JAX or NumPy array, a number or a nested list; inside a `per_step` function, a JAX array.
ArrayLike = Any

# An argument's name gives its kind. Any that is not listed here is per-step data.
_FLAGS = ("mask", "terminated", "truncated", "ends")
_STATIC = ("axis", "axis_name", "method", "stop_gradient", "n", "ddof", "estimator", "per_step")
_FRACTIONS = ("gamma", "lambda_", "decay")
_LIMITS = ("max_rho", "max_c", "max_pg_rho", "clip_epsilon", "clip_epsilon_high", "dual_clip")
_COEFFICIENTS = (*_FRACTIONS, *_LIMITS, "eps")


def per_step(function: Callable[P, R], unmasked: tuple[str, ...] = ("mask",)) -> Callable[P, R]:
    """Checks the arguments of an array function, then runs it jitted on clean ones.

    The function gets boolean flags and one float dtype, at least float32. Under the mask every
    array but those named in `unmasked` holds 0, whatever the caller put there. Only a limit, or an
    argument that defaults to `None`, can be `None`.
    """
    signature = inspect.signature(function)
    optional = {*_LIMITS, *(k for k, p in signature.parameters.items() if p.default is None)}

    def run(arrays: dict[str, Any], statics: tuple[tuple[str, Any, type], ...]) -> R:
        options = {name: value for name, value, _ in statics}
        return function(**_clean(arrays, unmasked), **options)  # type: ignore[call-arg]

    run.__name__ = function.__name__
    jitted = jax.jit(run, static_argnums=1)

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        arrays: dict[str, Any] = {}
        statics = []
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            if name in _STATIC:
                # The type is in the cache key, or `n=2.0` would pass once `n=2` had run.
                statics.append((name, checks.as_static(name, value), type(value)))
            elif value is None and name in optional:
                arrays[name] = None
            else:
                arrays[name] = checks.as_array(name, value)
        _check({name: x for name, x in arrays.items() if x is not None}, unmasked)
        return jitted({name: _narrow(x) for name, x in arrays.items()}, tuple(statics))

    return checked


def per_segment(function: Callable[P, R]) -> Callable[P, R]:
    """As `per_step`, but `ends` divides packed rows, and so counts under the mask too."""
    return per_step(function, ("mask", "ends"))


def float_dtype(*arrays: Any) -> Any:
    """The widest float among `arrays`, at least float32; JAX's default if there is none."""
    sizes = [x.dtype.itemsize for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)]
    return jax.dtypes.canonicalize_dtype(jnp.float64 if max(sizes, default=8) > 4 else jnp.float32)


def live_only(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Zero under the mask. It selects, since a product would keep a NaN."""
    return x if mask is None else jnp.where(mask, x, jnp.zeros((), x.dtype))


def _check(arrays: dict[str, Any], unmasked: tuple[str, ...]) -> None:
    steps = {name: x for name, x in arrays.items() if x.ndim or name not in _COEFFICIENTS}
    checks.check_same_shape(**steps)
    mask = arrays.get("mask")
    for name, x in arrays.items():
        live = mask if name in steps and name not in unmasked else None
        if name in _FLAGS and x.dtype != bool:
            checks.check_flags(name, checks.known_values(x, live))
        elif name in _COEFFICIENTS:
            low, high = 1 if name == "dual_clip" else 0, 1 if name in _FRACTIONS else math.inf
            checks.check_range(name, checks.known_values(x, live), low, high)


def _narrow(x: Any) -> Any:
    """Without x64, JAX would wrap a large integer round, and warn of an overflow under a mask."""
    if x is None or x.dtype == jax.dtypes.canonicalize_dtype(x.dtype):
        return x
    with np.errstate(over="ignore"):
        return x.astype(np.float32)


def _clean(arrays: dict[str, Any], unmasked: tuple[str, ...]) -> dict[str, Any]:
    given = {name: x for name, x in arrays.items() if x is not None}
    reals = {name: x for name, x in given.items() if name not in _FLAGS}
    data = [x for name, x in reals.items() if name not in _COEFFICIENTS]
    dtype = float_dtype(*(data or reals.values()))
    given = {name: x.astype(dtype if name in reals else bool) for name, x in given.items()}
    mask = given.get("mask")
    for name, x in given.items():
        if name not in unmasked and (mask is None or x.shape == mask.shape):
            given[name] = live_only(x, mask)
    return arrays | given
