"""Standard streams whose reader may be gone, as after Ctrl-C in a pipeline. That loses no work."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO


class Forgiving:
    """A stream that keeps its first `error` and drops all that follows."""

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
def forgiving() -> Iterator[Forgiving]:
    """Replaces stdout and stderr, and gives the former."""
    # The next file opened would take a closed stream's number, and a simulator print into it.
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(number, True)
    with open(number, "w") as nowhere:
        out: Any = Forgiving(sys.stdout or nowhere)
        err: Any = Forgiving(sys.stderr or nowhere)
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            yield out
