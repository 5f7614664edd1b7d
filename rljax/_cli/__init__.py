"""The `rljax` command: it sets the process up, and turns errors into exit statuses."""

import contextlib
import glob
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

import rljax
from rljax import _interrupt
from rljax._cli import console, evaluate, flags, sweep, train
from rljax._runs import folders, homes
from rljax._runs.schema import Settings

_COMMANDS: dict[str, Callable[[Settings], int | None]] = {
    "train": train.Train.main,
    "sweep": sweep.Grid.main,
    "evaluate": evaluate.evaluate,
    "plot": evaluate.plot,
}
_CACHE_FAULT = r"Error (reading|writing) persistent compilation cache entry for '(.*?)':"


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    with console.safe_streams() as stdout, warnings.catch_warnings():
        warnings.showwarning = lambda message, *args, **kwargs: console.complain(
            f"warning: {message}"
        )
        try:
            _interrupt.release()
            command, given = flags.parse(sys.argv[1:] if argv is None else argv)
            _set_up_devices(command, given)
            with persistent_cache():
                status = _COMMANDS[command](given)
            # The other commands leave their results in files.
            if command == "evaluate" and stdout.error:
                raise OSError(f"the result could not be printed: {stdout.error}")
        except KeyboardInterrupt:
            if argv is None:
                # XLA may still be compiling on another thread, and would crash an orderly exit.
                _interrupt.leave()
            console.complain("interrupted")
            return 128 + signal.SIGINT
        # A simulator or a backend may refuse a request with an error of any type.
        except Exception as error:
            if os.environ.get("RLJAX_TRACEBACK"):
                raise
            console.complain(f"error: {console.describe(error)}")
            return 1
    return status or 0


def _set_up_devices(command: str, given: Settings) -> None:
    """XLA has a thread a CPU device, and a lone run is fastest on one. None is one a core."""
    joins = given.pop("hosts", False) and not jax.distributed.is_initialized()
    count = None if command == "sweep" else given.get("devices", 1)
    if joins or jax.distributed.is_initialized():
        count = None
    elif command == "train" and "resume" in given and "devices" not in given:
        with homes.reading(given["resume"], [folders.CONFIG, folders.HISTORY]) as folder:
            count = folders.read_settings(folder, command)["devices"]
    if count is None and "JAX_NUM_CPU_DEVICES" in os.environ:
        count = int(os.environ["JAX_NUM_CPU_DEVICES"])
    # A program that calls `main` may have started JAX already, and keeps its devices.
    with contextlib.suppress(RuntimeError):
        rljax.configure_cpu(count)
    if joins:
        jax.distributed.initialize()


@contextlib.contextmanager
def persistent_cache() -> Iterator[None]:
    """Keeps compiled programs in the user's cache directory, unless JAX has been given one."""
    if getattr(jax.config, "jax_compilation_cache_dir", None) is not None:
        yield
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rljax")
    show = warnings.showwarning

    # JAX writes entries in place and never replaces one, so a torn entry would stay for ever.
    # It warns, compiles and then writes: removing the entry here lets that write mend it.
    def mend(message: Any, *args: Any, **kwargs: Any) -> None:
        if fault := re.match(_CACHE_FAULT, str(message)):
            with contextlib.suppress(OSError):
                for entry in folder.glob(f"{glob.escape(fault[2])}-*-cache"):
                    entry.unlink()
        else:
            show(message, *args, **kwargs)

    jax.config.update("jax_compilation_cache_dir", str(folder))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    with warnings.catch_warnings():
        warnings.filterwarnings("always", _CACHE_FAULT)
        warnings.showwarning = mend
        try:
            yield
        finally:
            jax.config.update("jax_compilation_cache_dir", None)
