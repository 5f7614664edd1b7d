"""Action distributions, and their exact mean entropy and KL divergence over live steps."""

import math
from typing import Any, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import digamma, erf, gammaln

from rljax._core.checks import check_same_shape, is_traced
from rljax._core.masks import masked_mean
from rljax._core.records import PyTree, Record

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

# Up to this many actions, comparing with each index beats a gather and its scatter.
_MAX_ACTIONS_TO_SELECT = 16


class Distribution(Record):
    """A pytree whose every leaf starts with the batch shape, so it can be mapped and indexed."""

    def sample(self, key: jax.Array) -> PyTree:
        """Draws one value for each batch element, in the form that `log_prob` takes."""
        return self._sample(self._noise(key))

    def mode(self) -> PyTree:
        """The greedy value, in the form that `log_prob` takes."""
        raise NotImplementedError

    def log_prob(self, x: PyTree) -> jax.Array:
        """The log-probability of `x`, which is shaped like a sample. Has the batch shape."""
        raise NotImplementedError

    def entropy(self) -> jax.Array:
        """The entropy in nats. Has the batch shape."""
        raise NotImplementedError

    def kl(self, other: Self) -> jax.Array:
        """KL(self || other), for a distribution of the same kind and shape. Has the batch shape."""
        if type(other) is not type(self):
            raise TypeError(
                f"kl needs two distributions of one kind, got {type(self).__name__} and "
                f"{type(other).__name__}"
            )
        return self._kl(other)

    def to_action(self, x: PyTree) -> PyTree:
        """Turns a sample or the mode into what the environment takes."""
        return jnp.asarray(x)

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return jax.tree.leaves(self)[0].shape[:-1]

    def _noise(self, key: jax.Array) -> PyTree:
        """Randomness that depends on shapes alone, so a rollout can draw it before its loop."""
        raise NotImplementedError

    def _sample(self, noise: PyTree) -> PyTree:
        raise NotImplementedError

    def _kl(self, other: Self) -> jax.Array:
        raise NotImplementedError


class Categorical(Distribution):
    """One of `n` actions, with probabilities softmax(logits) over the legal ones.

    An action that is masked out, or whose logit is −inf, has probability exactly 0: it is never
    sampled, and its log-probability is −inf, like that of an index outside `0, ..., n - 1`. If
    every legal logit is −inf the row is uniform over the legal actions, and if no action is legal,
    over all of them.

    Args:
        logits: `[..., n]`, not necessarily normalised. A sample is an integer array `[...]`.
        action_mask: `[..., n]`, true for the legal actions.

    Example:
        >>> import rljax
        >>> dist = rljax.Categorical([0.0, 0.0, 9.0], action_mask=[1, 1, 0])
        >>> print(f"{dist.log_prob(0):.4f} {dist.log_prob(2)} {dist.entropy():.4f}")
        -0.6931 -inf 0.6931
    """

    logits: jax.Array
    action_mask: jax.Array | None

    def __init__(self, logits: Any, *, action_mask: Any = None) -> None:
        (logits,) = _parameters(logits=logits)
        if logits.shape[-1] == 0:
            raise ValueError(f"logits must hold at least one action, got shape {logits.shape}")
        if action_mask is not None:
            action_mask = jnp.asarray(action_mask).astype(bool)
            check_same_shape(logits=logits, action_mask=action_mask)
        self._set(logits=logits, action_mask=action_mask)

    def mode(self) -> jax.Array:
        """The likeliest legal action; the first, if several tie."""
        return jnp.argmax(self._shifted_logits(), axis=-1).astype(jnp.int32)

    def log_prob(self, x: Any) -> jax.Array:
        """The log-probability of the actions `x`, which have the batch shape."""
        x, n = jnp.asarray(x), self.logits.shape[-1]
        check_same_shape(x=x, batch=jax.ShapeDtypeStruct(self._batch_shape, x.dtype))
        index = jnp.clip(x.astype(jnp.int32), 0, n - 1)
        logits = self._shifted_logits()
        if n <= _MAX_ACTIONS_TO_SELECT:
            chosen = jnp.where(index[..., None] == np.arange(n, dtype=np.int32), logits, 0).sum(-1)
        else:
            chosen = jnp.take_along_axis(logits, index[..., None], -1, mode="clip")[..., 0]
        return jnp.where(index == x, chosen, -jnp.inf) - jnp.log(jnp.exp(logits).sum(-1))

    def entropy(self) -> jax.Array:
        """−Σ p log p, with 0 log 0 = 0. Has the batch shape."""
        logits = self._shifted_logits()
        weights = jnp.exp(logits)
        total = weights.sum(-1)
        return jnp.log(total) - (weights * jnp.where(weights > 0, logits, 0)).sum(-1) / total

    def _kl(self, other: Self) -> jax.Array:
        check_same_shape(p_logits=self.logits, q_logits=other.logits)
        log_p, log_q = self._log_probs(), other._log_probs()
        p, ruled_out = jnp.exp(log_p), jnp.isneginf(log_q)
        counts = (p > 0) & ~ruled_out
        terms = p * (jnp.where(counts, log_p, 0) - jnp.where(counts, log_q, 0))
        return (terms + jnp.where(ruled_out & ~jnp.isneginf(log_p), jnp.inf, 0)).sum(-1)

    def _noise(self, key: jax.Array) -> jax.Array:
        return jax.random.gumbel(key, self.logits.shape, self.logits.dtype)

    def _sample(self, noise: jax.Array) -> jax.Array:
        # Finite noise can neither lift an illegal action from −inf nor sink the best one to it.
        scores = self._shifted_logits() + jnp.nan_to_num(noise)
        return jnp.argmax(scores, axis=-1).astype(jnp.int32)

    def _shifted_logits(self) -> jax.Array:
        """The logits less their maximum: −inf for illegal actions, and never −inf for all."""
        logits, mask = self.logits, self.action_mask
        uniform: Any = 0.0
        if mask is not None:
            logits = jnp.where(mask, logits, -jnp.inf)
            uniform = jnp.where(mask | ~mask.any(-1, keepdims=True), 0.0, -jnp.inf)
        top = jax.lax.stop_gradient(logits).max(-1, keepdims=True)
        # Subtracting a NaN would spread it to the illegal actions, where argmax would find it.
        return jnp.where(jnp.isneginf(top), uniform, logits - jnp.where(jnp.isfinite(top), top, 0))

    def _log_probs(self) -> jax.Array:
        logits = self._shifted_logits()
        return logits - jnp.log(jnp.exp(logits).sum(-1, keepdims=True))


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
        loc, log_scale = _parameters(loc=loc, log_scale=log_scale)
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
        check_same_shape(p_loc=self.loc, q_loc=other.loc)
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
        >>> print(f"{dist.log_prob([10.0]):.3f}", dist.to_action([10.0]))
        -32.305 [2.]
    """

    loc: jax.Array
    log_scale: jax.Array
    low: jax.Array
    high: jax.Array

    def __init__(self, loc: Any, log_scale: Any, *, low: Any = -1.0, high: Any = 1.0) -> None:
        loc, log_scale = _parameters(loc=loc, log_scale=log_scale)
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
            if not is_traced(value) and (np.asarray(value) <= 0).any():
                raise ValueError(f"{name} must be positive, got {np.nanmin(np.asarray(value))}")
        alpha, beta = _parameters(alpha=alpha, beta=beta)
        self._set(alpha=alpha, beta=beta, **_bounds(low, high, alpha=alpha))

    def mode(self) -> jax.Array:
        """The density's peak: a bound unless both parameters pass 1, and the middle if flat."""
        up, down = jnp.maximum(self.alpha - 1, 0), jnp.maximum(self.beta - 1, 0)
        no_peak = up + down == 0
        edge = jnp.where((self.alpha == 1) & (self.beta == 1), 0.5, self.alpha > self.beta)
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
        check_same_shape(p_alpha=self.alpha, q_alpha=other.alpha)
        kernel = self._mean_log_kernel(self.alpha - other.alpha, self.beta - other.beta)
        kl = other._log_normalizer() - self._log_normalizer() + kernel
        return _if_same_bounds(self, other, kl.sum(-1))

    def _noise(self, key: jax.Array) -> jax.Array:
        # Rejection sampling needs the parameters, so nothing can be drawn ahead.
        return key

    def _sample(self, noise: jax.Array) -> jax.Array:
        return self._stretch(jax.random.beta(noise, self.alpha, self.beta, dtype=self.alpha.dtype))

    def _stretch(self, z: jax.Array) -> jax.Array:
        return jnp.clip(self.low + (self.high - self.low) * z, self.low, self.high)

    def _log_normalizer(self) -> jax.Array:
        return gammaln(self.alpha) + gammaln(self.beta) - gammaln(self.alpha + self.beta)

    def _mean_log_kernel(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """E[a log z + b log(1 − z)]."""
        total = digamma(self.alpha + self.beta)
        return a * (digamma(self.alpha) - total) + b * (digamma(self.beta) - total)


class Joint(Distribution):
    """Independent distributions taken together, for multi-discrete and hybrid actions.

    A sample has the structure of `parts`. `log_prob`, `entropy` and `kl` are sums over the parts.

    Args:
        parts: any pytree of distributions that have one batch shape.

    Example:
        >>> import rljax
        >>> gear, steer = rljax.Categorical([0.0, 0.0]), rljax.Normal([0.0, 0.0], 0.0)
        >>> dist = rljax.Joint({"gear": gear, "steer": steer})
        >>> print(f"{dist.log_prob(dist.mode()):.4f} {dist.entropy():.4f}")
        -2.5310 3.5310
    """

    parts: PyTree

    def __init__(self, parts: PyTree) -> None:
        named = jax.tree.leaves_with_path(parts, is_leaf=_is_distribution)
        if not named or not all(_is_distribution(part) for _, part in named):
            kinds = [type(part).__name__ for _, part in named]
            raise TypeError(f"parts must be a pytree of one or more distributions, got {kinds}")
        check_same_shape(
            **{f"batch of parts{jax.tree_util.keystr(path)}": _batch(part) for path, part in named}
        )
        self._set(parts=parts)

    def mode(self) -> PyTree:
        """Each part's mode."""
        return jax.tree.map(lambda part: part.mode(), self.parts, is_leaf=_is_distribution)

    def log_prob(self, x: PyTree) -> jax.Array:
        """The sum of the parts' log-probabilities of `x`, which has the structure of `parts`."""
        return _total(self._map(lambda part, x: part.log_prob(x), x=x))

    def entropy(self) -> jax.Array:
        """The sum of the parts' entropies."""
        return _total(self._map(lambda part, _: part.entropy(), parts=self.parts))

    def to_action(self, x: PyTree) -> PyTree:
        """Each part's action."""
        return self._map(lambda part, x: part.to_action(x), x=x)

    def _kl(self, other: Self) -> jax.Array:
        return _total(self._map(lambda p, q: p.kl(q), other=other.parts))

    def _noise(self, key: jax.Array) -> PyTree:
        parts, structure = self._split()
        keys = jax.random.split(key, len(parts))
        return structure.unflatten(part._noise(keys[i]) for i, part in enumerate(parts))

    def _sample(self, noise: PyTree) -> PyTree:
        return self._map(lambda part, noise: part._sample(noise), noise=noise)

    def _split(self) -> tuple[list[Distribution], Any]:
        return jax.tree.flatten(self.parts, is_leaf=_is_distribution)

    def _map(self, function: Any, **named: PyTree) -> PyTree:
        """Applies `function(part, piece)` to each part and its piece of the one named tree."""
        ((name, tree),) = named.items()
        parts, structure = self._split()
        try:
            pieces = structure.flatten_up_to(tree)
        except ValueError as error:
            raise ValueError(f"{name} must have the structure of parts, {structure}") from error
        return structure.unflatten(map(function, parts, pieces))


def masked_entropy(dist: Any, mask: Any = None) -> jax.Array:
    """The exact entropy, averaged over live steps: Σ mask · H(dist) / Σ mask.

    Args:
        dist: a distribution of batch shape `[...]`, or logits `[..., n]`.
        mask: `[...]`, true for live steps. An empty mask gives 0.

    Example:
        >>> import rljax
        >>> print(f"{rljax.masked_entropy([[0.0, 0.0], [9.0, 0.0]], [1, 0]):.4f}")
        0.6931
    """
    return masked_mean(_live("dist", dist, mask).entropy(), mask)


def masked_kl(p: Any, q: Any, mask: Any = None) -> jax.Array:
    """The exact KL divergence, averaged over live steps: Σ mask · KL(p || q) / Σ mask.

    It is +inf if `q` rules out an action that `p` allows on a live step.

    Args:
        p, q: distributions of one kind and of batch shape `[...]`, or logits `[..., n]`.
        mask: `[...]`, true for live steps. An empty mask gives 0.

    Example:
        >>> import rljax
        >>> p, q = rljax.Normal([[1.0], [9.0]], 0.0), rljax.Normal([[0.0], [0.0]], 0.0)
        >>> print(rljax.masked_kl(p, q, [1, 0]))
        0.5
    """
    return masked_mean(_live("p", p, mask).kl(_live("q", q, mask)), mask)


def _live(name: str, dist: Any, mask: Any) -> Distribution:
    """`dist` as a distribution, with harmless parameters in its masked rows."""
    dist = dist if _is_distribution(dist) else Categorical(dist)
    if mask is None:
        return dist
    mask = jnp.asarray(mask).astype(bool)
    check_same_shape(**{f"batch of {name}": _batch(dist), "mask": mask})

    def fill(path: Any, leaf: jax.Array) -> jax.Array:
        # One is a valid value of every parameter, once the lower bound is below it.
        return jnp.where(mask[..., None], leaf, path[-1].name != "low")

    return jax.tree.map_with_path(fill, dist)


def _is_distribution(x: Any) -> bool:
    return isinstance(x, Distribution)


def _batch(dist: Distribution) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(dist._batch_shape, jnp.float32)


def _total(tree: PyTree) -> jax.Array:
    return jax.tree.reduce(jnp.add, tree)


def _parameters(**named: Any) -> list[jax.Array]:
    """The arguments as floats of one dtype, at least float32, each in the shape of the first."""
    arrays = {name: jnp.asarray(x) for name, x in named.items()}
    dtype = jnp.promote_types(jnp.result_type(*arrays.values(), float), jnp.float32)
    first, like = next(iter(arrays.items()))
    message = f"{first} needs a last axis for the event, got shape {like.shape}"
    chex.assert_scalar_positive(like.ndim, custom_message=message, include_default_message=False)
    return [_broadcast(name, x.astype(dtype), **{first: like}) for name, x in arrays.items()]


def _broadcast(name: str, x: jax.Array, **named: jax.Array) -> jax.Array:
    """Repeats a scalar or one event over the shape of the one named array; refuses the rest."""
    (like,) = named.values()
    one_event = x.ndim <= like.ndim and x.size == math.prod(x.shape[-1:]) == like.shape[-1]
    if x.shape not in ((), like.shape) and not one_event:
        check_same_shape(**named, **{name: x})
    return jnp.broadcast_to(x, like.shape)


def _bounds(low: Any, high: Any, **named: jax.Array) -> dict[str, jax.Array]:
    """The bounds in the shape and dtype of the one named array."""
    (like,) = named.values()
    bounds = {"low": low, "high": high}
    bounds = {k: _broadcast(k, jnp.asarray(x, like.dtype), **named) for k, x in bounds.items()}
    if not is_traced((low, high)):
        low, high = np.asarray(low, like.dtype), np.asarray(high, like.dtype)
        if not (np.isfinite(low) & np.isfinite(high) & (low < high)).all():
            raise ValueError(f"low and high must be finite with low < high, got {low} and {high}")
    return bounds


def _event(x: Any, **named: jax.Array) -> jax.Array:
    """`x` as floats, which must have the shape of the one named parameter."""
    (like,) = named.values()
    x = jnp.asarray(x)
    check_same_shape(x=x, **named)
    return x.astype(jnp.promote_types(x.dtype, like.dtype))


def _if_same_bounds(p: Any, q: Any, kl: jax.Array) -> jax.Array:
    """Refuses a KL between different bounds, for which the closed form does not hold."""
    differ = ((jnp.abs(p.low - q.low) > 0) | (jnp.abs(p.high - q.high) > 0)).any(-1)
    if is_traced(differ):
        return jnp.where(differ, jnp.nan, kl)
    if differ.any():
        raise ValueError("kl needs two distributions with the same low and high")
    return kl


def _mean_abs(loc: jax.Array, scale: jax.Array) -> jax.Array:
    """E|x| for x ~ N(loc, scale²)."""
    z = loc / scale
    return loc * erf(z / math.sqrt(2)) + scale * math.sqrt(2 / math.pi) * jnp.exp(-0.5 * z**2)


# Lets `jax.export` serialise a function that returns one of these.
for _kind in Categorical, Normal, TanhNormal, Beta, Joint:
    jax.export.register_pytree_node_serialization(
        _kind,
        serialized_name=f"rljax.{_kind.__name__}",
        serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _: (),
    )
