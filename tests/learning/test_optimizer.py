"""Optax's optimisers each work or are refused by name, packed into one vector or not."""

import jax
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
        (r"\(in Optax's sophia\)", optax.contrib.sophia),
        (r"\(in Optax's lookahead\)", lambda rate: optax.lookahead(optax.sgd(rate), 2, 0.5)),
        ("reads the learning rate only once", optax.rprop),
    ],
)
def test_an_optimiser_that_cannot_work_is_refused(message, optimizer):
    ppo = rljax.PPO(optimizer=optimizer, learning_rate=rljax.anneal(0.1, 0.0, 9))
    with pytest.raises(ValueError, match=f"optimizer.*{message}"):
        jax.eval_shape(lambda: update(ppo, random_trajectory()))


def test_packed_parameters_take_the_step_of_the_pytree(monkeypatch):
    ppo, steps = rljax.PPO(learning_rate=0.05, num_epochs=1), random_trajectory()
    packed, _ = update(ppo, steps)
    expected, metrics = LEARNER.update(KEY, packed, steps)
    monkeypatch.setattr(module, "MAX_PACKED", 0)
    by_leaf, own_metrics = rljax.Learner(NETWORK).update(KEY, packed, steps)
    assert by_leaf.opt_state[0].mu.keys() == {"v", "w"} and expected.opt_state[0].mu.shape == (15,)
    assert_close((by_leaf.params, own_metrics), (expected.params, metrics))
    assert distance(by_leaf.params, packed.params) > 0.01


def test_a_limit_of_zero_is_not_taken_for_off():
    for value in (0, np.float32(0), rljax.anneal(0, 0, 5)):
        with pytest.raises(ValueError, match=r"max_grad_norm=0.*None"):
            rljax.VPG(max_grad_norm=value)
