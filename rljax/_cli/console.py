"""The command's messages and standard streams."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

import jax
from tqdm import tqdm

from rljax._runs.pacing import Failed

# What rljax and the disk raise, with a message that stands alone.
_REFUSALS = (ValueError, ImportError, OSError, FloatingPointError, Failed)


def describe(error: BaseException) -> str:
    if isinstance(error, _REFUSALS) and str(error):
        return str(error)
    return f"{type(error).__name__}: {error} (RLJAX_TRACEBACK=1 shows where)"


def complain(message: str) -> None:
    """As `say`, on every process and without starting JAX."""
    tqdm.write(f"rljax: {message}", file=sys.stderr)


def show(result: object) -> None:
    if jax.process_index() == 0:
        print(result)


class SafeStream:
    """A stream whose reader may go, as in a pipeline. It keeps its first `error`, and goes on."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.error: Exception | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except (OSError, ValueError) as error:
            self.error = self.error or error
            self._drop_buffer()
        return len(text)

    def flush(self) -> None:
        self.write("")

    def isatty(self) -> bool:
        return not self._stream.closed and self._stream.isatty()

    def _drop_buffer(self) -> None:
        """Python flushes once more as it exits, and would change the exit status."""
        with contextlib.suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())


@contextlib.contextmanager
def safe_streams() -> Iterator[SafeStream]:
    """Replaces stdout and stderr, and gives the former."""
    # The next file opened would take a closed stream's number, and a simulator print into it.
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(number, True)
    with open(number, "w") as nowhere:
        out: Any = SafeStream(sys.stdout or nowhere)
        err: Any = SafeStream(sys.stderr or nowhere)
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            yield out
