"""PPO on CartPole beside Rejax 0.1.3, which gets an environment of its own with the same JAX.

Both sides train separate 64-64 tanh networks for 4 epochs of 4 minibatches, with Adam and with
clipped gradients and values. A timing includes initialisation, and compilation is timed apart.
"""

import argparse
import importlib.metadata
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from peers import environment, race, spread

# Environments, rollout length, runs, iterations and devices.
ON_CPU = {
    "4 envs × 128 steps": (4, 128, 1, 400, 1),
    "256 envs × 32 steps": (256, 32, 1, 40, 2),
    "16 runs of 4 × 128": (4, 128, 16, 50, 2),
}
ON_ACCELERATOR = {
    "4,096 envs × 32 steps": (4096, 32, 1, 200, 1),
    "2,048 runs of 4 × 128": (4, 128, 2048, 100, 1),
}


def contenders(work: tuple[int, ...], rejax_python: str, on_cpu: bool) -> dict[str, tuple]:
    sizes = dict(zip(("envs", "length", "runs", "iterations"), work, strict=False))
    devices = work[-1]

    def entry(side: str, devices: int, **variables: str) -> tuple:
        python = rejax_python if side == "rejax" else sys.executable
        return python, variables, sizes | {"side": side, "devices": devices}

    field = {"rljax": entry("rljax", devices), "Rejax, default threads": entry("rejax", 1)}
    if on_cpu:
        field["Rejax, one thread"] = entry("rejax", 1, PJRT_NPROC="1")
    if devices > 1:
        field["rljax, one device"] = entry("rljax", 1)
        if sizes["runs"] > 1:
            field["Rejax, sharded by hand"] = entry("rejax", devices, PJRT_NPROC="1")
    return field | {"forward and backward alone": entry("limit", devices)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--compiles", type=int, default=3, help="for rljax and default Rejax")
    parser.add_argument("--only", default="", help="a regular expression that picks workloads")
    parser.add_argument("--json", type=Path, help="also write the ratios to this file")
    args = parser.parse_args()
    # Asked of another process, so that this one holds no accelerator.
    probe = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    on_cpu = subprocess.check_output(probe, text=True).strip() == "cpu"
    same_jax = sorted(
        f"{package.name}=={package.version}"
        for package in importlib.metadata.distributions()
        if re.fullmatch(r"jax|jaxlib|optax|libtpu|jax[-_]cuda.*|nvidia[-_].*", package.name)
    )
    rejax_python = environment("rejax", "rejax==0.1.3", "gymnax==0.0.9", *same_jax)

    print("| work | contender | thousand steps a second | × Rejax | seconds to compile |")
    print("| --- | --- | ---: | ---: | ---: |")
    ratios = {}
    for title, work in (ON_CPU if on_cpu else ON_ACCELERATOR).items():
        if not re.search(args.only, title):
            continue
        field = contenders(work, rejax_python, on_cpu)
        results = race("ppo_worker.py", field, args.repeats)
        compiles = {name: [seconds] for name, (seconds, _) in results.items()}
        for _ in range(args.compiles - 1):
            rivals = dict(list(field.items())[:2])
            for name, (seconds, _) in race("ppo_worker.py", rivals, 0).items():
                compiles[name].append(seconds)
        speeds = {name: np.prod(work[:4]) / seconds for name, (_, seconds) in results.items()}
        peer = max(np.median(x) for name, x in speeds.items() if "thread" in name)
        ratios[title] = {name: np.median(x) / peer for name, x in speeds.items()}
        for name, seconds in compiles.items():
            compiling = spread(np.array(seconds), 1) if seconds[1:] else f"{seconds[0]:.1f}"
            print(
                f"| {title * (name == 'rljax')} | {name} | {spread(speeds[name] / 1e3)} | "
                f"{ratios[title][name]:.2f} | {compiling} |",
                flush=True,
            )
    if args.json:
        args.json.write_text(json.dumps(ratios, indent=2))


if __name__ == "__main__":
    main()
