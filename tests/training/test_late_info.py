"""A host task's `info` may gain a name at any time."""

import numpy as np
import pytest

import rljax
from tests.envs.toys import Counter, host
from tests.training.toys import KEY, linear


class Late(Counter):
    """Episodes of 3 steps. Copy 1, which the trial never sees, succeeds from its third on."""

    def __init__(self, copy):
        super().__init__()
        self.copy = copy

    def step(self, action):
        *result, _ = super().step(action)
        won = self.copy == 1 and self.episode >= 2 and self.steps == 3
        return *result, {"is_success": True} if won else {}


def trainer_of(mode="Disabled", **options):
    return rljax.Trainer(host(Late, mode), linear(2), num_envs=2, rollout_length=3, **options)


@pytest.mark.parametrize(
    ("mode", "overlap"),
    [("Disabled", False), pytest.param("SameStep", True, marks=pytest.mark.slow)],
)
def test_the_column_appears_and_stays(mode, overlap, tmp_path):
    trainer = trainer_of(mode, overlap=overlap)
    first = trainer.init(KEY, rljax.VPG())
    state, metrics = trainer.run(first, 4)
    assert first.actors.info_sum is None
    # The one is a mean of the episodes that report it, and the other a sum of what they report.
    assert metrics["info/is_success"].tolist() == [0, 0, 1, 1]
    assert metrics["info_sum/is_success"].tolist() == [0, 0, 0.5, 0.5]
    played = trainer.evaluate(KEY, state, 2)
    assert np.isnan(played["info/is_success"]).all() and not played["info_sum/is_success"].any()
    assert trainer.collect(state)[1].info["is_success"].tolist() == [[0, 0], [0, 0], [0, 1]]
    # Resuming starts new episodes, which do not show the name at first.
    trainer = trainer_of(mode, overlap=overlap)
    rljax.save(tmp_path / "state.safetensors", state)
    again = trainer.run(rljax.load(tmp_path / "state.safetensors", like=first), 3)[1]
    assert again["info_sum/is_success"].tolist() == [0, 0, 0.5]


def test_evaluation_and_a_recording_take_a_name_that_comes_late():
    class Seeded(Counter):
        def step(self, action):
            *result, _ = super().step(action)
            # The trial's seed is 0.
            return *result, {"last": 2} if self.np_random_seed and self.steps == 3 else {}

    trainer = rljax.Trainer(host(lambda i: Seeded()), linear(2), num_envs=1)
    state = trainer.init(KEY, rljax.VPG())
    assert state.actors.info_sum is None
    np.testing.assert_array_equal(trainer.evaluate(KEY, state, 20)["info_sum/last"], [2] * 20)
    assert trainer.record(KEY, state, 4)[0].info["last"].tolist() == [0, 0, 2, 0]
