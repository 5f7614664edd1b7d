"""Running means and variances, which hold in any units and over any number of samples."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from rljax._core.records import Record
from rljax._core.trees import AxisName, is_float, select, split_axis, sum_over_devices

# A standardised feature stays within plus and minus this.
LIMIT = 10.0
# A sample may be a spike if it is this many times further out than is usual.
REACH = 100.0
# It is one, unless more than this many samples and this share of its batch are as far out.
FEW, FEW_SHARE = 4, 0.01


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
    """Statistics of the finite samples seen, but for spikes, for each feature on its own.

    Attributes:
        mean: Shaped like one sample.
        var: The population variance, likewise.
        count: The number of samples.
        mean_error, var_error: What rounding has kept out of the two, to be added later.
        var_epsilon: Added to the variance before its root. Only with 0 do units not matter.
        reach: The furthest from the middle that a sample is known to be real; 0 before any is.
    """

    mean: jax.Array
    var: jax.Array
    count: Any
    mean_error: jax.Array
    var_error: jax.Array
    var_epsilon: jax.Array
    reach: jax.Array

    @classmethod
    def like(cls, sample: jax.Array, epsilon: float = 0.0) -> Self:
        zeros = jnp.zeros(sample.shape, jnp.promote_types(sample.dtype, jnp.float32))
        rest = dict(mean_error=zeros, var_error=zeros, var_epsilon=jnp.array(epsilon, zeros.dtype))
        return cls(mean=zeros, var=zeros + 1, count=Counter.zero(), reach=zeros, **rest)

    def seeded(self, x: jax.Array, mask: jax.Array | None) -> Self:
        """With the mean and variance of `x`, `[T, B, ...]`, until the first `update`."""
        stats = self.update(x, mask, None)
        return stats.replace(count=self.count, reach=stats.usual_reach)

    def update(self, x: jax.Array, mask: jax.Array | None, axis_name: AxisName) -> Self:
        """Merges in `x`, `[T, B, ...]`, where `mask`, `[T, B]`, is true."""
        live = jnp.ones(x.shape[:2], bool) if mask is None else mask
        stats, valid = self, jnp.isfinite(x) & jnp.expand_dims(live, range(2, x.ndim))
        # A byte is too narrow to hold a spike.
        if x.dtype.itemsize > 1:
            stats, valid = self.screen(self._centered(x), self.mean, valid, axis_name)
        return stats.merge(x, valid, axis_name)

    def screen(
        self, offsets: jax.Array, middle: Any, valid: jax.Array, axis_name: AxisName
    ) -> tuple[Self, jax.Array]:
        """Takes the spikes out of `valid`, given each sample's offset from `middle`.

        If more than a few samples are out of reach, the scale has changed, and the reach follows
        their geometric mean, which a spike among them hardly moves. A feature that first moves
        has no scale but its own value, if that is not 0.
        """
        known = abs(offsets), middle, jnp.maximum(self.reach, self.usual_reach)
        distance, middle, reach = jax.lax.stop_gradient(known)
        # A copy's steps are judged a few at a time, by the furthest, which is far less work.
        length, width = valid.shape[:2]
        size = length * width * (1 if axis_name is None else jax.lax.axis_size(axis_name))
        span = max(n for n in range(1, 9) if length % n == 0 and n <= max(size // 128, 1))
        peaks = jnp.where(valid, distance, -1)
        peaks = split_axis(peaks, (length // span, span)).max(1)
        count = sum_over_devices((peaks >= 0).sum((0, 1), peaks.dtype), axis_name)
        few = jnp.minimum(FEW + FEW_SHARE * span * count, count / 2)
        # Twice, for a feature that has two scales at once, as noise and contacts are.
        for _ in range(2):
            is_far = peaks > reach[None, None]
            logs = jnp.log(jnp.where(is_far, peaks, 1))
            sums = is_far.sum((0, 1), peaks.dtype), logs.sum((0, 1))
            num_far, total = sum_over_devices(sums, axis_name)
            typical = jnp.exp(total / jnp.maximum(num_far, 1))
            is_first = (reach == 0) & ((middle == 0) | (typical < REACH * abs(middle)))
            wider = jnp.minimum(REACH * typical, jnp.finfo(reach.dtype).max)
            reach = jnp.where(num_far > jnp.where(is_first, 0, few), wider, reach)
        is_usual = (distance <= reach[None, None]) | ~self.is_unit_free
        return self.replace(reach=reach), valid & is_usual

    def merge(self, x: jax.Array, valid: jax.Array, axis_name: AxisName) -> Self:
        """Merges in all of `x` that is `valid`, by the formula of Chan et al. (1979)."""
        dtype = self.mean.dtype
        # Measured from one of the samples, a constant feature has exactly its own value as mean.
        first = jax.lax.stop_gradient(x[0]).astype(dtype)
        origin = first.max(0, where=valid[0], initial=-jnp.inf)
        origin = origin if axis_name is None else jax.lax.pmax(origin, axis_name)
        origin = jnp.where(jnp.isfinite(origin), origin, self.mean)
        x = jnp.where(valid, _minus(x, origin), 0)
        added, total = sum_over_devices((valid.sum((0, 1), dtype), x.sum((0, 1))), axis_name)
        mean = total / jnp.maximum(added, 1)
        squares = (jnp.where(valid, x - mean[None, None], 0) ** 2).sum((0, 1))
        var = sum_over_devices(squares, axis_name) / jnp.maximum(added, 1)

        seen = self.count.approximate(x.dtype)
        kept, new = (n / jnp.maximum(seen + added, 1) for n in (seen, added))
        shift = jnp.where(added > 0, (origin - self.mean) + (mean - self.mean_error), 0)
        growth = new * (var - self.var) + (kept * shift) * (new * shift)
        merged = (
            _add(self.mean, new * shift, self.mean_error),
            _add(self.var, growth, self.var_error),
        )
        merged = select(seen > 0, merged, (_add(origin, mean, 0 * var), (var, 0 * var)))
        # Finite samples can still overflow when squared. That holds back their feature alone.
        old = (self.mean, self.mean_error), (self.var, self.var_error)
        is_good = jnp.isfinite(merged[1][0]) & (added > 0)
        (mean, mean_error), (var, var_error) = select(is_good, merged, old)
        errors = dict(mean_error=mean_error, var_error=var_error)
        return self.replace(
            mean=mean, var=var, count=self.count.add(added.max(initial=0)), **errors
        )

    def standardize(self, x: jax.Array) -> jax.Array:
        """(x − mean) / deviation within ±`LIMIT`, for `x` with any leading axes."""
        x = jnp.asarray(x)
        offsets = self._centered(x)
        if is_float(x):
            # To a feature that is constant but for rounding, a difference of rounding is no signal.
            eps = max(float(jnp.finfo(x.dtype).eps), 4 * float(jnp.finfo(self.mean.dtype).eps))
            noise = eps * abs(self.mean)
            noise = jnp.where(self.is_unit_free & (jnp.sqrt(self.var) <= noise), noise, 0)
            offsets = jnp.where(abs(offsets) < jnp.broadcast_to(noise, x.shape), 0, offsets)
        return divide_by_root(offsets, self.variance, LIMIT)

    def _centered(self, x: jax.Array) -> jax.Array:
        offsets = _minus(x, self.mean)
        return offsets - jnp.broadcast_to(self.mean_error, x.shape) if _is_wide(x) else offsets

    @property
    def usual_reach(self) -> jax.Array:
        """What the deviation alone allows."""
        is_known = self.count.approximate(self.var.dtype) > 0
        return REACH * jnp.sqrt(jnp.where(is_known, jax.lax.stop_gradient(self.var), 0))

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


def _is_wide(x: jax.Array) -> bool:
    """Whether `x` holds integers with more digits than a float has."""
    return bool(jnp.issubdtype(x.dtype, jnp.integer)) and x.dtype.itemsize >= 4


def _minus(x: jax.Array, origin: jax.Array) -> jax.Array:
    """x − origin, in which a large integer keeps its last digits."""
    rounded = x.astype(origin.dtype)
    offsets = rounded - jnp.broadcast_to(origin, x.shape)
    if not _is_wide(x):
        return offsets
    rest = (x - rounded.astype(x.dtype)).astype(f"int{8 * x.dtype.itemsize}")
    return offsets + rest.astype(origin.dtype)


def _add(total: jax.Array, x: jax.Array, error: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Kahan's sum: late in a run, `x` is too small to move `total` by itself."""
    x = x + error
    after = total + x
    return after, x - (after - total)
