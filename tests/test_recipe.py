"""`rljax.recipe`: what it chooses, and that it learns beside every other feature."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rljax
from rljax import _recipe
from rljax._cli import build
from rljax._storage import runs
from tests.support import assert_close
from tests.training.teams import Bids, Copies, Relay
from tests.training.toys import KEY, Clock, Guess, score


def train(env, steps, **options):
    trainer, ppo, num_iterations = rljax.recipe(env, steps, **options)
    state, metrics = trainer.run(trainer.init(KEY, ppo), num_iterations)
    assert not metrics["skipped_updates"].any()
    return trainer, state, metrics


@pytest.mark.slow
def test_it_solves_cartpole():
    trainer, state, _ = train(rljax.envs.make("CartPole-v1"), 100_000)
    # Random actions get about 22.
    assert score(trainer, state) > 300


def test_the_sizes_follow_the_budget_and_the_number_of_environments():
    env = rljax.envs.make("CartPole-v1")
    for steps, num_envs, length in [(1e6, 16, 128), (1e7, 1024, 32), (1e8, 1024, 128)]:
        _, ppo, num_iterations = rljax.recipe(env, steps, num_envs=num_envs)
        assert num_iterations == steps // (num_envs * length)
        assert ppo.num_minibatches == (8 if num_envs == 16 else 32)
        rates = [float(ppo.learning_rate(i)) for i in (0, 64, num_iterations)]
        assert rates[0] < 0.1 * rates[1] and rates[2] == pytest.approx(0.1 * rates[1])


def test_its_choices_suit_a_recurrent_network_on_a_mesh_and_an_observation_of_flags():
    env, mesh = Guess(lambda coin: coin[None] > 0), jax.make_mesh((4,), ("devices",))
    network = rljax.gru(env.action_space, carry_size=2, hidden_sizes=())
    trainer, ppo, _ = rljax.recipe(env, network=network, mesh=mesh)
    state = jax.eval_shape(trainer.init, KEY, ppo)
    assert (ppo.num_minibatches, state.obs_stats) == (4, None)


def test_a_game_of_real_actions_gets_no_bonus_that_would_blow_up_its_noise():
    task = _recipe.traits_of(Bids())._replace(num_reals=1)
    assert _recipe.choose(task, {"algorithm": "ppo"})["entropy_coef"] == 0


def test_a_game_is_known_by_rewards_that_cancel():
    envs = Bids(), Relay(), Copies(), Guess()
    assert [_recipe.traits_of(env).is_game for env in envs] == [True, False, False, False]
    assert (
        rljax.recipe(Bids()).algorithm.entropy_coef > rljax.recipe(Relay()).algorithm.entropy_coef
    )


def test_the_horizon_grows_for_several_real_actions_unless_a_discount_is_given():
    def gamma(num_reals, **flags):
        env = type("Robot", (Clock,), {"action_space": rljax.Box(-1, 1, (num_reals,))})()
        settings = build.resolve("train", env, {"env": "robot", "steps": 100 * 2048} | flags)
        return runs.make_algorithms([settings])[0].gamma

    assert [gamma(3)(i) for i in (0, 50, 100, 200)] == pytest.approx([0.99, 0.994, 0.998, 0.998])
    assert gamma(3, gamma=0.9, horizon_growth=2)(100) == pytest.approx(0.95)
    assert gamma(3, gamma=0.9) == 0.9
    robot = type("Robot", (Clock,), {"action_space": rljax.Box(-1, 1, (3,))})()
    assert rljax.recipe(robot, 100 * 2048).algorithm.gamma(100) == pytest.approx(0.998)
    constant = dict(anneal_steps=None), dict(desired_kl=0.01), dict(algorithm="vpg")
    assert {gamma(1), *(gamma(3, **flags) for flags in constant)} == {0.99}


def test_a_teams_horizon_is_no_longer_than_episodes_that_are_always_cut_short():
    clocks = Clock(25), Clock(2), Clock(200), Clock(25, truncate=False)
    gammas = [rljax.recipe(Copies(clock)).algorithm.gamma for clock in clocks]
    assert gammas == [0.96, 0.95, 0.99, 0.99]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (dict(env="CartPole-v1"), TypeError, "env must be an rljax.Env"),
        (dict(steps=100), ValueError, "steps=100 is less than one iteration"),
        (dict(steps=0.5), (TypeError, ValueError), "steps"),
        (dict(num_envs=0), ValueError, "num_envs"),
        (dict(learning_rate=0.1), TypeError, "learning_rate"),
    ],
)
def test_a_mistake_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        rljax.recipe(**{"env": Guess()} | arguments)


@pytest.mark.slow
def test_it_keeps_to_masks_on_a_mesh():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("devices",))
    trainer, state, metrics = train(rljax.envs.make("Hybrid-v0"), 200_000, mesh=mesh)
    assert not metrics["info/illegal_actions"].any()
    assert score(trainer, state) > 0.8 * 35 / 6


@pytest.mark.slow
@pytest.mark.parametrize("build", [rljax.gru, rljax.mingru])
def test_it_remembers(build):
    network = build(rljax.Discrete(2), carry_size=16, hidden_sizes=(16,), layer_norm=True)
    assert score(*train(Guess(delay=4), 60_000, network=network)[:2]) > 0.9


@pytest.mark.slow
def test_it_convolves_pictures():
    def show(coin):
        bar = jnp.zeros((36, 36), jnp.uint8).at[10:14].set(255)
        return jnp.where(coin, bar, bar.T)[..., None]

    trainer, state, _ = train(Guess(show), 4_000, num_envs=8, rollout_length=32)
    assert "convolutions" in state.params["actor"] and state.obs_stats is None
    assert score(trainer, state) > 0.9


@pytest.mark.slow
def test_it_trains_a_team_with_a_memory_in_a_sweep():
    network = rljax.mingru(Copies.action_space, carry_size=16, hidden_sizes=(16,))
    trainer, ppo, num_iterations = rljax.recipe(Copies(), 40_000, network=network)
    result = rljax.sweep(
        KEY, trainer, [ppo, ppo.replace(gamma=0.9)], num_seeds=2, num_iterations=num_iterations
    )
    assert (result.scores() > 0.8).all()


def test_normalised_layers_are_those_of_numpy():
    network = rljax.mlp(rljax.Discrete(2), hidden_sizes=(5, 4), layer_norm=True)
    x = obs = np.float32([1, -2, 3])
    params = network.init(KEY, obs)
    for layer in params["critic"]["dense"]:
        x = x @ np.asarray(layer["kernel"]) + np.asarray(layer["bias"])
        x = np.tanh((x - x.mean()) / np.sqrt(x.var() + 1e-5))
    assert_close(network.apply(params, obs)[1], (x @ params["critic"]["head"]["kernel"])[0])
