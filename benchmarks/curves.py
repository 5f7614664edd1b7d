"""Learning curves of `rljax train` commands and of peers, each kept as a file once it is whole.

A curve has a row for each iteration: the steps and the seconds so far, the number of episodes that
ended in it, and their mean return. `ready` is the second at which it had compiled. Run as a module,
this makes some.
"""

import concurrent.futures
import json
import os
import queue
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.race import platform

START = time.perf_counter()
EPISODES = 100
Run = dict[str, Any]


def path_of(out: Path, name: str, seed: int) -> Path:
    return out / re.sub(r"[^\w.]+", "-", name)[:200] / f"{seed}.json"


def read(out: Path, name: str, seeds: Sequence[int]) -> list[Run]:
    return [json.loads(path_of(out, name, seed).read_text()) for seed in seeds]


def write(out: Path, name: str, seed: int, rows: Any, **more: float) -> None:
    path = path_of(out, name, seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"curve": np.nan_to_num(rows).tolist(), **more}))


def command(out: Path, arguments: str, seeds: Sequence[int]) -> list[str]:
    """What trains those of the seeds that have no curve yet, in one process; `[]` if all have."""
    missing = [str(seed) for seed in seeds if not path_of(out, arguments, seed).exists()]
    return missing and [sys.executable, "-m", __name__, str(out), arguments, *missing]


def run_all(commands: list[list[str]]) -> None:
    """Runs each command on a core of its own, or on an accelerator one after another."""
    if platform() != "cpu":
        for words in filter(None, commands):
            subprocess.run(words, check=True)
        return
    cores: queue.Queue[int] = queue.Queue()
    for core in os.sched_getaffinity(0):
        cores.put(core)

    def run(words: list[str]) -> None:
        core = cores.get()
        try:
            subprocess.run(["taskset", "-c", str(core), *words], check=True)
        finally:
            cores.put(core)

    with concurrent.futures.ThreadPoolExecutor(cores.qsize()) as pool:
        list(pool.map(run, filter(None, commands)))


def smoothed(run: Run, share: float) -> np.ndarray:
    """At each row, the mean return of the episodes of the last `share` of a whole run."""
    _, _, counts, returns = np.transpose(run["curve"])
    window = np.ones(max(round(share * len(counts)), 1))
    totals, counts = (np.convolve(x, window)[: len(x)] for x in (counts * returns, counts))
    return np.where(counts > 0, totals / np.maximum(counts, 1), np.nan)


def final(run: Run) -> float:
    return smoothed(run, 0.1)[-1]


def reached(run: Run, score: float) -> np.ndarray:
    """The steps and seconds until the mean over a fiftieth of the run is `score`; else infinite."""
    rows = np.flatnonzero(smoothed(run, 0.02) >= score)
    return np.array(run["curve"][rows[0]][:2] if len(rows) else [np.inf, np.inf])


def train(out: Path, arguments: str, seeds: list[int]) -> None:
    """As the command trains, but with no folder. Only the first seed's seconds hold the start."""
    import jax

    import rljax
    from benchmarks import ours
    from rljax._cli import build, flags
    from rljax._runs import objects

    rljax.configure_cpu(1)
    given = flags.parse(["train", *arguments.split()])[1]
    env = ours.make(given["env"], **given.get("env_option", {}))
    settings = build.resolve("train", env, given)
    trainer, (algorithm,) = objects.make_trainer(env, settings), objects.make_algorithms([settings])
    batch, start = objects.batch_size(settings), START
    metric = "info/won" if "SMAX" in arguments else "episode_return"
    for seed in seeds:
        state, rows = trainer.init(jax.random.key(seed), algorithm), []
        jax.block_until_ready(trainer.run(state, 0))
        ready = time.perf_counter() - start
        for part in np.array_split(range(settings["steps"] // batch), 100):
            if not len(part):
                continue
            state, metrics = trainer.run(state, len(part))
            counts, returns = jax.device_get((metrics["num_episodes"], metrics[metric]))
            seconds = np.full(len(part), time.perf_counter() - start)
            rows += zip((part + 1) * batch, seconds, counts, returns, strict=True)
        count = given.get("eval_episodes", EPISODES)
        played = trainer.evaluate(jax.random.key(9), state, count, opponent=settings["opponent"])
        write(out, arguments, seed, rows, ready=ready, greedy=float(played[metric].mean()))
        start = time.perf_counter()


if __name__ == "__main__":
    train(Path(sys.argv[1]), sys.argv[2], [int(seed) for seed in sys.argv[3:]])
