"""A sweep's members are scored by what they do now, and ranked by those scores."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import rljax
from rljax._training.ranking import iqm_interval, is_fair, late_means, rank
from tests.support import assert_close, compilations
from tests.training.toys import KEY, linear


@dataclasses.dataclass(frozen=True)
class Tightrope:
    """Action 0 falls off, and action 1 is paid until the limit of 200 steps."""

    pay: float = 1.0
    action_space = rljax.Discrete(2)

    def with_params(self, params):
        return Tightrope(**params)

    def reset(self, key):
        return 0, jnp.ones(1)

    def step(self, key, steps, action):
        return steps + 1, rljax.TimeStep(
            obs=jnp.ones(1),
            reward=self.pay * action,
            terminated=action == 0,
            truncated=steps == 199,
            info={"steps": steps + 1},
        )


@pytest.fixture(scope="module")
def trainer():
    return rljax.Trainer(Tightrope(), linear(), num_envs=4, rollout_length=8)


@pytest.fixture(scope="module")
def result(trainer):
    """The second setting falls at first, and then never again."""
    settings = rljax.grid(rljax.VPG(), learning_rate=[0, 0])
    options = dict(num_seeds=2, num_iterations=2, env_params=[{"pay": 1}, {"pay": 2}])
    early = rljax.sweep(KEY, trainer, settings, **options)
    params = early.states.params.at[1, :, 0, 1].set(50)
    late = early.replace(states=early.states.replace(params=params)).run(8)
    return late.replace(metrics=jax.tree.map(lambda *x: np.dstack(x), early.metrics, late.metrics))


def test_a_member_that_ended_no_late_episode_is_played(result):
    assert result.metrics["episode_return"][1].max() < 20
    scores = result.scores()
    assert_close(scores[0], result.metrics["episode_return"][0, :, -1])
    assert scores[1].tolist() == [400, 400]
    assert result.scores("info/steps")[1].tolist() == [200, 200]
    # The whole run shows only its early falls, and none of the episodes that took most of it.
    assert result.scores(last=1, max_steps=30)[1].tolist() == [60, 60]
    assert [(row["index"], row["iqm"] == 400) for row in result.ranking()] == [(1, 1), (0, 0)]


@dataclasses.dataclass(frozen=True)
class Hazard:
    """Pays 1 a step for up to 400 steps. It falls, or gives a NaN, by chance."""

    fall: float = 0.0
    glitch: float = 0.0
    action_space = rljax.Discrete(2)

    def with_params(self, params):
        return Hazard(**params)

    def reset(self, key):
        return 0, jnp.ones(1)

    def step(self, key, steps, action):
        chance = jax.random.uniform(key)
        return steps + 1, rljax.TimeStep(
            obs=jnp.ones(1),
            reward=jnp.where(1 - chance < self.glitch, jnp.nan, 1.0),
            terminated=chance < self.fall,
            truncated=steps == 399,
        )


def expected_length(fall):
    return (1 - (1 - fall) ** 400) / fall


def test_a_wide_sweep_is_not_scored_by_its_short_episodes():
    trainer = rljax.Trainer(Hazard(), linear(), num_envs=512, rollout_length=8)
    tasks = [(5e-4, 0), (4e-3, 0), (0, 1e-3), (0, 2)]
    tasks = [{"fall": fall, "glitch": glitch} for fall, glitch in tasks]
    options = dict(num_seeds=4, num_iterations=58, env_params=tasks)
    scores = rljax.sweep(KEY, trainer, [rljax.VPG()] * 4, **options).scores().mean(1)
    # An episode that the simulator broke is left out, and only those leave no score.
    expected = [expected_length(5e-4), expected_length(4e-3), 400, np.nan]
    np.testing.assert_allclose(scores, expected, atol=20)


@pytest.mark.parametrize("fall", [5e-4, 4e-3])
def test_every_window_that_is_used_is_near_the_truth(fall):
    rng, age, ended = np.random.default_rng(0), np.zeros(2048, int), []
    for _ in range(2400):
        age += 1
        is_end = (rng.random(age.shape) < fall) | (age == 400)
        ended.append((is_end.sum(), age[is_end].sum()))
        age[is_end] = 0
    count, total = np.reshape(ended, (-1, 24, 2)).sum(1).T
    whole = dict(num_episodes=count, episode_length=total / np.maximum(count, 1))
    whole["num_steps"] = np.full(100, 24 * 2048)
    used = []
    for start, stop in zip(*np.triu_indices(101, 1), strict=True):
        part = {name: x[start:stop] for name, x in whole.items()}
        if is_fair(part, 1, 2048):
            used.append(late_means(part, "episode_length", 1))
    assert len(used) > 1000
    np.testing.assert_allclose(used, expected_length(fall), rtol=0.06)


def test_a_played_member_samples_from_its_own_key(trainer, result):
    idle = result.replace(metrics=result.metrics | {"num_episodes": np.zeros((2, 2, 10), int)})
    for seed in range(2):
        member = result.member(0, seed)
        alone = trainer.evaluate(member.key, member, greedy=False)["episode_return"].mean()
        assert idle.scores()[0, seed] == pytest.approx(alone)


def test_evaluate_gives_each_members_own_episodes(trainer, result):
    for options in dict(greedy=False), dict(max_steps=7, env_params={"pay": 3}):
        episodes = result.evaluate(KEY, 5, **options)
        for run in np.ndindex(2, 2):
            alone = trainer.evaluate(KEY, result.member(*run), 5, **options)
            assert_close({name: x[run] for name, x in episodes.items()}, alone)
    with compilations() as compiled:
        other = result.evaluate(KEY, 5, max_steps=7, env_params={"pay": 5})
    assert compiled == [] and (other["episode_return"][1] == 35).all()
    with pytest.raises(TypeError, match="gready"):
        result.evaluate(KEY, gready=False)
    with pytest.raises(ValueError, match=r"num_episodes=1000000000000 .* GiB"):
        result.evaluate(KEY, 10**12)


def test_the_ranking_equals_scipys_trimmed_mean_and_bootstrap():
    scores = np.random.default_rng(0).normal(size=(3, 12)) + np.array([0, 2, 1])[:, None]
    scores[0, 0] = 1e6
    rows = rank(scores)
    assert [row["index"] for row in rows] == [1, 2, 0]

    def iqm(x, axis=0):
        return scipy.stats.trim_mean(x, 0.25, axis)

    for row in rows[:2]:
        own = scores[row["index"]]
        interval = scipy.stats.bootstrap((own,), iqm, method="percentile", rng=0)
        assert row["iqm"] == pytest.approx(iqm(own))
        widened = iqm(own) + (np.array(interval.confidence_interval) - iqm(own)) * 12 / 10
        assert (row["low"], row["high"]) == pytest.approx(widened, abs=0.1)


@pytest.mark.parametrize("law", [scipy.stats.norm, scipy.stats.lognorm(1)])
@pytest.mark.parametrize("shape", [(1, 3), (1, 4), (1, 5), (3, 3)])
def test_the_interval_holds_the_truth_from_three_seeds_on(law, shape):
    truth = law.expect(lb=law.ppf(0.25), ub=law.ppf(0.75), conditional=True)
    samples = law.rvs(size=(500, *shape), random_state=0)
    _, low, high = np.transpose([iqm_interval(x) for x in samples])
    assert np.mean((low <= truth) & (truth <= high)) >= 0.92


@pytest.mark.parametrize("seeds", [[1.0], [1.0, 2.0]])
def test_fewer_seeds_have_no_interval(seeds):
    (row,) = rank(np.array([seeds]))
    np.testing.assert_equal(row, dict(index=0, iqm=np.mean(seeds), low=np.nan, high=np.nan))


def test_a_late_mean_counts_only_episodes_that_ended_in_its_window():
    metrics = dict(
        episode_return=np.array([[0, 0, 0], [0, -9, -3], [-2, -2, -2]], float),
        num_episodes=np.array([[0, 0, 0], [0, 1, 2], [1, 0, 0]]),
    )
    np.testing.assert_equal(late_means(metrics, "episode_return", 1), [np.nan, -5, -2])
    np.testing.assert_equal(late_means(metrics, "episode_return", 0.6), [np.nan, -5, np.nan])
