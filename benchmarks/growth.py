"""How time, peak memory and compilation grow with the work, for PPO on CartPole.

Each row is a process of its own. Memory is the accelerator's peak, or else the whole process's.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import jax

import rljax

# Environments, rollout length, iterations, and runs of a sweep (None for a lone run).
WORK = [
    (16, 128, 20, None),
    (16, 128, 200, None),
    (16, 128, 2000, None),
    (160, 128, 20, None),
    (1600, 128, 20, None),
    (16, 1280, 20, None),
    (16, 12800, 20, None),
    *((4, 128, 10, runs) for runs in (1, 16, 256, 2048)),
]


def measure(envs: int, length: int, iterations: int, runs: int | None) -> str:
    rljax.configure_cpu(None if runs else 1)
    jax.config.update("jax_enable_compilation_cache", False)
    env = rljax.envs.make("CartPole-v1")
    trainer = rljax.Trainer(env, rljax.mlp(env.action_space), num_envs=envs, rollout_length=length)
    key, ppo, compiling = jax.random.key(0), rljax.PPO(), []

    def listen(event: str, seconds: float, **_: object) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            compiling.append(seconds)

    def timed(iterations: int) -> float:
        start = time.perf_counter()
        jax.block_until_ready(
            rljax.sweep(key, trainer, [ppo], num_seeds=runs, num_iterations=iterations)
            if runs
            else trainer.run(trainer.init(key, ppo), iterations)
        )
        return time.perf_counter() - start

    jax.monitoring.register_event_duration_secs_listener(listen)
    # Runs of up to 1,024 iterations share a program, so only a longer one must be run to compile.
    timed(0 if iterations <= 1024 else 1025)
    compile_seconds, samples = sum(compiling), []
    while sum(samples) < 3:
        samples.append(timed(iterations))
    seconds, steps = statistics.median(samples), envs * length * iterations * (runs or 1)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    resident *= 1 if sys.platform == "darwin" else 1024
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", resident)
    return (
        f"| {runs or 'lone'} | {envs} × {length} | {iterations} | {seconds:.2f} | "
        f"{steps / seconds / 1e3:,.0f} | {peak / 2**20:,.0f} | {compile_seconds:.1f} |"
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| runs | envs × steps | iterations | seconds | thousand steps a second |", end="")
    print(" peak MiB | XLA compile seconds |\n|" + " ---: |" * 7)
    for work in WORK:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(measure, *work).result(), flush=True)


if __name__ == "__main__":
    main()
