"""The normalisers' statistics pass over a spike, and over nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rljax
from rljax._acting.normalizers import update_reward_stats
from rljax._core.statistics import RunningStats
from tests.support import assert_close
from tests.training.toys import KEY, Guess, linear

# Batches, steps, copies.
SHAPE = (40, 10, 64)


def history(x, epsilon=0.0):
    """The statistics after each batch of `x`, seeded from one step, as a trainer's are."""

    def merge(stats, rows):
        return (stats := stats.update(rows, None, None)), stats

    stats = RunningStats.like(jnp.zeros(x.shape[3:]), epsilon).seeded(jnp.asarray(x[0, :1]), None)
    return jax.lax.scan(merge, stats, x)[1]


def reward_history(rewards, ends, gamma=0.9):
    def merge(carried, rows):
        reward, end = rows
        steps = rljax.Trajectory(
            obs=end, action=end, reward=reward, terminated=end, truncated=end & False
        )
        return (carried := update_reward_stats(*carried, steps, gamma, None)), carried

    start = RunningStats.like(jnp.zeros(())), jnp.zeros(SHAPE[2])
    return jax.lax.scan(merge, start, (np.float32(rewards), ends))[1]


def returns_by_loop(rewards, ends, gamma=0.9):
    total, returns = 0, []
    for reward, end in zip(np.concatenate(rewards), np.concatenate(ends), strict=True):
        returns.append(total := gamma * total + reward)
        total = np.where(end, 0, total)
    return np.reshape(returns, SHAPE)


def test_clean_streams_give_numpys_figures():
    rng, batch = np.random.default_rng(0), np.indices(SHAPE)[0]
    normal = rng.normal(size=SHAPE)
    features = {
        "normal": 1e6 + 1e3 * normal,
        "skewed": rng.lognormal(size=SHAPE),
        "heavy tails": rng.standard_t(4, SHAPE),
        "a rare flag": rng.random(SHAPE) < 1e-4,
        "noise and contacts": np.where(rng.random(SHAPE) < 0.1, 50, 1e-9) * normal,
        "zero, then moving": np.where(batch < 20, 0, 1e5 * normal),
        "constant, then moving": 9.81 + np.where(batch < 20, 0, normal),
        "a lasting change of scale": np.where(batch < 20, 1e-4, 1e4) * normal,
        "a lasting shift": np.where(batch < 20, 0, 1e5) + normal,
    }
    x = np.stack(list(features.values()), -1).astype(np.float32)
    stats = history(x)
    for i, name in enumerate(features):
        for count in (1, 21, 40):
            own = x[:count, ..., i].astype(float)
            actual = stats.mean[count - 1, i], stats.var[count - 1, i] ** 0.5
            expected = pytest.approx((own.mean(), own.std()), abs=1e-4 * own.std())
            assert actual == expected, (name, count)


@pytest.mark.parametrize("batch", [0, 20])
def test_spikes_of_many_sizes_are_left_out_but_not_in_cleanrls_arithmetic(batch):
    normal = np.random.default_rng(0).normal(size=SHAPE)
    x = np.stack([normal, 1e-6 * normal, 9.81 + 0 * normal], -1).astype(np.float32)
    is_spike = np.zeros(SHAPE, bool)
    is_spike[batch, :4, 7] = True
    x[is_spike] *= np.float32([[1e8], [-1e5], [1e12], [1e30]])
    stats, rest = history(x), x[~is_spike].astype(float)
    np.testing.assert_allclose(stats.var[-1], rest.var(0), rtol=1e-4)
    assert stats.mean[-1, 2] == np.float32(9.81)
    assert history(np.clip(x, -1e9, 1e9), epsilon=1e-8).var[-1, 0] > 1e9


def test_a_lasting_change_gets_through_with_a_spike_in_it():
    x = np.random.default_rng(0).normal(size=(*SHAPE, 1)).astype(np.float32)
    x[20:] *= 1e4
    clean = history(x).var[-1]
    x[20, 3, 3] = 1e12
    assert_close(history(x).var[-1] / clean, np.ones(1), 1e-2)


@pytest.mark.parametrize("name", ["dense", "sparse", "late", "changing", "with a prize"])
def test_clean_rewards_give_numpys_figures(name):
    rng, batch = np.random.default_rng(0), np.indices(SHAPE)[0]
    normal, ends = rng.normal(size=SHAPE), rng.random(SHAPE) < 0.02
    rewards = {
        "dense": 1 + normal,
        "sparse": rng.random(SHAPE) < 3e-4,
        "late": 1e6 * (batch > 30) * (rng.random(SHAPE) < 1e-3),
        "changing": np.where(batch < 20, 1e-3, 1e3) * normal,
        "with a prize": normal + 100 * ends,
    }[name]
    stats, returns = reward_history(rewards, ends)[0], returns_by_loop(rewards, ends)
    assert returns.std() > 0
    np.testing.assert_allclose(stats.var[-1], returns.var(), rtol=1e-3)


@pytest.mark.parametrize("batch", [0, 20])
def test_a_spike_of_reward_is_not_carried(batch):
    rewards, ends = np.random.default_rng(0).normal(size=SHAPE), np.zeros(SHAPE, bool)
    clean = returns_by_loop(rewards, ends)
    rewards[batch, 5, 5] = -1e8
    stats, carried = reward_history(rewards, ends)
    assert stats.var[-1] ** 0.5 == pytest.approx(clean.std(), rel=0.25)
    assert abs(carried).max() < 20


def test_a_prize_that_keeps_coming_sets_the_scale():
    rng = np.random.default_rng(0)
    ends = rng.random(SHAPE) < 2e-3
    rewards = 0.01 * rng.normal(size=SHAPE) + 1000 * ends
    expected = returns_by_loop(rewards, ends).std()
    assert reward_history(rewards, ends)[0].var[-1] ** 0.5 == pytest.approx(expected, rel=0.3)


@pytest.mark.slow
def test_a_rare_large_reward_is_learnt():
    class Lottery:
        """Action 0 pays about 1. Action 1 pays 10,000 once in 1,000 steps."""

        action_space = rljax.Discrete(2)

        def reset(self, key):
            return (), jnp.zeros(1)

        def step(self, key, env_state, action):
            chance = jax.random.uniform(key)
            reward = jnp.where(action, 1e4 * (chance < 1e-3), 0.5 + chance)
            obs = jnp.zeros(1)
            return (), rljax.TimeStep(obs=obs, reward=reward, terminated=True, truncated=False)

    trainer = rljax.Trainer(Lottery(), linear(), num_envs=256, normalize_rewards=True)
    state, _ = trainer.run(trainer.init(KEY, rljax.PPO(learning_rate=0.01)), 30)
    assert trainer.collect(state)[1].action.mean() > 0.9


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_difference_of_rounding_is_no_signal(dtype):
    gravity = dtype(9.81)
    nearby, other = np.nextafter(gravity, dtype(10)), dtype(10)
    jitters = np.random.default_rng(0).random(SHAPE) < 0.5
    x = np.stack([np.full(SHAPE, gravity), np.where(jitters, gravity, nearby)], -1)
    stats = jax.tree.map(lambda x: x[-1], history(x))
    assert not stats.standardize(np.array([[gravity] * 2, [nearby] * 2])).any()
    assert (stats.standardize(np.array([other] * 2)) >= 1).all()


@pytest.mark.parametrize("offset", [np.int32(1_700_000_000), np.uint32(4_000_000_000)])
def test_large_integers_keep_their_last_digits(offset):
    x = np.random.default_rng(0).integers(30, size=(*SHAPE, 1)).astype(offset.dtype)
    stats = jax.tree.map(lambda x: x[-1], history(x + offset))
    assert_close(stats.standardize(x[0] + offset), (x[0] - x.mean()) / x.std(), 1e-3)


def test_a_network_reads_large_integers_as_it_reads_small_ones():
    def entropies(offset):
        env = Guess(lambda coin: offset + 29 * coin[None])
        network = rljax.mlp(env.action_space, hidden_sizes=())
        trainer = rljax.Trainer(env, network, rollout_length=32, normalize_obs=True)
        return trainer.run(trainer.init(KEY, rljax.VPG(learning_rate=0.1)), 10)[1]["entropy"]

    assert_close(large := entropies(1_700_000_000), entropies(0), 1e-3)
    assert large[-1] < 0.55
