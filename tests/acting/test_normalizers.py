import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rljax
from rljax._acting import normalizers
from rljax._core.statistics import Counter, RunningStats
from tests.support import assert_close
from tests.training.toys import KEY, Clock, linear


def test_running_statistics_equal_those_of_all_live_finite_samples():
    rng = np.random.default_rng(0)
    x, mask = rng.normal(3, 2, (4, 5, 6, 2)).astype(np.float32), rng.random((4, 5, 6)) < 0.7
    x[~mask], x[0, 0, 0], mask[2] = np.nan, np.inf, False
    stats = RunningStats.like(jnp.zeros(2))
    for rows, live in zip(x, mask, strict=True):
        stats = stats.update(jnp.asarray(rows), live, None)
    good = x[mask & np.isfinite(x).all(-1)]
    assert_close((stats.mean, stats.var), (good.mean(0), good.var(0)))
    assert int(stats.count) == len(good)


def test_a_large_mean_does_not_cancel_the_variance():
    x = jnp.float32([[1800], [1800.1], [1800.2]])
    stats = RunningStats.like(x[0, 0]).update(x, None, None)
    np.testing.assert_allclose(stats.var, 0.006663, rtol=1e-3)


def test_a_sample_that_overflows_when_squared_is_left_out():
    stats = RunningStats.like(jnp.zeros(()), 1e-8).update(jnp.float32([[1, 3]]), None, None)
    after = stats.update(jnp.float32([[1e30, 0]]), None, None)
    assert_close((after.mean, after.var), (stats.mean, stats.var), 0)


def test_each_feature_is_on_its_own_and_a_constant_one_becomes_zero():
    x = np.random.default_rng(0).normal(50, 2, (3, 37, 7, 7)).astype(np.float32)
    x[..., 1:] = 1e20, 273.15, 1e5, np.nan, np.inf, 1e30
    x[:, ::2, :, 6] *= -1
    stats = RunningStats.like(jnp.zeros(7))
    for rows in x:
        stats = stats.update(jnp.asarray(rows), None, None)
    assert_close((stats.mean[0], stats.var[0]), (x[..., 0].mean(), x[..., 0].var()))
    assert not normalizers.normalize_obs(stats, x)[..., 1:4].any()


def test_counts_move_past_the_limits_of_float32_and_int32():
    for start in (2**24, 2**31 - 1, 2**32 - 1):
        counter = Counter(high=jnp.uint32(0), low=jnp.uint32(start))
        assert int(counter.add(jnp.int32(1))) == start + 1
    trainer = rljax.Trainer(Clock(), linear(), num_envs=2, rollout_length=4)
    state = trainer.init(KEY, rljax.VPG()).replace(step_count=counter)
    assert trainer.collect(state)[0].steps == 2**32 + 7


def test_statistics_still_move_when_a_batch_is_a_tiny_share_of_all():
    def merge(stats, _):
        return stats.update(jnp.float32([[99.5, 101.5]]), None, None), None

    # Each batch moves the mean by a hundredth of float32's spacing.
    seen = Counter(high=jnp.uint32(0), low=jnp.uint32(10**7))
    stats = RunningStats.like(jnp.zeros(())).replace(mean=jnp.float32(100), count=seen)
    stats = jax.lax.scan(merge, stats, length=100_000)[0]
    share = 2e5 / (1e7 + 2e5)
    assert_close((stats.mean - 100, stats.var), (0.5 * share, 1 + 0.25 * share * (1 - share)))


@pytest.mark.parametrize(("epsilon", "after_limit"), [(0.0, [1.75, 1.875]), (1e-8, [1, 1.5])])
def test_the_running_return_passes_a_time_limit_except_in_cleanrls_arithmetic(epsilon, after_limit):
    ones, at = jnp.ones((5, 1)), jnp.arange(5)[:, None]
    steps = rljax.Trajectory(
        obs=ones, action=ones, reward=ones, terminated=at == 3, truncated=at == 1
    )
    stats = RunningStats.like(jnp.zeros(()), epsilon)
    stats, last = normalizers.update_reward_stats(stats, jnp.zeros(1), steps, 0.5, None)
    returns = np.array([1, 1.5, *after_limit, 1])
    assert_close((stats.mean, stats.var, last), (returns.mean(), returns.var(), np.ones(1)))


@pytest.mark.parametrize("unit_free", [False, True])
def test_both_normalisers_in_a_trainer(unit_free):
    class Spy(rljax.VPG):
        def loss(self, key, params, apply, batch):
            loss, _ = super().loss(key, params, apply, batch)
            return loss, {"reward": batch.reward}

    options = dict(normalize_obs=True, normalize_rewards=True, unit_free=unit_free)
    trainer = rljax.Trainer(
        Clock(truncate=False), linear(), num_envs=1, rollout_length=6, **options
    )
    state, first = trainer.collect(trainer.init(KEY, Spy(gamma=0.9)))
    # All resets show 0, so only a feature's sign is known at first.
    assert_close(first.obs.ravel(), np.array([0, 1, 1 if unit_free else 2] * 2))
    state, metrics = trainer.update(state, first)
    returns = np.array([1, 1.9, 2.71])
    of_mean = unit_free * returns.mean() / normalizers.MAX_MEAN_RETURN
    assert_close(metrics["reward"], 1 / np.hypot(returns.std(), of_mean))
    second = trainer.collect(state)[1]
    assert_close(second.obs.ravel(), np.array([-1, 0, 1] * 2) / np.std([0, 1, 2]))


def test_scaling_clips_to_ten_and_hides_no_infinity():
    stats = RunningStats.like(jnp.zeros(())).replace(var=jnp.float32(4))
    scaled = normalizers.scale_rewards(stats, jnp.float32([-100, 6, 100, np.inf]), 10)
    assert scaled.tolist() == [-10, 3, 10, np.inf]
