"""Films one episode of a named task, for `rljax evaluate --video`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import jax
import numpy as np

from rljax._core.records import PyTree
from rljax.envs import _gymnasium
from rljax.envs._direct import DirectSimulator
from rljax.envs._lookup import require
from rljax.envs._make import make
from rljax.envs._pictures import PAINTERS, SIZE


class Player(Protocol):
    """What a camera asks of a `Trainer`."""

    def act(
        self, key: jax.Array, state: Any, obs: PyTree, carry: PyTree = None, *, greedy: bool = False
    ) -> tuple[PyTree, PyTree]: ...

    def record(
        self, key: jax.Array, state: Any, *, max_steps: int, greedy: bool
    ) -> tuple[Any, PyTree]: ...


class Camera(Protocol):
    fps: float

    def frames(
        self, trainer: Player, state: Any, key: jax.Array, max_steps: int, greedy: bool
    ) -> Iterator[np.ndarray]:
        """One episode: a uint8 picture `[H, W, 3]` of the state that each action was taken in."""


def camera(name: str, options: Mapping[str, Any]) -> Camera:
    """The camera for `make(name, **options)`, or at once a `ValueError` if there is none."""
    library, _, task = name.partition(":")
    try:
        if name in PAINTERS:
            return _BuiltInCamera(name, options)
        if library == "gymnasium":
            return _GymnasiumCamera(task, options)
    except ImportError as error:
        raise ValueError(f"{name} cannot be drawn. {error}") from error
    raise ValueError(
        f"{name} cannot be drawn. Only {', '.join(PAINTERS)} and gymnasium: tasks can."
    )


class _BuiltInCamera:
    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self._image, self._draw = (require(f"PIL.{x}", "pillow") for x in ("Image", "ImageDraw"))
        self._env, self._paint = make(name, **options), PAINTERS[name]
        # A task without physics shows one decision a second.
        self.fps = 1 / float(getattr(self._env, "dt", 1))

    def frames(
        self, trainer: Player, state: Any, key: jax.Array, max_steps: int, greedy: bool
    ) -> Iterator[np.ndarray]:
        trajectory, env_states = trainer.record(key, state, max_steps=max_steps, greedy=greedy)
        steps = jax.device_get((env_states, trajectory.action))
        returns = np.cumsum(trajectory.reward)
        for t in range(int(np.sum(trajectory.mask))):
            # Pillow does not smooth edges, so we draw at twice the size and shrink.
            image = self._image.new("RGB", SIZE, "white")
            pen = self._draw.Draw(image)
            self._paint(pen, self._env, *jax.tree.map(lambda x, t=t: x[t], steps))
            pen.text((24, 16), f"step {t + 1}    return {returns[t]:.1f}", "black", font_size=28)
            yield np.asarray(image.reduce(2))


class _GymnasiumCamera:
    def __init__(self, task: str, options: Mapping[str, Any]) -> None:
        gymnasium = _gymnasium.library_with(task)
        own = {name: x for name, x in options.items() if name not in ("info_names", "render_mode")}
        with contextlib.closing(gymnasium.make(task, **own)) as plain:
            if "rgb_array" not in plain.metadata.get("render_modes", ()):
                raise ValueError(f"gymnasium:{task} cannot be drawn: it has no rgb_array renderer.")
            self.fps = float(plain.metadata.get("render_fps") or 30)
        own |= {"info_names": [], "render_mode": "rgb_array"}
        # A renderer fails in its own way without pygame or OpenGL, and only when it first draws.
        try:
            self._env = _gymnasium.build(task, own, DirectSimulator)
            with contextlib.closing(self._env.open(1)) as simulator:
                simulator.reset(0)
                simulator.envs.render()
        except Exception as error:
            raise ValueError(
                f"gymnasium:{task} cannot be drawn. Its renderer says: {error}"
            ) from error

    def frames(
        self, trainer: Player, state: Any, key: jax.Array, max_steps: int, greedy: bool
    ) -> Iterator[np.ndarray]:
        seed_key, key = jax.random.split(key)
        with contextlib.closing(self._env.open(1)) as simulator:
            obs, carry = simulator.reset(int(jax.random.randint(seed_key, (), 0, 2**30))), None
            for t in range(max_steps):
                yield np.array(simulator.envs.render()[0], np.uint8)
                obs = jax.tree.map(lambda x: x[0], obs)
                action, carry = trainer.act(
                    jax.random.fold_in(key, t), state, obs, carry, greedy=greedy
                )
                step, obs, _ = simulator.step(jax.tree.map(lambda x: np.asarray(x)[None], action))
                if step.terminated[0] or step.truncated[0]:
                    return
