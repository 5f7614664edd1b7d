"""The one way to time: each contender in a process of its own, and only one at work at a time.

Thread settings last for a process, and some peers cannot share rljax's packages.
"""

import contextlib
import functools
import importlib.metadata
import json
import os
import pkgutil
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

CLONE = Path(__file__).parent.parent
# A call that is shorter is repeated, to hide the clock and a cold cache.
SAMPLE_SECONDS = 0.05


class Contender(NamedTuple):
    """`builder` is `"module:function"`. Given `options`, it returns `work(seed)`, which blocks."""

    builder: str
    options: dict[str, Any]
    variables: dict[str, str] = {}  # noqa: RUF012
    python: str = sys.executable


class Timing(NamedTuple):
    """The seconds of each turn, and how many more the first call took, which compiled."""

    seconds: np.ndarray
    first: float


def race(contenders: dict[str, Contender], turns: int) -> dict[str, Timing]:
    """They take turns, so that a slow moment of the machine falls on all alike."""
    if platform() == "tpu" and len(contenders) > 1:
        # Only one process can hold a TPU.
        return {name: race({name: x}, turns)[name] for name, x in contenders.items()}

    def ask(worker: subprocess.Popen, seed: int) -> float:
        print(seed, file=worker.stdin, flush=True)
        if not (reply := worker.stdout.readline()):
            raise SystemExit(f"{worker.args[-2]} failed")
        return float(reply)

    with contextlib.ExitStack() as stack:
        workers, firsts = [], []
        for builder, options, variables, python in contenders.values():
            worker = subprocess.Popen(
                [python, "-P", __file__, builder, json.dumps(options)],
                env=os.environ | _VARIABLES | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            workers.append(stack.enter_context(worker))
            firsts.append(ask(worker, 0))
        table = np.array([[ask(worker, 1 + turn) for worker in workers] for turn in range(turns)])
    return {
        name: Timing(seconds, max(first - np.median(seconds), 0))
        for name, seconds, first in zip(contenders, table.T, firsts, strict=True)
    }


_VARIABLES = {
    "PYTHONPATH": str(CLONE),
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


@functools.cache
def platform() -> str:
    """Asked of another process, so that this one holds no accelerator."""
    probe = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    return subprocess.check_output(probe, text=True).strip()


def environment(peer: str) -> str:
    """The Python of `.venv-rejax` or `.venv-sb3` in the clone, built when it is first needed."""
    same_jax = sorted(
        f"{package.name}=={package.version}"
        for package in importlib.metadata.distributions()
        if re.fullmatch(r"jax|jaxlib|optax|libtpu|jax[-_]cuda.*|nvidia[-_].*", package.name)
    )
    requirements = {
        "rejax": ["rejax==0.1.3", "gymnax==0.0.9", *same_jax],
        "sb3": ["stable-baselines3==2.9.2", "gymnasium[mujoco]", "envpool"],
    }[peer]
    folder = CLONE / f".venv-{peer}"
    python, stamp = str(folder / "bin" / "python"), folder / "requirements.txt"
    if not stamp.exists() or stamp.read_text().split() != requirements:
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        stamp.write_text("\n".join(requirements))
    return python


def spread(values: np.ndarray, digits: int = 0) -> str:
    """The median, with the least and the greatest value."""
    low, middle, high = (f"{x:,.{digits}f}" for x in np.percentile(values, [0, 50, 100]))
    return f"{middle} ({low}–{high})"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*titles: str) -> None:
    print()
    row(*titles)
    row(*["---"] * len(titles))


def serve(builder: str, options: str) -> None:
    """Answers each seed that it reads with the seconds of one call."""
    # By descriptor, since JaxMARL prints and puts `sys.stdout` back.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # These benchmarks, also where the variables give another clone's rljax.
    sys.path.insert(0, str(CLONE))
    importlib.import_module("benchmarks")
    sys.path.pop(0)
    work = pkgutil.resolve_name(f"benchmarks.{builder}")(**json.loads(options))
    for line in sys.stdin:
        count, start = 0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < SAMPLE_SECONDS:
            work(int(line))
            count += 1
        print(seconds / count, file=replies, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
