import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rljax
from tests.learning import linear
from tests.learning.linear import KEY, LEARNER, OBS, ONE_STEP, PARAMS, random_trajectory, update
from tests.support import assert_close, distance


def off_policy_steps():
    """Steps whose behaviour policy and values differ enough for every clip to bite."""
    steps, rng = random_trajectory(), np.random.default_rng(3)
    old = {"w": PARAMS["w"] + rng.normal(0, 0.3, (3, 4))}
    log_p = linear.log_softmax(steps.obs, old).astype(np.float32)
    return steps.replace(
        distribution=rljax.Categorical(log_p),
        log_prob=linear.chosen(log_p, steps.action),
        value=(steps.obs @ PARAMS["v"] + rng.normal(0, 0.5, (6, 4))).astype(np.float32),
    )


@pytest.mark.parametrize(
    "options",
    [
        dict(clip_epsilon=0.2),
        dict(clip_epsilon=0.1, clip_epsilon_high=0.4, value_clip_epsilon=0.2),
        dict(clip_epsilon=None, kl_coef=0.7),
    ],
)
def test_one_sgd_step_is_the_gradient_written_by_hand(options):
    steps = off_policy_steps()
    ppo = rljax.PPO(
        gamma=0.9, gae_lambda=0.8, value_coef=0.3, entropy_coef=0.05, **options, **ONE_STEP
    )
    state, metrics = update(ppo, steps)

    value, next_value = steps.obs @ PARAMS["v"], steps.next_obs @ PARAMS["v"]
    advantage, target = linear.advantages_by_loop(steps, steps.value, next_value, 0.9, 0.8)
    advantage = linear.standardize(advantage)
    log_p, old_log_p = linear.log_softmax(steps.obs), np.asarray(steps.distribution.logits)
    ratio = np.exp(linear.chosen(log_p, steps.action) - steps.log_prob)
    low = ppo.clip_epsilon or np.inf
    held = np.clip(ratio, 1 - low, 1 + (ppo.clip_epsilon_high or low))
    free = ratio * advantage <= held * advantage
    limit = ppo.value_clip_epsilon or np.inf
    error = value - target
    held_error = steps.value + np.clip(value - steps.value, -limit, limit) - target
    value_free = abs(error) >= abs(held_error) - 1e-6
    assert free.all() == (ppo.clip_epsilon is None)
    assert value_free.all() == (ppo.value_clip_epsilon is None)

    d_kl = (ppo.kl_coef or 0) * (np.exp(log_p) - np.exp(old_log_p))
    expected = linear.descend(
        steps, -ratio * advantage * free, -0.05, 0.3 * error * value_free, d_kl
    )
    assert_close(state.params, expected)
    by_hand = {
        "policy_loss": -np.minimum(ratio * advantage, held * advantage).mean(),
        "value_loss": np.maximum(error**2, held_error**2).mean() / 2,
        "entropy": linear.entropy(steps.obs).mean(),
        "approx_kl": (ratio - 1 - np.log(ratio)).mean(),
        "clip_fraction": (held != ratio).mean(),
        "explained_variance": 1 - (target - steps.value).var() / target.var(),
        "grad_norm": np.sqrt(sum(((expected[k] - PARAMS[k]) ** 2).sum() for k in PARAMS)),
        "skipped_updates": 0,
    }
    assert_close({name: metrics[name] for name in by_hand}, by_hand)


def test_target_kl_stops_at_the_first_minibatch_past_it():
    steps = random_trajectory()
    ppo = rljax.PPO(**ONE_STEP)
    once, once_metrics = update(ppo, steps)
    before, after = (
        linear.chosen(linear.log_softmax(steps.obs, p), steps.action) for p in (PARAMS, once.params)
    )
    kl = (np.exp(after - before) - 1 - (after - before)).mean()

    stopped, metrics = update(ppo.replace(num_epochs=5, target_kl=kl / 1.51), steps)
    assert_close(stopped.params, once.params)
    assert_close(metrics, once_metrics)
    further, _ = update(ppo.replace(num_epochs=5, target_kl=kl / 1.49), steps)
    assert distance(further.params, once.params) > 1e-2


@pytest.mark.parametrize(("share", "factor"), [(0.6, 2.0), (1.0, 1.0), (1.6, 0.5)])
def test_the_kl_coefficient_adapts(share, factor):
    steps = off_policy_steps()
    old = np.asarray(steps.distribution.logits)
    kl = (np.exp(old) * (old - linear.log_softmax(steps.obs))).sum(-1).mean()
    ppo = rljax.PPO(clip_epsilon=None, kl_coef=0.7, kl_coef_target=share * kl, **ONE_STEP)
    state, metrics = update(ppo, steps)
    assert_close((metrics["kl"], state.algorithm.kl_coef), (kl, 0.7 * factor))

    state, _ = LEARNER.update(KEY, state, steps.replace(reward=steps.reward * np.nan))
    assert_close(state.algorithm.kl_coef, 0.7 * factor)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(gamma=1.1), "gamma.*1.1"),
        (dict(gamma=None), "gamma"),
        (dict(gae_lambda=rljax.anneal(0.9, 2.0, 5)), "gae_lambda"),
        (dict(learning_rate=float("nan")), "learning_rate"),
        (dict(clip_epsilon=-0.1), "clip_epsilon"),
        (dict(num_epochs=0), "num_epochs"),
        (dict(num_minibatches=2.0), "num_minibatches"),
        (dict(normalize_advantages=True), "normalize_advantages"),
        (dict(clip_epsilon=None, clip_epsilon_high=0.3), "clip_epsilon_high"),
        (dict(kl_coef_target=0.01), "kl_coef"),
    ],
)
def test_bad_settings_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        rljax.PPO(**options)
    with pytest.raises(ValueError, match=message):
        rljax.PPO().replace(**options)


def test_ppo_refuses_a_network_without_a_critic():
    learner = rljax.Learner(
        rljax.Network(lambda *_: jnp.zeros(4), lambda p, obs: (rljax.Categorical(p), None))
    )
    with pytest.raises(ValueError, match="value is None"):
        learner.update(KEY, learner.init(KEY, rljax.PPO(), OBS), random_trajectory())


def test_the_barrier_pulls_legal_actions_towards_uniform_however_unlikely_they_are():
    def apply(params, obs):
        gear = rljax.Categorical(params + np.float32([0, 0, 0, 0, -1e9]), action_mask=obs > 0)
        return rljax.Joint([gear, rljax.Normal(jnp.zeros(1), 0.0)]), 0.0

    logits, legal, zeros = np.float32([0, -30, 1, 5, 0]), [1, 1, 1, 0, 1], np.zeros((2, 1))
    learner = rljax.Learner(rljax.Network(lambda *_: logits, apply))
    flags = dict(reward=zeros, terminated=zeros + 1, truncated=zeros)
    action = [zeros.astype(int), zeros[..., None]]
    steps = rljax.Trajectory(obs=np.tile(legal, (2, 1, 1)), action=action, **flags)
    start = learner.init(KEY, rljax.PPO(barrier_coef=0.3, **ONE_STEP), np.ones(5))
    state, metrics = learner.update(KEY, start, steps)
    p = np.exp(logits[:3]) / np.exp(logits[:3]).sum()
    assert_close(metrics["loss"], 0.3 * np.log(1 / 3 / p).mean())
    assert_close(state.params, logits + np.append(0.3 * (1 / 3 - p), [0, 0]))


def test_the_barrier_is_refused_without_a_discrete_action():
    env = rljax.envs.make("Pendulum-v1")
    trainer = rljax.Trainer(env, rljax.mlp(env.action_space))
    with pytest.raises(ValueError, match=r"barrier_coef needs .* is a Normal"):
        jax.eval_shape(lambda: trainer.run(trainer.init(KEY, rljax.PPO(barrier_coef=0.1)), 1))
