"""Everything that a run needs in order to go on."""

from typing import Any

from rljax._agents.learner import LearnerState
from rljax._core.records import PyTree, Record
from rljax._training.normalizers import Counter, RunningStats


class Actors(Record):
    """Where each environment stands. Leaves are `[num_envs, ...]`, and a mesh shards them."""

    env_state: PyTree
    obs: PyTree
    carry: PyTree
    episode_step: Any
    episode_return: Any
    discounted_return: Any


class TrainState(LearnerState):
    """A trainer's state. `episodes` holds the last rollout's metrics, for `update` to report."""

    obs_stats: PyTree
    reward_stats: RunningStats | None
    key: Any
    actors: Actors
    episodes: dict[str, Any]
    step_count: Counter

    @property
    def steps(self) -> int:
        """Host-only: the exact number of live environment steps taken so far."""
        return int(self.step_count)
