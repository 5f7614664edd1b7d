"""The distribution of a discrete action, with exact action masks."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from rljax._core import checks
from rljax._core.distributions.base import Distribution, as_parameters

# An action whose logit is this far below the best one is taken to be illegal.
FORBIDDEN = -1e3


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
        (logits,) = as_parameters(logits=logits)
        if logits.shape[-1] == 0:
            raise ValueError(f"logits must hold at least one action, got shape {logits.shape}")
        if action_mask is not None:
            action_mask = checks.as_array("action_mask", action_mask)
            if action_mask.dtype != bool:
                # This catches an additive mask of 0 and −inf. NaN may be padding.
                checks.check_flags(
                    "action_mask", np.nan_to_num(checks.known_values(action_mask), neginf=-np.inf)
                )
            action_mask = jnp.asarray(action_mask, bool)
            checks.check_same_shape(logits=logits, action_mask=action_mask)
        self._set(logits=logits, action_mask=action_mask)

    def mode(self) -> jax.Array:
        """The likeliest legal action; the first, if several tie."""
        return _argmax(self._shifted_logits())

    def log_prob(self, x: Any) -> jax.Array:
        """The log-probability of the actions `x`, which have the batch shape."""
        x, n = jnp.asarray(checks.as_array("x", x)), self.logits.shape[-1]
        checks.check_same_shape(x=x, batch=jax.ShapeDtypeStruct(self._batch_shape, x.dtype))
        index = jnp.clip(x.astype(jnp.int32), 0, n - 1)
        logits = self._shifted_logits()
        # A select, since a gather's gradient is a slow scatter.
        columns = jax.lax.broadcasted_iota(jnp.int32, logits.shape, x.ndim)
        chosen = _reduce(jnp.where(columns == index[..., None], logits, 0))
        chosen = jnp.where(index.astype(x.dtype) == x, chosen, -jnp.inf)
        return chosen - jnp.log(_reduce(jnp.exp(logits)))

    def entropy(self) -> jax.Array:
        """−Σ p log p, with 0 log 0 = 0. Has the batch shape."""
        logits = self._shifted_logits()
        weights = jnp.exp(logits)
        total = _reduce(weights)
        return jnp.log(total) - _reduce(weights * jnp.where(weights > 0, logits, 0)) / total

    def _kl(self, other: Self) -> jax.Array:
        checks.check_same_shape(p_logits=self.logits, q_logits=other.logits)
        log_p, log_q = self._log_probs(), other._log_probs()
        p, ruled_out = jnp.exp(log_p), jnp.isneginf(log_q)
        counts = (p > 0) & ~ruled_out
        terms = p * (jnp.where(counts, log_p, 0) - jnp.where(counts, log_q, 0))
        return _reduce(terms + jnp.where(ruled_out & ~jnp.isneginf(log_p), jnp.inf, 0.0))

    def _barrier(self) -> jax.Array:
        logits = self._shifted_logits()
        # Your own network may also forbid an action by a huge negative logit.
        is_legal = logits > FORBIDDEN
        count = _reduce(is_legal.astype(logits.dtype))
        mean = _reduce(jnp.where(is_legal, logits, 0)) / count
        return jnp.log(_reduce(jnp.exp(logits)) / count) - mean

    def _noise(self, key: jax.Array) -> jax.Array:
        # Drawn flat, since a short last axis keeps the generator from being vectorised.
        noise = jax.random.gumbel(key, (self.logits.size,), self.logits.dtype)
        return noise.reshape(self.logits.shape)

    def _sample(self, noise: jax.Array) -> jax.Array:
        # Finite noise can neither lift an illegal action from −inf nor sink the best one to it.
        scores = self._shifted_logits() + jnp.nan_to_num(noise)
        return _argmax(scores)

    def _shifted_logits(self) -> jax.Array:
        """The logits less their maximum: −inf for illegal actions, and never −inf for all."""
        logits, mask = self.logits, self.action_mask
        uniform: Any = 0.0
        if mask is not None:
            logits = jnp.where(mask, logits, -jnp.inf)
            uniform = jnp.where(mask | ~mask.any(-1, keepdims=True), 0.0, -jnp.inf)
        top = _reduce(jax.lax.stop_gradient(logits), jnp.maximum, jnp.max)[..., None]
        # On large arrays XLA's maximum passes over a NaN, which must still show.
        no_choice = jnp.isneginf(top) & jnp.isneginf(logits)
        # Subtracting a NaN would spread it to the illegal actions, where argmax would find it.
        return jnp.where(no_choice, uniform, logits - jnp.where(jnp.isfinite(top), top, 0))

    def _log_probs(self) -> jax.Array:
        logits = self._shifted_logits()
        return logits - jnp.log(_reduce(jnp.exp(logits)))[..., None]


def _reduce(x: jax.Array, pair: Any = jnp.add, whole: Any = jnp.sum) -> jax.Array:
    """Reduces the last axis. A few columns combine elementwise, which fuses on any platform."""
    return functools.reduce(pair, jnp.unstack(x, axis=-1)) if x.shape[-1] <= 4 else whole(x, -1)


def _argmax(x: jax.Array) -> jax.Array:
    """`jnp.argmax` of the last axis. Comparing a few columns needs no kernel of its own."""
    if x.shape[-1] > 4:
        # Under `vmap`, jax2onnx 0.17 takes an axis of -1 for the batch's.
        return jnp.argmax(x, axis=x.ndim - 1).astype(jnp.int32)
    best, *others = jnp.unstack(x, axis=-1)
    index = jnp.zeros_like(best, jnp.int32)
    for i, column in enumerate(others, 1):
        wins = (column > best) | (jnp.isnan(column) & ~jnp.isnan(best))
        index, best = jnp.where(wins, i, index), jnp.where(wins, column, best)
    return index
