"""`Trainer` on host environments, end to end."""

import chex
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium import spaces

import rljax
from tests.envs.toys import MODES, Counter, Echo, host

KEY = jax.random.key(0)
SGD = rljax.VPG(optimizer=optax.sgd, learning_rate=0.01, gamma=0.9, max_grad_norm=None)

# Always takes action 0, and values Counter's `[step, episode]` at first as step + 10 × episode.
LINEAR = rljax.Network(
    init=lambda key, obs: jnp.array([1.0, 10.0]),
    apply=lambda params, obs: (rljax.Categorical([0.0, -np.inf]), params @ obs),
)


def start(env, network=LINEAR, algorithm=SGD, num_envs=1, **options):
    trainer = rljax.Trainer(env, network, num_envs=num_envs, **options)
    return trainer, trainer.init(KEY, algorithm)


@pytest.mark.parametrize("mode", MODES)
def test_three_step_episodes_are_logged_whole(mode):
    # With one step a rollout, every episode spans several and a reset row fills a whole one.
    trainer, state = start(host(lambda i: Counter(), mode), rollout_length=1)
    state, metrics = trainer.run(state, 11)
    ends = np.asarray(metrics["num_episodes"]) > 0
    for name in ("episode_return", "episode_length", "info/steps"):
        assert metrics[name][ends].tolist() == [3, 3, 3]
    assert metrics["info/score/total"][-1] == 2.5
    assert state.steps == (9 if mode == "NextStep" else 11)
    assert not metrics["skipped_updates"].any()
    chex.assert_tree_all_finite((state.params, metrics))


def test_a_reset_row_counts_in_no_loss_statistic_or_total():
    def train(mode, length):
        env = host(lambda i: Counter(truncate=i == 1), mode)
        options = dict(num_envs=2, normalize_obs=True, normalize_rewards=True)
        trainer, state = start(env, rollout_length=length, **options)
        # The trial run that seeds these differs between the modes.
        first = state.obs_stats.replace(mean=np.zeros(2, "f"), var=np.ones(2, "f"))
        first = first.replace(reach=np.zeros(2, "f"))
        state, metrics = trainer.run(state.replace(obs_stats=first), 2)
        return state.params, state.obs_stats, state.reward_stats, state.steps, metrics

    with_rows, without = train("NextStep", 8), train("SameStep", 6)
    chex.assert_trees_all_close(with_rows, without, rtol=1e-4, atol=1e-5)
    params, obs_stats, reward_stats, steps, _ = with_rows
    assert steps == 24 and params[1] != 10
    np.testing.assert_allclose(obs_stats.mean, [np.mean(range(3)), np.mean(range(4))], rtol=1e-5)
    # The second copy's running return goes on past its time limits.
    returns = [*[1, 1.9, 2.71] * 4, *np.cumsum(0.9 ** np.arange(12))]
    np.testing.assert_allclose(reward_stats.var, np.var(returns), rtol=1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_a_time_limit_bootstraps_from_the_final_observation(mode):
    env = host(lambda i: Counter(length=2, truncate=i == 0), mode)
    trainer, state = start(env, num_envs=2, rollout_length=6)
    steps = trainer.collect(state)[1]
    targets = rljax.discounted_returns(
        steps.reward,
        steps.next_value,
        gamma=0.5,
        terminated=steps.terminated,
        truncated=steps.truncated,
        mask=steps.mask,
    )
    cut, ended = np.asarray(targets)[np.asarray(steps.mask[:, 0])][:4].T
    # The final observations are worth 2 and 12; those after the resets would be 10 and 20.
    np.testing.assert_allclose(cut, [1.5 + 2 / 4, 1 + 2 / 2, 1.5 + 12 / 4, 1 + 12 / 2])
    np.testing.assert_allclose(ended, [1.5, 1, 1.5, 1])


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_carry_lasts_for_one_episode_across_rollouts(mode):
    def apply(params, obs, carry):
        carry = 0.5 * carry + obs[0] + 1
        return rljax.Normal(carry[None], -30.0), carry, carry

    class Paid(Counter):
        action_space = spaces.Box(-9, 9, (1,))

        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, action[0], *rest

    network = rljax.RecurrentNetwork(lambda key, obs: jnp.ones(1), apply, jnp.float32(4))
    env = host(lambda i: Paid(length=3 + i), mode)
    trainer, state = start(env, network, num_envs=2, rollout_length=3)
    rollouts = []
    for _ in range(4):
        state, steps = trainer.collect(state)
        rollouts.append((steps.reward, steps.value, steps.mask))
    acted, replayed, live = map(np.concatenate, zip(*rollouts, strict=True))

    carries = [4.0]
    for x in range(1, 5):
        carries.append(0.5 * carries[-1] + x)
    for i, length in enumerate([3, 4]):
        expected = np.resize(carries[1 : length + 1], live[:, i].sum())
        np.testing.assert_allclose(acted[live[:, i], i], expected, rtol=1e-6)
        np.testing.assert_allclose(replayed[live[:, i], i], expected, rtol=1e-6)
    returns = trainer.evaluate(KEY, state, 2)["episode_return"]
    np.testing.assert_allclose(returns, [sum(carries[1:4]), sum(carries[1:])], rtol=1e-6)


def test_taxi_takes_no_illegal_action():
    legal = []

    class Watched(gymnasium.Wrapper):
        def step(self, action):
            legal.append(self.unwrapped.action_mask(self.unwrapped.s)[action])
            return super().step(action)

    env = host(lambda i: Watched(gymnasium.make("Taxi-v4", max_episode_steps=7 + i)))
    network = rljax.mlp(env.action_space, hidden_sizes=())
    trainer, state = start(env, network, num_envs=4, rollout_length=64)
    steps = trainer.collect(state)[1]
    trainer.evaluate(KEY, state, 4, greedy=False)
    assert len(legal) > 256 and all(legal)
    assert len(np.unique(steps.action)) >= 4
    assert np.isfinite(steps.log_prob).all()


def test_every_kind_of_space_gets_valid_actions():
    space = spaces.Dict(
        gear=spaces.Discrete(3, start=-1),
        grid=spaces.MultiDiscrete([2, 3], start=[1, 5]),
        pair=spaces.Tuple([spaces.MultiBinary(2), spaces.Box(-0.1, 0.1, (1, 2), np.float64)]),
    )
    space.seed(0)
    obs = space.sample()
    # Echo refuses any action outside its space.
    env = host(lambda i: Echo(space, obs, space))
    network = rljax.mlp(env.action_space, hidden_sizes=())
    trainer, state = start(env, network, num_envs=2, rollout_length=12, normalize_obs=True)
    steps = trainer.collect(state)[1]
    assert abs(steps.action["pair"][1]).max() > 0.1
    assert np.unique(steps.action["gear"]).tolist() == [0, 1, 2]
    assert np.isfinite(steps.log_prob).all()


def test_evaluation_plays_one_whole_episode_a_copy():
    trainer, state = start(host(lambda i: Counter(length=1 + i)), rollout_length=1)
    episodes = trainer.evaluate(KEY, state, 19)
    # Two rounds of ten copies.
    lengths = np.resize(np.arange(1, 11), 19)
    for name in ("episode_return", "episode_length", "info/steps"):
        np.testing.assert_array_equal(episodes[name], lengths)
    cut = trainer.evaluate(KEY, state, 10, max_steps=4)
    for name in ("episode_return", "episode_length"):
        np.testing.assert_array_equal(cut[name], np.minimum(lengths[:10], 4))


def test_an_interrupted_rollout_leaves_the_state_usable():
    class Fragile(Counter):
        broken = False

        def step(self, action):
            if Fragile.broken and self.steps == 3:
                raise KeyboardInterrupt
            return super().step(action)

    trainer, state = start(host(lambda i: Fragile(length=9)), rollout_length=2)
    state = trainer.collect(state)[0]
    Fragile.broken = True
    with pytest.raises(KeyboardInterrupt):
        trainer.collect(state)
    Fragile.broken = False
    steps = trainer.collect(state)[1]
    assert steps.obs[:, 0, 0].tolist() == steps.episode_step[:, 0].tolist() == [0, 1]
    assert steps.next_obs[:, 0, 0].tolist() == [1, 2]


@pytest.fixture(scope="module")
def cartpole():
    env = rljax.envs.make("gymnasium:CartPole-v1")
    algorithm = rljax.PPO(learning_rate=1e-3)
    return start(env, rljax.mlp(env.action_space), algorithm, num_envs=4, rollout_length=128)


def assert_new_episodes(steps):
    assert not steps.episode_step[0].any()
    assert abs(steps.obs[0]).max() <= 0.05


@pytest.mark.slow
def test_cartpole_is_learnt(cartpole):
    trainer, state = cartpole
    state, metrics = trainer.run(state, 60)
    assert metrics["episode_return"][0] < 40
    assert trainer.evaluate(KEY, state, 4)["episode_return"].mean() > 100


def test_chunks_and_evaluation_do_not_disturb_training(cartpole):
    trainer, state = cartpole
    whole = trainer.run(state, 3)[0]
    state = trainer.run(state, 0)[0]
    for _ in range(3):
        state = trainer.run(state, 1)[0]
        trainer.evaluate(KEY, state, 4)
    chex.assert_trees_all_equal(state.params, whole.params)


def test_the_key_decides_an_evaluation(cartpole):
    trainer, state = cartpole
    first, other, again = (
        trainer.evaluate(jax.random.key(seed), state, 4, greedy=False)["episode_return"].tolist()
        for seed in (0, 1, 0)
    )
    assert first == again != other


def test_a_resumed_state_starts_new_episodes(cartpole, tmp_path):
    trainer, fresh = cartpole
    state = trainer.run(fresh, 1)[0]
    rljax.save(tmp_path / "state", state)
    assert trainer.collect(state)[1].episode_step[0].any()
    resumed, steps = trainer.collect(rljax.load(tmp_path / "state", like=fresh))
    assert_new_episodes(steps)
    assert resumed.steps == 2 * 512


def test_two_runs_from_one_key_do_not_share_episodes(cartpole):
    trainer, state = cartpole
    other = state.replace(params=jax.tree.map(lambda x: 30 * x, state.params))
    state = trainer.collect(state)[0]
    trainer.collect(other)
    assert_new_episodes(trainer.collect(state)[1])


def test_what_needs_a_pure_environment_is_refused(cartpole):
    trainer, state = cartpole
    for call in (
        lambda state: trainer.run(state, 1),
        trainer.collect,
        lambda state: trainer.evaluate(KEY, state, 1),
    ):
        with pytest.raises(TypeError, match=r"host environment.*under jit or vmap"):
            jax.jit(call)(state)
    # A state that the function closes over is no tracer, though all that follows from it is.
    with pytest.raises(TypeError, match="under jit or vmap"):
        jax.jit(lambda: trainer.run(state, 1))()
    with pytest.raises(TypeError, match="under jit or vmap"):
        jax.jit(lambda: trainer.evaluate(KEY, state, 1))()
    with pytest.raises((TypeError, ValueError), match="host"):
        rljax.sweep(KEY, trainer, [rljax.PPO()], num_seeds=2, num_iterations=1)
    with pytest.raises(ValueError, match="env_params needs a pure JAX environment"):
        trainer.init(KEY, SGD, env_params={"gravity": 1.0})
