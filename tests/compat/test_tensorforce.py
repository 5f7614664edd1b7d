"""Tensorforce's reward estimation against a NumPy loop."""

from functools import partial

import jax
import numpy as np
import pytest

from rljax.compat.tensorforce import reward_estimation
from tests.compat.loops import assert_close, draw, suffix_sums

REWARDS, FIRST, SECOND = draw(0, 3, 9)
# The batch stops in the middle of an episode.
TERMINALS = np.array([1, 0, 0, 1, 1, 0, 0, 0, 0])


def expected(values, discount=0.97, gae_rewards=False, gae_lambda=0.97, normalize_rewards=False):
    returns = suffix_sums(REWARDS, discount, TERMINALS)
    estimate = returns - values
    if gae_rewards:
        residuals = REWARDS.copy()
        for t in range(8):
            if not TERMINALS[t]:
                residuals[t] += discount * values[t + 1] - values[t]
        estimate = suffix_sums(residuals, discount * gae_lambda, TERMINALS)
    if normalize_rewards:
        estimate = (estimate - estimate.mean()) / max(estimate.std(), 1e-6)
    return estimate, returns


@pytest.mark.parametrize("normalize_rewards", [False, True])
@pytest.mark.parametrize(
    ("baseline", "values", "options"),
    [
        (None, 0, {}),
        (FIRST, FIRST, {"discount": 1.0}),
        (FIRST, FIRST, {"gae_rewards": True}),
        (FIRST, FIRST, {"gae_rewards": True, "discount": 0.9, "gae_lambda": 1.2}),
        ({"a": FIRST, "b": SECOND}, (FIRST + SECOND) / 2, {}),
        ({"a": FIRST, "b": SECOND}, (FIRST + SECOND) / 2, {"gae_rewards": True, "gae_lambda": 0}),
    ],
)
def test_matches_a_loop(baseline, values, options, normalize_rewards):
    options = options | {"normalize_rewards": normalize_rewards}
    actual = reward_estimation(REWARDS, TERMINALS, baseline, **options)
    assert_close(actual, expected(values, **options))


def test_every_option_under_jit():
    flags, reals = (
        dict(gae_rewards=True, normalize_rewards=True),
        dict(discount=0.5, gae_lambda=0.7),
    )
    run = jax.jit(partial(reward_estimation, **flags))
    actual = run(REWARDS, TERMINALS, {"a": FIRST, "b": SECOND}, **reals)
    assert_close(actual, expected((FIRST + SECOND) / 2, **flags, **reals))


@pytest.mark.parametrize("rewards", [np.full(9, 1234.567), 1e-8 * REWARDS])
def test_the_deviation_has_a_floor(rewards):
    estimate, _ = reward_estimation(rewards, np.ones(9), normalize_rewards=True)
    assert_close(estimate, (rewards - rewards.mean()) / 1e-6)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"gae_rewards": True}, ValueError, "gae_rewards needs a baseline"),
        ({"baseline": {}}, ValueError, "baseline is an empty dict"),
        ({"baseline": FIRST[:, None]}, AssertionError, r"baseline .* \(9,\), got \(9, 1\)"),
        ({"baseline": {"eye": FIRST[1:]}}, AssertionError, r"baseline\['eye'\] must have shape"),
        ({"rewards": REWARDS[None]}, AssertionError, "rewards must have shape"),
        ({"terminals": TERMINALS[1:]}, AssertionError, "terminals must have shape"),
        ({"discount": 2}, ValueError, "discount must be within"),
        ({"discount": None}, TypeError, "discount must hold real numbers"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        reward_estimation(**{"rewards": REWARDS, "terminals": TERMINALS} | changes)
