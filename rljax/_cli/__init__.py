"""The `rljax` command."""

import contextlib
import os
import signal
import sys
from collections.abc import Sequence

import rljax
from rljax import _interrupt
from rljax._cli import console, evaluate, flags, pictures, streams, sweep, train
from rljax._cli.cache import persistent_cache
from rljax._storage import folder as files
from rljax._storage.settings import Settings

_COMMANDS = {
    "train": train.train,
    "sweep": sweep.sweep,
    "evaluate": evaluate.evaluate,
    "plot": pictures.plot,
}
# What rljax and the disk raise, with a message that stands alone.
_REFUSALS = (ValueError, ImportError, OSError, FloatingPointError)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    with streams.forgiving() as stdout:
        try:
            _interrupt.release()
            command, given = flags.parse(sys.argv[1:] if argv is None else argv)
            _configure_cpu(command, given)
            with console.short_warnings(), persistent_cache():
                _COMMANDS[command](given)
            # The other commands leave their results in files.
            if command == "evaluate" and stdout.error:
                raise OSError(f"the result could not be printed: {stdout.error}")
        except console.Stopped as stop:
            console.say(str(stop))
            return 128 + stop.signal
        except KeyboardInterrupt:
            if argv is None:
                # XLA may still be compiling on another thread, and would crash an orderly exit.
                _interrupt.leave()
            console.say("interrupted")
            return 128 + signal.SIGINT
        # A simulator or a backend may refuse a request with an error of any type.
        except Exception as error:
            if os.environ.get("RLJAX_TRACEBACK"):
                raise
            unforeseen = f"{type(error).__name__}: {error} (RLJAX_TRACEBACK=1 shows where)"
            console.say(f"error: {error if isinstance(error, _REFUSALS) else unforeseen}")
            return 1
    return 0


def _configure_cpu(command: str, given: Settings) -> None:
    """XLA has a thread a device, and a lone run is fastest on one. None is one a core."""
    count = None if command == "sweep" else given.get("devices", 1)
    if command == "train" and "resume" in given and "devices" not in given:
        count = files.read_run(files.local(given["resume"]))["devices"]
    if count is None and "JAX_NUM_CPU_DEVICES" in os.environ:
        count = int(os.environ["JAX_NUM_CPU_DEVICES"])
    # A program that calls `main` may have started JAX already, and keeps its devices.
    with contextlib.suppress(RuntimeError):
        rljax.configure_cpu(count)
