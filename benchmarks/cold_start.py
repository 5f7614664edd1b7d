"""Seconds from typing `rljax train CartPole-v1` to its end, with an empty cache and a full one."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from peers import spread


def train(folder: Path, name: str, seed: int) -> tuple[float, float, float]:
    """The wall seconds, those spent on compiling or reading the cache, and the greedy return."""
    command = [sys.executable, "-m", "rljax", "train", "CartPole-v1", "--seed", str(seed)]
    variables = os.environ | {"XDG_CACHE_HOME": str(folder)}
    variables.pop("JAX_COMPILATION_CACHE_DIR", None)
    start = time.perf_counter()
    subprocess.run(
        [*command, "--out", folder / name], env=variables, check=True, capture_output=True
    )
    seconds = time.perf_counter() - start
    summary = json.loads((folder / name / "summary.json").read_text())
    return seconds, summary["compile_seconds"], summary["eval_return_mean"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    rows: dict[str, list[tuple[float, float, float]]] = {"empty": [], "full": []}
    for repeat in range(parser.parse_args().repeats):
        with tempfile.TemporaryDirectory() as folder:
            for i, (name, results) in enumerate(rows.items()):
                results.append(train(Path(folder), name, 2 * repeat + i))
    print("| cache | seconds in all | of which start-up of the program | greedy return |")
    print("| --- | ---: | ---: | ---: |")
    for name, results in rows.items():
        print(f"| {name} | {' | '.join(spread(x, 1) for x in np.transpose(results))} |")


if __name__ == "__main__":
    main()
