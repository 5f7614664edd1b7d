import jax
import jax.numpy as jnp
import numpy as np

import rljax

ENV = rljax.envs.make("Hybrid-v0")


def play(policy, num_episodes=4000):
    """The steps of whole episodes, `[num_episodes, 9]`."""

    def step(carry, keys):
        env_state, timestep = ENV.step(keys[0], carry[0], policy(keys[1], carry[1]))
        return (env_state, timestep.obs), timestep

    def episode(key):
        keys = jax.random.split(key, (10, 2))
        return jax.lax.scan(step, ENV.reset(keys[0, 0]), keys[1:])[1]

    return jax.jit(jax.vmap(episode))(jax.random.split(jax.random.key(0), num_episodes))


def best(key, obs, masked=True):
    mask = obs["action_mask"]
    return {
        "item": jnp.argmax(obs["prices"] + 2 * masked * mask["item"]),
        "buyer": jnp.argmax(obs["bids"] + 2 * masked * mask["buyer"]),
        "aim": obs["target"],
    }


def random_legal(key, obs):
    keys, mask = jax.random.split(key, 3), obs["action_mask"]
    return {
        "item": jax.random.categorical(keys[0], jnp.log(mask["item"])),
        "buyer": jax.random.categorical(keys[1], jnp.log(mask["buyer"])),
        "aim": jax.random.uniform(keys[2], (1,), minval=-1.0),
    }


def test_the_best_policy_gets_the_derived_optimum():
    steps = play(best)
    np.testing.assert_allclose(steps.reward.sum(1).mean(), 35 / 6, rtol=0.01)
    assert not steps.info["illegal_actions"].any()
    assert (steps.terminated == (np.arange(9) == 8)).all()
    assert not steps.truncated.any()


def test_a_random_policy_is_far_below_it():
    np.testing.assert_allclose(play(random_legal).reward.sum(1).mean(), 1.3, atol=0.06)


def test_ignoring_the_masks_is_punished_and_counted():
    steps = play(lambda key, obs: best(key, obs, masked=False))
    illegal = steps.info["illegal_actions"][:, -1]
    np.testing.assert_array_equal(illegal, (steps.reward == -1).sum(1))
    # The best item is in stock half the time, and the best buyer present two times in three.
    np.testing.assert_allclose(illegal.mean(), 9 * (1 - 1 / 2 * 2 / 3), rtol=0.02)
