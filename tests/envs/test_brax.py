import jax
import numpy as np
import pytest

import rljax
from tests.envs.pure import KEY, assert_steady_types, episode

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Brax System")]


@pytest.fixture(autouse=True)
def envs():
    return pytest.importorskip("brax.envs")


def push(obs):
    return np.ones(1, np.float32)


def pendulum(**options):
    return rljax.envs.make("brax:inverted_pendulum", backend="spring", **options)


def test_it_passes_the_check():
    assert rljax.envs.check(pendulum()) is None


def test_a_fall_is_an_end_even_on_the_step_of_the_limit():
    length = len(episode(pendulum(), push).reward)
    steps = episode(pendulum(episode_length=length), push)
    assert steps.terminated[-1] and not steps.truncated.any()
    assert abs(steps.obs[-1, 1]) > 0.2


def test_training_wrappers_are_taken_off(envs):
    wrapped = envs.create("inverted_pendulum", episode_length=2, batch_size=8, backend="spring")
    env = rljax.envs.from_brax(wrapped)
    steps = episode(env, lambda obs: 0.1 * push(obs))
    assert steps.truncated.tolist() == [False, True]
    assert not steps.terminated.any()
    peer = wrapped.unwrapped
    state, step = jax.jit(peer.reset)(KEY), jax.jit(peer.step)
    final = step(step(state, 0.1 * push(None)), 0.1 * push(None))
    np.testing.assert_allclose(steps.obs[-1], final.obs, atol=1e-5)

    with pytest.raises(ValueError, match="episode_length is already set"):
        rljax.envs.from_brax(wrapped, episode_length=5)
    with pytest.raises(ValueError, match="AutoResetWrapper inside another wrapper"):
        rljax.envs.from_brax(envs.Wrapper(wrapped))


def test_metrics_are_the_info_and_the_state_passed_in_is_left_alone():
    env = rljax.envs.make("brax:reacher", backend="spring")
    assert_steady_types(env)

    def step():
        env_state = env.reset(KEY)[0]
        before = dict(env_state.metrics)
        timestep = env.step(KEY, env_state, np.ones(2, np.float32))[1]
        assert all(env_state.metrics[name] is x for name, x in before.items())
        return timestep

    assert set(jax.eval_shape(step).info) == {"reward_ctrl", "reward_dist"}
