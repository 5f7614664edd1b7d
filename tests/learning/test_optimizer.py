"""Optax's optimisers each work or are refused by name, packed into one vector or not."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rljax
from rljax._learning import optimizer as module
from tests.learning.linear import KEY, LEARNER, NETWORK, OBS, ONE_STEP, random_trajectory, update
from tests.support import assert_close, distance


def test_inject_hyperparams_follows_a_schedule_and_a_changed_rate():
    def train(optimizer):
        ppo = rljax.PPO(**ONE_STEP | dict(optimizer=optimizer))
        state = LEARNER.init(KEY, ppo.replace(learning_rate=rljax.anneal(1.0, 0.0, 2)), OBS)
        for _ in range(2):
            state, _ = LEARNER.update(KEY, state, random_trajectory())
        changed = ppo.replace(learning_rate=rljax.anneal(0.1, 0.1, 1))
        return LEARNER.update(KEY, state.replace(algorithm=changed), random_trajectory())[0].params

    assert_close(train(optax.inject_hyperparams(optax.sgd)), train(optax.sgd))


@pytest.mark.parametrize(
    ("message", "optimizer"),
    [
        (
            "Python number.*rljax.anneal",
            lambda rate: optax.adam(optax.warmup_cosine_decay_schedule(0.0, rate, 10, 100)),
        ),
        ("sam", lambda rate: optax.contrib.sam(optax.sgd(rate), optax.sgd(0.1))),
        ("sophia", optax.contrib.sophia),
        ("lookahead", lambda rate: optax.lookahead(optax.sgd(rate), 2, 0.5)),
        ("reads the learning rate only once", optax.rprop),
        ("reads the learning rate only once", optax.inject_hyperparams(optax.rprop)),
    ],
)
def test_an_optimiser_that_cannot_work_is_refused(message, optimizer):
    ppo = rljax.PPO(optimizer=optimizer)
    with pytest.raises(ValueError, match=f"optimizer.*{message}"):
        jax.eval_shape(lambda: update(ppo, random_trajectory()))


def test_packed_parameters_take_the_step_of_the_pytree(monkeypatch):
    ppo, steps = rljax.PPO(learning_rate=0.05, num_epochs=1), random_trajectory()
    packed, _ = update(ppo, steps)
    expected, metrics = LEARNER.update(KEY, packed, steps)
    monkeypatch.setattr(module, "MAX_PACKED", 0)
    by_leaf, own_metrics = rljax.Learner(NETWORK).update(KEY, packed, steps)
    assert_close((by_leaf, own_metrics), (expected, metrics))
    assert distance(by_leaf.params, packed.params) > 0.01


def test_a_limit_of_zero_is_not_taken_for_off():
    for value in (0, np.float32(0), rljax.anneal(0, 0, 5)):
        with pytest.raises(ValueError, match=r"max_grad_norm=0.*None"):
            rljax.VPG(max_grad_norm=value)


class Steady(rljax.Algorithm):
    """Its gradient is always [-1, 1]."""

    max_grad_norm = None

    def loss(self, key, params, apply, batch):
        logits = apply(params, batch.obs).extras
        return (logits[..., 1] - logits[..., 0]).astype(jnp.float32), {}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_weights_add_up_in_float32(dtype):
    def apply(params, obs):
        assert params.dtype == dtype
        return rljax.Categorical(jnp.tile(params, 2)), None, params

    learner = rljax.Learner(rljax.Network(lambda *_: jnp.ones(2, dtype), apply))
    state = learner.init(KEY, Steady(learning_rate=1e-3, num_epochs=25), OBS)
    for start in state, state.replace(params=jnp.ones(2, dtype)):
        after, _ = learner.update(KEY, start, random_trajectory())
        assert_close(after.params, np.array([1.1, 0.9]), 1e-4)
        assert after.opt_state[0].nu.dtype == np.float32


@pytest.mark.parametrize(
    ("rate", "desired_kl", "expected"),
    [(1e-6, 1e-30, 1e-6), (1e-6, 1e9, 1.5e-6), (1.0, 1e-30, 1 / 1.5), (1.0, 1e9, 1.0)],
)
def test_a_rate_outside_its_range_only_moves_towards_it_by_one_factor(rate, desired_kl, expected):
    steps = random_trajectory(distribution=rljax.Categorical(np.zeros((6, 4, 4), np.float32)))
    ppo = rljax.PPO(learning_rate=rate, desired_kl=desired_kl, num_epochs=2, num_minibatches=1)
    assert update(ppo, steps)[1]["learning_rate"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("coef", "kl", "expected"),
    [(1e-9, 0, 1e-9), (1e-9, 1, 2e-9), (1e9, 1, 1e9), (1e9, 0, 5e8), (1e9, 0.1, 1e9), (0, 1, 1e-6)],
)
def test_so_does_the_kl_coefficient(coef, kl, expected):
    changes = rljax.PPO(kl_coef=coef, kl_coef_target=0.1).after_update({"kl": kl})
    assert changes["kl_coef"] == pytest.approx(expected)
