"""A long job's messages, its chunks under a progress bar, and the signals that stop it."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from rljax._core.processes import together
from rljax._core.progress import progress_bar

# Long enough to hide the cost of a call, short enough for the bar and for Ctrl-C.
_CHUNK_SECONDS = 0.5
# `Trainer.run` compiles once for all counts up to this.
_MAX_CHUNK = 1024


class Failed(RuntimeError):
    """An error ended a job, which is saved. The message says how to go on."""


def say(message: str) -> None:
    """Process 0 writes a line to stderr, above the bar. Results alone go to stdout."""
    if jax.process_index() == 0:
        tqdm.write(f"rljax: {message}", file=sys.stderr)


def status(message: str) -> tqdm:
    """A context that shows what is going on, in a terminal only, and then clears the line."""
    disable = jax.process_index() != 0 or None
    return tqdm(desc=f"rljax: {message}", bar_format="{desc}", leave=False, disable=disable)


class Stop:
    """Ctrl-C, SIGTERM or a closed terminal, as a request to stop that all processes hear of.

    Attributes:
        signal: The number of the signal that they have agreed on, or 0.
        is_forced: Whether a second Ctrl-C has asked to stop without saving.
    """

    def __init__(self) -> None:
        self.signal, self._received, self.is_forced = 0, 0, False

    def agree(self) -> int:
        self.signal = max(together(lambda: self._received))
        return self.signal

    @contextlib.contextmanager
    def listening(self, waits: bool = True) -> Iterator[None]:
        """Unless it `waits` for `agree`, a signal raises its `interruption` at once."""

        def handle(number: int, frame: Any) -> None:
            self.is_forced = self._received == number == signal.SIGINT
            if self.is_forced or not waits:
                raise interruption(number)
            self._received = number

        numbers = [signal.SIGINT, signal.SIGTERM]
        # A closed terminal ends the job too, unless `nohup` has said otherwise.
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)
        with contextlib.ExitStack() as stack:
            for number in numbers if threading.current_thread() is threading.main_thread() else ():
                before = signal.signal(number, handle)
                stack.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
            yield


def interruption(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


class Pacer:
    """Cuts a job into short chunks under a bar, each of `shortest` iterations or more."""

    def __init__(self, done: int, budget: int, batch: int, shortest: int) -> None:
        self.done, self.budget, self.batch = done, budget, batch
        self.seconds = 0.0
        self._fitting = self._shortest = shortest
        self._last_return = ""
        self._bar = progress_bar(initial=done, total=budget - (budget - done) % batch, unit="step")

    def close(self) -> None:
        self._bar.close()

    def next_chunk(self, limit: float) -> int:
        """The iterations to take before `advance`, at most `limit`; 0 at the end."""
        room = (self.budget - self.done) // self.batch
        count = min(together(lambda: int(min(max(self._fitting, self._shortest), room, limit))))
        self._start = time.perf_counter()
        # Each new length of metrics compiles a small program, so keep to powers of two.
        return 1 << (count.bit_length() - 1) if count > 0 else 0

    def advance(self, done: int, metrics: Mapping[str, Any]) -> None:
        seconds, count = time.perf_counter() - self._start, metrics["num_episodes"].shape[-1]
        self._fitting = min(int(count * _CHUNK_SECONDS / seconds), 8 * count, _MAX_CHUNK)
        self.seconds += seconds
        returns, episodes = metrics["episode_return"], metrics["num_episodes"]
        if (real := np.isfinite(returns) & (episodes > 0)).any():
            mean = np.average(returns[real], weights=episodes[real])
            self._bar.set_postfix_str(f"return {mean:.4g}", refresh=False)
            self._last_return = f"return {mean:.4g} at step {done:,}, no episode since"
        else:
            self._bar.set_postfix_str(self._last_return, refresh=False)
        self._bar.update(done - self.done)
        self.done = done
