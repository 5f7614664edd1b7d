"""The losses against their equations in NumPy, closed forms and rlax."""

from functools import partial

import jax
import numpy as np
import pytest
import rlax
from numpy.testing import assert_allclose, assert_array_equal

import rljax

A, B, C = np.random.default_rng(0).normal(0, 0.5, (3, 200))


def with_gradients(loss, *data):
    """The loss of each step, and the gradient of their sum in each argument."""
    gradients = jax.grad(lambda data: loss(*data).sum())
    return jax.jit(lambda data: (loss(*data), *gradients(data)))(data)


def test_policy_gradient_loss():
    actual = with_gradients(rljax.policy_gradient_loss, A, B)
    assert_allclose(actual, [-A * B, -B, 0 * B], atol=1e-6)


@pytest.mark.parametrize(
    ("epsilon", "epsilon_high", "low", "high"),
    [
        (0.2, None, 0.8, 1.2),
        (0.2, 0.5, 0.8, 1.5),
        (None, None, 0, np.inf),
        (None, 0.5, 0, 1.5),
        (abs(A), None, 1 - abs(A), 1 + abs(A)),
    ],
)
def test_ppo_loss(epsilon, epsilon_high, low, high):
    options = dict(clip_epsilon=epsilon, clip_epsilon_high=epsilon_high)
    actual = with_gradients(lambda *data: rljax.ppo_loss(*data, **options), A, B, C)
    plain, clipped = np.exp(A - B) * C, np.clip(np.exp(A - B), low, high) * C
    expected = [-np.minimum(plain, clipped), np.where(plain <= clipped, -plain, 0), 0 * A, 0 * A]
    assert_allclose(actual, expected, atol=1e-5)


def test_ppo_loss_equals_rlax():
    expected = jax.jit(rlax.clipped_surrogate_pg_loss)(np.exp(A - B), C, 0.2)
    assert_allclose(np.mean(rljax.ppo_loss(A, B, C, clip_epsilon=0.2)), expected, 1e-5)


def test_a_ratio_on_the_limit_keeps_its_whole_gradient():
    actual = with_gradients(lambda *data: rljax.ppo_loss(*data, clip_epsilon=0.0), A, A, C)
    assert_allclose(actual[1], -C, 1e-6)


def test_ppo_loss_survives_extreme_ratios_and_shows_a_nan():
    log_probs = np.array([500, 500, -np.inf, -np.inf, np.nan, 0])
    advantages = np.array([2, 0, 2, -2, 2, np.nan])
    loss, gradient = with_gradients(
        lambda x: rljax.ppo_loss(x, np.zeros(6), advantages, clip_epsilon=0.25), log_probs
    )
    assert_array_equal(loss, [-2.5, 0, 0, 1.5, np.nan, np.nan])
    assert_array_equal(gradient[:4], 0)


def test_dual_clip_bounds_the_loss_of_a_negative_advantage():
    actual = with_gradients(lambda *x: rljax.ppo_loss(*x, clip_epsilon=2.0, dual_clip=1.5), A, B, C)
    ratios = np.exp(A - B)
    bounded = np.minimum(ratios, np.where(C < 0, 1.5, 3))
    expected = [-bounded * C, np.where(bounded == ratios, -ratios * C, 0)]
    assert_allclose(actual[:2], expected, atol=1e-5)
    assert rljax.ppo_loss(500.0, 0.0, -2.0, clip_epsilon=None, dual_clip=3.0) == 6
    with pytest.raises(ValueError, match=r"dual_clip must be within \[1, inf"):
        rljax.ppo_loss(A, B, C, clip_epsilon=0.2, dual_clip=0.5)


def test_without_stop_gradient_every_argument_has_its_derivative():
    actual = with_gradients(partial(rljax.policy_gradient_loss, stop_gradient=False), A, B)
    assert_allclose(actual[1:], [-B, -A], atol=1e-6)

    # An advantage of exactly 0, as sparse rewards give, has the derivative of a positive one.
    advantages, ratios = np.where(np.arange(200) % 4, C, 0), np.exp(A - B)
    loss = partial(rljax.ppo_loss, clip_epsilon=0.2, stop_gradient=False)
    _, by_new, by_old, by_advantages = with_gradients(loss, A, B, advantages)
    bounded = np.where(advantages < 0, np.maximum(ratios, 0.8), np.minimum(ratios, 1.2))
    assert_allclose([by_old, by_advantages], [-by_new, -bounded], atol=1e-5)
    assert rljax.ppo_loss(500.0, 0.0, 0.0, clip_epsilon=None) == 0

    loss = partial(rljax.value_loss, clip_epsilon=0.2, stop_gradient=False)
    actual = with_gradients(lambda v, g, old: loss(v, g, old_values=old), A, B, C)
    plain, clipped = A - B, np.clip(A, C - 0.2, C + 0.2) - B
    is_clipped = abs(clipped) > abs(plain)
    expected = [-np.where(is_clipped, clipped, plain), np.where(is_clipped, clipped, 0)]
    assert_allclose(actual[2:], expected, atol=1e-6)


def test_value_loss():
    assert_allclose(
        with_gradients(rljax.value_loss, A, B), [(A - B) ** 2 / 2, A - B, 0 * A], 0, 1e-6
    )


def test_clipped_value_loss():
    actual = with_gradients(
        lambda v, g, old: rljax.value_loss(v, g, old_values=old, clip_epsilon=0.2), A, B, C
    )
    plain, clipped = (A - B) ** 2, (np.clip(A, C - 0.2, C + 0.2) - B) ** 2
    expected = [np.maximum(plain, clipped) / 2, np.where(plain >= clipped, A - B, 0), 0 * A, 0 * A]
    assert_allclose(actual, expected, atol=1e-6)


def test_sampled_kl():
    ratios = np.exp(B - A)
    expected = dict(k1=-np.log(ratios), k2=np.log(ratios) ** 2 / 2, k3=ratios - 1 - np.log(ratios))
    for estimator, value in expected.items():
        assert_allclose(rljax.sampled_kl(A, B, estimator=estimator), value, atol=1e-5)
    assert_allclose(rljax.sampled_kl(A, B), expected["k3"], atol=1e-5)


def test_k3_keeps_its_digits_near_zero_and_is_never_negative():
    d = np.geomspace(1e-10, 1e-2, 100) * np.array([[1], [-1]])
    actual = np.asarray(rljax.sampled_kl(d.ravel(), np.zeros(200)))
    assert_allclose(actual, (np.expm1(-d) + d).ravel(), rtol=1e-3, atol=1e-9)
    assert (actual >= 0).all()


@pytest.mark.parametrize(("estimator", "slope"), [("k1", 0), ("k2", 0.221807), ("k3", 0.3)])
def test_the_gradient_of_an_estimate_is_not_that_of_the_kl(estimator, slope):
    p, q = np.array([0.8, 0.2]), np.array([0.5, 0.5])

    def expectation(logits):
        return p @ rljax.sampled_kl(jax.nn.log_softmax(logits), np.log(q), estimator=estimator)

    value, gradient = jax.jit(jax.value_and_grad(expectation))(np.log(p))
    assert_allclose(gradient, [slope, -slope], atol=1e-6)
    assert np.isclose(value, p @ np.log(p / q)) == (estimator != "k2")
