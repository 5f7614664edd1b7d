"""`rljax evaluate`, and the evaluation that ends a run."""

import contextlib
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

import rljax
from rljax._cli import build
from rljax._cli import folder as files
from rljax._cli.console import say, status
from rljax._cli.presets import Settings


def evaluate(flags: Settings) -> None:
    folder, as_json = Path(flags.pop("folders")[0]), flags.pop("json", False)
    settings = files.read_run(folder)
    # Simulators print their notices on stdout, which is kept for the result.
    with contextlib.redirect_stdout(sys.stderr):
        with files.blame_config(folder):
            trainer = build.make_trainer(rljax.envs.make(settings["env"]), settings)
            like = trainer.init(jax.random.key(0), build.make_algorithms([settings])[0])
        state = rljax.load(folder / files.CHECKPOINT, like=like)
        result = scores(trainer, state, flags.pop("seed", settings["seed"]), **flags)
    print(files.to_json(result) if as_json else f"{folder}: {describe(result)}")


def scores(
    trainer: rljax.Trainer,
    state: Any,
    seed: int,
    num_episodes: int = 100,
    greedy: bool = True,
    max_steps: int = 100_000,
) -> dict[str, Any]:
    # A stream apart from training's, which starts from the same seed.
    key = jax.random.fold_in(jax.random.key(seed), 2**31 - 1)
    with status(f"playing {num_episodes} episodes of up to {max_steps:,} steps"):
        episodes = trainer.evaluate(key, state, num_episodes, greedy=greedy, max_steps=max_steps)
        returns = np.asarray(episodes["episode_return"], float)
    lengths = np.asarray(episodes["episode_length"], float)
    if cut := (lengths >= max_steps).sum():
        say(f"warning: {cut} of {num_episodes} episodes ran to the limit of {max_steps:,} steps")
    return {
        "steps": state.steps,
        "iterations": int(state.iteration),
        "eval_episodes": num_episodes,
        "eval_greedy": greedy,
        "eval_return_mean": float(returns.mean()),
        "eval_return_std": float(returns.std()),
        "eval_length_mean": float(lengths.mean()),
    }


def describe(result: dict[str, Any]) -> str:
    return (
        f"return {result['eval_return_mean']:.5g} +/- {result['eval_return_std']:.3g} over "
        f"{result['eval_episodes']} {'greedy' if result['eval_greedy'] else 'sampled'} episodes, "
        f"after {result['steps']:,} steps"
    )
