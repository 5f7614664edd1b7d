"""The terminal's side of a long job: messages, the progress bar, and signals to stop."""

import contextlib
import signal
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
from tqdm import tqdm

# Long enough to hide the cost of a call, short enough for the bar and for Ctrl-C.
_CHUNK_SECONDS = 0.5
# `Trainer.run` compiles once for all counts up to this.
_MAX_CHUNK = 1024


class Stopped(Exception):
    """A signal ended the job in good order. The message says what was kept."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.signal = signal


def say(message: str) -> None:
    """Writes a line to stderr, above the bar. Results alone go to stdout."""
    tqdm.write(f"rljax: {message}", file=sys.stderr)


def status(message: str) -> tqdm:
    """A context that shows what is going on, in a terminal only, and then clears the line."""
    return tqdm(desc=f"rljax: {message}", bar_format="{desc}", leave=False, disable=None)


@contextlib.contextmanager
def short_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *args, **kwargs: say(f"warning: {message}")
        yield


class Progress:
    """Cuts a job into short chunks under a bar. SIGINT or SIGTERM ends it after the current one."""

    def __init__(self, done: int, budget: int, batch: int) -> None:
        self.done, self.budget, self.batch = done, budget, batch
        self.signal = 0
        self.seconds = 0.0

    def __enter__(self) -> Self:
        self._bar = tqdm(
            initial=self.done,
            total=self.budget - (self.budget - self.done) % self.batch,
            unit="step",
            unit_scale=True,
            dynamic_ncols=True,
            miniters=0,
            # A log file does not need ten lines a second.
            mininterval=0.1 if sys.stderr.isatty() else 30,
        )
        self._handlers = {n: signal.signal(n, self._stop) for n in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._bar.close()

    def chunks(self, singly: bool = False) -> Iterator[int]:
        """Yields numbers of iterations that fit the budget. Call `advance` after each."""
        count = 1
        while not self.signal and (count := min(count, (self.budget - self.done) // self.batch)):
            start = time.perf_counter()
            yield count
            seconds = time.perf_counter() - start
            self.seconds += seconds
            fitting = max(1, min(int(count * _CHUNK_SECONDS / seconds), 8 * count, _MAX_CHUNK))
            # Each new length of metrics compiles a small program, so keep to powers of two.
            count = 1 if singly else 1 << (fitting.bit_length() - 1)

    def advance(self, steps: int, metrics: Mapping[str, Any]) -> None:
        self.done += steps
        returns, episodes = metrics["episode_return"], metrics["num_episodes"]
        if (real := np.isfinite(returns) & (episodes > 0)).any():
            mean = np.average(returns[real], weights=episodes[real])
            self._bar.set_postfix_str(f"return {mean:.4g}", refresh=False)
        self._bar.update(steps)

    def _stop(self, number: int, frame: Any) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
