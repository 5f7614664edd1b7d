"""Quick learning runs. Each bar lies far below what any seed reaches, and far above chance."""

import jax.numpy as jnp
import pytest

import rljax
from tests.training.toys import KEY, Guess, cartpole, score


def train(env, network, algorithm, num_iterations, **settings):
    trainer = rljax.Trainer(env, network, **dict(num_envs=32, rollout_length=32) | settings)
    state, metrics = trainer.run(trainer.init(KEY, algorithm), num_iterations)
    assert not metrics["skipped_updates"].any()
    return trainer, state, metrics


@pytest.mark.slow
def test_ppo_nears_the_hybrid_optimum_with_no_illegal_action():
    env = rljax.envs.make("Hybrid-v0")
    ppo = rljax.PPO(learning_rate=rljax.anneal(5e-3, 5e-4, 150), gamma=0.5)
    trainer, state, metrics = train(env, rljax.mlp(env.action_space), ppo, 150, normalize_obs=True)
    assert not metrics["info/illegal_actions"].any()
    episodes = trainer.evaluate(KEY, state, 1000)
    assert not episodes["info/illegal_actions"].any()
    assert episodes["episode_return"].mean() > 0.9 * 35 / 6


@pytest.mark.slow
def test_gru_recalls_what_mlp_cannot():
    env, ppo = Guess(delay=4), rljax.PPO(learning_rate=1e-2)
    forgetful = train(env, rljax.mlp(env.action_space, hidden_sizes=(16,)), ppo, 30)
    assert 0.3 < score(*forgetful[:2]) < 0.7
    network = rljax.gru(env.action_space, carry_size=16, hidden_sizes=())
    trainer, state, _ = train(env, network, ppo, 30)
    assert score(trainer, state) > 0.9
    for coin in (0, 1):
        carry = None
        for obs in [2 * coin - 1, 0, 0, 0, 0]:
            action, carry = trainer.act(KEY, state, [float(obs)], carry, greedy=True)
        assert action == coin


@pytest.mark.slow
def test_cnn_tells_two_pictures_apart():
    def show(coin):
        bar = jnp.zeros((6, 6), jnp.uint8).at[2].set(255)
        return jnp.where(coin, bar, bar.T)[..., None]

    network = rljax.cnn(rljax.Discrete(2), hidden_sizes=(16,))
    trainer, state, _ = train(Guess(show), network, rljax.PPO(learning_rate=1e-3), 15, num_envs=8)
    assert score(trainer, state, greedy=False) > 0.8


@pytest.mark.parametrize("continuous", ["normal", "tanh", "beta"])
@pytest.mark.slow
def test_pendulum_is_swung_up(continuous):
    env = rljax.envs.make("Pendulum-v1")
    ppo = rljax.PPO(learning_rate=rljax.anneal(3e-3, 0, 120), gamma=0.92, num_minibatches=8)
    network = rljax.mlp(env.action_space, continuous=continuous)
    trainer, state, _ = train(
        env, network, ppo, 120, rollout_length=64, normalize_obs=True, normalize_rewards=True
    )
    # Random actions get about -1200.
    assert score(trainer, state) > -500


@pytest.mark.parametrize(
    "options",
    [
        dict(entropy_coef=0.01),
        dict(baseline="linear", normalize_advantages="episode"),
        dict(baseline=None),
        dict(entropy_method="max", entropy_coef=0.01, normalize_advantages="none"),
    ],
    ids=str,
)
def test_vpg_learns_cartpole(options):
    network = rljax.mlp(rljax.Discrete(2), hidden_sizes=(16,), critic="baseline" not in options)
    trainer = cartpole(network, num_envs=16, rollout_length=128, normalize_obs=True)
    state, _ = trainer.run(trainer.init(KEY, rljax.VPG(learning_rate=1e-2, **options)), 100)
    # Random actions get about 22.
    assert score(trainer, state, greedy=False) > 120
