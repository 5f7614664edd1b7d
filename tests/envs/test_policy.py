"""`trainer.policy` reads an observation as `trainer.act` does."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import rljax
from tests.envs.pure import KEY
from tests.envs.toys import Echo, host
from tests.support import assert_close
from tests.training.toys import Guess

SPACE = spaces.Dict(
    cell=spaces.Discrete(3, start=-1),
    dice=spaces.MultiDiscrete([2, 3]),
    pair=spaces.Tuple([spaces.MultiBinary(2), spaces.Box(-9, 9, (2,), np.float64)]),
    image=spaces.Box(0, 255, (3, 8, 9), np.uint8),
    secret=spaces.Discrete(4),
    action_mask=spaces.MultiBinary(5),
)
RAW = {
    "cell": np.int64(1),
    "dice": np.int64([1, 0]),
    "pair": (np.int8([1, 0]), np.float64([0.5, -3])),
    "image": np.random.default_rng(0).integers(0, 256, (3, 8, 9), np.uint8),
    "secret": np.int64(2),
    "action_mask": np.int8([1, 1, 0, 1, 1]),
}
CONVERTED = {
    "cell": np.float32([0, 0, 1]),
    "dice": np.float32([0, 1, 1, 0, 0]),
    "pair": (np.float32([1, 0]), np.float32([0.5, -3])),
    "image": RAW["image"].transpose(1, 2, 0),
    "secret": np.float32([0, 0, 1, 0]),
    "action_mask": (np.array([True, True]), np.array([False, True, True])),
}


def started(env, normalize_obs=False, **options):
    network = rljax.mlp(env.action_space, hidden_sizes=(), **options)
    trainer = rljax.Trainer(env, network, num_envs=1, normalize_obs=normalize_obs)
    return network, trainer, trainer.init(KEY, rljax.PPO())


def without(obs, name):
    return {key: x for key, x in obs.items() if key != name}


@pytest.fixture(scope="module")
def run():
    env = host(lambda i: Echo(SPACE, RAW, spaces.MultiDiscrete([2, 3])), info_names=[])
    return started(env, critic_only=["secret"])


@pytest.mark.parametrize("obs", [RAW, CONVERTED], ids=["own", "converted"])
def test_it_takes_the_simulators_observation_or_ours(run, obs):
    network, trainer, state = run
    expected = jax.jit(network.apply)(state.params, CONVERTED)
    policy, params = trainer.policy(state)
    assert_close(policy.apply(params, obs), expected)
    assert_close(jax.jit(policy.apply)(params, obs), expected)

    actor, params = trainer.policy(state, critic=False)
    for seen in obs, without(obs, "secret"):
        assert_close(jax.jit(actor.apply)(params, seen)[0], expected[0])
    first = jax.eval_shape(actor.init, KEY, without(obs, "secret"))
    assert jax.tree.map(np.shape, first) == jax.tree.map(np.shape, params)


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        (RAW | {"dice": np.zeros(3, int)}, r"obs\['dice'\] must be one observation"),
        (RAW | {"pair": RAW["pair"][:1]}, r"obs\['pair'\] must be a tuple of 2"),
        (RAW | {"image": RAW["image"] / 255}, r"obs\['image'\] is an image"),
        (RAW | {"action_mask": np.ones(4)}, "action_mask of .* does not fit"),
        (without(RAW, "cell"), "must have the entries .*'cell'"),
    ],
)
def test_a_wrong_entry_is_named(run, obs, message):
    actor, params = run[1].policy(run[2], critic=False)
    for apply in actor.apply, jax.jit(actor.apply):
        with pytest.raises(ValueError, match=message):
            apply(params, obs)


def test_a_tuples_entry_for_the_critic_may_be_left_out():
    space = spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2)])
    env = host(lambda i: Echo(space, (0, 1), spaces.Discrete(2)), info_names=[])
    network, trainer, state = started(env, critic_only=["1"])
    actor, params = trainer.policy(state, critic=False)
    expected = network.apply(state.params, (np.float32([0, 0, 1]), np.float32([0, 1])))[0]
    for obs in (2, 1), (2,):
        assert_close(actor.apply(params, obs)[0], expected)


def test_a_jax_tasks_observation_is_cast_and_never_broadcast():
    env = Guess(lambda coin: {"image": jnp.full((2, 2), 200, jnp.uint8), "x": jnp.ones(3) * coin})
    _, trainer, state = started(env, normalize_obs=True)
    policy, params = trainer.policy(state)
    obs = {"image": np.full((2, 2), 200, np.uint8), "x": np.ones(3, np.float32)}
    with pytest.raises(AssertionError, match=r"obs\['x'\] \(1,\)"):
        policy.apply(params, obs | {"x": np.ones(1)})

    network, trainer, state = started(env)
    policy, params = trainer.policy(state)
    lists = jax.tree.map(np.ndarray.tolist, obs)
    assert_close(policy.apply(params, lists), network.apply(state.params, obs))


def test_it_does_not_keep_the_simulator():
    copies = weakref.WeakSet()

    def build(i):
        copies.add(copy := Echo(action_space=spaces.Discrete(2)))
        return copy

    _, trainer, state = started(host(build, info_names=[]))
    trainer.collect(state)
    policy, params = trainer.policy(state)
    count = len(copies)
    del trainer
    # One pass closes the simulator, and a later one frees it.
    for _ in range(3):
        gc.collect()
    assert len(copies) < count and policy.apply(params, 0)[0].logits.shape == (2,)
