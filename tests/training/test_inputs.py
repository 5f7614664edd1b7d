"""Ordinary inputs that are easy to get wrong without a word."""

import dataclasses
import types
from functools import partial

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rljax
from rljax._training import memory
from rljax._training.ranking import late_means, rank
from tests.envs.toys import Echo, host
from tests.support import assert_close
from tests.training.teams import Copies, Relay
from tests.training.toys import KEY, Clock, Guess, cartpole, linear

VPG = rljax.VPG()


@dataclasses.dataclass(frozen=True)
class LastAction(Clock):
    """Pays 1 or 2 at the end, by the last action."""

    def step(self, key, steps, action):
        steps, result = super().step(key, steps, action)
        return steps, result.replace(reward=result.terminated * (1.0 + action))


def test_scaling_keeps_rare_rewards_apart_unless_a_clip_is_asked_for():
    def last_rewards(**options):
        env = LastAction(length=500, truncate=False)
        network = rljax.Network(lambda *_: jnp.zeros(2), lambda p, _: (rljax.Categorical(p), None))
        trainer = rljax.Trainer(
            env, network, num_envs=16, rollout_length=500, normalize_rewards=True, **options
        )
        state, steps = trainer.collect(trainer.init(KEY, rljax.VPG(baseline=None)))
        return trainer.advantages(state, steps)[1][-1], steps.reward

    scaled, rewards = last_rewards()
    assert set(np.asarray(rewards[-1])) == {1, 2}
    assert_close(scaled, rewards[-1] / np.std(rewards), 1e-4)
    assert (last_rewards(reward_clip=10)[0] == 10).all()
    with pytest.raises(ValueError, match=r"reward_clip.*normalize_rewards"):
        cartpole(reward_clip=10)


def test_a_raw_key_does_what_the_typed_one_does():
    trainer, raw = cartpole(), jax.random.PRNGKey(0)
    state = trainer.init(KEY, VPG)
    assert_close(trainer.run(trainer.init(raw, VPG), 1), trainer.run(state, 1), 0)
    assert_close(trainer.run(state.replace(key=raw), 1), trainer.run(state.replace(key=KEY), 1), 0)
    learner, steps = rljax.Learner(linear(4)), jax.eval_shape(trainer.collect, state)[1]
    for call in (
        lambda key: trainer.evaluate(key, state, 2, greedy=False),
        lambda key: trainer.act(key, state, np.zeros(4)),
        lambda key: trainer.record(key, state, 3),
        lambda key: rljax.sweep(key, trainer, [VPG], num_seeds=2, num_iterations=1).states,
    ):
        assert jax.eval_shape(call, raw) == jax.eval_shape(call, KEY)
    start = jax.eval_shape(learner.init, raw, rljax.PPO(), np.zeros(4))
    assert jax.eval_shape(learner.update, raw, start, steps)[0].params.shape == (5, 3)


def test_steps_of_mapped_and_traced_states():
    state = cartpole().init(KEY, VPG)
    mapped = jax.tree.map(lambda x: jnp.stack([x, x]), state)
    count = mapped.step_count.replace(high=np.uint32([0, 1]), low=np.uint32([5, 7]))
    assert mapped.replace(step_count=count).steps.tolist() == [5, 2**32 + 7]
    with pytest.raises(TypeError, match="steps is host-only"):
        jax.eval_shape(lambda state: state.steps, state)


def test_a_subclasss_own_sample_is_what_acts():
    class AlwaysOne(rljax.Categorical):
        def sample(self, key):
            return jnp.ones(self.logits.shape[:-1], jnp.int32)

    network = rljax.Network(lambda *_: jnp.zeros(2), lambda p, _: (AlwaysOne(p), p[0]))
    for env in (Clock(), rljax.envs.make("gymnasium:CartPole-v1")):
        trainer = rljax.Trainer(env, network, rollout_length=8)
        assert (trainer.collect(trainer.init(KEY, VPG))[1].action == 1).all()


def test_act_reads_a_simulators_own_observation_as_evaluate_does():
    obs, space = np.uint8([200, 30, 90]), gymnasium.spaces.Box(-1e3, 1e3, (1,))
    env = host(lambda i: Echo(gymnasium.spaces.Box(0, 255, (3,), np.uint8), obs, space))
    trainer = rljax.Trainer(env, rljax.mlp(env.action_space, hidden_sizes=()), num_envs=1)
    state = trainer.init(KEY, VPG)
    played = trainer.record(KEY, state, 1)[0].action[0]
    assert abs(played) > 0.05
    for given in (obs, obs.astype("f"), obs.tolist()):
        assert_close(trainer.act(KEY, state, given, greedy=True)[0], played)


def test_normalize_obs_names_the_integers_that_it_leaves():
    env = Guess(lambda coin: {"count": coin, "x": 1.0 * coin, "flag": coin > 0})
    network = rljax.mlp(env.action_space)
    own = rljax.Network(
        lambda key, obs: jnp.ones(2), lambda params, obs: (rljax.Categorical(params), None)
    )
    jax.eval_shape(rljax.Trainer(env, network, normalize_obs=True).init, KEY, VPG)
    trainer = rljax.Trainer(env, own, normalize_obs=True)
    with pytest.warns(UserWarning, match=r"integers in obs\['count'\] as"):
        jax.eval_shape(trainer.init, KEY, VPG)


def test_a_limit_of_zero_is_unknown_and_a_containers_counts(monkeypatch, tmp_path):
    device = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": 0})
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    memory.check_memory(2**20, 1, "this", "")
    (tmp_path / "limit").write_text("1000\n")
    monkeypatch.setattr(memory, "LIMIT_FILES", [tmp_path / "limit"])
    with pytest.raises(ValueError, match="this would need"):
        memory.check_memory(2**20, 1, "this", "")


def test_the_lowest_may_rank_first_and_a_skipped_iteration_is_no_low_loss():
    loss = np.array([[[3, 3]], [[np.nan, 1]], [[2, 2]], [[0, 5]]], float)
    metrics = dict(loss=loss, grad_norm=1.0 * (loss != 0), skipped_updates=1 * (loss == 0))
    rows = rank(late_means(metrics, "loss", 1), lowest_first=True)
    np.testing.assert_equal(
        [(r["index"], r["iqm"]) for r in rows], [(2, 2), (0, 3), (3, 5), (1, np.nan)]
    )


def test_a_users_own_names_keep_their_meaning():
    class Mine(rljax.PPO):
        baseline: float = 0.0

        def loss(self, *arguments):
            loss, metrics = super().loss(*arguments)
            return loss, metrics | {"exact_kl": loss}

    trainer = cartpole()
    _, metrics = jax.eval_shape(lambda: trainer.run(trainer.init(KEY, Mine()), 1))
    assert "exact_kl" in metrics


def test_large_host_observations_are_stored_once_for_the_same_update():
    class Moving(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, 9, (300,))
        action_space = gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.steps = 0
            return np.zeros(300, "f"), {}

        def step(self, action):
            self.steps += 1
            return np.full(300, self.steps / 9, "f"), float(action), False, self.steps == 3, {}

    trainer = rljax.Trainer(host(lambda i: Moving()), linear(300), num_envs=2, rollout_length=7)
    state = trainer.init(KEY, VPG)
    assert_close(
        trainer.run(state, 1)[0].opt_state, trainer.update(*trainer.collect(state))[0].opt_state
    )


def test_a_sweeps_memory_counts_every_agent(monkeypatch):
    class Crowd(Copies):
        def reset(self, key):
            return 0, jnp.zeros((1000, 1))

        def step(self, key, env_state, action):
            over = dict(terminated=False, truncated=False)
            return 0, rljax.TimeStep(obs=jnp.zeros((1000, 1)), reward=jnp.zeros(1000), **over)

    monkeypatch.setattr(memory, "_host_bytes", lambda: 2**30)
    forgetful = rljax.Trainer(Crowd(), linear(), num_envs=1, rollout_length=4)
    with_memory = rljax.gru(Crowd.action_space, carry_size=256, hidden_sizes=())
    for trainer, algorithm, sizes in [
        (forgetful, VPG, dict(num_seeds=100, num_iterations=10_000)),  # Each agent's return.
        (forgetful, rljax.PPO(num_epochs=1000), dict(num_seeds=100, chunk_size=100)),  # Indices.
        (rljax.Trainer(Crowd(), with_memory, num_envs=8, rollout_length=1), VPG, {}),  # Carries.
    ]:
        sizes = dict(num_seeds=50, num_iterations=1) | sizes
        with pytest.raises(ValueError, match=r"a sweep of .* GiB"):
            jax.eval_shape(partial(rljax.sweep, KEY, trainer, [algorithm], **sizes))


@pytest.mark.parametrize(
    "name", ["episode_return", "num_steps", "info/x", "steps", "loss", "grad_norm", "learning_rate"]
)
def test_a_loss_may_not_report_under_a_name_that_is_taken(name):
    class Mine(rljax.PPO):
        def loss(self, *arguments):
            loss, metrics = super().loss(*arguments)
            return loss, metrics | {name: loss}

    trainer = cartpole()
    with pytest.raises(ValueError, match=f"Mine.* metric '{name}'.* another name"):
        jax.eval_shape(lambda: trainer.run(trainer.init(KEY, Mine(desired_kl=0.01)), 1))


def test_a_dataclass_observation_is_read_as_a_dict_is():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class View:
        world_state: jax.Array
        own: jax.Array
        active: jax.Array
        action_mask: jax.Array

    class Typed(Relay):
        def observe(self, key, steps):
            return View(**super().observe(key, steps))

    def train(env):
        network = rljax.mlp(env.action_space, hidden_sizes=(), critic_only=["world_state"])
        trainer = rljax.Trainer(env, network, num_envs=2, rollout_length=6, normalize_obs=True)
        state, steps = trainer.collect(trainer.init(KEY, VPG))
        actor, params = trainer.policy(state, critic=False)
        obs = jax.tree.map(lambda x: x[0], env.reset(KEY)[1])
        return steps.action, steps.active, steps.value, actor.apply(params, obs)[0]

    assert_close(train(Typed()), train(Relay()), 0)
