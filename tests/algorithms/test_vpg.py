import jax
import numpy as np
import pytest

import rljax
from tests.learning import linear
from tests.learning.linear import KEY, LEARNER, OBS, ONE_STEP, PARAMS, random_trajectory, update
from tests.support import assert_close

WEIGHTS = np.linspace(-0.3, 0.3, 10).astype(np.float32)
# Each baseline meets each normalisation, and every other option occurs with each baseline.
OPTIONS = [
    dict(baseline=baseline, **options)
    for baseline in ("critic", "linear", None)
    for options in (
        dict(normalize_advantages="batch", positive_advantages=baseline == "critic"),
        dict(
            normalize_advantages="episode",
            positive_advantages=baseline != "critic",
            softplus_entropy=True,
        ),
        dict(normalize_advantages="none", entropy_method="max", softplus_entropy=baseline is None),
    )
]


def features(obs, step):
    x, u = np.clip(obs.astype(float), -10, 10), step[..., None] / 100
    return np.concatenate([x, x**2, u, u**2, u**3, u**0], -1)


def episodes_of(steps):
    """Yields the rows and the column of each episode."""
    ended = steps.terminated | steps.truncated
    for column in range(ended.shape[1]):
        for rows in np.split(np.arange(len(ended)), np.flatnonzero(ended[:-1, column]) + 1):
            yield rows, column


def start(options):
    vpg = rljax.VPG(gamma=0.9, gae_lambda=0.8, entropy_coef=0.2, **options, **ONE_STEP)
    state = LEARNER.init(KEY, vpg, OBS)
    return vpg, state.replace(learned={"baseline": WEIGHTS}) if state.learned else state


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_one_sgd_step_is_the_gradient_written_by_hand(options):
    steps, (vpg, state) = random_trajectory(), start(options)
    state, _ = LEARNER.update(KEY, state, steps)

    position = np.zeros((6, 4))
    for rows, column in episodes_of(steps):
        position[rows, column] = np.arange(len(rows))
    value, next_value = {
        "critic": (steps.obs @ PARAMS["v"], steps.next_obs @ PARAMS["v"]),
        "linear": (
            features(steps.obs, position) @ WEIGHTS,
            features(steps.next_obs, position + 1) @ WEIGHTS,
        ),
        None: np.zeros((2, 6, 4)),
    }[vpg.baseline]
    bonus, slope = linear.entropy(steps.obs), 1.0
    if vpg.softplus_entropy:
        bonus, slope = np.log1p(np.exp(bonus)), 1 / (1 + np.exp(-bonus))
    if vpg.entropy_method == "max":
        steps, slope = steps.replace(reward=steps.reward + 0.2 * bonus), 0.0
    advantage, target = linear.advantages_by_loop(steps, value, next_value, 0.9, 0.8)
    if vpg.normalize_advantages == "batch":
        advantage = linear.standardize(advantage)
    if vpg.normalize_advantages == "episode":
        for where in episodes_of(steps):
            advantage[where] = linear.standardize(advantage[where])
    if vpg.positive_advantages:
        advantage -= advantage.min()
    d_value = 0.5 * (value - target) * (vpg.baseline == "critic")
    assert_close(state.params, linear.descend(steps, -advantage, -0.2 * slope, d_value))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_padding_changes_nothing(options):
    """Logged episodes, with no values or log-probabilities, and NaN in the padding."""
    episodes = []
    for seed, length in enumerate([1, 5, 3, 7]):
        last = np.arange(length) == length - 1
        ends = dict(terminated=last & (seed % 2 == 0), truncated=last & (seed % 2 == 1))
        episodes.append(random_trajectory(seed, (length,), **ends))
    packed = jax.tree.map(lambda *x: np.concatenate(x).reshape(16, 1, *x[0].shape[1:]), *episodes)
    padded, mask = rljax.pad_episodes(episodes, length=11)
    padded = linear.spoil(jax.tree.map(np.asarray, padded), np.asarray(mask))

    _, state = start(options)
    (expected, expected_metrics), (actual, metrics) = (
        LEARNER.update(KEY, state, steps) for steps in (packed, padded)
    )
    assert_close((actual.params, metrics), (expected.params, expected_metrics))
    if state.learned:
        x = features(packed.obs[:, 0], np.concatenate([np.arange(n) for n in [1, 5, 3, 7]]))
        assert_close(x @ actual.learned["baseline"], x @ expected.learned["baseline"], 2e-2)


def test_the_linear_baseline_starts_at_zero_and_is_refitted_by_least_squares():
    never = np.zeros((50, 8), bool)
    steps = random_trajectory(shape=(50, 8), terminated=never, truncated=never)
    steps = steps.replace(obs=6 * steps.obs, reward=steps.reward + steps.obs[..., 0] ** 2)
    state, metrics = update(rljax.VPG(baseline="linear", gamma=0.5), steps)

    returns, _ = linear.advantages_by_loop(steps, *np.zeros((2, 50, 8)), 0.5, 1.0)
    assert_close(metrics["value_loss"], (returns**2).mean() / 2)
    x = features(steps.obs, np.arange(50)[:, None] + never).reshape(400, -1)
    fitted = x @ np.linalg.lstsq(x, returns.ravel())[0]
    assert_close(x @ state.learned["baseline"], fitted, 2e-2)

    after, _ = LEARNER.update(KEY, state, steps.replace(reward=steps.reward + np.inf))
    assert_close(after.learned["baseline"], state.learned["baseline"], 0)


def test_contradictory_options_are_refused_with_the_reason():
    with pytest.raises(ValueError, match="centring"):
        rljax.VPG(entropy_method="max", entropy_coef=0.1)
    with pytest.raises(ValueError, match="baseline"):
        rljax.VPG(baseline="mlp")
    with pytest.warns(UserWarning, match="without entropy_coef"):
        rljax.VPG(softplus_entropy=True)
    with pytest.warns(UserWarning, match="value_coef has no effect"):
        rljax.VPG(baseline=None, value_coef=1.0)
    with pytest.raises(ValueError, match="at most 1024"):
        LEARNER.init(KEY, rljax.VPG(baseline="linear"), np.zeros(2000))
