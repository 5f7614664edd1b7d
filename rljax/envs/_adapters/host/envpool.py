"""EnvPool's environments, run on the host."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from rljax._core.records import PyTree
from rljax.envs._adapters.host.observations import channels_last
from rljax.envs._adapters.host.scalars import Info
from rljax.envs._adapters.host.vector import VectorEnv, VectorSimulator
from rljax.envs._probing import Shape
from rljax.envs._protocol import HostEnv, TimeStep
from rljax.envs._validation import check_name, require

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


def make(name: str, format_1: bool = False, /, **options: Any) -> HostEnv:
    """A registered task; all options but `info_names` go to `envpool.make_gymnasium`."""
    envpool = require("envpool", "envpool")
    check_name("envpool", name, envpool.list_all_envs())
    for option in options.keys() & {"num_envs", "batch_size", "seed", "env_seed"}:
        raise ValueError(f"envpool:{name} takes no option {option!r}: the trainer sets it.")
    info_names = options.pop("info_names", None)
    return VectorEnv(
        lambda num_envs: envpool.make_gymnasium(name, num_envs=num_envs, **options),
        info_names,
        lambda pool: Pool(pool, format_1),
    )


class Pool(VectorSimulator):
    """The `Simulator` protocol over one pool."""

    ignored = (*VectorSimulator.ignored, "env_id", "players", "elapsed_step")
    is_batched = True

    def __init__(self, envs: Any, format_1: bool = False) -> None:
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
        super().__init__(envs, format_1)

    def options(self) -> dict[str, Any]:
        incidental = ("base_path", "num_threads", "thread_affinity_offset", "seed", "env_seed")
        config = {name: x for name, x in self.config._asdict().items() if name not in incidental}
        return {"name": type(self.envs.unwrapped).__name__} | config

    def layout(self, shape: Shape) -> Shape | None:
        if self._format_1:
            return (1, 2, 0) if len(shape) == 3 and hasattr(self.config, "stack_num") else None
        # Atari and ViZDoom, MuJoCo's pixels and Procgen all draw their channels first.
        drawn = {"stack_num", "render_width"} & set(self.config._fields)
        first = bool(drawn or getattr(self.config, "channel_first", False))
        own = getattr(self.envs.unwrapped.observation_space, "shape", None) or ()
        return channels_last(shape, first and shape[:1] == own[:1])

    def step(self, action: PyTree) -> tuple[TimeStep, PyTree, np.ndarray]:
        timestep, obs, live = super().step(action)
        if self._scored and self.whole_games:
            timestep = timestep.replace(terminated=timestep.terminated & self._game_over)
        return timestep, obs, live

    def _start(self, seed: int) -> tuple[Any, Info]:
        # A pool is seeded only when it is built. Copy i gets seed + i, which must fit in an int32.
        old = self.envs.unwrapped
        config = self.config._replace(seed=seed % (2**31 - old.num_envs), env_seed=[])
        pool = type(old)(type(old.spec)(config))
        old.close()
        self.envs = _replace_innermost(self.envs, pool)
        self._game_over = np.zeros(pool.num_envs, bool)
        self._score, self._last_score = np.zeros(pool.num_envs), np.full(pool.num_envs, np.nan)
        return self.envs.reset()

    def can_restart(self) -> bool:
        # A wrapper expects all copies at once.
        return self.envs is self.envs.unwrapped

    def _start_rows(self, rows: np.ndarray) -> tuple[Any, Info]:
        raw, info = self.envs.reset(np.flatnonzero(rows).astype(np.int32))
        self._score[rows] = 0
        places = np.zeros(len(rows), int)
        places[info["env_id"]] = np.arange(len(info["env_id"]))
        return jax.tree.map(lambda x: x[places], (raw, info))

    def _advance(self, action: Any) -> tuple[Any, ...]:
        obs, reward, terminated, truncated, info = super()._advance(action)
        if self._limit is not None:
            ended = terminated | truncated
            truncated = ended & (info["elapsed_step"] >= self._limit)
            terminated = ended & ~truncated
        if self._scored:
            # A game may span several episodes of one life each.
            self._score = np.where(self._game_over, 0, self._score) + info["reward"]
            self._game_over = (info["terminated"] != 0) | truncated
            self._last_score = np.where(self._game_over, self._score, self._last_score)
            # That of the last game to finish, or until one has, of the first so far.
            info["game_score"] = np.where(np.isnan(self._last_score), self._score, self._last_score)
        return obs, reward, terminated, truncated, info


def _jumanji_limit(spec: Any) -> float | None:
    """The time limit of one of EnvPool's Jumanji tasks, whose own flags mistake it for an end."""
    task = type(spec).__name__
    registry = require("envpool.registration", "envpool").registry
    for module, name, defaults in registry.specs.values():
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
