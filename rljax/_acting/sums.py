"""Sums that run forwards through each episode, and on from one rollout to the next."""

import jax
import jax.numpy as jnp

from rljax._core.scan import reverse_scan


def running_sums(
    start: jax.Array, x: jax.Array, ended: jax.Array, decay: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """`y[t] = x[t] + decay[t] * y[t - 1]`, or `x[t]` alone after an end; and the next `start`.

    `x`, `ended` and `decay` are `[T, ...]`, and `start`, `[...]`, stands for `y[-1]`.
    """
    x = jnp.concatenate(
        [x[:1] + (start[None] if decay is None else decay[:1] * start[None]), x[1:]]
    )
    follows_end = jnp.concatenate([jnp.ones_like(ended[:1]), ended[:-1]])
    sums = reverse_scan(x[::-1], 1.0 if decay is None else decay[::-1], follows_end[::-1])[::-1]
    return sums, jnp.where(ended[-1], 0, sums[-1])
