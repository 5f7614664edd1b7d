"""`Learner(axis_name=...)` inside a user's own `shard_map` or `pmap`. Adam would hide a scale."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import rljax
from tests.learning import linear
from tests.learning.linear import KEY, NETWORK, OBS, ONE_STEP, PARAMS, random_trajectory, update
from tests.support import assert_close

MESH = Mesh(np.array(jax.devices("cpu")[:4]), ("batch",))
# The devices hold 6, 1, 0 and 4 live steps.
MASK = np.arange(6)[:, None] < np.array([6, 1, 0, 4])


def on_devices(network, how):
    step = rljax.Learner(network, "batch").update
    if how != "pmap":
        specs = dict(in_specs=(P(), P(), P(None, "batch")), out_specs=P())
        return jax.jit(jax.shard_map(step, mesh=MESH, check_vma=how == "checked", **specs))
    mapped = jax.pmap(step, "batch", in_axes=(None, None, 1), devices=list(MESH.devices))

    def run(key, state, steps):
        copies = jax.device_get(mapped(key, state, jax.tree.map(lambda x: x[:, :, None], steps)))
        first = jax.tree.map(lambda x: x[0], copies)
        assert_close(jax.tree.map(lambda x: x[3], copies), first, 0)
        return first

    return run


@pytest.mark.parametrize(
    ("how", "algorithm"),
    [
        ("checked", rljax.PPO(**ONE_STEP | dict(num_epochs=3, target_kl=0.05))),
        ("unchecked", rljax.PPO(**ONE_STEP, normalize_advantages="minibatch")),
        ("pmap", rljax.PPO(**ONE_STEP)),
        ("checked", rljax.VPG(**ONE_STEP, baseline="linear", positive_advantages=True)),
    ],
)
def test_one_step_on_four_devices_equals_the_step_on_one(how, algorithm):
    steps = linear.spoil(random_trajectory(), MASK)
    expected, expected_metrics = update(algorithm, steps)
    start = jax.device_get(linear.LEARNER.init(KEY, algorithm, OBS))
    state, metrics = on_devices(NETWORK, how)(KEY, start, steps)
    assert_close((state.params, metrics), (expected.params, expected_metrics))
    assert_close(state.learned, expected.learned, 5e-2)


def test_the_mean_is_over_steps_and_not_over_devices():
    class Slope(rljax.Algorithm):
        def loss(self, key, params, apply, batch):
            noise = jax.random.uniform(key)
            return params["v"][0] * batch.reward, {"noise": noise, "square": noise**2}

    x = np.zeros((6, 4), np.float32)
    x[0, 0], x[:3, 1] = 1, 3
    start = jax.device_get(linear.LEARNER.init(KEY, Slope(**ONE_STEP), OBS))
    step = on_devices(NETWORK, "checked")
    state, metrics = step(KEY, start, random_trajectory(reward=x, mask=x > 0))
    assert_close(PARAMS["v"][0] - state.params["v"][0], 2.5)
    # Given the same key, the devices draw different numbers.
    assert metrics["square"] - metrics["noise"] ** 2 > 1e-6

    x[0, 0] = np.inf
    state, metrics = step(KEY, start, random_trajectory(reward=x, mask=x > 0))
    assert (metrics["lost_steps"], metrics["skipped_updates"]) == (1, 0)
    assert_close(PARAMS["v"][0] - state.params["v"][0], 3)

    # Finite, but the gradient's norm overflows.
    x[0, 0] = 1e38
    state, metrics = step(KEY, start, random_trajectory(reward=x, mask=x > 0))
    assert metrics["skipped_updates"] == 1
    for shard in state.params["v"].addressable_shards:
        assert_close(shard.data, PARAMS["v"], 0)


def test_a_recurrent_network_runs_in_a_checked_shard_map():
    def apply(params, obs, carry):
        carry = jnp.tanh(0.5 * carry + obs)
        return *NETWORK.apply(params, carry), carry

    network = rljax.RecurrentNetwork(NETWORK.init, apply, np.zeros(3, np.float32))
    ppo, steps = rljax.PPO(**ONE_STEP), linear.spoil(random_trajectory(), MASK)
    start = jax.device_get(linear.LEARNER.init(KEY, ppo, OBS))
    expected = update(ppo, steps, rljax.Learner(network))
    assert_close(on_devices(network, "checked")(KEY, start, steps), expected)
