"""EnvPool's environments, run on the host."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rljax._core.records import PyTree
from rljax.envs._images import Shape, channels_last
from rljax.envs._infos import Columns, Info
from rljax.envs._lookup import check_name, require
from rljax.envs._protocol import HostEnv, TimeStep
from rljax.envs._vector import VectorEnv, VectorSimulator

GAME_SCORE = "game_score"
# EnvPool's copies of the Jumanji tasks that have a time limit. The others always truly end.
_TIMED = (
    *("Cleaner", "Connector", "LevelBasedForaging", "MMST", "Maze", "PacMan", "RobotWarehouse"),
    *("RubiksCube", "SearchAndRescue", "SlidingTilePuzzle", "Snake", "Sokoban", "Tetris"),
)


def from_envpool(
    factory: Callable[[int], Any], *, info_names: Sequence[str] | None = None
) -> HostEnv:
    """Adapts a synchronous, single-player EnvPool with the Gymnasium interface. Host-only.

    `factory(num_envs)` returns a new pool, whose seed is replaced by the trainer's. The rest is
    as in `from_gymnasium`. EnvPool reports an end on the very step of the time limit as a time
    limit. With `episodic_life` or `reward_clip`, an Atari game's own score is `info["game_score"]`.

    Example:
        >>> import envpool, rljax  # doctest: +SKIP
        >>> rljax.envs.from_envpool(
        ...     lambda n: envpool.make_gymnasium("CartPole-v1", num_envs=n)
        ... ).action_space  # doctest: +SKIP
        Discrete(n=2)
    """
    return VectorEnv(factory, info_names, Pool)


def make(name: str, /, **options: Any) -> HostEnv:
    """A registered task; all options but `info_names` go to `envpool.make_gymnasium`."""
    return build(name, options, Pool)


def build(name: str, options: dict[str, Any], simulator: type[VectorSimulator]) -> HostEnv:
    """As `make`, with the class that steps the pool."""
    envpool = require("envpool", "envpool")
    check_name("envpool", name, envpool.list_all_envs())
    for option in options.keys() & {"num_envs", "batch_size", "seed", "env_seed"}:
        raise ValueError(f"envpool:{name} takes no option {option!r}: the trainer sets it.")
    info_names = options.pop("info_names", None)
    return VectorEnv(
        lambda num_envs: envpool.make_gymnasium(name, num_envs=num_envs, **options),
        info_names,
        simulator,
    )


class Pool(VectorSimulator):
    """The `Simulator` protocol over one pool."""

    ignored = (*VectorSimulator.ignored, "env_id", "players", "elapsed_step")

    def __init__(self, envs: Any) -> None:
        if not hasattr(getattr(envs, "unwrapped", None), "all_env_ids"):
            raise ValueError(f"factory must return a pool from envpool.make_gymnasium, got {envs}")
        self.config = envs.unwrapped.spec.config
        if envs.unwrapped.is_async or self.config.max_num_players > 1:
            raise ValueError("The pool must have batch_size = num_envs and max_num_players = 1.")
        self._limit = _jumanji_limit(envs.unwrapped.spec)
        # Only Atari has `reward_clip`, and only it gives the game's own reward and end in `info`.
        self._scored = hasattr(self.config, "reward_clip") and (
            self.config.reward_clip or self.config.episodic_life
        )
        self._whole_games = self._plain_info = False
        super().__init__(envs)

    def play_whole_games(self) -> None:
        self._whole_games = True

    def layout(self, shape: Shape) -> Shape | None:
        # Atari and ViZDoom, MuJoCo's pixels and Procgen all draw their channels first.
        drawn = {"stack_num", "render_width"} & set(self.config._fields)
        first = bool(drawn or getattr(self.config, "channel_first", False))
        own = getattr(self.envs.unwrapped.observation_space, "shape", None) or ()
        return channels_last(shape, first and shape[:1] == own[:1])

    def step(self, action: PyTree) -> tuple[TimeStep, PyTree, np.ndarray]:
        timestep, obs, live = super().step(action)
        if self._scored and self._whole_games:
            timestep = timestep.replace(terminated=timestep.terminated & self._scores.over)
        return timestep, obs, live

    def _scalars(self, info: Info, live: np.ndarray, ended: np.ndarray) -> Columns:
        names = self._blank or ()
        if self._plain_info and live is self._all:
            return {name: info[name].astype(np.float32) for name in names}
        # A bare pool's info has the same entries at every step, so one look at them is enough.
        fixed = self._blank is not None and self.envs is self.envs.unwrapped
        self._plain_info = fixed and all(
            np.shape(info.get(name, 0)) == live.shape for name in names
        )
        return super()._scalars(info, live, ended)

    def _start(self, seed: int) -> tuple[Any, Info]:
        # A pool is seeded only when it is built. Copy i gets seed + i, which must fit in an int32.
        old = self.envs.unwrapped
        config = self.config._replace(seed=seed % (2**31 - old.num_envs), env_seed=[])
        pool = type(old)(type(old.spec)(config))
        old.close()
        self.envs = _replace_innermost(self.envs, pool)
        self._scores = _Scores(pool.num_envs)
        return self.envs.reset()

    def _advance(self, action: Any) -> tuple[Any, ...]:
        obs, reward, terminated, truncated, info = super()._advance(action)
        if self._limit is not None:
            ended = terminated | truncated
            truncated = ended & (info["elapsed_step"] >= self._limit)
            terminated = ended & ~truncated
        if self._scored:
            over = (info["terminated"] != 0) | truncated
            info[GAME_SCORE] = self._scores.add(info["reward"], over)
        return obs, reward, terminated, truncated, info


class _Scores:
    """Follows each copy's Atari game, which may span several episodes of one life each."""

    def __init__(self, num_envs: int) -> None:
        self.over = np.zeros(num_envs, bool)
        self._running, self._last = np.zeros(num_envs), np.full(num_envs, np.nan)

    def add(self, reward: np.ndarray, over: np.ndarray) -> np.ndarray:
        """The score of the last game to finish, or until one has, that of the first so far."""
        self._running = np.where(self.over, 0, self._running) + reward
        self.over, self._last = over, np.where(over, self._running, self._last)
        return np.where(np.isnan(self._last), self._running, self._last)


def _jumanji_limit(spec: Any) -> float | None:
    """The time limit of one of EnvPool's Jumanji tasks, whose own flags mistake it for an end."""
    task = type(spec).__name__
    for module, name, defaults in require(
        "envpool.registration", "envpool"
    ).registry.specs.values():
        if (module, name) == ("envpool.jumanji", task):
            if spec.config.max_episode_steps != defaults["max_episode_steps"]:
                raise ValueError(
                    "EnvPool's Jumanji tasks do not obey max_episode_steps. Leave it out, or use "
                    "a jumanji: name with its time_limit."
                )
            return defaults["max_episode_steps"] if task.startswith(_TIMED) else np.inf
    return None


def _replace_innermost(envs: Any, pool: Any) -> Any:
    if envs is envs.unwrapped:
        return pool
    envs.env = _replace_innermost(envs.env, pool)
    return envs
