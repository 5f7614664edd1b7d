"""JAX's persistent compilation cache, so that a second run starts at once."""

import contextlib
import glob
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

_FAULT = r"Error (reading|writing) persistent compilation cache entry for '(.*?)':"


@contextlib.contextmanager
def persistent_cache() -> Iterator[None]:
    """Caches in the user's cache directory, unless JAX has been given one."""
    if getattr(jax.config, "jax_compilation_cache_dir", None) is not None:
        yield
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rljax")
    show = warnings.showwarning

    # JAX writes entries in place and never replaces one, so a torn entry would stay for ever.
    # It warns, compiles and then writes: removing the entry here lets that write mend it.
    def mend(message: Any, *args: Any, **kwargs: Any) -> None:
        if fault := re.match(_FAULT, str(message)):
            with contextlib.suppress(OSError):
                for entry in folder.glob(f"{glob.escape(fault[2])}-*-cache"):
                    entry.unlink()
        else:
            show(message, *args, **kwargs)

    jax.config.update("jax_compilation_cache_dir", str(folder))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    with warnings.catch_warnings():
        warnings.filterwarnings("always", _FAULT)
        warnings.showwarning = mend
        try:
            yield
        finally:
            jax.config.update("jax_compilation_cache_dir", None)
