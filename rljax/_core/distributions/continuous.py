"""Distributions of real actions, unbounded and bounded."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import digamma, erf, gammaln

from rljax._core import checks
from rljax._core.conventions import float_dtype
from rljax._core.distributions.base import Distribution, as_parameters, broadcast_parameter
from rljax._core.trees import varying

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)

# log(2 cosh u) = E|u + L| for a logistic L, which is a scale mixture of normals. These weights and
# scales are a least-squares fit of that mixture, within 5e-7 for every u.
_LOG_COSH_MIXTURE = (
    (0.0663189449, 0.4640699197),
    (0.3532261928, 0.6569871547),
    (0.4117910546, 0.9246116069),
    (0.1558430397, 1.2957217217),
    (0.0128207680, 1.8106578847),
)


class Normal(Distribution):
    """A diagonal Gaussian, x = loc + exp(log_scale) · ε. Samples are differentiable.

    Args:
        loc: `[..., d]`. The last axis is the event: `log_prob`, `entropy` and `kl` sum over it.
        log_scale: the log of the standard deviation; a scalar, `[d]` or `[..., d]`.

    Example:
        >>> import rljax
        >>> dist = rljax.Normal([0.0, 0.0], 0.0)
        >>> print(f"{dist.log_prob([0.0, 0.0]):.4f} {dist.entropy():.4f}")
        -1.8379 2.8379
    """

    loc: jax.Array
    log_scale: jax.Array

    def __init__(self, loc: Any, log_scale: Any) -> None:
        loc, log_scale = as_parameters(loc=loc, log_scale=log_scale)
        self._set(loc=loc, log_scale=log_scale)

    def mode(self) -> jax.Array:
        """The mean, `loc`."""
        return self.loc

    def log_prob(self, x: Any) -> jax.Array:
        """The log-density of `x`, `[..., d]`. Has the batch shape."""
        z = (_event(x, loc=self.loc) - self.loc) * jnp.exp(-self.log_scale)
        return -(0.5 * z**2 + self.log_scale + _HALF_LOG_2PI).sum(-1)

    def entropy(self) -> jax.Array:
        """Σ log_scale + ½ log 2πe. Has the batch shape."""
        return (self.log_scale + (0.5 + _HALF_LOG_2PI)).sum(-1)

    def _kl(self, other: Self) -> jax.Array:
        checks.check_same_shape(p_loc=self.loc, q_loc=other.loc)
        z = (self.loc - other.loc) * jnp.exp(-other.log_scale)
        log_ratio = self.log_scale - other.log_scale
        return (0.5 * (z**2 + jnp.expm1(2 * log_ratio)) - log_ratio).sum(-1)

    def _noise(self, key: jax.Array) -> jax.Array:
        return jax.random.normal(key, self.loc.shape, self.loc.dtype)

    def _sample(self, noise: jax.Array) -> jax.Array:
        return self.loc + jnp.exp(self.log_scale) * noise


class TanhNormal(Distribution):
    """A diagonal Gaussian u, squashed to the action low + (high − low) · (tanh u + 1) / 2.

    `sample`, `mode` and `log_prob` deal in u, because float32 cannot invert a saturated tanh, and
    `to_action` squashes it. `log_prob` and `entropy` are still those of the squashed action.

    Args:
        loc: the mean of u, `[..., d]`. The last axis is the event.
        log_scale: the log of u's standard deviation; a scalar, `[d]` or `[..., d]`.
        low, high: finite bounds, likewise. `kl` needs the same bounds on both sides; traced ones
            that differ give NaN.

    Example:
        >>> import rljax
        >>> dist = rljax.TanhNormal([0.0], 0.0, low=0.0, high=2.0)
        >>> print(f"{dist.log_prob([10.0]):.3f}", f"{dist.to_action([10.0])[0]:.3f}")
        -32.305 2.000
    """

    loc: jax.Array
    log_scale: jax.Array
    low: jax.Array
    high: jax.Array

    def __init__(self, loc: Any, log_scale: Any, *, low: Any = -1.0, high: Any = 1.0) -> None:
        loc, log_scale = as_parameters(loc=loc, log_scale=log_scale)
        self._set(loc=loc, log_scale=log_scale, **_bounds(low, high, loc=loc))

    def mode(self) -> jax.Array:
        """The Gaussian's mode, `loc`. Squashed, it is the median action."""
        return self.loc

    def log_prob(self, x: Any) -> jax.Array:
        """The log-density of the action `to_action(x)`, for `x` of `[..., d]` before the squash."""
        x = _event(x, loc=self.loc)
        return self._normal().log_prob(x) - self._log_slope(jnp.logaddexp(x, -x))

    def entropy(self) -> jax.Array:
        """The squashed action's entropy, by a fixed five-point quadrature.

        Rounding aside, the error is under 1e-6 a dimension, whatever `loc` and `log_scale` are.
        """
        scale = jnp.exp(self.log_scale)
        log_2cosh = sum(w * _mean_abs(self.loc, jnp.hypot(scale, s)) for w, s in _LOG_COSH_MIXTURE)
        return self._normal().entropy() + self._log_slope(log_2cosh)

    def to_action(self, x: Any) -> jax.Array:
        """Squashes `x`, `[..., d]`, into `[low, high]`."""
        middle, radius = (self.high + self.low) / 2, (self.high - self.low) / 2
        return jnp.clip(middle + radius * jnp.tanh(_event(x, loc=self.loc)), self.low, self.high)

    def _kl(self, other: Self) -> jax.Array:
        return _if_same_bounds(self, other, self._normal()._kl(other._normal()))

    def _noise(self, key: jax.Array) -> jax.Array:
        return jax.random.normal(key, self.loc.shape, self.loc.dtype)

    def _sample(self, noise: jax.Array) -> jax.Array:
        return self._normal()._sample(noise)

    def _normal(self) -> Normal:
        return Normal(self.loc, self.log_scale)

    def _log_slope(self, log_2cosh: Any) -> jax.Array:
        """log det(d action / du), given log(2 cosh u)."""
        return (jnp.log(2 * (self.high - self.low)) - 2 * log_2cosh).sum(-1)


class Beta(Distribution):
    """Independent Beta variables z, stretched to x = low + (high − low) · z.

    Samples lie within `[low, high]` and are the actions. `log_prob` holds z one machine epsilon
    inside `[0, 1]`, so it and its gradient are finite at the bounds.

    Args:
        alpha: positive, `[..., d]`. The last axis is the event.
        beta: positive; a scalar, `[d]` or `[..., d]`.
        low, high: finite bounds, likewise. `kl` needs the same bounds on both sides; traced ones
            that differ give NaN.

    Example:
        >>> import rljax
        >>> dist = rljax.Beta([2.0], [2.0], low=-1.0, high=1.0)
        >>> print(dist.mode(), f"{dist.log_prob([0.0]):.4f}")
        [0.] -0.2877
    """

    alpha: jax.Array
    beta: jax.Array
    low: jax.Array
    high: jax.Array

    def __init__(self, alpha: Any, beta: Any, *, low: Any = 0.0, high: Any = 1.0) -> None:
        for name, value in ("alpha", alpha), ("beta", beta):
            known = checks.known_values(checks.as_array(name, value))
            if (known <= 0).any():
                raise ValueError(f"{name} must be positive, got {known[known <= 0][0]}")
        alpha, beta = as_parameters(alpha=alpha, beta=beta)
        self._set(alpha=alpha, beta=beta, **_bounds(low, high, alpha=alpha))

    def mode(self) -> jax.Array:
        """The density's peak: a bound unless both parameters pass 1, and the middle if flat."""
        up, down = jnp.maximum(self.alpha - 1, 0), jnp.maximum(self.beta - 1, 0)
        no_peak = up + down == 0
        flat = (self.alpha == 1) & (self.beta == 1)
        edge = jnp.where(flat, 0.5, (self.alpha > self.beta).astype(up.dtype))
        return self._stretch(jnp.where(no_peak, edge, up / jnp.where(no_peak, 1, up + down)))

    def log_prob(self, x: Any) -> jax.Array:
        """The log-density of `x`, `[..., d]`. Has the batch shape."""
        x, width = _event(x, alpha=self.alpha), self.high - self.low
        eps = jnp.finfo(self.alpha.dtype).eps
        z, rest = (jnp.clip(gap / width, eps, 1) for gap in (x - self.low, self.high - x))
        kernel = (self.alpha - 1) * jnp.log(z) + (self.beta - 1) * jnp.log(rest)
        return (kernel - self._log_normalizer() - jnp.log(width)).sum(-1)

    def entropy(self) -> jax.Array:
        """The exact entropy. Has the batch shape."""
        kernel = self._mean_log_kernel(self.alpha - 1, self.beta - 1)
        return (self._log_normalizer() - kernel + jnp.log(self.high - self.low)).sum(-1)

    def _kl(self, other: Self) -> jax.Array:
        checks.check_same_shape(p_alpha=self.alpha, q_alpha=other.alpha)
        kernel = self._mean_log_kernel(self.alpha - other.alpha, self.beta - other.beta)
        kl = other._log_normalizer() - self._log_normalizer() + kernel
        return _if_same_bounds(self, other, kl.sum(-1))

    def _noise(self, key: jax.Array) -> jax.Array:
        # Rejection sampling needs the parameters, so nothing can be drawn ahead.
        return key

    def _sample(self, noise: jax.Array) -> jax.Array:
        # Inside shard_map this sampler, unlike the others, refuses a key that devices share.
        key = varying(noise, tuple(jax.typeof(self.alpha + self.beta).manual_axis_type.varying))
        return self._stretch(jax.random.beta(key, self.alpha, self.beta, dtype=self.alpha.dtype))

    def _stretch(self, z: jax.Array) -> jax.Array:
        return jnp.clip(self.low + (self.high - self.low) * z, self.low, self.high)

    def _log_normalizer(self) -> jax.Array:
        return gammaln(self.alpha) + gammaln(self.beta) - gammaln(self.alpha + self.beta)

    def _mean_log_kernel(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """E[a log z + b log(1 − z)]."""
        total = digamma(self.alpha + self.beta)
        return a * (digamma(self.alpha) - total) + b * (digamma(self.beta) - total)


def are_usable_bounds(low: np.ndarray, high: np.ndarray) -> bool:
    """Many tasks write "unbounded" as a huge number. An empty array stands for a traced bound."""
    finite = all((abs(x) <= np.sqrt(np.finfo(x.dtype).max)).all() for x in (low, high))
    return finite and bool(not low.size or not high.size or (low < high).all())


def _bounds(low: Any, high: Any, **named: jax.Array) -> dict[str, jax.Array]:
    """The bounds in the shape and dtype of the one named array."""
    (like,) = named.values()
    given = {"low": checks.as_array("low", low), "high": checks.as_array("high", high)}
    with np.errstate(over="ignore"):
        bounds = {
            k: broadcast_parameter(k, jnp.asarray(x, like.dtype), **named) for k, x in given.items()
        }
        low, high = (checks.known_values(x).astype(like.dtype) for x in given.values())
    if not are_usable_bounds(low, high):
        raise ValueError(
            "low and high must be finite with low < high, and none so large that its square "
            f"overflows, got {low} and {high}; an unbounded action takes rljax.Normal"
        )
    return bounds


def _event(x: Any, **named: jax.Array) -> jax.Array:
    """`x` as floats, which must have the shape of the one named parameter."""
    (like,) = named.values()
    x = checks.as_array("x", x)
    checks.check_same_shape(x=x, **named)
    return jnp.asarray(x, float_dtype(x, like))


def _if_same_bounds(p: Any, q: Any, kl: jax.Array) -> jax.Array:
    """Refuses a KL between different bounds, for which the closed form does not hold."""
    differ = ((jnp.abs(p.low - q.low) > 0) | (jnp.abs(p.high - q.high) > 0)).any(-1)
    if checks.is_traced(differ):
        return jnp.where(differ, jnp.nan, kl)
    if differ.any():
        raise ValueError("kl needs two distributions with the same low and high")
    return kl


def _mean_abs(loc: jax.Array, scale: jax.Array) -> jax.Array:
    """E|x| for x ~ N(loc, scale²)."""
    z = loc / scale
    return loc * erf(z / math.sqrt(2)) + scale * math.sqrt(2 / math.pi) * jnp.exp(-0.5 * z**2)
