"""Puts the copies at different points of their episodes, with no help from the task.

Each copy's second episode is cut at a random step within the length of its first. A copy keeps one
number for that: −n on the n-th step of its first episode, then the steps left until the cut, and
then 0 for ever.
"""

from typing import Any

import jax.numpy as jnp

FIRST_STEP = -1


def advance(until_cut: Any, ended: Any, share: Any, xp: Any = jnp) -> tuple[Any, Any]:
    """After a step, `until_cut` and the copies to cut. `share` is uniform in [0, 1); all `[B]`."""
    length = 1 + (share * -until_cut.astype(share.dtype)).astype(until_cut.dtype)
    after = xp.where(ended, xp.where(until_cut < 0, length, 0), until_cut - abs(xp.sign(until_cut)))
    return after, (until_cut == 1) & ~ended
