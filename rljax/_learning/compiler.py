"""`jax.jit`, with the options that suit small networks on a CPU."""

import os
from collections.abc import Callable
from typing import Any

import jax

from rljax._core.checks import is_traced

COMPILER_OPTIONS = {
    # LLVM's last optimisations only cost time to compile.
    "xla_backend_optimization_level": 1,
    # Fewer operations are then ready at once, so fewer are handed to another device's thread.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # Spares the copies of the optimiser's moments at each step.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    # Processors with AVX-512 would otherwise use half their registers' width.
    "xla_cpu_prefer_vector_width": 512,
}
# XLA would cut large kernels into a part for each device's thread, though all of them are busy.
ONE_THREAD = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}

_constant = jax.jit(lambda: 0)


def is_compiling() -> bool:
    """Whether this is called inside a `jit`, where even a constant is traced."""
    return is_traced(_constant())


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    options = COMPILER_OPTIONS | (ONE_THREAD if os.environ.get("PJRT_NPROC") == "1" else {})
    plain, quick = jax.jit(function), jax.jit(function, compiler_options=options)

    def call(*args: Any) -> Any:
        # Only an outermost jit may have options.
        outermost = not (is_traced(args) or is_compiling())
        return (quick if outermost and jax.default_backend() == "cpu" else plain)(*args)

    return call
