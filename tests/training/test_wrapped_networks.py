"""A built-in network reads the same numbers, however it is wrapped."""

import dataclasses
import types

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rljax
from tests.support import assert_close, distance
from tests.training.toys import KEY, Guess

INNER = rljax.mlp(rljax.Discrete(2), hidden_sizes=())
VPG = rljax.VPG(learning_rate=0.05)
SIZES = dict(num_envs=16, rollout_length=4, normalize_obs=True)


def show(coin):
    """Two integer entries of one kind, so that only what a network reads tells them apart."""
    board = jnp.full((2, 2), coin, jnp.uint8)
    return {"a": board, "b": 7 - 3 * board, "count": 1000 + coin, "x": jnp.ones(1)}


def around(change=lambda obs: obs, transform=lambda f: f):
    return rljax.Network(
        lambda key, obs: {"in": [transform(INNER.init)(key, change(obs))]},
        lambda params, obs: transform(INNER.apply)(params["in"][0], change(obs)),
    )


STACKED = rljax.Network(
    lambda key, obs: jax.vmap(INNER.init, (0, None))(jnp.stack([key] * 2), obs),
    lambda params, obs: jax.tree.map(lambda x: x[1], jax.vmap(INNER.apply, (0, None))(params, obs)),
)
# Each network, and how to find `INNER`'s parameters in its own.
WRAPPED = {
    "nested": (around(), lambda p: p["in"][0]),
    "jit": (around(transform=jax.jit), lambda p: p["in"][0]),
    "checkpoint": (around(transform=jax.checkpoint), lambda p: p["in"][0]),
    "renamed and flat": (
        around(lambda obs: [x.ravel() for x in jax.tree.leaves(obs)]),
        lambda p: p["in"][0],
    ),
    "stacked": (STACKED, lambda p: jax.tree.map(lambda x: x[1], p)),
}


def train(network, count=10):
    trainer = rljax.Trainer(Guess(show), network, **SIZES)
    start = trainer.init(KEY, VPG)
    return start, *trainer.run(start, count)


@pytest.fixture(scope="module")
def bare():
    return train(INNER)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x != "stacked")) for x in WRAPPED]
)
def test_it_takes_the_steps_of_the_bare_network(bare, name):
    network, inner = WRAPPED[name]
    _, state, metrics = train(network)
    for ours, theirs in zip(
        *map(jax.tree.leaves, (inner(state.params), bare[1].params)), strict=True
    ):
        assert_close(ours.ravel(), theirs.ravel(), 1e-4)
    assert metrics["episode_return"][-1] > 0.9


def first_units(network):
    params = rljax.Trainer(Guess(show), network, **SIZES).init(KEY, VPG).params
    return params["in"][0]["actor"]["obs_units"]


def test_statistics_follow_an_entry_that_is_swapped_and_leave_one_that_is_computed():
    def change(obs):
        return {"a": obs["b"], "b": obs["a"], "count": obs["count"] - 1000}

    with pytest.warns(UserWarning, match=r"integers in obs\['count'\] as they are"):
        a, b, count = first_units(around(change, jax.jit))
    assert a.stats.mean.min() > 4 and b.stats.mean.max() < 1
    assert (a.is_raw, b.is_raw, count.is_raw) == (0, 0, 1)


def test_a_part_that_apply_does_not_run_knows_its_entry_by_its_kind():
    def init(key, obs):
        return {"in": [INNER.init(key, obs)], "own": jnp.zeros(2)}

    network = rljax.Network(init, lambda params, obs: (rljax.Categorical(params["own"]), 0.0))
    a, _, count, _ = first_units(network)
    assert a.is_raw == 1 and count.is_raw == 0 and 1000 < count.stats.mean < 1001


def test_a_frozen_actor_keeps_its_statistics():
    start, state, _ = train(dataclasses.replace(INNER, frozen=lambda p: p.startswith("actor")), 2)
    assert_close(state.params["actor"], start.params["actor"], 0)
    assert distance(*(x.params["critic"]["obs_units"] for x in (start, state))) > 100


def test_a_board_with_a_small_bound_is_not_divided():
    class Board(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, 3, (4, 4), np.uint8)
        action_space = gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return np.eye(4, dtype=np.uint8), {}

        def step(self, action):
            return self.reset()[0], 0.0, True, False, {}

    env = rljax.envs.from_gymnasium(lambda n: gymnasium.vector.SyncVectorEnv([Board] * n))
    network, board = around(), Board().reset()[0]
    params = rljax.Trainer(env, network, num_envs=1, rollout_length=1).init(KEY, VPG).params
    assert_close(
        network.apply(params, board)[1],
        board.ravel() @ params["in"][0]["critic"]["head"]["kernel"][:, 0],
    )


@pytest.mark.parametrize("kind", [rljax.mlp, rljax.gru])
def test_its_policy_needs_no_entry_that_only_the_critic_reads(kind):
    inner = kind(rljax.Discrete(2), hidden_sizes=(), critic_only=["secret"])
    wrapped = dataclasses.replace(inner, apply=lambda *x: inner.apply(*x))
    env, obs = Guess(lambda coin: {"x": 1.0 * coin, "secret": 2.0 * coin}), {"x": 0.5}
    trainer, carry = rljax.Trainer(env, wrapped), getattr(inner, "initial_carry", None)
    state = jax.tree.map(jnp.ones_like, jax.eval_shape(lambda: trainer.init(KEY, VPG).params))
    network, params = trainer.policy(types.SimpleNamespace(params=state), critic=False)
    carry = [carry] * bool(carry)
    expected = inner.apply(state, obs | {"secret": 9.0}, *carry)[0]
    assert_close(network.apply(params, obs, *carry)[0], expected)
    with pytest.raises(ValueError, match=r"must have the entries \['x'\]"):
        network.apply(params, {"secret": 1.0}, *carry)


def test_weights_from_outside_the_trainer_train_on_without_statistics():
    trainer, obs = rljax.Trainer(Guess(show), INNER, **SIZES), show(jnp.int32(0))

    def run():
        return trainer.run(trainer.init(KEY, VPG).replace(params=INNER.init(KEY, obs)), 2)[0]

    assert jax.eval_shape(run).params["actor"]["obs_units"][0].stats is None
