"""Exact entropy and KL divergence, averaged over live steps."""

from typing import Any

import jax
import jax.numpy as jnp

from rljax._core import checks
from rljax._core.distributions.base import Distribution, batch_of, harmless, is_distribution
from rljax._core.distributions.categorical import Categorical
from rljax._core.masks import masked_mean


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
    dist = dist if is_distribution(dist) else Categorical(dist)
    if mask is None:
        return dist
    mask = jnp.asarray(checks.as_array("mask", mask), bool)
    checks.check_same_shape(**{f"batch of {name}": batch_of(dist), "mask": mask})
    return harmless(dist, mask)
