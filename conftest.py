"""Set-up shared by the tests and the docstring examples."""

import os
from pathlib import Path

import jax
from hypothesis import settings

import rljax

# Tests mostly wait for the compiler, and these flags cut that to a third. XLA_FLAGS="" undoes them.
QUICK_COMPILER = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    *["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11)),
]
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_COMPILER))
rljax.configure_cpu(4)

# Every worker, every process that a test starts and every later run shares what was compiled.
CACHE = {
    "jax_compilation_cache_dir": str(Path(__file__).parent / ".pytest_cache" / "d" / "compiled"),
    "jax_persistent_cache_min_compile_time_secs": 0.05,
}
for name, value in CACHE.items():
    os.environ[name.upper()] = str(value)
    jax.config.update(name, value)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
