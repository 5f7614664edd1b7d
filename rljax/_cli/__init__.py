"""The `rljax` command."""

import contextlib
import os
import signal
import sys
from collections.abc import Sequence

import rljax
from rljax._cli import console, evaluate, flags, pictures, sweep, train
from rljax._cli.cache import persistent_cache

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
    try:
        command, given = flags.parse(sys.argv[1:] if argv is None else argv)
        # A program that calls `main` may have started JAX already, and keeps its devices.
        with contextlib.suppress(RuntimeError):
            # XLA has a thread a device, and a lone run is fastest on one.
            rljax.configure_cpu(None if command == "sweep" else 1)
        with console.short_warnings(), persistent_cache():
            _COMMANDS[command](given)
    except console.Stopped as stop:
        console.say(str(stop))
        return 128 + stop.signal
    except KeyboardInterrupt:
        console.say("interrupted")
        if argv is None:
            # XLA may still be compiling on another thread, and would crash an orderly exit.
            sys.stdout.flush()
            os._exit(128 + signal.SIGINT)
        return 128 + signal.SIGINT
    # A simulator or a backend may refuse a request with an error of any type.
    except Exception as error:
        if os.environ.get("RLJAX_TRACEBACK"):
            raise
        unforeseen = f"{type(error).__name__}: {error} (RLJAX_TRACEBACK=1 shows where)"
        console.say(f"error: {error if isinstance(error, _REFUSALS) else unforeseen}")
        return 1
    return 0
