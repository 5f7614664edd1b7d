"""`rljax evaluate`, and the episodes by which `train` and `sweep` score a state."""

import contextlib
import io
import math
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

import rljax
from rljax._cli.console import say, status
from rljax._networks.units import is_units
from rljax._storage import folders, runs, schema
from rljax._storage.files import write_atomically
from rljax._storage.schema import Settings
from rljax._training.state import TrainState
from rljax.envs._make import camera

Scores = dict[str, Any]
# A GIF counts time in hundredths of a second, and players slow down frames shorter than two.
_MAX_FPS = 50
_VIDEO_STEPS = 1000


def evaluate(flags: Settings) -> None:
    folder, best = folders.local(flags["folders"][0]), flags.get("best", False)
    stored = folders.read_config(folder)[1] if best else folders.read_settings(folder, "train")
    settings = stored | {x: flags[x] for x in ("seed", "opponent", "max_steps") if x in flags}
    settings["eval_episodes"] = flags.get("num_episodes", stored["eval_episodes"])
    trained = folders.read_trained(folder) or stored
    is_own = "opponent" not in flags and stored["opponent"] == trained["opponent"]
    # Simulators print their notices on stdout, which is kept for the result.
    with contextlib.redirect_stdout(sys.stderr):
        video = _Video(folders.local(flags["video"]), settings) if "video" in flags else None
        trainer, state = runs.open_run(folder, best)
        evaluator = Evaluator(trainer, settings, state, folder if is_own else None)
        greedy = flags.get("greedy", True)
        if video:
            length = flags.get("max_steps") or min(stored["max_steps"], _VIDEO_STEPS)
            video.record(evaluator, state, greedy, length)
        scores = evaluator.scores(state, greedy)
    print(folders.to_json(scores) if flags.get("json") else f"{folder}: {in_words(scores)}")


class Evaluator:
    """Plays the same episodes, against the same opponent, with every state, so that scores compare.

    `like` gives a state's shapes. `run` is a folder that began with this opponent, and may hold a
    copy of it.
    """

    def __init__(
        self, trainer: rljax.Trainer, settings: Settings, like: TrainState, run: Path | None
    ) -> None:
        self.trainer, self.settings = trainer, settings
        # A stream apart from training's, which starts from the same seed.
        self.key = jax.random.fold_in(jax.random.key(settings["seed"]), 2**31 - 1)
        self.opponent = name = settings["opponent"]
        self._config_to_copy: tuple[str, Settings] | None = None
        if name is not None and like.actors.episode_step.size == settings["num_envs"]:
            raise ValueError(f"--opponent needs several agents, and {settings['env']} has one")
        if name in (None, "random"):
            return
        if run and folders.has_opponent(run):
            copy = run / folders.OPPONENT
            try:
                self.opponent = _load_opponent(copy, settings, like)
            except (ValueError, OSError) as error:
                raise ValueError(f"{error}; delete {copy} to use {name}") from error
        elif run and not Path(name).exists():
            raise FileNotFoundError(
                f"{run} has no copy of its opponent, and {name} is gone; give --opponent the "
                "folder where that is now"
            )
        else:
            self.opponent = _load_opponent(Path(name), settings, like)
            self._config_to_copy = folders.read_config(Path(name))

    def keep_opponent(self, folder: Path) -> None:
        """Copies it into the run's folder, since its own may move or train on."""
        if self._config_to_copy is None:
            return
        if (folder / folders.EVALUATIONS).exists():
            say(
                f"warning: {folder} had no copy of its opponent, and takes one now. If that has "
                f"trained on, the earlier rows of {folders.EVALUATIONS} are against other weights"
            )
        copy, (command, settings) = folder / folders.OPPONENT, self._config_to_copy
        name = folders.CHECKPOINT if command == "train" else folders.BEST
        rljax.save(copy / name, self.opponent)
        # Last, since it marks the copy as whole.
        folders.write_config(copy, command, settings)

    def scores(self, state: TrainState, greedy: bool = True) -> Scores:
        """The evaluation's keys of summary.json."""
        count, max_steps = self.settings["eval_episodes"], self.settings["max_steps"]
        options: dict[str, Any] = dict(greedy=greedy, max_steps=max_steps, opponent=self.opponent)
        with status(f"playing {count} episodes of up to {max_steps:,} steps"):
            played = self.trainer.evaluate(self.key, state, count, **options)
            episodes = {name: np.asarray(x, float) for name, x in played.items()}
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


def _load_opponent(folder: Path, settings: Settings, like: TrainState) -> TrainState:
    _, theirs = folders.read_config(folder)
    for key in ("env", *schema.of_policy(theirs)):
        if theirs.get(key) != settings.get(key):
            raise ValueError(
                f"--opponent {folder} has {key} {theirs.get(key)}, and this run has "
                f"{settings.get(key)}: both play the same game with one kind of network"
            )
    _, other = rljax.load_run(folder)
    if _weight_shapes(other) != _weight_shapes(like):
        raise ValueError(
            f"--opponent {folder} has parameters of other shapes; see its env_option and baseline"
        )
    return other


def _weight_shapes(state: TrainState) -> list[tuple[int, ...]]:
    return [x.shape for x in jax.tree.leaves(state.params, is_leaf=is_units) if not is_units(x)]


class _Video:
    """One episode as a GIF. Refuses at once whatever would keep it from being drawn or written."""

    def __init__(self, path: Path, settings: Settings) -> None:
        if path.suffix.lower() != ".gif":
            raise ValueError(f"--video must end in .gif, got {path}")
        if not path.parent.is_dir():
            raise FileNotFoundError(f"--video {path}: there is no folder {path.parent}")
        if path.is_dir():
            raise IsADirectoryError(f"--video {path} is a folder")
        try:
            from PIL import Image
        except ImportError:
            raise ImportError("--video needs Pillow: pip install pillow") from None
        self._path, self._to_image = path, Image.fromarray
        self._camera = camera(settings["env"], settings["env_option"])

    def record(self, by: Evaluator, state: TrainState, greedy: bool, max_steps: int) -> None:
        stride = math.ceil(self._camera.fps / _MAX_FPS)
        milliseconds = 10 * round(100 * stride / self._camera.fps)
        with status("drawing an episode"):
            frames = enumerate(self._camera.frames(by.trainer, state, by.key, max_steps, greedy))
            images = (self._to_image(np.asarray(x)) for i, x in frames if i % stride == 0)
            options = dict(save_all=True, append_images=images, duration=milliseconds, loop=0)
            next(images).save(data := io.BytesIO(), "GIF", **options)
        write_atomically(self._path, data.getvalue())
        say(f"wrote {self._path}")
