"""Learning scores of `rljax train` over seeds 0, 1, 2, ...

    python benchmarks/learning.py published|defaults|untuned|options

Finished runs under --out are kept, and interrupted ones resume, so the command can be repeated.
It prints a Markdown table and draws the curves into the same folder.
"""

import argparse
import concurrent.futures
import itertools
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

# With the usual entropy coefficient of 0.01, the policy stops exploring at a return near 15.
MINATAR = (
    "--steps 10000000 --anneal-steps 10000000 --network mlp --hidden-sizes 128 64 "
    "--activation relu --shared --num-envs 64 --rollout-length 64 --num-epochs 2 "
    "--num-minibatches 8 --learning-rate 2e-3 --entropy-coef 0.1 --no-normalize-obs"
)
VPG = "CartPole-v1 --algorithm vpg"
MAX_ENTROPY = "--entropy-method max --normalize-advantages none --entropy-coef 0.01"
RECALL = "gymnax:MemoryChain-bsuite --steps 200000"
# Each row is the command's arguments, the number of seeds and the score to compare with.
SUITES: dict[str, list[tuple[str, int, float | None]]] = {
    "published": [
        ("envpool:Hopper-v4 --preset cleanrl", 3, 2383),
        ("envpool:Walker2d-v4 --preset cleanrl", 3, 2288),
        ("envpool:HalfCheetah-v4 --preset cleanrl", 3, 1443),
        ("envpool:InvertedPendulum-v4 --preset cleanrl", 3, 963),
        ("CartPole-v1 --preset cleanrl", 3, 490.04),
        ("gymnasium:CartPole-v1 --preset cleanrl", 3, 490.04),
        ("gymnax:Acrobot-v1 --preset cleanrl", 3, -86.36),
        (f"gymnax:Breakout-MinAtar {MINATAR}", 3, 28),
    ],
    "defaults": [("CartPole-v1", 10, 475), ("Pendulum-v1", 3, -200), ("Hybrid-v0", 3, 35 / 6)],
    "untuned": [
        ("gymnax:Acrobot-v1 --steps 300000", 3, None),
        ("gymnax:Reacher-misc --steps 300000", 3, None),
        ("gymnasium:FrozenLake-v1 --steps 200000", 3, None),
        ("gymnasium:InvertedPendulum-v5 --steps 200000", 3, None),
    ],
    "options": [
        *((f"Pendulum-v1 --continuous {kind}", 3, -200) for kind in ("tanh", "beta")),
        *((f"{VPG} --baseline {kind}", 3, 475) for kind in ("critic", "linear", "None")),
        (f"{VPG} {MAX_ENTROPY}", 3, 475),
        (f"{RECALL} --network gru", 3, 1),
        (f"{RECALL} --network mlp", 3, 0),
        ("gymnax:Catch-bsuite --steps 200000 --network cnn", 3, 1),
    ],
}


def folder_of(out: Path, arguments: str, seed: int) -> Path:
    return out / re.sub(r"[^\w.]+", "-", arguments)[:100] / str(seed)


def train(folder: Path, arguments: str, seed: int) -> None:
    """Runs the command, and adds its wall and processor time to those of earlier tries."""
    clock = folder.with_suffix(".json")
    if (folder / "summary.json").exists() and clock.exists():
        return
    words = [*arguments.split(), "--seed", str(seed), "--out", str(folder)]
    if (folder / "config.json").exists():
        words = ["--resume", str(folder)]
    folder.parent.mkdir(parents=True, exist_ok=True)
    start = time.perf_counter()
    with folder.with_suffix(".log").open("w") as log:
        command = [sys.executable, "-m", "rljax", "train", *words]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log).pid, 0)
    earlier = json.loads(clock.read_text()) if clock.exists() else [0, 0]
    spent = np.add(earlier, [time.perf_counter() - start, usage.ru_utime + usage.ru_stime])
    clock.write_text(json.dumps(spent.tolist()))
    if status:
        raise RuntimeError(f"a run failed; see {log.name}")


def late_return(metrics: np.ndarray) -> float:
    """The mean return of the last 100 training episodes, taken in whole iterations."""
    counts, returns = metrics["num_episodes"][::-1], metrics["episode_return"][::-1]
    rows = (np.cumsum(counts) - counts < 100) & (counts > 0)
    return np.average(returns[rows], weights=counts[rows])


def draw(axes: plt.Axes, runs: list[np.ndarray], title: str, reference: float | None) -> None:
    edges = np.linspace(0, runs[0]["steps"][-1], 41)
    for run in runs:
        ended = run[run["num_episodes"] > 0]
        counts, totals = (
            np.histogram(ended["steps"], edges, weights=ended["num_episodes"] * x)[0]
            for x in (1, ended["episode_return"])
        )
        axes.plot(edges[1:][counts > 0] / 1e6, totals[counts > 0] / counts[counts > 0], lw=1.2)
    if reference is not None:
        axes.axhline(reference, color="black", ls="--", lw=1)
    axes.set(xlabel="million steps", ylabel="training return")
    axes.set_title(title, fontsize=9)


def report(out: Path, suite: str, rows: list[tuple[str, int, float | None]]) -> None:
    print("| `rljax train` | seeds | late training | greedy | worst greedy | beside | wall | CPU |")
    print("| --- |" + " ---: |" * 7)
    height = -(-len(rows) // 4)
    figure, grid = plt.subplots(height, 4, figsize=(12, 2.7 * height), layout="constrained")
    for axes, (arguments, seeds, reference) in zip(grid.flat, rows, strict=False):
        folders = [folder_of(out, arguments, seed) for seed in range(seeds)]
        runs = [np.genfromtxt(f / "metrics.csv", delimiter=",", names=True) for f in folders]
        greedy = [json.loads((f / "summary.json").read_text())["eval_return_mean"] for f in folders]
        wall, cpu = np.median([json.loads(f.with_suffix(".json").read_text()) for f in folders], 0)
        scores = [
            f"{np.mean(x):.4g} ± {np.std(x):.3g}" for x in ([*map(late_return, runs)], greedy)
        ]
        name = arguments.replace(MINATAR, "...")
        print(
            f"| `{name}` | {seeds} | {' | '.join(scores)} | {min(greedy):.4g} | "
            f"{'' if reference is None else f'{reference:.5g}'} | {wall:.0f} s | {cpu:.0f} s |"
        )
        draw(axes, runs, name.split()[0] if suite != "options" else name[:48], reference)
    for axes in grid.flat[len(rows) :]:
        axes.remove()
    figure.savefig(out / f"{suite}.png", dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--only", default="", help="a regular expression that picks rows")
    parser.add_argument("--workers", type=int, default=2, help="runs at a time")
    args = parser.parse_args()
    rows = [row for row in SUITES[args.suite] if re.search(args.only, row[0])]
    jobs = [
        (folder_of(args.out, arguments, seed), arguments, seed)
        for seed, (arguments, seeds, _) in itertools.product(range(10), rows)
        if seed < seeds
    ]
    with concurrent.futures.ThreadPoolExecutor(args.workers) as pool:
        list(pool.map(lambda job: train(*job), jobs))
    report(args.out, args.suite, rows)


if __name__ == "__main__":
    main()
