"""`examples/symmetry.py`."""

import jax
import numpy as np
import pytest
from scipy.stats import norm

import rljax
from examples.popart import PopArt, with_popart
from examples.symmetry import Park, Symmetric
from tests.examples.combinations import FRESH, PLAIN, SIZES, check_combinations, small_gru
from tests.learning.linear import KEY
from tests.support import assert_close

LINEAR = rljax.mlp(Park.action_space, hidden_sizes=())


def test_the_loss_follows_its_equation_in_the_tasks_own_units():
    trainer = rljax.Trainer(Park(), LINEAR, **SIZES, normalize_obs=True)
    algorithm = Symmetric(**PLAIN, value_coef=0, mirrored_share=0.3, mirror_coef=2)
    start = trainer.init(KEY, algorithm.replace(normalize_advantages="none"))
    state, steps = trainer.collect(start)
    stats, head = start.obs_stats, start.params["actor"]["heads"][0]

    def mean(raw):
        scaled = (raw - stats.mean) / np.sqrt(np.where(stats.var > 0, stats.var, 1e-30))
        scaled = np.where(stats.var > 0, np.clip(scaled, -10, 10), np.sign(scaled))
        return scaled @ head["kernel"][:, 0]

    here, there, action = mean(steps.raw_obs), mean(-steps.raw_obs), steps.action[..., 0]
    ratio, advantage = (
        norm.pdf(-action, there) / norm.pdf(action, here),
        trainer.advantages(state, steps)[0],
    )
    mirrored = np.minimum(ratio * advantage, np.clip(ratio, 0.8, 1.2) * advantage)
    expected = -0.7 * advantage - 0.3 * mirrored + 2 * (here + there) ** 2
    assert_close(trainer.update(state, steps)[1]["loss"], expected.mean(), 1e-4)


def test_it_gets_the_normaliser_through_another_algorithms_apply():
    class Both(PopArt, Symmetric):
        pass

    trainer = rljax.Trainer(Park(), with_popart(LINEAR), normalize_obs=True)
    assert "asymmetry" in jax.eval_shape(lambda: trainer.run(trainer.init(KEY, Both()), 1)[1])


@pytest.mark.slow
def test_with_a_memory_it_is_swept_split_and_resumed(tmp_path):
    settings = rljax.grid(Symmetric(**PLAIN), mirrored_share=[0.0, 0.5])
    check_combinations(Park(), small_gru(Park), settings, tmp_path, normalize_obs=True)


@pytest.mark.slow
def test_with_starts_off_centre_the_policy_is_symmetric():
    options = dict(num_envs=32, rollout_length=32, normalize_obs=True, normalize_rewards=True)
    trainer = rljax.Trainer(Park(), rljax.mlp(Park.action_space), **options)
    own = Symmetric(learning_rate=1e-3, gamma=0.95)
    settings = [own, own.replace(mirrored_share=0, mirror_coef=0)]
    result = rljax.sweep(FRESH, trainer, settings, num_seeds=3, num_iterations=100)

    def asymmetry(state):
        network, params = trainer.policy(state)
        means = jax.vmap(lambda obs: network.apply(params, obs)[0].mode())
        obs = trainer.record(FRESH, state, 32)[0].obs
        return float(abs(means(obs) + means(-obs)).mean() / abs(means(obs)).mean())

    ours, plain = (np.array([asymmetry(result.member(i, j)) for j in range(3)]) for i in (0, 1))
    print(f"asymmetry: {ours}, PPO {plain}; returns: {result.scores()}")
    assert ours.max() < 0.05 and plain.mean() > 0.15 and result.scores()[0].min() > -45
