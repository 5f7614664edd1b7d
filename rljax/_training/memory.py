"""Refuses work that cannot fit in memory before any of it is allocated."""

import math
import os
from functools import partial

import jax
from jax.extend.core import Var

from rljax._algorithms.algorithm import Algorithm
from rljax._core.records import PyTree
from rljax._networks.contract import AnyNetwork, apply_one, first_carry
from rljax.envs._protocol import TimeStep

# One iteration's metrics.
METRICS_BYTES = 64


def size_in_bytes(tree: PyTree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def estimate(
    network: AnyNetwork, env_state: PyTree, step: TimeStep, num_envs: int, length: int
) -> tuple[int, int]:
    """Low estimates of the bytes in a run's state, and of those that an iteration works in."""
    params = jax.eval_shape(network.init, jax.eval_shape(jax.random.key, 0), step.obs)
    forward = jax.make_jaxpr(partial(apply_one, network))(params, step.obs, first_carry(network))
    # What depends on the observation is held for every step. The widest such array is sure to be.
    batched, widest = set(forward.jaxpr.invars[len(jax.tree.leaves(params)) :]), 0
    for eqn in forward.eqns:
        if any(isinstance(v, Var) and v in batched for v in eqn.invars):
            batched.update(eqn.outvars)
            widest = max(widest, size_in_bytes([v.aval for v in eqn.outvars]))
    state = 3 * size_in_bytes(params) + num_envs * size_in_bytes((env_state, step.obs))
    # Two observations, the other per-step fields, and a layer's input and output.
    return state, num_envs * length * (2 * size_in_bytes(step.obs) + 48 + 2 * widest)


def plan_bytes(algorithm: Algorithm, batch_size: int) -> int:
    """The bytes of one update's indices and metrics, which are laid out for all its epochs."""
    indices = 4 * batch_size if algorithm.num_minibatches > 1 else 0
    return algorithm.num_epochs * (indices + algorithm.num_minibatches * METRICS_BYTES // 2)


def check_memory(needed: float, num_devices: int, request: str, remedy: str) -> None:
    """Refuses `needed` bytes in all, spread over `num_devices` of this process's devices."""
    stats = jax.local_devices()[0].memory_stats() or {}
    if "bytes_limit" in stats:
        available = stats["bytes_limit"] * num_devices
    elif hasattr(os, "sysconf"):
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        return
    if needed > available:
        raise ValueError(
            f"{request} would need at least {needed / 2**30:,.1f} GiB of memory, and there are "
            f"{available / 2**30:,.1f} GiB; {remedy}"
        )
