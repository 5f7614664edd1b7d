"""`rljax evaluate` and `rljax plot`, which look at run folders."""

import contextlib
import io
import math
import sys
from pathlib import Path

import numpy as np

from rljax._cli import opponents
from rljax._runs import folders, homes, objects, pictures
from rljax._runs.evaluator import Evaluator, in_words
from rljax._runs.pacing import say, status
from rljax._runs.schema import Settings
from rljax._storage.files import is_url, write_atomically
from rljax._training.state import TrainState
from rljax.envs._make import camera

_FORMATS = (".png", ".svg", ".pdf")
# A GIF counts time in hundredths of a second, and players slow down frames shorter than two.
_MAX_FPS = 50
_VIDEO_STEPS = 1000


def evaluate(flags: Settings) -> None:
    with homes.reading(name := flags["folders"][0]) as folder:
        scores = _scores(folder, flags)
    print(folders.to_json(scores) if flags.get("json") else f"{name}: {in_words(scores)}")


def plot(flags: Settings) -> None:
    names = list({x if is_url(x) else Path(x).resolve(): x for x in flags["folders"]}.values())
    is_own = len(names) == 1 and "metric" not in flags and not is_url(names[0])
    out = folders.local(flags.get("out", Path(names[0], folders.CURVE) if is_own else "curves.png"))
    if out.suffix.lower() not in _FORMATS:
        raise ValueError(f"--out must end in {', '.join(_FORMATS)}, got {out}")
    with contextlib.ExitStack() as stack:
        only = folders.CONFIG, folders.METRICS
        paths = {name: stack.enter_context(homes.reading(name, only)) for name in names}
        pictures.draw_runs(paths, flags.get("metric", "episode_return"), out)
    print(out)


def _scores(folder: Path, flags: Settings) -> Settings:
    best = flags.get("best", False)
    stored = folders.read_config(folder)[1] if best else folders.read_settings(folder, "train")
    settings = stored | {x: flags[x] for x in ("seed", "opponent", "max_steps") if x in flags}
    settings["eval_episodes"] = flags.get("num_episodes", stored["eval_episodes"])
    trained = folders.read_trained(folder) or stored
    is_own = "opponent" not in flags and stored["opponent"] == trained["opponent"]
    # Simulators print their notices on stdout, which is kept for the result.
    with contextlib.redirect_stdout(sys.stderr):
        video = _Video(folders.local(flags["video"]), settings) if "video" in flags else None
        trainer, state = objects.open_run(folder, best)
        opponent = opponents.load(settings, state, folder if is_own else None)
        evaluator = Evaluator(trainer, settings, opponent)
        greedy = flags.get("greedy", True)
        if video:
            length = flags.get("max_steps") or min(stored["max_steps"], _VIDEO_STEPS)
            video.record(evaluator, state, greedy, length)
        return evaluator.scores(state, greedy)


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
