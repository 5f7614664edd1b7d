"""The episodes by which a run or a sweep scores a state."""

import math
from typing import Any

import jax
import numpy as np

from rljax._core.processes import together
from rljax._runs.pacing import say, status
from rljax._runs.schema import Settings
from rljax._training.state import TrainState
from rljax._training.trainer import Trainer

Scores = dict[str, Any]


class Evaluator:
    """Plays the same episodes, against the same opponent, with every state, so scores compare."""

    def __init__(self, trainer: Trainer, settings: Settings, opponent: Any) -> None:
        self.trainer, self.settings, self.opponent = trainer, settings, opponent
        # A stream apart from training's, which starts from the same seed.
        self.key = jax.random.fold_in(jax.random.key(settings["seed"]), 2**31 - 1)

    def scores(self, state: TrainState, greedy: bool = True) -> Scores:
        """The evaluation's keys of summary.json."""
        count, max_steps = self.settings["eval_episodes"], self.settings["max_steps"]
        options: dict[str, Any] = dict(greedy=greedy, max_steps=max_steps, opponent=self.opponent)

        def play() -> dict[str, list[float]]:
            played = self.trainer.evaluate(self.key, state, count, **options)
            return {name: x.tolist() for name, x in played.items()}

        with status(f"playing {count} episodes of up to {max_steps:,} steps"):
            # Each process has simulators of its own, and all must keep the same state as the best.
            episodes = {name: np.array(x, float) for name, x in together(play)[0].items()}
        returns, lengths = episodes.pop("episode_return"), episodes.pop("episode_length")
        scores = {
            "steps": state.steps,
            "iterations": int(state.iteration),
            "eval_episodes": count,
            "eval_greedy": greedy,
            "eval_return_mean": float(returns.mean()),
            "eval_return_std": float(returns.std()),
            "eval_length_mean": float(lengths.mean()),
        }
        for name, x in episodes.items():
            reported = x[~np.isnan(x)] if name.startswith("info/") else x
            scores[f"eval_{name}"] = float(reported.mean()) if reported.size else math.nan
        if cut := int((lengths >= max_steps).sum()):
            scores["eval_cut_episodes"] = cut
            say(f"warning: {cut} of {count} episodes ran to the limit of {max_steps:,} steps")
        if self.settings["opponent"] is not None:
            scores["eval_opponent"] = self.settings["opponent"]
        return scores


def in_words(scores: Scores) -> str:
    against = f" against {scores['eval_opponent']}" if "eval_opponent" in scores else ""
    return (
        f"return {scores['eval_return_mean']:.5g} +/- {scores['eval_return_std']:.3g} over "
        f"{scores['eval_episodes']} {'greedy' if scores['eval_greedy'] else 'sampled'} episodes"
        f"{against}, after {scores['steps']:,} steps"
    )
