import jax
import numpy as np
import pytest

import rljax
from tests.envs.pure import KEY, assert_steady_types, episode, precisions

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


def test_no_wrapper_is_dropped_for_its_name(envs):
    class VmapFriendlyAutoResetBonus(envs.Wrapper):
        def step(self, state, action):
            state = self.env.step(state, action)
            return state.replace(reward=state.reward + 10)

    class Mine(envs.training.AutoResetWrapper):
        pass

    task = envs.get_environment("fast")
    env = rljax.envs.from_brax(VmapFriendlyAutoResetBonus(task), episode_length=1)
    assert episode(env, push).reward[0] >= 10
    with pytest.raises(ValueError, match=r"Mine \(AutoResetWrapper\)"):
        rljax.envs.from_brax(Mine(task))


def test_the_training_setup_keeps_its_limit_and_repeat(envs):
    task = envs.get_environment("fast")
    steps = episode(rljax.envs.from_brax(envs.training.wrap(task, 6, action_repeat=2)), push)
    single = episode(rljax.envs.from_brax(task, episode_length=6), push)
    np.testing.assert_allclose(steps.reward, single.reward.reshape(3, 2).sum(1), rtol=1e-6)


def heavier(sys, keys):
    gravity = jax.vmap(lambda key: sys.gravity * jax.random.uniform(key, (), maxval=9))(keys)
    in_axes = jax.tree.map(lambda _: None, sys).replace(gravity=0)
    return sys.replace(gravity=gravity), in_axes


def test_randomisation_is_honoured_or_refused(envs):
    task = envs.get_environment("inverted_pendulum", backend="spring")
    nominal, env = task.sys, rljax.envs.from_brax(task, randomize=heavier)
    steps, drawn = episode(env, push), jax.jit(env.reset)(KEY)[0][1]
    assert task.sys is nominal and list(drawn) == ["gravity"]
    task.sys = nominal.replace(gravity=drawn["gravity"])
    peer = episode(rljax.envs.from_brax(task), push, jax.random.split(KEY)[1])
    np.testing.assert_allclose(steps.obs, peer.obs, atol=1e-4)

    wrapped = envs.training.wrap(task, randomization_fn=lambda sys: heavier(sys, KEY[None]))
    with pytest.raises(ValueError, match=r"DomainRandomizationVmapWrapper.*randomize="):
        rljax.envs.from_brax(wrapped)
    with pytest.raises(ValueError, match="one model for each key"):
        rljax.envs.from_brax(task, randomize=lambda sys, _: heavier(sys, jax.random.split(KEY)))


def test_the_physics_take_exact_products_unless_the_user_has_chosen():
    def tilted(sys, keys):
        models, in_axes = heavier(sys, keys)
        return models.replace(gravity=models.gravity @ jax.numpy.eye(3)[::-1]), in_axes

    env = pendulum(randomize=tilted)
    assert precisions(env) == precisions(pendulum()) == {jax.lax.Precision.HIGHEST}
    with jax.default_matmul_precision("tensorfloat32"):
        assert precisions(env) == {jax.lax.Precision.HIGH}
    assert jax.config.jax_default_matmul_precision is None
