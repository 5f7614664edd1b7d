"""garage's functions against NumPy loops."""

from functools import partial

import jax
import numpy as np
import pytest

from rljax.compat import garage
from tests.compat.loops import assert_close, draw, suffix_sums

VALIDS = np.array([3, 5])
LIVE = np.arange(5) < VALIDS[:, None]
REWARDS, BASELINES = LIVE * draw(0, 2, 2, 5)
LOG_LIKELIHOODS, ENTROPIES = draw(1, 2, 2, 5)
DATA = REWARDS, BASELINES, LOG_LIKELIHOODS, ENTROPIES, VALIDS
PATH = {"observations": [[1.0], [2.0]], "actions": [0, 1], "rewards": [1, 2]}


def advantages(discount, gae_lambda, baselines, rewards):
    next_values = np.pad(baselines[:, 1:], [(0, 0), (0, 1)])
    return suffix_sums(rewards + discount * next_values - baselines, discount * gae_lambda)


def objective(
    rewards,
    baselines,
    log_likelihoods,
    entropies,
    valids,
    discount=0.99,
    gae_lambda=1.0,
    center_adv=True,
    positive_adv=False,
    entropy_method="no_entropy",
    policy_ent_coeff=0.0,
    use_softplus_entropy=False,
    stop_entropy_gradient=False,
):
    bonus = policy_ent_coeff * (np.log1p(np.exp(entropies)) if use_softplus_entropy else entropies)
    rewards = rewards + (entropy_method == "max") * bonus
    weights = advantages(discount, gae_lambda, baselines, rewards)
    for row, n in zip(weights, valids, strict=True):
        if center_adv:
            row[:] = (row - row[:n].mean()) / np.sqrt(row[:n].var(ddof=1) + 1e-8) if n > 1 else 0
    weights -= positive_adv * weights.min()
    terms = log_likelihoods * weights + (entropy_method == "regularized") * bonus
    return np.mean([x for row, n in zip(terms, valids, strict=True) for x in row[:n]])


REGULARIZED = dict(entropy_method="regularized", policy_ent_coeff=0.3)
MAX = dict(entropy_method="max", policy_ent_coeff=0.3, center_adv=False, stop_entropy_gradient=True)


@pytest.mark.parametrize("positive_adv", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(center_adv=False, discount=0.8, gae_lambda=1.5),
        REGULARIZED,
        REGULARIZED | dict(use_softplus_entropy=True, stop_entropy_gradient=True),
        REGULARIZED | dict(center_adv=False, policy_ent_coeff=-0.2),
        MAX,
        MAX | dict(use_softplus_entropy=True),
    ],
)
def test_compute_loss(options, positive_adv):
    options = options | {"positive_adv": positive_adv}
    assert_close(garage.compute_loss(*DATA, **options), objective(*DATA, **options))


@pytest.mark.parametrize("positive_adv", [False, True])
def test_a_path_of_one_step_is_centred_to_zeros(positive_adv):
    live = np.arange(5) < [[1], [5]]
    data = live * (REWARDS + 50), live * BASELINES, LOG_LIKELIHOODS, ENTROPIES, np.array([1, 5])
    actual = garage.compute_loss(*data, positive_adv=positive_adv)
    assert_close(actual, objective(*data, positive_adv=positive_adv))


def test_gradients():
    options = REGULARIZED | dict(use_softplus_entropy=True, discount=0.0)
    run = jax.jit(jax.grad(partial(garage.compute_loss, **options), (1, 2, 3)))
    padded = (np.where(LIVE, x, np.nan) for x in (LOG_LIKELIHOODS, ENTROPIES))
    gradients = run(REWARDS, BASELINES, *padded, VALIDS)
    # With no discount A is r − V, and the gradient takes the mean and the deviation as constants.
    live = np.where(LIVE, REWARDS - BASELINES, np.nan)
    mean, std = np.nanmean(live, 1)[:, None], np.nanstd(live, 1, ddof=1)[:, None]
    slopes = -LOG_LIKELIHOODS / std, (live - mean) / std, 0.3 / (1 + np.exp(-ENTROPIES))
    assert_close(gradients, [np.where(LIVE, x, 0) / 8 for x in slopes])


@pytest.mark.parametrize("options", [MAX, REGULARIZED | dict(stop_entropy_gradient=True)])
def test_stop_entropy_gradient(options):
    gradient = jax.jit(jax.grad(partial(garage.compute_loss, **options), 3))(*DATA)
    assert_close(gradient, np.zeros((2, 5)))


@pytest.mark.parametrize("options", [(1, 0), (0.95, 0.5), (0.95, 1.7)])
def test_compute_advantages(options):
    expected = advantages(*options, BASELINES, REWARDS)
    assert_close(garage.compute_advantages(*options, 5, BASELINES, REWARDS), expected)


@pytest.mark.parametrize("row", [1, slice(1, 2)])
def test_one_path_keeps_its_axis(row):
    run = jax.jit(garage.compute_advantages, static_argnums=2)
    expected = advantages(0.9, 1.7, BASELINES, REWARDS)[1:]
    assert_close(run(0.9, 1.7, 5, BASELINES[row], REWARDS[row]), expected)


@pytest.mark.parametrize(
    ("nums", "options", "expected"),
    [
        ([1, 2], {"val": 9}, [1, 2, 9]),
        ([1, 2], {"val": -0.5}, [1.0, 2.0, -0.5]),
        ([True, True], {}, [True, True, False]),
        ([1, 2, 3, 4], {"val": 9}, [1, 2, 3, 4]),
        ([[1, 2]], {"axis": -2, "val": 1}, [[1, 2], [1, 1], [1, 1]]),
    ],
)
def test_pad_to_last(nums, options, expected):
    padded = garage.pad_to_last(nums, 3, **options)
    assert padded.tolist() == expected
    assert padded.dtype.kind == np.array(expected).dtype.kind


def test_filter_valids():
    tensor = draw(0, 3, 4, 2)
    assert_close(garage.filter_valids(tensor, [4, 0, 1]), [tensor[0], tensor[1, :0], tensor[2, :1]])


def test_a_path_may_keep_its_final_observation():
    path = PATH | {"observations": [[1.0], [2.0], [3.0]], "agent_infos": {}}
    valids, obs, _, _, returns = garage.process_samples([path, PATH], 5, 0.5)
    assert valids.tolist() == [2, 2]
    assert obs[..., 0].tolist() == [[1, 2, 3, 0, 0], [1, 2, 0, 0, 0]]
    assert_close(returns, [[2, 2], [2, 2]])


def loss(**options):
    return garage.compute_loss(*DATA, **options)


def samples(**changes):
    return garage.process_samples([PATH, PATH | changes], 3, 0.5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: loss(entropy_method="min"), ValueError, "entropy_method must be one of"),
        (lambda: loss(**MAX | dict(center_adv=True)), ValueError, "needs center_adv=False"),
        (lambda: loss(**MAX | dict(stop_entropy_gradient=False)), ValueError, "needs stop_entropy"),
        (lambda: loss(policy_ent_coeff=0.1), ValueError, "policy_ent_coeff must be 0"),
        (lambda: loss(discount=1.5), ValueError, "discount must be within"),
        (lambda: garage.compute_loss(*DATA[:4], [3, 6]), ValueError, r"valids .*5\], got 6"),
        (lambda: garage.compute_loss(*DATA[:4], [3]), AssertionError, "valids must have shape"),
        (lambda: garage.compute_loss(*DATA[:3], [0], VALIDS), AssertionError, "entropies must"),
        (lambda: garage.compute_advantages(1, 1, 4, *DATA[:2]), AssertionError, r"\(any, 4\)"),
        (lambda: garage.compute_advantages(1, 1, 5, [0], REWARDS), AssertionError, "baselines"),
        (lambda: garage.filter_valids(REWARDS, [1.5, 2]), ValueError, "valids must be whole"),
        (lambda: garage.filter_valids([1, 2], [1, 1]), AssertionError, "tensor must have shape"),
        (lambda: garage.pad_to_last([1], 3, axis=-2), IndexError, "axis -2 is no axis"),
        (lambda: garage.process_samples([], 3, 0.5), ValueError, "paths is empty"),
        (lambda: garage.process_samples([{}], 3, 0.5), ValueError, r"paths\[0\] must be a dict"),
        (lambda: garage.process_samples([PATH], 1, 0.5), ValueError, "max_path_length=1"),
        (lambda: samples(rewards=[1]), ValueError, r"paths\[1\] .* 2 actions and 1 rewards"),
        (lambda: samples(observations=[[1.0]]), ValueError, "got 1 observations"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
