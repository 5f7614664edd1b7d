"""`examples/rnd.py`."""

import jax
import numpy as np
import pytest

import rljax
from examples.lagrangian import Lagrangian, with_cost_critic
from examples.popart import PopArt, with_popart
from examples.rnd import RND, Lock, with_rnd
from tests.examples import critics
from tests.examples.combinations import FRESH, PLAIN, check_combinations, small_gru
from tests.examples.critics import LINEAR, B, T, linear_value
from tests.learning.linear import KEY, OBS, ONE_STEP
from tests.support import assert_close, distance


def features(params, x):
    params = jax.device_get(params["actor"])
    for layer in params["dense"]:
        x = np.tanh(x @ layer["kernel"] + layer["bias"])
    bias, kernel = jax.tree.leaves(params["heads"])
    return x @ kernel + bias


def errors(params, obs):
    target, guess = (
        features(params[name], obs.clip(-5, 5)) for name in ("rnd_target", "rnd_predictor")
    )
    return ((guess - 100 * target) ** 2).mean(-1)


def test_two_updates_match_a_loop():
    class Recorded(RND, critics.Records):
        pass

    trainer = rljax.Trainer(critics.Noise(), with_rnd(LINEAR), num_envs=B, rollout_length=T)
    options = dict(gamma=0.9, gae_lambda=0.8, bonus_gamma=0.7, bonus_coef=0.3)
    state, running, seen = trainer.init(KEY, Recorded(**options, **ONE_STEP)), np.zeros(B), []
    for seed in range(2):
        steps, params = critics.masked_steps(seed), state.params
        steps.next_obs[-1] *= 20  # Beyond the paper's clip.
        error = errors(params, steps.next_obs)
        value, after = (linear_value(params["rnd_critic"], x) for x in (steps.obs, steps.next_obs))
        for b in range(B):
            rows = np.flatnonzero(steps.mask[:, b])
            for t, following in zip(rows, [*rows[1:], None], strict=True):
                running[b] = 0.7 * running[b] + error[t, b]
                seen.append(running[b])
                if steps.terminated[t, b] or steps.truncated[t, b]:
                    after[t, b] = value[following, b] if following else value[steps.mask].mean()
        bonus = critics.gae_by_loop(steps, error / np.std(seen), value, after, 0.7, 0.8, False)
        reward = critics.episodic_gae(steps, steps.reward, params["critic"], 0.9, 0.8)

        state, _ = trainer.update(state, steps)
        assert_close(state.learned["advantage"], reward + 0.3 * bonus, 1e-3)
        assert_close(state.learned["rnd"][0], running, 1e-4)
        expected = critics.descended(params["rnd_critic"], steps, bonus)
        assert_close(state.params["rnd_critic"]["head"], expected, 1e-3)
        assert_close(state.params["rnd_target"], params["rnd_target"], 0)
        assert errors(state.params, steps.next_obs)[steps.mask].mean() < error[steps.mask].mean()


def test_a_learner_is_refused():
    with pytest.raises(AssertionError, match="use a Trainer"):
        jax.eval_shape(rljax.Learner(with_rnd(LINEAR)).init, KEY, RND(), OBS)


@pytest.mark.slow
def test_with_a_memory_it_is_swept_split_and_resumed(tmp_path):
    env = critics.Noise()
    settings = rljax.grid(RND(**PLAIN), bonus_gamma=[0.2, 0.9])
    state = check_combinations(env, with_rnd(small_gru(env)), settings, tmp_path)
    assert state.learned["rnd"][1][0] == state.steps


@pytest.mark.slow
def test_it_combines_with_the_other_critics_on_a_host():
    class All(RND, PopArt, Lagrangian):
        pass

    def wrap(network):
        return with_rnd(with_popart(with_cost_critic(network)))

    state, metrics = critics.run_on_a_host(wrap, All(cost_limit=4))
    assert state.learned["rnd"][1][0] == metrics["num_steps"].sum()
    assert_close(state.learned["multiplier"], 3 * 0.01 * (10 - 4))
    assert distance(state.params["critic"]["popart"], (0, 1)) > 0.1
    assert_close(state.params["rnd_critic"]["popart"], (0, 1), 0)


@pytest.mark.slow
def test_it_opens_a_lock_that_ppo_does_not():
    def scores(network, settings):
        trainer = rljax.Trainer(Lock(), network, num_envs=4)
        return rljax.sweep(FRESH, trainer, settings, num_seeds=3, num_iterations=100).scores()

    network, options = rljax.mlp(Lock.action_space), dict(learning_rate=1e-3, entropy_coef=0.01)
    won = scores(with_rnd(network), [RND(**options)])
    plain = scores(network, [rljax.PPO(**options)])
    print(f"share won: RND {won}, PPO {plain}")
    assert won.min() > 0.5 and plain.max() < 0.01
