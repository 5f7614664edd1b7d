"""Times `rljax.gae` beside rlax: `python benchmarks/gae.py [--json FILE]`. It needs rlax.

Every contender is jitted and turns the same five arrays into the same advantages, in float32 with
terminals and time limits. The limit is one elementwise pass over those arrays. On a CPU, rljax runs
after `configure_cpu`, and rlax gets the better of that and XLA's default, in a second process.
"""

import argparse
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import rlax

import rljax

GAMMA, LAMBDA = 0.99, 0.95
METHODS = ("auto", "scan", "parallel")
# Each case is a shape and its time axis.
CPU_CASES = [
    ((128, 64), 0),
    ((128, 1024), 0),
    ((2048, 64), 0),
    ((1024, 4096), 0),
    ((2**20, 1), 0),
    ((64, 8192), 1),
    ((1024, 512), 1),
]
# A step of a scan is a kernel launch there, so no sequence is very long.
ACCELERATOR_CASES = [
    ((16, 4096), 0),
    ((128, 4096), 0),
    ((128, 65536), 0),
    ((2048, 64), 0),
    ((1024, 4096), 0),
    ((64, 8192), 1),
    ((1024, 512), 1),
]
SAMPLE_SECONDS = 0.02

# A worker process's compiled calls for the current case.
calls: dict[str, Callable[[], jax.Array]] = {}


def make_data(shape: tuple[int, int], axis: int) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    rewards, values, final_values = rng.standard_normal((3, *shape), np.float32)
    terminated, truncated = rng.random((2, *shape), np.float32) < 0.01
    next_values = np.where(terminated | truncated, final_values, np.roll(values, -1, axis))
    return [rewards, values, next_values, terminated, truncated]


def advantages(name: str, axis: int, *data: jax.Array) -> jax.Array:
    rewards, values, next_values, terminated, truncated = data
    if name == "limit":
        return rewards + jnp.where(terminated | truncated, 0, next_values) - values
    if name == "rlax":
        discounts, lambdas = GAMMA * (1.0 - terminated), LAMBDA * (1.0 - truncated)
        returns = jax.vmap(rlax.lambda_returns, in_axes=1 - axis, out_axes=1 - axis)
        return returns(rewards, discounts, next_values, lambdas) - values
    flags = dict(terminated=terminated, truncated=truncated)
    return rljax.gae(
        rewards, values, next_values, gamma=GAMMA, lambda_=LAMBDA, axis=axis, method=name, **flags
    ).advantages


def start(single_threaded: bool) -> dict[str, str]:
    if single_threaded:
        rljax.configure_cpu()
    jax.config.update("jax_enable_compilation_cache", False)
    # The first compilation of a process loads the compiler, which is no contender's cost.
    jax.jit(jnp.cumsum)(np.ones(2)).block_until_ready()
    device = jax.devices()[0]
    return dict(platform=device.platform, device=device.device_kind, jax=jax.__version__)


def prepare(names: tuple[str, ...], shape: tuple[int, int], axis: int) -> dict[str, float]:
    """Compiles the contenders, checks them against rlax, and returns the seconds to compile."""
    data = jax.device_put(make_data(shape, axis))
    seconds = {}
    for name in names:
        jax.clear_caches()
        began = time.perf_counter()
        compiled = jax.jit(partial(advantages, name, axis)).lower(*data).compile()
        seconds[name] = time.perf_counter() - began
        calls[name] = partial(compiled, *data)
    expected = calls["rlax"]()
    for name in set(names) & set(METHODS):
        np.testing.assert_allclose(calls[name](), expected, atol=1e-3, err_msg=f"{name} {shape}")
    return seconds


def sample(name: str) -> float:
    """Seconds a call, over enough calls to hide the clock and the first one's cold cache."""
    count, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < SAMPLE_SECONDS:
        calls[name]().block_until_ready()
        count += 1
    return elapsed / count


def measure(workers: list[Any], shape: tuple[int, int], axis: int, rounds: int) -> dict[str, Any]:
    ours, *others = workers
    names = (*METHODS, "rlax", "limit")
    compile_seconds = ours.submit(prepare, names, shape, axis).result()
    entrants = [(ours, name) for name in names]
    for worker in others:
        worker.submit(prepare, ("rlax",), shape, axis).result()
        entrants.append((worker, "rlax"))
    # Taken in turn, so that a slow moment of the machine falls on all alike.
    table = [[w.submit(sample, name).result() for w, name in entrants] for _ in range(rounds + 1)]
    results: dict[str, Any] = {}
    for (worker, name), column in zip(entrants, np.transpose(table[1:]), strict=True):
        low, median, high = np.percentile(column, [25, 50, 75])
        if name not in results or median < results[name]["seconds"]:
            results[name] = dict(
                seconds=median,
                quartiles=[low, high],
                compile_seconds=compile_seconds[name],
                threads="configure_cpu" if worker is ours else "default",
            )
    speedup = results["rlax"]["seconds"] / results["auto"]["seconds"]
    return dict(shape=shape, axis=axis, speedup=speedup, **results)


def format_row(case: dict[str, Any]) -> str:
    layout = "batch-major" if case["axis"] else "time-major"
    cells = ["{}×{} ".format(*case["shape"]) + layout]
    for name in (*METHODS, "rlax", "limit"):
        low, high = case[name]["quartiles"]
        cells.append(f"{case[name]['seconds'] * 1e3:.3f} ± {(high - low) / 2 * 1e3:.3f}")
    cells.append(f"{case['speedup']:.2f}×")
    cells.append(f"{case['auto']['seconds'] / case['limit']['seconds']:.1f}×")
    cells.append(" / ".join(f"{case[n]['compile_seconds']:.2f}" for n in (*METHODS, "rlax")))
    return "| " + " | ".join(cells) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.add_argument("--rounds", type=int, default=15, help="samples of each contender")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")
    pool = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    with pool() as ours, pool() as default:
        setup = ours.submit(start, True).result()
        workers, shapes = [ours], ACCELERATOR_CASES
        if setup["platform"] == "cpu":
            default.submit(start, False).result()
            workers, shapes = [ours, default], CPU_CASES
        print(f"{setup['device']}, jax {setup['jax']}. Milliseconds a call:", end=" ")
        print(f"the median of {args.rounds} samples ± half their interquartile range.\n")
        print("| shape | auto | scan | parallel | rlax | limit | rlax / auto |", end=" ")
        print("auto / limit | seconds to compile: auto / scan / parallel / rlax |")
        print("| --- " * 9 + "|")
        cases = []
        for shape, axis in shapes:
            cases.append(measure(workers, shape, axis, args.rounds))
            print(format_row(cases[-1]), flush=True)
    speedups = [case["speedup"] for case in cases]
    mean = statistics.geometric_mean(speedups)
    print(f"\nrlax / auto: geometric mean {mean:.2f}×, lowest {min(speedups):.2f}×")
    if args.json:
        args.json.write_text(json.dumps(dict(**setup, speedup=mean, cases=cases), indent=2) + "\n")


if __name__ == "__main__":
    main()
