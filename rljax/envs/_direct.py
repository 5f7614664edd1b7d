"""A fast path for registered Gymnasium tasks, whose steps may cost less than batching them."""

from typing import Any

import numpy as np

from rljax.envs._infos import Columns, Info, join_scalars
from rljax.envs._spaces import kind
from rljax.envs._vector import VectorSimulator


class DirectSimulator(VectorSimulator):
    """Steps the copies of a bare `SyncVectorEnv` that resets on request, past its own `step`."""

    def __init__(self, envs: Any) -> None:
        super().__init__(envs)
        self._arrays = kind(envs.single_observation_space) == "Box" and (
            kind(envs.single_action_space) not in ("Dict", "Tuple")
        )

    def _advance(self, action: Any) -> tuple[Any, ...]:
        # A mask, and the trial episode, need more of `info` than its scalars.
        if not self._arrays or self._mask_in_info or self._blank is None:
            return super()._advance(action)
        rows = [env.step(action[i]) for i, env in enumerate(self.envs.envs)]
        obs, reward, terminated, truncated, infos = zip(*rows, strict=True)
        info = join_scalars(infos) if any(infos) else {}
        return obs, np.fromiter(reward, np.float32), terminated, truncated, info

    def _scalars(self, info: Info, live: np.ndarray, ended: np.ndarray) -> Columns:
        # Gymnasium's own joining adds a `_name` to each name, so this can only be `join_scalars`'.
        if self._blank and info.keys() == self._blank.keys():
            return info
        return super()._scalars(info, live, ended)
