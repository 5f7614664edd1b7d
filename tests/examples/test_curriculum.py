"""`examples/curriculum.py`."""

import jax
import numpy as np
import pytest

import rljax
from examples.curriculum import Curriculum, Dock
from tests.examples.combinations import FRESH, PLAIN, check_combinations, small_gru
from tests.learning.linear import KEY
from tests.support import assert_close


def test_the_range_moves_once_enough_episodes_at_its_edge_agree():
    trainer = rljax.Trainer(Dock(), rljax.mlp(Dock.action_space))
    state = jax.eval_shape(lambda: trainer.init(KEY, Curriculum(), env_params={"width": 0.0}))
    # Before each, 5 of 10 such episodes were won.
    for width, played, won, expected, left in [
        (0.5, 19, 19, 0.5, [29, 24]),
        (0.5, 21, 18, 0.52, [0, 0]),
        (0.5, 21, 10, 0.5, [0, 0]),
        (0.5, 21, 0, 0.48, [0, 0]),
        (0.99, 21, 21, 1.0, [0, 0]),
    ]:
        own = dict(env_params={"width": width}, learned={"at_edge": np.array([10, 5])})
        state = jax.tree.map(lambda _: 0, state).replace(**own)
        metrics = {"info/at_edge": played / 50, "info/won_at_edge": won / 50, "num_episodes": 50}
        after, _ = Curriculum().finish(KEY, state, None, None, metrics)
        assert_close(
            (after.env_params["width"], after.learned["at_edge"]), (expected, np.array(left))
        )


@pytest.mark.slow
def test_with_a_memory_it_is_swept_split_and_resumed(tmp_path):
    # Any episode at the edge widens the range, won or not.
    always = Curriculum(**PLAIN, min_episodes=0, widen_above=0, narrow_below=-1, widen_by=0.1)
    settings, options = (
        rljax.grid(always, value_coef=[0.1, 0.5]),
        dict(normalize_obs=True, rollout_length=24),
    )
    env_params = {"width": 0.0}
    state = check_combinations(Dock(), small_gru(Dock), settings, tmp_path, env_params, **options)
    assert state.env_params["width"] > 0


@pytest.mark.slow
def test_it_wins_over_the_whole_range_where_ppo_does_not():
    network = rljax.mlp(Dock.action_space, initial_log_scale=-1)
    trainer = rljax.Trainer(Dock(), network, num_envs=64, rollout_length=24, normalize_obs=True)
    own = Curriculum(learning_rate=1e-3, gamma=0.9)
    settings, widths = [own, own.replace(widen_by=0)], [{"width": 0.0}, {"width": 1.0}]
    result = rljax.sweep(
        FRESH, trainer, settings, num_seeds=3, num_iterations=200, env_params=widths
    )
    won, plain = result.evaluate(FRESH, env_params=widths[1])["episode_return"].mean(-1)
    print(f"share won: with the curriculum {won}, without {plain}")
    assert won.min() > 0.9 and plain.mean() < 0.5
    assert (result.states.env_params["width"][0] > 0.9).all()
