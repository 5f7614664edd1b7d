import io

import numpy as np
import pytest
from scipy import stats

from rljax import anneal, plot

figure = pytest.importorskip("matplotlib.figure")


@pytest.fixture
def ax():
    return figure.Figure().subplots()


def run(returns, episodes=1, steps=10):
    returns = np.asarray(returns, np.float32)
    return {
        "episode_return": returns,
        "entropy": returns,
        "num_episodes": np.broadcast_to(episodes, returns.shape),
        "num_steps": np.full(returns.shape, steps, np.int32),
    }


def points(ax, index=0):
    return ax.lines[index].get_xydata().tolist()


def test_placeholders_and_repeated_returns_are_not_drawn(ax):
    plot.curves(run([0, 0, -900, -900, -500], episodes=[0, 0, 2, 0, 1]), ax=ax)
    assert points(ax) == [[30, -900], [50, -500]]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("environment steps", "episode return")


def test_a_learner_metric_is_drawn_whether_or_not_episodes_ended(ax):
    plot.curves(run([0, np.nan, 2], episodes=0), metric="entropy", ax=ax)
    assert points(ax) == [[10, 0], [30, 2]]


def test_a_skipped_iteration_is_left_out_and_a_true_zero_is_not(ax):
    metrics = {"loss": [3, 0, 0, 0, 1], "grad_norm": [1, 0, 0, 2, 1]}
    metrics["skipped_updates"] = [0, 4, 0, 1, 2]
    plot.curves(metrics, metric="loss", ax=ax)
    plot.curves(metrics, metric="skipped_updates", ax=ax)
    assert points(ax, 0) == [[1, 3], [3, 0], [4, 0], [5, 1]]
    assert len(points(ax, 1)) == 5


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (dict(gamma=[0.9, 0.99], rate=[0.1, 0.2, 0.3]), [[0, 1, 2], [3, 4, 5]]),
        (dict(rate=[0.3, 0.1, 0.2], gamma=[0.9, 0.99]), [[2, 5], [0, 3], [1, 4]]),
        (dict(rate=[anneal(x, 0, 9) for x in (0.1, 0.2, 0.3)], g="ab"), [[0, 3], [1, 4], [2, 5]]),
        (dict(label=["a", "b", "c"], gamma=[0.99, 0.9]), [[3, 0], [4, 1], [5, 2]]),
    ],
)
def test_a_heatmap_finds_each_setting_by_its_values(ax, fields, expected):
    grid = np.float32([(gamma, rate) for gamma in (0.9, 0.99) for rate in (0.1, 0.2, 0.3)]).tolist()
    ranking = [
        {"index": i, "iqm": i, "setting": {"gamma": gamma, "rate": rate}}
        for i, (gamma, rate) in enumerate(grid)
    ]
    plot.heatmap(ranking[::-1], ax=ax, **fields)
    assert ax.images[0].get_array().tolist() == expected
    with pytest.raises(ValueError, match=r"gamma=0\.99, which is not among"):
        plot.heatmap(ranking, ax=ax, gamma=[0.9, 0.95], rate=[0.1, 0.2, 0.3])


def test_a_seed_counts_only_from_its_first_episode(ax):
    plot.curves(run([[0, -6, -2], [-8, -8, -4]], episodes=[[0, 1, 1], [1, 0, 1]]), ax=ax)
    assert points(ax) == [[10, -8], [20, -6], [30, -3]]
    assert not ax.collections and "interval" not in ax.get_ylabel()


def test_a_band_needs_three_seeds(ax):
    plot.curves(run([[0, 1, 1], [2, 2, 2], [3, 3, 3]], episodes=[[0, 1, 1], *[[1] * 3] * 2]), ax=ax)
    band = {tuple(point) for point in ax.collections[0].get_paths()[0].vertices}
    assert band == {(20, -1), (20, 5), (30, -1), (30, 5)}


@pytest.mark.parametrize("metric", ["episode_return", "entropy"])
@pytest.mark.parametrize("length", [6, 900])
@pytest.mark.parametrize("start", [0, 3])
def test_seeds_that_turn_nan_count_as_the_worst(ax, metric, length, start):
    returns = np.repeat(np.arange(1.0, 9)[:, None], length, 1)
    returns[:2, start:] = np.nan
    plot.curves(run(returns), metric=metric, ax=ax)
    assert set(ax.lines[0].get_ydata()) == {4.5}


def test_a_seed_is_the_worst_until_it_recovers_also_if_it_was_given_up(ax):
    others = [run([x] * 4) for x in (1, 2, 3)]
    plot.curves([[run([9, np.nan, 9, 9]), *others], [run([9, np.nan]), *others]], ax=ax)
    assert [list(x.get_ydata()) for x in ax.lines] == [[2.5, 1.5, 2.5, 2.5], [2.5, 1.5, 1.5, 1.5]]
    plot.curves(run([[1, np.nan], [3, 3]]), ax=ax)
    np.testing.assert_array_equal(ax.lines[2].get_ydata(), [2, np.nan])


def test_a_seed_that_ends_no_more_episodes_stays_in_the_curve(ax):
    plot.curves(run([[1, 1, 1], [3, 3, 3]], episodes=[[1, 0, 0], [1, 1, 1]]), ax=ax)
    assert points(ax) == [[10, 2], [20, 2], [30, 2]]


def test_a_sweep_has_one_curve_a_setting(ax):
    returns = np.arange(24).reshape(4, 2, 3)
    plot.curves(run(returns), ax=ax)
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], returns.mean(axis=1))


def test_a_curve_is_the_interquartile_mean_and_tasks_are_resampled_apart(ax):
    rng = np.random.default_rng(0)
    tasks = rng.normal(size=(3, 8, 2)) + np.array([0, 3, 6])[:, None, None]
    tasks[0, 0] = 1e6
    plot.curves([[run(task) for task in tasks]], ax=ax)
    middle = stats.trim_mean(tasks.reshape(24, 2), 0.25)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), middle, rtol=1e-5)

    def iqm(*samples, axis):
        return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    expected = stats.bootstrap(tasks[..., 0], iqm, method="percentile", rng=rng).confidence_interval
    band = [y for x, y in ax.collections[0].get_paths()[0].vertices if x == 10]
    # Resampled as one pool, it would be more than twice as wide.
    widened = middle[0] + (np.array(expected) - middle[0]) * 8 / 6
    np.testing.assert_allclose([min(band), max(band)], widened, atol=0.1)


def test_a_curve_over_tasks_starts_when_each_has_ended_an_episode(ax):
    early, late = run([[1, 1]] * 2), run([[0, 3]] * 2, episodes=[0, 1])
    plot.curves([[early, late]], ax=ax)
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), [np.nan, 2])


def test_seeds_may_differ_in_length(ax):
    plot.curves([[run([1, 2, 3]), run([3, 4])], run([7])], labels=["a", "b"], ax=ax)
    assert points(ax, 0) == [[10, 2], [20, 3], [30, 3]]
    assert points(ax, 1) == [[10, 7]]


def test_a_long_run_is_averaged_by_episode_and_its_steps_do_not_overflow(ax):
    plot.curves(run([1, 5] * 1500, episodes=[3, 1] * 1500, steps=2**30), ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), np.full(150, 2.0))
    assert ax.lines[0].get_xdata()[-1] == pytest.approx(3000 * 2**30, rel=0.01)


@pytest.mark.parametrize("metrics", [run([0, 0], episodes=0), run([]), run([[0], [0]], episodes=0)])
def test_a_run_without_episodes_says_so(ax, metrics):
    plot.curves(metrics, ax=ax)
    assert points(ax) == []
    assert ax.texts[0].get_text() == "no episode has ended"


def test_users_text_stays_text(ax):
    labels, name = ["_hidden", r"$\broken{$"], r"info/$\broken{$"
    plot.curves([run([1]) | {name: [2]}] * 2, metric=name, labels=labels, ax=ax)
    ax.figure.savefig(io.BytesIO())
    assert [text.get_text() for text in ax.get_legend().get_texts()] == labels


@pytest.mark.parametrize(
    ("metrics", "options", "message"),
    [
        (run([1]), {"metric": "reward"}, "no metric 'reward'.*episode_return"),
        ({"episode_return": [1]}, {}, "no metric 'num_episodes'"),
        (run([1]), {"labels": ["a", "b"]}, "labels must be a list of 1"),
        (run([1]) | {"num_steps": [1, 2]}, {}, r"num_steps \(2,\)"),
        (run(1), {}, "share one shape"),
        ([], {}, "no run"),
    ],
)
def test_bad_input_is_named(ax, metrics, options, message):
    with pytest.raises(ValueError, match=message):
        plot.curves(metrics, ax=ax, **options)


def test_heatmap_puts_each_score_at_its_setting(ax):
    ranking = [{"index": i, "iqm": 10.0 * i} for i in (5, 4, 3, 2, 1)]
    ranking.append({"index": 0, "iqm": np.nan})
    plot.heatmap(ranking, gamma=[0.9, r"$\broken{$"], learning_rate=[1e-4, 1e-3, 1e-2], ax=ax)
    ax.figure.savefig(io.BytesIO())
    assert ax.images[0].get_array().tolist() == [[None, 10, 20], [30, 40, 50]]
    assert (ax.get_ylabel(), ax.get_xlabel()) == ("gamma", "learning_rate")
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["0.0001", "0.001", "0.01"]
    with pytest.raises(ValueError, match="make 4 settings, but ranking has 6"):
        plot.heatmap(ranking, gamma=[1, 2], learning_rate=[1, 2], ax=ax)
    with pytest.raises(ValueError, match="two fields"):
        plot.heatmap(ranking, gamma=range(6), ax=ax)
