import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rljax
from rljax._runs import objects
from tests.envs.pure import KEY, assert_steady_types, episode

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def gymnax():
    return pytest.importorskip("gymnax")


def test_every_task_has_steady_types(gymnax):
    # MNISTBandit downloads its data.
    for name in set(gymnax.registered_envs) - {"MNISTBandit-bsuite"}:
        assert_steady_types(rljax.envs.make(f"gymnax:{name}"))


@pytest.mark.parametrize("name", ["Pendulum-v1", "FrozenLake-misc", "Breakout-MinAtar"])
def test_tasks_pass_the_check(name):
    assert rljax.envs.check(rljax.envs.make(f"gymnax:{name}")) is None


def test_a_time_limit_keeps_the_final_observation(gymnax):
    steps = episode(rljax.envs.make("gymnax:CartPole-v1", max_steps_in_episode=3), lambda obs: 1)
    peer, params = gymnax.make("CartPole-v1")
    state = peer.reset(KEY, params)[1]
    for t in range(3):
        obs, state, *_ = peer.step(KEY, state, 1, params)
        np.testing.assert_allclose(steps.obs[t], obs, atol=1e-6)
    assert steps.truncated.tolist() == [False, False, True]
    assert not steps.terminated.any()
    assert steps.info == {}


def test_an_end_on_the_step_of_the_limit_is_an_end():
    length = len(episode(rljax.envs.make("gymnax:CartPole-v1"), lambda obs: 1).reward)
    env = rljax.envs.make("gymnax:CartPole-v1", max_steps_in_episode=length)
    steps = episode(env, lambda obs: 1)
    assert steps.terminated[-1] and steps.truncated[-1]


def test_discrete_observations_are_one_hot():
    obs = rljax.envs.make("gymnax:FrozenLake-misc").reset(KEY)[1]
    np.testing.assert_array_equal(obs, np.eye(16)[0])


def test_options_reach_the_constructor():
    steps = episode(rljax.envs.make("gymnax:Catch-bsuite", rows=4), lambda obs: 1)
    assert steps.obs.shape == (3, 4, 5)


def test_params_may_be_tracers(gymnax):
    def speed(force):
        peer, params = gymnax.make("CartPole-v1")
        env = rljax.envs.from_gymnax(peer, params.replace(force_mag=force))
        env_state, obs = env.reset(KEY)
        return env.step(KEY, env_state, 1)[1].obs[1] - obs[1]

    slow, fast = jax.vmap(speed)(jnp.array([10.0, 20.0]))
    np.testing.assert_allclose(fast, 2 * slow, rtol=0.01)


def test_wrappers_take_effect(gymnax):
    from gymnax.wrappers import purerl

    peer, params = gymnax.make("Catch-bsuite")
    # An action that always sticks stays the initial 0, which moves the paddle to the left wall.
    wrapped = purerl.FlattenObservationWrapper(purerl.StickyActionWrapper(peer, 1.0))
    steps = episode(rljax.envs.from_gymnax(wrapped, params), lambda obs: 2)
    final = steps.obs[-1].reshape(10, 5)
    assert steps.obs.shape == (9, 50)
    assert final[-1, 0] == 1 and not final[:-1].any()


def test_a_subclasss_own_step_takes_effect(gymnax):
    class Doubled(type(gymnax.make("CartPole-v1")[0])):
        def step(self, *arguments):
            obs, state, reward, *rest = super().step(*arguments)
            return obs, state, 2 * reward, *rest

    assert set(episode(rljax.envs.from_gymnax(Doubled()), lambda obs: 1).reward) == {2}


def test_a_change_that_the_task_never_reads_is_refused():
    env = rljax.envs.make("gymnax:CartPole-v1")
    for change in [
        lambda: env.with_params({"masscart": 100.0}),
        lambda: env.with_params({"masscart": 100.0, "gravity": 9.8}),
        lambda: jax.vmap(lambda x: env.with_params({"masscart": x}).reset(KEY))(jnp.ones(2)),
        lambda: rljax.envs.make("gymnax:CartPole-v1", masscart=100.0),
    ]:
        with pytest.raises(ValueError, match=r"never reads masscart.*total_mass"):
            change()
    heavy = env.with_params({"masscart": 100.0, "total_mass": 100.1})
    state, obs = env.reset(KEY)
    np.testing.assert_allclose(heavy.step(KEY, state, 1)[1].obs[1] - obs[1], 0.002, rtol=0.01)


@pytest.mark.parametrize("method", ["step", "step_env"])
def test_a_forwarding_wrapper_stays_on_under_new_parameters(gymnax, method):
    class Forwards:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    def pays(self, *arguments):
        obs, state, _, *rest = getattr(self.inner, method)(*arguments)
        return obs, state, 100.0, *rest

    setattr(Forwards, method, pays)
    # Pendulum can let gradients through, and asking for that gives a new task.
    env = rljax.envs.from_gymnax(Forwards(gymnax.make("Pendulum-v1")[0]))
    env = env.with_params({"max_steps_in_episode": 2.0})
    assert episode(env, lambda obs: np.ones(1, "f")).reward.tolist() == [100, 100]


def test_a_dataclass_observation_keeps_its_mask(gymnax):
    from gymnax.environments import spaces

    from tests.envs.test_check import Fields

    class Masked(type(gymnax.make("CartPole-v1")[0])):
        def get_obs(self, *arguments, **options):
            return Fields(super().get_obs(*arguments, **options), jnp.array([False, True]))

        def observation_space(self, params):
            parts = {"x": super().observation_space(params), "action_mask": spaces.Box(0, 1, (2,))}
            return spaces.Dict(parts)

    assert rljax.envs.from_gymnax(Masked()).reset(KEY)[1]["action_mask"].tolist() == [0, 1]


def test_a_stored_run_with_an_unread_option_still_gets_its_task():
    stored = {"first_version": 2, "env": "gymnax:CartPole-v1", "env_option": {"masscart": 100.0}}
    assert objects.make_env(stored).action_space == rljax.Discrete(2)
    with pytest.raises(ValueError, match="never reads masscart"):
        rljax.envs.make(stored["env"], **stored["env_option"])
