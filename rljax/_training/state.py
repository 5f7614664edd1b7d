"""Everything that a run needs in order to go on."""

from typing import Any

import jax

from rljax._core.records import PyTree, Record
from rljax._learning.learner import LearnerState
from rljax._training.normalizers import Counter, RunningStats, initial_obs_stats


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


def check_state(state: Any, num_envs: int, normalize_obs: bool, normalize_rewards: bool) -> None:
    """Refuses a state that a trainer with these options could not have made."""
    if not isinstance(state, TrainState):
        raise TypeError(
            "state must be what trainer.init gave, or the first of the pair that run gave, got a "
            f"{type(state).__name__}"
        )
    if (shape := state.actors.episode_step.shape) != (num_envs,):
        raise ValueError(
            f"state holds environments of shape {shape}, but the trainer has num_envs={num_envs}"
        )
    if normalize_obs and state.obs_stats is None:
        # A lone array of integers has no statistics, whatever the option.
        normalize_obs = jax.eval_shape(initial_obs_stats, state.actors.obs) is not None
    for name, ours, theirs in [
        ("normalize_obs", normalize_obs, state.obs_stats is not None),
        ("normalize_rewards", normalize_rewards, state.reward_stats is not None),
    ]:
        if ours != theirs:
            raise ValueError(f"state was made with {name}={theirs}, but the trainer has {ours}")
