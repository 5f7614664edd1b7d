"""Running means and variances, which hold in any units and over any number of samples."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from rljax._core.records import Record
from rljax._core.trees import AxisName, select, sum_over_devices

# A standardised feature stays within plus and minus this.
LIMIT = 10.0


class Counter(Record):
    """An exact count. One 32-bit word would overflow, and a float32 would stall.

    Attributes:
        high: The count's upper 32 bits.
        low: Its lower 32 bits.
    """

    high: jax.Array
    low: jax.Array

    @classmethod
    def zero(cls) -> Self:
        return cls(high=jnp.zeros((), jnp.uint32), low=jnp.zeros((), jnp.uint32))

    def add(self, count: jax.Array) -> Self:
        low = self.low + count.astype(jnp.uint32)
        return self.replace(high=self.high + (low < self.low).astype(jnp.uint32), low=low)

    def approximate(self, dtype: Any) -> jax.Array:
        return self.high.astype(dtype) * 2.0**32 + self.low.astype(dtype)

    def __int__(self) -> int:
        return (int(self.high) << 32) + int(self.low)


class FloatCounter(Record):
    """A count for use among parameters, which must all be floats to have a gradient."""

    total: jax.Array

    def add(self, count: jax.Array) -> Self:
        return self.replace(total=self.total + count.astype(self.total.dtype))

    def approximate(self, dtype: Any) -> jax.Array:
        return self.total.astype(dtype)


class RunningStats(Record):
    """Statistics of the finite samples seen, for each feature on its own.

    Attributes:
        mean: Shaped like one sample.
        var: The population variance, likewise.
        count: The number of samples.
        mean_error, var_error: What rounding has kept out of the two, to be added later.
        var_epsilon: Added to the variance before its root. Only with 0 do units not matter.
    """

    mean: jax.Array
    var: jax.Array
    count: Any
    mean_error: jax.Array
    var_error: jax.Array
    var_epsilon: jax.Array

    @classmethod
    def like(cls, sample: jax.Array, epsilon: float = 0.0) -> Self:
        zeros = jnp.zeros(sample.shape, jnp.promote_types(sample.dtype, jnp.float32))
        rest = dict(mean_error=zeros, var_error=zeros, var_epsilon=jnp.array(epsilon, zeros.dtype))
        return cls(mean=zeros, var=zeros + 1, count=Counter.zero(), **rest)

    def seeded(self, x: jax.Array, mask: jax.Array | None) -> Self:
        """With the mean and variance of `x`, `[T, B, ...]`, until the first `update`."""
        return self.update(x, mask, None).replace(count=self.count)

    def update(self, x: jax.Array, mask: jax.Array | None, axis_name: AxisName) -> Self:
        """Merges in `x`, `[T, B, ...]`, by the formula of Chan et al. (1979)."""
        x = x.astype(self.mean.dtype)
        live = jnp.ones(x.shape[:2], bool) if mask is None else mask
        valid = jnp.isfinite(x) & jnp.expand_dims(live, range(2, x.ndim))
        # Measured from one of the samples, a constant feature has exactly its own value as mean.
        origin = jax.lax.stop_gradient(x).max((0, 1), where=valid, initial=-jnp.inf)
        origin = origin if axis_name is None else jax.lax.pmax(origin, axis_name)
        origin = jnp.where(jnp.isfinite(origin), origin, 0)
        x = jnp.where(valid, x - origin[None, None], 0)
        sums = valid.sum((0, 1), x.dtype), x.sum((0, 1)), valid.any(range(2, x.ndim)).sum()
        added, total, num_samples = sum_over_devices(sums, axis_name)
        mean = total / jnp.maximum(added, 1)
        squares = (jnp.where(valid, x - mean[None, None], 0) ** 2).sum((0, 1))
        var = sum_over_devices(squares, axis_name) / jnp.maximum(added, 1)
        mean = jnp.where(added > 0, origin + mean, self.mean)

        seen = self.count.approximate(x.dtype)
        kept, new = (n / jnp.maximum(seen + added, 1) for n in (seen, added))
        shift = mean - self.mean
        growth = new * (var - self.var) + (kept * shift) * (new * shift)
        merged = (
            _add(self.mean, new * shift, self.mean_error),
            _add(self.var, growth, self.var_error),
        )
        merged = select(seen > 0, merged, ((mean, 0 * var), (var, 0 * var)))
        # Finite samples can still overflow when squared. That holds back their feature alone.
        old = (self.mean, self.mean_error), (self.var, self.var_error)
        is_good = jnp.isfinite(merged[1][0]) & (added > 0)
        (mean, mean_error), (var, var_error) = select(is_good, merged, old)
        errors = dict(mean_error=mean_error, var_error=var_error)
        return self.replace(mean=mean, var=var, count=self.count.add(num_samples), **errors)

    def standardize(self, x: jax.Array) -> jax.Array:
        """(x − mean) / deviation within ±`LIMIT`, for `x` with any leading axes."""
        x = jnp.asarray(x, self.mean.dtype)
        return divide_by_root(x - jnp.broadcast_to(self.mean, x.shape), self.variance, LIMIT)

    @property
    def variance(self) -> jax.Array:
        return self.var + self.var_epsilon

    @property
    def is_unit_free(self) -> jax.Array:
        """False with an ε, as under `Trainer(unit_free=False)` and in older formats' states."""
        return self.var_epsilon == 0


def divide_by_root(x: jax.Array, square: jax.Array, limit: float | None) -> jax.Array:
    """x / √square within ±`limit`, or the sign of x where `square` is 0.

    What is not finite stays so, to be skipped.
    """
    factor = jax.lax.rsqrt(jnp.where(square > 0, square, 1)).astype(x.dtype)
    factor, is_known = (jnp.broadcast_to(a, x.shape) for a in (factor, square > 0))
    scaled = jnp.where(is_known, x * factor, jnp.sign(x))
    scaled = scaled if limit is None else jnp.clip(scaled, -limit, limit)
    return jnp.where(jnp.isfinite(x), scaled, x)


def _add(total: jax.Array, x: jax.Array, error: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Kahan's sum: late in a run, `x` is too small to move `total` by itself."""
    x = x + error
    after = total + x
    return after, x - (after - total)
