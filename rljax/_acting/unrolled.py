"""A rollout's loop for an accelerator, where a cheap step costs only its number of kernels."""

from collections.abc import Callable
from functools import partial

import jax

from rljax._core.records import PyTree

# A turn of the loop then reads and writes each array once, and not once for each step.
STEPS_IN_A_TURN = 16


def unrolled_scan(step: Callable[..., PyTree], start: PyTree, inputs: PyTree) -> PyTree:
    """`lax.scan`, unrolled everywhere but on a CPU. That multiplies the code of `step`."""
    scan = partial(jax.lax.scan, jax.jit(step))  # Traced once for both forms.
    return jax.lax.platform_dependent(
        start, inputs, cpu=scan, default=partial(scan, unroll=STEPS_IN_A_TURN)
    )
