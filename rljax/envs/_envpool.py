"""EnvPool's environments, run on the host."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rljax._core.records import PyTree
from rljax.envs._lookup import check_name, require
from rljax.envs._protocol import HostEnv
from rljax.envs._vector import VectorEnv, VectorSimulator


def from_envpool(
    factory: Callable[[int], Any], *, info_names: Sequence[str] | None = None
) -> HostEnv:
    """Adapts a synchronous, single-player EnvPool with the Gymnasium interface. Host-only.

    `factory(num_envs)` returns a new pool, whose seed is replaced by the trainer's. The rest is
    as in `from_gymnasium`. EnvPool reports an end on the very step of the time limit as a time
    limit.

    Example:
        >>> import envpool, rljax  # doctest: +SKIP
        >>> rljax.envs.from_envpool(
        ...     lambda n: envpool.make_gymnasium("CartPole-v1", num_envs=n)
        ... ).action_space  # doctest: +SKIP
        Discrete(n=2)
    """
    return VectorEnv(factory, info_names, _Pool)


def make(name: str, /, info_names: Sequence[str] | None = None, **options: Any) -> HostEnv:
    """A registered task; the options go to `envpool.make_gymnasium`."""
    envpool = require("envpool", "envpool")
    check_name("envpool", name, envpool.list_all_envs())
    for option in options.keys() & {"num_envs", "batch_size", "seed", "env_seed"}:
        raise ValueError(f"envpool:{name} takes no option {option!r}: the trainer sets it.")
    return from_envpool(
        lambda num_envs: envpool.make_gymnasium(name, num_envs=num_envs, **options),
        info_names=info_names,
    )


class _Pool(VectorSimulator):
    ignored = (*VectorSimulator.ignored, "env_id", "players", "elapsed_step")

    def __init__(self, envs: Any) -> None:
        if not hasattr(getattr(envs, "unwrapped", None), "all_env_ids"):
            raise ValueError(f"factory must return a pool from envpool.make_gymnasium, got {envs}")
        self._config = envs.unwrapped.spec.config
        if envs.unwrapped.is_async or self._config.max_num_players > 1:
            raise ValueError("The pool must have batch_size = num_envs and max_num_players = 1.")
        super().__init__(envs)

    def _start(self, seed: int) -> tuple[Any, dict[str, Any]]:
        # A pool is seeded only when it is built. Copy i gets seed + i, which must fit in an int32.
        old = self.envs.unwrapped
        config = self._config._replace(seed=seed % (2**31 - old.num_envs), env_seed=[])
        pool = type(old)(type(old.spec)(config))
        old.close()
        self.envs = _replace_innermost(self.envs, pool)
        return self.envs.reset()

    def _encoder(self, space: Any) -> Callable[[Any], PyTree]:
        encode = super()._encoder(space)
        if hasattr(self._config, "stack_num") and len(space.shape or ()) == 3:
            # Stacked frames come channels first, and convolutions here take them last.
            return lambda raw: encode(np.ascontiguousarray(np.moveaxis(raw, 1, -1)))
        return encode


def _replace_innermost(envs: Any, pool: Any) -> Any:
    if envs is envs.unwrapped:
        return pool
    envs.env = _replace_innermost(envs.env, pool)
    return envs
