"""How the processes of `jax.distributed` agree. Each must make the same calls, in one order."""

import json
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

# The most that passes through a device at once, on its way from one host to another.
BLOCK_BYTES = 2**24


def together(work: Callable[[], Any]) -> list[Any]:
    """Every process's result of `work`, through JSON. If one fails, all raise."""
    if jax.process_count() == 1:
        return [work()]
    try:
        result = work()
    except BaseException as error:
        # Or the other processes would wait for ever.
        _exchange({"error": str(error) or repr(error), "of_disk": isinstance(error, OSError)})
        raise
    reports = _exchange({"result": result})
    for index, report in enumerate(reports):
        if "error" in report:
            kind = OSError if report["of_disk"] else ValueError
            raise kind(f"process {index} failed: {report['error']}")
    return [report["result"] for report in reports]


def lead(work: Callable[[], Any]) -> Any:
    """Process 0 alone does `work`, and all get its result or its error."""
    return together(work if jax.process_index() == 0 else lambda: None)[0]


def broadcast(data: np.ndarray, is_sender: bool) -> None:
    """Fills `data` with the sender's bytes."""
    for start in range(0, len(data), BLOCK_BYTES):
        block = data[start : start + BLOCK_BYTES]
        received = multihost_utils.broadcast_one_to_all(_padded(block, len(block)), is_sender)
        if not is_sender:
            block[:] = received[: len(block)]


def _exchange(message: Any) -> list[Any]:
    data = np.frombuffer(json.dumps(message).encode(), np.uint8)
    sizes = multihost_utils.process_allgather(np.int32(len(data)))
    rows = multihost_utils.process_allgather(_padded(data, sizes.max()))
    return [json.loads(row[:size].tobytes()) for row, size in zip(rows, sizes, strict=True)]


def _padded(data: np.ndarray, size: int) -> np.ndarray:
    """To a power of two, of at least `size`, since each new length compiles."""
    return np.pad(data, (0, 2 ** math.ceil(math.log2(max(size, 4096))) - len(data)))
