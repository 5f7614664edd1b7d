"""Lets Ctrl-C end the command quietly while JAX is imported, before any other code of ours runs.

In any other program, importing this does nothing.
"""

import contextlib
import os
import signal
import sys


def leave(*_: object) -> None:
    with contextlib.suppress(OSError):
        os.write(2, b"rljax: interrupted\n")
    os._exit(128 + signal.SIGINT)


def release() -> None:
    """Gives Ctrl-C back to Python."""
    if signal.getsignal(signal.SIGINT) is leave:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _is_command() -> bool:
    # While `python -m NAME` imports a package, only the original arguments hold NAME.
    if sys.argv[:1] == ["-m"]:
        return sys.orig_argv[-len(sys.argv) :][0] in ("rljax", "-mrljax")
    return [os.path.basename(word) for word in sys.argv[:1]] == ["rljax"]


if _is_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, leave)
