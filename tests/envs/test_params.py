import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rljax
from tests.envs.pure import KEY

GYMNAX = pytest.mark.slow


def make(name, **options):
    if name.startswith("gymnax"):
        pytest.importorskip("gymnax")
    return rljax.envs.make(name, **options)


def play(env, action):
    def step(env_state, _):
        return env.step(KEY, env_state, action)

    return jax.lax.scan(step, env.reset(KEY)[0], length=5)[1]


@pytest.mark.parametrize(
    ("name", "param", "action"),
    [
        ("CartPole-v1", "half_length", 1),
        ("Pendulum-v1", "gravity", np.ones(1, "f")),
        pytest.param("gymnax:Pendulum-v1", "g", np.ones(1, "f"), marks=GYMNAX),
    ],
)
def test_a_parameter_is_the_option_and_has_its_gradient(name, param, action):
    env = make(name)
    before = play(env, action)

    def steps(value):
        return play(env.with_params({param: value}), action)

    chex.assert_trees_all_close(
        jax.jit(steps)(2.0), play(make(name, **{param: 2.0}), action), atol=1e-6
    )
    low, high = jax.vmap(steps)(jnp.array([1.99, 2.01])).obs[:, -1, -1]
    slope = jax.grad(lambda value: steps(value).obs[-1, -1])(2.0)
    assert abs(slope) > 0.01
    np.testing.assert_allclose(slope, (high - low) / 0.02, rtol=0.01)
    chex.assert_trees_all_equal(play(env, action), before)


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("CartPole-v1", {"gravty": 1.0}, "Did you mean 'gravity'.*cart_mass, dt, force"),
        ("CartPole-v1", {"pole_mass": -1.0}, "pole_mass must be positive"),
        ("CartPole-v1", {"gravity": np.ones(2)}, "gravity must be one number"),
        ("Pendulum-v1", {"max_torque": 1.0}, "'max_torque' sets its action space"),
        ("Hybrid-v0", {"gravity": 1.0}, "Its parameters: none"),
        pytest.param("gymnax:Pendulum-v1", {"max_torque": 1.0}, "action space", marks=GYMNAX),
        pytest.param("gymnax:Pendulum-v1", {"gravity": 1.0}, "parameters: dt, g, l", marks=GYMNAX),
        pytest.param("gymnax:Pendulum-v1", {"g": np.ones(2)}, "g must have shape", marks=GYMNAX),
    ],
)
def test_bad_parameters_are_refused(name, params, message):
    with pytest.raises(ValueError, match=message):
        make(name).with_params(params)


@GYMNAX
def test_gymnaxs_wrappers_stay_on():
    gymnax = pytest.importorskip("gymnax")
    from gymnax.wrappers.purerl import LogWrapper

    env = rljax.envs.from_gymnax(LogWrapper(gymnax.make("Pendulum-v1")[0]))
    steps = play(env.with_params({"max_steps_in_episode": 5.0}), np.ones(1, "f"))
    assert steps.truncated.tolist() == [False] * 4 + [True]
    np.testing.assert_allclose(steps.info["returned_episode_returns"][-1], steps.reward.sum(), 1e-5)
