import dataclasses
import re
import types
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rljax
from rljax._acting import pure
from rljax._learning import compiler
from tests.support import assert_close, compilations, distance
from tests.training.toys import KEY, Clock, Guess, cartpole, linear

PPO = rljax.PPO(learning_rate=rljax.anneal(1e-2, 1e-3, 10), num_epochs=2, num_minibatches=2)


@pytest.fixture(scope="module")
def started():
    trainer = cartpole(normalize_obs=True, normalize_rewards=True)
    return trainer, trainer.init(KEY, PPO)


@pytest.mark.parametrize(("truncate", "values"), [(True, [10, 10, 10]), (False, [2.71, 1.9, 1])])
def test_the_critic_learns_past_a_time_limit_but_not_past_an_end(truncate, values):
    def apply(params, obs):
        # The final observation's value is tied to the others: no step starts there.
        table = params[jnp.minimum(obs[0], 2).astype(int)]
        return rljax.Categorical(jnp.zeros(2)), table

    network = rljax.Network(lambda key, obs: jnp.zeros(3), apply)
    trainer = rljax.Trainer(Clock(truncate=truncate), network, num_envs=2, rollout_length=8)
    ppo = rljax.PPO(gamma=0.9, optimizer=optax.sgd, learning_rate=1.0, num_minibatches=1)
    state, _ = trainer.run(trainer.init(KEY, ppo), 300)
    np.testing.assert_allclose(state.params, values, atol=0.01)


def test_a_rollout_keeps_the_final_observation_and_its_value():
    trainer = rljax.Trainer(Clock(), linear(), num_envs=1, rollout_length=5)
    state, steps = trainer.collect(trainer.init(KEY, PPO))
    assert steps.obs.ravel().tolist() == steps.episode_step.ravel().tolist() == [0, 1, 2, 0, 1]
    assert steps.next_obs.ravel().tolist() == [1, 2, 3, 1, 2]
    assert steps.truncated.ravel().tolist() == [0, 0, 1, 0, 0] and not steps.terminated.any()
    bias, slope = np.asarray(state.params)[:, 2]
    assert_close(steps.next_value, bias + slope * steps.next_obs[..., 0])
    assert trainer.collect(state)[1].episode_step.ravel().tolist() == [2, 0, 1, 2, 0]


def test_episodes_are_logged_whole_unscaled_and_held_until_the_next():
    trainer = rljax.Trainer(
        Clock(5), linear(), num_envs=3, rollout_length=2, normalize_rewards=True
    )
    state, metrics = trainer.run(trainer.init(KEY, PPO), 8)
    assert metrics["num_episodes"].tolist() == [0, 0, 3, 0, 3, 0, 0, 3]
    for name in ("episode_return", "episode_length", "info/steps"):
        assert metrics[name].tolist() == [0, 0, 5, 5, 5, 5, 5, 5]
    assert state.steps == metrics["num_steps"].sum() == 48
    learnt = "policy_loss value_loss entropy approx_kl clip_fraction explained_variance grad_norm"
    assert metrics.keys() > {*learnt.split(), "skipped_updates"}


def test_chunks_give_the_same_run_and_compile_nothing(started):
    trainer, start = started
    whole, metrics = trainer.run(start, 6)
    state, first = trainer.run(start, 2)
    with compilations() as compiled:
        other = trainer.init(jax.random.key(1), PPO.replace(gamma=1, clip_epsilon=0.1))
        trainer.run(other, 2)
    assert compiled == []
    state, second = trainer.run(state, 4)
    assert_close(state, whole, 0)
    assert_close(jax.tree.map(np.append, first, second), metrics, 0)
    assert distance(whole.params, start.params) > 0.01


def test_collect_then_update_is_one_iteration(started):
    trainer, state = started
    expected, metrics = trainer.run(state, 2)
    for _ in range(2):
        state, last = trainer.update(*trainer.collect(state))
    assert_close(state, expected, 1e-4)
    assert_close(last, jax.tree.map(lambda x: x[-1], metrics), 1e-4)


def test_a_bonus_is_learnt_from_but_not_logged(started):
    trainer, state = started
    state, steps = trainer.collect(state)
    assert (steps.reward == 1).all()
    plain, metrics = trainer.update(state, steps)
    bonus, logged = trainer.update(state, steps.replace(reward=steps.reward + 5 * steps.action))
    assert logged["episode_return"] == metrics["episode_return"]
    assert distance(plain.params, bonus.params) > 1e-3


def test_the_first_minibatch_meets_the_policy_that_acted():
    env = rljax.envs.make("Hybrid-v0")
    network = rljax.gru(env.action_space, carry_size=4, hidden_sizes=(), continuous="tanh")
    trainer = rljax.Trainer(env, network, num_envs=4, rollout_length=13, normalize_obs=True)
    ppo = rljax.PPO(learning_rate=0.1, num_epochs=1, num_minibatches=1, clip_epsilon=1e-4)
    _, metrics = trainer.run(trainer.init(KEY, ppo), 4)
    assert metrics["approx_kl"].max() < 1e-8 and not metrics["clip_fraction"].any()
    assert not metrics["skipped_updates"].any()


def test_a_new_learning_rate_in_the_state_takes_effect(started):
    trainer, state = started
    frozen = state.replace(algorithm=PPO.replace(learning_rate=rljax.anneal(0, 0, 1)))
    assert_close(trainer.run(frozen, 2)[0].params, state.params, 0)


def test_the_outermost_program_equals_one_inside_a_users_jit(started):
    trainer, state = started
    inside = jax.jit(lambda key: trainer.run(trainer.init(key, PPO), 2))(KEY)
    assert_close(inside, trainer.run(state, 2), 1e-4)
    # With no traced argument, too, the inner program must leave its compiler options out.
    assert jax.jit(lambda: compiler.jit(jnp.exp)(np.float32(0)))() == 1


def test_both_ways_to_reset_give_the_same_rollout(started, monkeypatch):
    trainer, state = started
    expected = trainer.collect(trainer.run(state, 1)[0])
    assert expected[1].terminated.any()
    monkeypatch.setattr(pure, "CHEAP_RESET", 0)
    other = cartpole(normalize_obs=True, normalize_rewards=True)
    assert_close(other.collect(trainer.run(state, 1)[0]), expected)


@pytest.mark.parametrize(("fault", "value"), [("reward", np.nan), ("obs", np.inf)])
def test_non_finite_data_reaches_no_weight_or_statistic(fault, value):
    env = Clock(fault=fault, value=value)
    settings = dict(num_envs=2, rollout_length=6, normalize_obs=True, normalize_rewards=True)
    trainer = rljax.Trainer(env, linear(), **settings)
    start = trainer.init(KEY, PPO)
    state, metrics = trainer.run(start, 50)
    assert 0 < (metrics["lost_steps"] > 0).sum() < 40 and not metrics["skipped_updates"].any()
    kept = state.params, state.opt_state, state.obs_stats, state.reward_stats
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(kept))
    assert distance(state.params, start.params) > 0.01


def test_the_environment_gets_actions_within_its_box_and_the_learner_the_samples():
    class Echo:
        action_space = rljax.Box(-0.1, 0.2, (1, 2))

        def reset(self, key):
            return (), jnp.zeros((1, 2))

        def step(self, key, env_state, action):
            return (), rljax.TimeStep(obs=action, reward=0, terminated=False, truncated=False)

    network = rljax.mlp(Echo.action_space, hidden_sizes=())
    trainer = rljax.Trainer(Echo(), network, rollout_length=16)
    state, steps = trainer.collect(trainer.init(KEY, PPO))
    assert np.abs(steps.action).max() > 0.3
    assert_close(steps.next_obs[:, :, 0], np.clip(steps.action, -0.1, 0.2))
    assert trainer.evaluate(KEY, state, 2, max_steps=7)["episode_length"].tolist() == [7, 7]
    policy, params = trainer.policy(state)
    action = policy.apply(params, jnp.zeros((1, 2)))[0].to_action(jnp.array([-3.0, 3.0]))
    assert_close(action, np.array([[-0.1, 0.2]]))


def test_images_stay_uint8_and_are_not_standardised():
    def show(coin):
        return {"image": jnp.full((4, 4, 1), 200, jnp.uint8), "coin": 1.0 * coin}

    network = rljax.cnn(rljax.Discrete(2))
    trainer = rljax.Trainer(Guess(show), network, normalize_obs=True)
    state, steps = jax.eval_shape(lambda: trainer.collect(trainer.init(KEY, PPO)))
    assert steps.obs["image"].dtype == steps.next_obs["image"].dtype == np.uint8
    assert state.obs_stats["image"] is None and state.obs_stats["coin"] is not None


def test_evaluation_and_acting_need_only_the_weights(started):
    trainer, state = started
    state = trainer.run(state, 2)[0]
    weights = types.SimpleNamespace(params=state.params, obs_stats=state.obs_stats)
    episodes = trainer.evaluate(KEY, weights, 5)
    assert episodes.keys() == {"episode_return", "episode_length"}
    assert episodes["episode_return"].tolist() == episodes["episode_length"].tolist()

    stats, params = state.obs_stats, np.asarray(state.params)
    network, exported = trainer.policy(weights)
    greedy = jax.jit(lambda obs: network.apply(exported, obs)[0].mode())
    program = jax.export.export(greedy)(np.zeros(4, np.float32))
    for obs in np.random.default_rng(0).normal(0, 0.1, (20, 4)).astype(np.float32):
        seen = np.clip((obs - stats.mean) / np.sqrt(stats.var), -10, 10)
        best = np.argmax((seen @ params[1:] + params[0])[:2])
        assert trainer.act(KEY, weights, obs.tolist(), greedy=True) == (best, None)
        assert program.call(obs) == best
    sampled = {int(trainer.act(key, weights, obs)[0]) for key in jax.random.split(KEY, 40)}
    assert sampled == {0, 1}


def test_a_users_vmap_covers_keys_hyperparameters_and_physics():
    def train(key, learning_rate, gravity):
        trainer = cartpole(rljax.mlp(rljax.Discrete(2), hidden_sizes=(4,)), dict(gravity=gravity))
        return trainer.run(trainer.init(key, rljax.VPG(learning_rate=learning_rate)), 3)[0].params

    inputs = jax.random.split(KEY, 2), np.float32([1e-3, 1e-2]), np.float32([3, 20])
    mapped = jax.jit(jax.vmap(train)).lower(*inputs)
    assert "lapack" not in mapped.as_text()
    params, lone = mapped.compile()(*inputs), jax.jit(train)
    for i in range(2):
        member = jax.tree.map(lambda x, i=i: x[i], params)
        assert_close(member, lone(*(x[i] for x in inputs)), 1e-4)
    assert distance(member, lone(inputs[0][1], inputs[1][1], inputs[2][0])) > 1e-3


@pytest.mark.slow
def test_training_under_x64_and_the_strict_settings():
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("raise"),
        jax.debug_nans(True),
    ):
        network = rljax.mlp(rljax.Discrete(2), hidden_sizes=(4,))
        trainer = cartpole(network, normalize_obs=True, normalize_rewards=True)
        start = trainer.init(KEY, PPO)
        state, metrics = trainer.run(start, 3)
        assert not metrics["skipped_updates"].any() and distance(state.params, start.params) > 0.01


def test_the_program_does_not_grow_with_the_rollout_or_the_run():
    def size(length, iterations):
        trainer = cartpole(rollout_length=length)
        state = jax.eval_shape(trainer.init, KEY, PPO)
        text = jax.jit(partial(trainer.run, num_iterations=iterations)).lower(state).as_text()
        return text.count("\n")

    assert size(1600, 10_000) == pytest.approx(size(16, 10), rel=0.02)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_training_lowers_for_accelerators_without_a_callback_or_a_loop_in_gae(platform):
    class Sequential(rljax.PPO):
        def advantages(self, steps):
            fields = steps.reward, steps.value, steps.next_value
            return rljax.gae(
                *fields, gamma=0.9, lambda_=0.9, terminated=steps.terminated, method="scan"
            )

    trainer = cartpole(rljax.mlp(rljax.Discrete(2)), normalize_obs=True, normalize_rewards=True)

    def lowered(algorithm):
        train = jax.jit(lambda key: trainer.run(trainer.init(key, algorithm), 10)[1])
        return jax.export.export(train, platforms=[platform])(KEY).mlir_module()

    text = lowered(rljax.PPO())
    assert not re.search(r"custom_call @\w*(callback|lapack)|stablehlo.(send|recv|outfeed)", text)
    assert text.count("stablehlo.while") == lowered(Sequential()).count("stablehlo.while") - 1


@dataclasses.dataclass(frozen=True)
class TwoAgents(Clock):
    def step(self, *args):
        env_state, step = super().step(*args)
        return env_state, step.replace(reward=jnp.ones(2))


@pytest.mark.parametrize(
    ("message", "env", "network", "settings"),
    [
        ("env must be an rljax.Env", "CartPole-v1", linear(), {}),
        ("network must be an rljax.Network", Clock(), rljax.mlp, {}),
        ("num_envs.*0", Clock(), linear(), dict(num_envs=0)),
        ("rollout_length.*1.5", Clock(), linear(), dict(rollout_length=1.5)),
        ("normalize_obs.*'no'", Clock(), linear(), dict(normalize_obs="no")),
        (r"reward must be a scalar, got shape \(2,\)", TwoAgents(), linear(), {}),
        ("does not fit the action_space", Clock(), rljax.mlp(rljax.Discrete(3)), {}),
        ("num_envs=1000000000 .* GiB", Clock(), linear(), dict(num_envs=10**9)),
        ("num_minibatches=2 exceeds the 1", Clock(), linear(), dict(num_envs=1, rollout_length=1)),
    ],
)
def test_a_bad_set_up_is_refused_by_name(message, env, network, settings):
    def train():
        trainer = rljax.Trainer(env, network, **settings)
        return trainer.run(trainer.init(KEY, PPO), 1)

    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(train)


def test_bad_calls_are_refused_by_name(started):
    trainer, state = started
    with pytest.raises(TypeError, match=r"algorithm must be such as rljax.PPO\(\)"):
        trainer.init(KEY, rljax.PPO)
    with pytest.raises(ValueError, match="num_iterations"):
        trainer.run(state, -1)
    with pytest.raises(AssertionError, match=r"obs.*\(2, 4\)"):
        trainer.act(KEY, state, np.zeros((2, 4)))
    with pytest.raises(ValueError, match="not recurrent"):
        trainer.act(KEY, state, np.zeros(4), carry=np.zeros(1))
    for call in (lambda: trainer.init(0, PPO), lambda: trainer.evaluate(state, KEY)):
        with pytest.raises(TypeError, match="key must be one key"):
            call()
    with pytest.raises(TypeError, match=r"state must be .* got a tuple"):
        trainer.run((state, {}), 1)
    with pytest.raises(TypeError, match=r"state must have \.params"):
        trainer.evaluate(KEY, state.params)
    with pytest.raises(ValueError, match=r"num_epochs=1000000000000 .* GiB"):
        trainer.init(KEY, PPO.replace(num_epochs=10**12))
    with pytest.raises(TypeError, match=r"activation must be a function.*'relu'"):
        rljax.mlp(rljax.Discrete(2), activation="relu")


@pytest.mark.parametrize(
    "change", [dict(num_envs=2), dict(normalize_obs=False), dict(normalize_rewards=False)], ids=str
)
def test_a_state_made_with_other_options_does_not_train(started, change):
    trainer, state = started
    other = cartpole(**dict(normalize_obs=True, normalize_rewards=True) | change)
    for call in (
        lambda: other.run(state, 1),
        lambda: other.collect(state),
        lambda: other.update(state, None),
        lambda: trainer.run(jax.eval_shape(other.init, KEY, PPO), 1),
    ):
        with pytest.raises(ValueError, match=next(iter(change))):
            call()


def test_another_trainer_acts_with_the_statistics_of_the_state(started):
    trainer, state = started
    state, other = trainer.run(state, 2)[0], cartpole(num_envs=2)
    assert_close(other.evaluate(KEY, state, 5), trainer.evaluate(KEY, state, 5), 0)
    (ours, params), (theirs, their_params) = trainer.policy(state), other.policy(state)
    assert_close(theirs.apply(their_params, np.ones(4))[1], ours.apply(params, np.ones(4))[1], 0)


@pytest.mark.parametrize("truncate", [True, False])
def test_an_infinite_final_observation_is_lost_unless_the_task_ended(truncate):
    env = Clock(length=2, truncate=truncate, fault="obs", value=np.inf)
    trainer = rljax.Trainer(env, rljax.mlp(env.action_space, hidden_sizes=(2,)), rollout_length=128)
    start = trainer.init(KEY, rljax.VPG())
    state, metrics = trainer.run(start, 1)
    assert (metrics["lost_steps"] > 0) == truncate and not metrics["skipped_updates"]
    assert 0 < distance(state.params, start.params) < 1
