"""A mistake gets a message that names the argument and the cause."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rljax

X = np.ones(3)
GAE = dict(rewards=X, values=X, next_values=X, gamma=0.9, lambda_=0.8, terminated=[0, 0, 1])
EMPTY = dict.fromkeys(["rewards", "values", "next_values", "terminated"], np.ones(0))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (dict(values=np.ones((3, 1))), AssertionError, "rewards (3,), values (3, 1)"),
        (dict(next_values=np.ones(4)), AssertionError, "next_values (4,)"),
        (dict(terminated=False), AssertionError, "terminated ()"),
        (dict(gamma=[0.9]), AssertionError, "gamma (1,)"),
        (dict(gamma=1.5), ValueError, "gamma must be within [0, 1], got 1.5"),
        (dict(gamma=np.nan), ValueError, "gamma must be within [0, 1], got nan"),
        (dict(lambda_=[0, -1, 0]), ValueError, "lambda_ must be within [0, 1], got -1"),
        (dict(gamma=None), TypeError, "gamma must hold real numbers"),
        (dict(gamma="0.9"), TypeError, "gamma must hold real numbers"),
        (dict(rewards=X * 1j), TypeError, "rewards must hold real numbers"),
        (dict(rewards=[[1], [1, 2]]), ValueError, "rewards must be an array with rows of one"),
        (dict(terminated=[0.99, 0.99, 0]), ValueError, "terminated must hold only booleans"),
        (dict(mask=[1, 2, 0]), ValueError, "mask must hold only booleans, or 0 and 1, got 2"),
        (dict(axis=1), ValueError, "axis 1 is no axis of an array of shape (3,)"),
        (dict(axis=None), ValueError, "axis None is no axis"),
        (dict(method="fast"), ValueError, "method must be one of 'auto', 'scan', 'parallel'"),
        (dict(stop_gradient="no"), ValueError, "stop_gradient must be one of True, False"),
        (EMPTY, ValueError, "must have at least one step"),
    ],
)
def test_gae_refuses(changes, error, message):
    with pytest.raises(error, match=re.escape(message)):
        rljax.gae(**GAE | changes)
    with pytest.raises(error, match=re.escape(message)):
        jax.jit(lambda: rljax.gae(**GAE | changes))()


def n_step(n):
    return rljax.n_step_returns(X, X, n=n, gamma=0.9, terminated=[0, 0, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: n_step(0), "n must be a static integer of at least 1, got 0"),
        (lambda: (n_step(2), n_step(2.0)), "n must be a static integer of at least 1, got 2.0"),
        (lambda: jax.jit(n_step)(2), "n must be static"),
        (lambda: rljax.gae(**GAE | dict(gamma=jnp.array(2.0))), "gamma must be within"),
        (lambda: rljax.vtrace(**GAE, log_ratios=X, max_c=-1), "max_c must be within [0, inf]"),
        (lambda: rljax.segment_decays([0], decay=2), "decay must be within [0, 1]"),
        (lambda: rljax.ppo_loss(X, X, X, clip_epsilon=-0.1), "clip_epsilon must be within"),
        (lambda: rljax.value_loss(X, X, clip_epsilon=0.2), "clip_epsilon needs old_values"),
        (lambda: rljax.sampled_kl(X, X, estimator="k4"), "estimator must be one of 'k1'"),
        (lambda: rljax.normalize(X, ddof=-1), "ddof must be a static integer of at least 0"),
        (lambda: rljax.normalize(X, eps=-1), "eps must be within"),
        (lambda: rljax.masked_mean(X, axis=(0, -1)), "axis (0, -1) names an axis twice"),
    ],
)
def test_other_functions_refuse(call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call()


def test_nothing_under_the_mask_is_refused_or_warned_of():
    junk = dict(rewards=[1, 1e300, 1], gamma=[0.9, np.nan, 0.9], terminated=[0, np.nan, 1])
    with np.errstate(all="raise"):
        actual = rljax.gae(**GAE | junk, mask=[1, 0, 1])
    np.testing.assert_allclose(actual, rljax.gae(**GAE, mask=[1, 0, 1]))


def test_a_large_integer_does_not_wrap_round():
    assert rljax.masked_mean(np.array([2**40])) == 2.0**40


def test_a_list_may_hold_tracers():
    assert jax.grad(lambda x: rljax.masked_mean([x, 3 * x]))(1.0) == 2
