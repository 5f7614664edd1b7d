import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rljax

KEY = jax.random.key(0)


def play_both(env, peer, policy):
    """Plays one episode, giving both the peer's state at each step, and returns its last step."""
    step = jax.jit(env.step)
    peer_obs, _ = peer.reset(seed=0)
    steps = env.reset(KEY)[0][1]
    while True:
        action = policy(peer_obs)
        (_, steps), ours = step(KEY, (np.float32(peer.unwrapped.state), steps), action)
        peer_obs, reward, terminated, truncated, _ = peer.step(action)
        np.testing.assert_allclose(ours.obs, peer_obs, atol=1e-5)
        np.testing.assert_allclose(ours.reward, reward, atol=1e-4)
        assert (ours.terminated, ours.truncated) == (terminated, truncated)
        if terminated or truncated:
            return int(steps), terminated


def balance(obs):
    return int(obs @ [0.1, 0.5, 10.0, 2.0] > 0)


def drive_off(obs):
    return int(obs @ [0.0, 0.5, 10.0, 2.0] > 0.5)


@pytest.mark.parametrize(
    ("policy", "falls"), [(balance, False), (drive_off, True), (lambda obs: 0, True)]
)
def test_cartpole_is_gymnasiums(policy, falls):
    peer = gymnasium.make("CartPole-v1")
    steps, terminated = play_both(rljax.envs.make("CartPole-v1"), peer, policy)
    assert terminated == falls
    assert (steps == 500) != falls
    assert (abs(peer.unwrapped.state[0]) > 2.4) == (policy is drive_off)


def test_cartpole_options():
    env = rljax.envs.make(
        "CartPole-v1",
        gravity=5.0,
        cart_mass=2.0,
        pole_mass=0.3,
        half_length=0.8,
        force=7.0,
        dt=0.01,
        max_episode_steps=30,
    )
    peer = gymnasium.make("CartPole-v1", max_episode_steps=30)
    vars(peer.unwrapped).update(
        gravity=5.0, total_mass=2.3, masspole=0.3, length=0.8, polemass_length=0.24
    )
    vars(peer.unwrapped).update(force_mag=7.0, tau=0.01)
    assert play_both(env, peer, balance) == (30, False)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        (
            {"gravity": 3, "mass": 2, "length": 0.5, "max_torque": 1, "max_speed": 4, "dt": 0.1},
            {"g": 3, "m": 2, "l": 0.5, "max_torque": 1, "max_speed": 4, "dt": 0.1},
        ),
    ],
)
def test_pendulum_is_gymnasiums(ours, theirs):
    peer = gymnasium.make("Pendulum-v1")
    vars(peer.unwrapped).update(theirs)
    # Pumping reaches the speed limit, wraps the angle and asks for more than the torque limit.
    result = play_both(rljax.envs.make("Pendulum-v1", **ours), peer, lambda obs: 3 * obs[2:])
    assert result == (200, False)


@pytest.mark.parametrize(
    ("name", "bound"), [("CartPole-v1", [0.05] * 4), ("Pendulum-v1", [np.pi, 1.0])]
)
def test_start_states_fill_their_range(name, bound):
    (physics, _), _ = jax.vmap(rljax.envs.make(name).reset)(jax.random.split(KEY, 2000))
    np.testing.assert_allclose(physics.max(0), bound, rtol=0.02)
    np.testing.assert_allclose(-physics.min(0), bound, rtol=0.02)


@pytest.mark.parametrize(
    ("name", "option", "action"),
    [("CartPole-v1", "half_length", 1), ("Pendulum-v1", "max_torque", np.float32([2.0]))],
)
def test_options_may_be_tracers(name, option, action):
    def first_step(value, limit):
        env = rljax.envs.make(name, **{option: value}, max_episode_steps=limit)
        assert env.action_space is not None
        return env.step(KEY, env.reset(KEY)[0], action)[1]

    mapped = jax.vmap(first_step)(jnp.array([0.5, 1.5]), jnp.array([1, 2]))
    np.testing.assert_allclose(mapped.obs[1], first_step(1.5, 2).obs, atol=1e-6)
    assert not np.allclose(mapped.obs[0], mapped.obs[1])
    assert mapped.truncated.tolist() == [True, False]


@pytest.mark.parametrize(
    "options", [{"dt": 0}, {"gravity": np.nan}, {"pole_mass": [1, 2]}, {"max_episode_steps": None}]
)
def test_bad_values_are_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        rljax.envs.make("CartPole-v1", **options)
