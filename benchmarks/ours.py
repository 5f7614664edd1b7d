"""rljax's side of each race."""

import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import rljax
from benchmarks import workloads
from benchmarks.workloads import Work

Timed = Callable[[int], object]


class Frames(rljax.envs.Wrapper):
    """CartPole, with its four numbers as the brightness of four 84 × 84 frames."""

    def reset(self, key: jax.Array) -> Any:
        state, obs = self.env.reset(key)
        return state, self.draw(obs)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Any:
        state, step = self.env.step(key, state, action)
        return state, step.replace(obs=self.draw(step.obs))

    def draw(self, obs: jax.Array) -> jax.Array:
        return jnp.broadcast_to(jnp.clip(128 + 50 * obs, 0, 255).astype(jnp.uint8), (84, 84, 4))


class WithoutVelocities(rljax.envs.Wrapper):
    """CartPole, of which only the position and the angle are seen."""

    def reset(self, key: jax.Array) -> Any:
        state, obs = self.env.reset(key)
        return state, obs[::2]

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Any:
        state, step = self.env.step(key, state, action)
        return state, step.replace(obs=step.obs[::2])


def make(name: str, **options: Any) -> Any:
    """`rljax.envs.make`, with two more names."""
    own = {"frames": Frames, "CartPole-without-velocities": WithoutVelocities}
    if name in own:
        return own[name](rljax.envs.make("CartPole-v1", **options))
    return rljax.envs.make(name, **options)


def set_up(work: Work, env: Any = None, **options: Any) -> tuple[rljax.Trainer, rljax.PPO]:
    env = env or make(work.task)
    options |= dict(num_envs=work.envs, rollout_length=work.length)
    if work.network == "recipe":
        return rljax.recipe(env, work.steps, **options)[:2]
    network = getattr(rljax, work.network)(
        env.action_space,
        hidden_sizes=work.hidden_sizes,
        shared=work.shared,
        dtype=jnp.dtype(work.dtype),
        **{"carry_size": work.hidden_sizes[-1]} if "gru" in work.network else {},
    )
    options |= dict(normalize_obs=work.normalize, normalize_rewards=work.normalize)
    return rljax.Trainer(env, network, **options), rljax.PPO(
        learning_rate=workloads.RATE,
        value_clip_epsilon=workloads.CLIP,
        entropy_coef=workloads.ENTROPY,
        normalize_advantages="minibatch",
        num_epochs=workloads.EPOCHS,
        num_minibatches=workloads.MINIBATCHES,
    )


def train(work: list[Any], devices: int = 1) -> Timed:
    """From a new state, with all checks and metrics."""
    rljax.configure_cpu(devices)
    work = Work(*work)
    if work.runs > 1:
        (trainer, ppo), sizes = set_up(work), dict(num_seeds=work.runs)
        return lambda seed: jax.block_until_ready(
            rljax.sweep(
                jax.random.key(seed), trainer, [ppo], num_iterations=work.iterations, **sizes
            )
        )
    mesh = jax.sharding.Mesh(jax.devices(), "batch") if devices > 1 else None
    return _run(*set_up(work, mesh=mesh), work.iterations)


def with_folder(steps: int, has_folder: bool) -> Timed:
    """The recipe on CartPole: `train` with all that it writes and evaluates, or `run` alone."""
    rljax.configure_cpu(1)
    trainer, ppo, iterations = rljax.recipe(make("CartPole-v1"), steps)

    def train(seed: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            rljax.train(trainer, trainer.init(jax.random.key(seed), ppo), iterations, folder=folder)

    return train if has_folder else _run(trainer, ppo, iterations)


def growth(factor: int) -> list[tuple[float, float]]:
    """Trains for `factor` times the recipe's iterations, and measures each of as many parts.

    Returns each part's milliseconds an iteration, and the process's peak MiB at its end.
    """
    rljax.configure_cpu(1)
    (trainer, ppo, part), marks = rljax.recipe(make("CartPole-v1")), []

    def mark(state: Any, metrics: Any) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        marks.append((int(state.iteration), 1e3 * time.perf_counter(), peak))

    with tempfile.TemporaryDirectory() as folder:
        first = trainer.init(jax.random.key(0), ppo)
        rljax.train(trainer, first, factor * part, folder=folder, callback=mark)
    iterations, times, peaks = np.transpose(marks)
    ends = part * np.arange(factor + 1)
    spent = np.diff(np.interp(ends, iterations, times)) / part
    return list(zip(spent, np.interp(ends[1:], iterations, peaks), strict=True))


def train_slow_simulator(work: list[Any], overlap: bool) -> Timed:
    """Gymnasium's CartPole, made to sleep for 4 ms a step."""
    import gymnasium

    class Sleepy(gymnasium.vector.VectorWrapper):
        def step(self, actions: np.ndarray) -> Any:
            time.sleep(0.004)
            return super().step(actions)

    rljax.configure_cpu(1)
    work = Work(*work)
    env = rljax.envs.from_gymnasium(lambda n: Sleepy(gymnasium.make_vec(work.task, n, "sync")))
    return _run(*set_up(work, env, overlap=overlap), work.iterations)


def _run(trainer: rljax.Trainer, ppo: rljax.PPO, iterations: int) -> Timed:
    return lambda seed: jax.block_until_ready(
        trainer.run(trainer.init(jax.random.key(seed), ppo), iterations)
    )


def gae(shape: Sequence[int], axis: int, method: str = "auto") -> Timed:
    rljax.configure_cpu()

    @jax.jit
    def advantages(*data: jax.Array) -> jax.Array:
        flags = dict(terminated=data[3], truncated=data[4], axis=axis, method=method)
        return rljax.gae(*data[:3], gamma=workloads.GAMMA, lambda_=workloads.LAMBDA, **flags)[0]

    data = jax.device_put(workloads.gae_inputs(shape, axis))
    return lambda _: advantages(*data).block_until_ready()


def first_command(keeps_cache: bool) -> Timed:
    """The README's first `rljax train`, in a new process, until it ends with a return of 500.

    A seed that falls short is followed by another, and the time of both counts.
    """
    readme = Path(rljax.__file__).parents[1] / "README.md"
    arguments = re.search(r"rljax (train [^#\n]*)", readme.read_text())[1].split()
    kept = tempfile.TemporaryDirectory()

    def final_return(seed: int) -> float:
        with tempfile.TemporaryDirectory() as folder:
            cache = kept.name if keeps_cache else folder
            variables = {"XDG_CACHE_HOME": cache, "JAX_ENABLE_COMPILATION_CACHE": "true"}
            words = [sys.executable, "-m", "rljax", *arguments, f"--seed={seed}", "--out=run"]
            options = dict(env=os.environ | variables, cwd=folder, capture_output=True)
            subprocess.run(words, check=True, **options)
            return json.loads(Path(folder, "run", "summary.json").read_text())["eval_return_mean"]

    def run(seed: int) -> None:
        if not any(final_return(x) == 500 for x in (seed, seed + 100)):
            raise SystemExit(f"seeds {seed} and {seed + 100} both ended under 500")

    return run
