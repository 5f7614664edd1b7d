"""`examples/distillation.py`."""

import jax
import numpy as np
import pytest

import rljax
from examples.distillation import Distillation, Hover, train
from tests.examples.combinations import FRESH, PLAIN, SIZES, check_combinations, small_gru
from tests.learning.linear import KEY
from tests.support import assert_close


def teacher(obs):
    return rljax.Normal(20 - obs["height"][None], np.zeros(1)), None


def test_the_error_is_from_the_teachers_action_in_the_tasks_own_units():
    network = rljax.mlp(Hover.action_space, hidden_sizes=())
    trainer = rljax.Trainer(Hover(), network, **SIZES, normalize_obs=True)
    state, steps = trainer.collect(trainer.init(KEY, Distillation(teacher=teacher, **PLAIN)))
    expected = np.mean((steps.distribution.loc[..., 0] - (20 - steps.raw_obs["height"])) ** 2)
    assert_close(trainer.update(state, steps)[1]["error"], expected)
    assert 0.01 < expected < 4


@pytest.mark.slow
def test_with_a_memory_it_is_swept_split_and_resumed(tmp_path):
    settings = rljax.grid(Distillation(teacher=teacher, **PLAIN), value_coef=[0.1, 0.5])
    network = small_gru(Hover, critic_only=["privileged_state"])
    check_combinations(Hover(), network, settings, tmp_path, normalize_obs=True)


@pytest.mark.slow
def test_the_student_comes_within_five_percent_and_flies_on_its_height_alone():
    pairs = train(FRESH)
    best, own = (x.evaluate(FRESH, state, 1000)["episode_return"].mean() for x, state in pairs)
    network, params = pairs[1][0].policy(pairs[1][1], critic=False)

    def fly(key):
        def step(now, _):
            env_state, height, carry = now
            policy, _, carry = network.apply(params, {"height": height}, carry)
            env_state, step = Hover().step(key, env_state, policy.to_action(policy.mode()))
            return (env_state, step.obs["height"], carry), step.reward

        env_state, obs = Hover().reset(key)
        return jax.lax.scan(step, (env_state, obs["height"], network.initial_carry), length=64)[1]

    exported = jax.jit(jax.vmap(fly))(jax.random.split(FRESH, 1000)).sum(1).mean()
    print(f"teacher {best:.1f}, student {own:.1f}, exported {exported:.1f}")
    assert best > 55 and min(own, exported) > 0.95 * best
