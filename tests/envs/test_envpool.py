import gymnasium
import numpy as np
import pytest

import rljax
from tests.envs.test_gymnasium import run

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*precision lowered")]


@pytest.fixture
def envpool():
    return pytest.importorskip("envpool")


def test_steps_are_the_pools_own_and_reset_rows_are_not_live(envpool):
    env = rljax.envs.make("envpool:CartPole-v1", max_episode_steps=9)
    first, steps, _, live = run(env, 3, 60, seed=5)
    peer = envpool.make_gymnasium("CartPole-v1", num_envs=3, seed=5, max_episode_steps=9)
    np.testing.assert_array_equal(first, peer.reset()[0])
    for t in range(60):
        obs, reward, terminated, truncated, info = peer.step(np.zeros(3, int))
        np.testing.assert_array_equal(steps.obs[t], obs)
        np.testing.assert_array_equal(steps.reward[t], reward)
        np.testing.assert_array_equal(steps.terminated[t], terminated)
        np.testing.assert_array_equal(steps.truncated[t], truncated)
        np.testing.assert_array_equal(live[t], info["elapsed_step"] > 0)
    assert steps.terminated.any() and steps.truncated.any() and not live.all()
    assert steps.info == {}


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_seed_of_reset_decides(envpool, wrapped):
    def factory(num_envs):
        pool = envpool.make_gymnasium("CartPole-v1", num_envs=num_envs, seed=[1] * num_envs)
        return gymnasium.wrappers.vector.TransformReward(pool, np.negative) if wrapped else pool

    simulator = rljax.envs.from_envpool(factory).open(2)
    first, other, again = (simulator.reset(seed) for seed in (2**32 - 1, 40, 2**32 - 1))
    np.testing.assert_array_equal(first, again)
    assert len(np.unique([first, other])) == 16
    assert simulator.step(np.zeros(2, int))[0].reward.tolist() == [-1 if wrapped else 1] * 2


@pytest.mark.parametrize("name", ["Pendulum-v1", "FrozenLake-v1", "Hopper-v4", "CheetahRun-v1"])
def test_tasks_pass_the_check(envpool, name):
    assert rljax.envs.check(rljax.envs.make(f"envpool:{name}")) is None


def test_atari_frames_are_uint8_with_channels_last(envpool):
    frames = rljax.envs.make("envpool:Pong-v5", info_names=[]).example.obs
    peer = envpool.make_gymnasium("Pong-v5", seed=0).reset()[0]
    np.testing.assert_array_equal(frames, peer[0].transpose(1, 2, 0), strict=True)


def test_unusable_pools_are_refused(envpool):
    with pytest.raises(ValueError, match="'seed': the trainer sets it"):
        rljax.envs.make("envpool:CartPole-v1", seed=3)
    with pytest.raises(ValueError, match="make_gymnasium"):
        rljax.envs.from_envpool(lambda n: gymnasium.make_vec("CartPole-v1", n))
    env = rljax.envs.from_envpool(
        lambda n: envpool.make_gymnasium("CartPole-v1", num_envs=n, batch_size=1)
    )
    with pytest.raises(ValueError, match="batch_size = num_envs"):
        env.open(2)
