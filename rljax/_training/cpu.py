"""XLA's CPU runtime and compiler, set up for small networks."""

import os
from collections.abc import Callable
from typing import Any

import jax

from rljax._core.checks import check_int, is_traced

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


def configure_cpu(num_devices: int | None = None) -> None:
    """Host-only, before JAX starts: makes CPU devices with a thread each, by default one a core.

    By default XLA has one CPU device and hands each operation to a pool of threads, which for
    small networks costs more than it gains. Call `configure_cpu()` for a sweep or a mesh, and
    `configure_cpu(1)` for a lone run: XLA's pool never has fewer threads than devices, and an idle
    one is handed work. Accelerators are not affected. A `PJRT_NPROC` (the pool's size) that is
    already in the environment is kept.

    Example:
        >>> import subprocess, sys
        >>> script = "import jax, rljax; rljax.configure_cpu(3); print(len(jax.devices('cpu')))"
        >>> subprocess.check_output([sys.executable, "-c", script], text=True)
        '3\\n'
    """
    if num_devices is None:
        # A job on a shared machine may use fewer cores than the machine has.
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        num_devices = len(cores) if cores else os.cpu_count() or 1
    check_int("num_devices", num_devices)
    try:
        jax.config.update("jax_num_cpu_devices", num_devices)
    except RuntimeError:
        raise RuntimeError(
            "configure_cpu must be called before JAX starts: before the first array is made, and "
            "before importing a package that makes one, such as gymnax or Jumanji"
        ) from None
    os.environ.setdefault("PJRT_NPROC", "1")
    if num_devices == 1:
        # Nothing can overlap, and a host environment would pay for a change of thread each step.
        jax.config.update("jax_cpu_enable_async_dispatch", False)


_constant = jax.jit(lambda: 0)


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit`, with the options above on a CPU."""
    options = COMPILER_OPTIONS | (ONE_THREAD if os.environ.get("PJRT_NPROC") == "1" else {})
    plain, quick = jax.jit(function), jax.jit(function, compiler_options=options)

    def call(*args: Any) -> Any:
        # Only an outermost jit may have options. Inside another, even a constant is traced.
        outermost = not is_traced((args, _constant()))
        return (quick if outermost and jax.default_backend() == "cpu" else plain)(*args)

    return call
