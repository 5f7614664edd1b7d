"""XLA's CPU runtime, set up for small networks."""

import os

import jax

from rljax._core.checks import check_int


def configure_cpu(num_devices: int | None = None) -> None:
    """Host-only, before JAX starts: makes single-threaded CPU devices, by default one a core.

    By default XLA has one CPU device and hands each operation to a pool of threads, which for
    small networks costs more than it gains. After this call a lone run stays on one core, and a
    sweep or a mesh uses them all. Accelerators are not affected. A `PJRT_NPROC` (XLA's pool size)
    that is already in the environment is kept.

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
