import jax
import numpy as np
import pytest

import rljax
from tests.envs.pure import KEY, episode, precisions

pytestmark = pytest.mark.slow
# Only the control suite is used here, since the robots download their assets.
NAME = "CartpoleBalance"


@pytest.fixture(autouse=True)
def playground():
    return pytest.importorskip("mujoco_playground")


def load(playground, **overrides):
    return playground.registry.load(NAME, config_overrides={"impl": "jax", **overrides})


def push(obs):
    return np.ones(1, np.float32)


def own_steps(task, key, count):
    step, states = jax.jit(task.step), [jax.jit(task.reset)(key)]
    for _ in range(count):
        states.append(step(states[-1], push(None)))
    return states[1:]


def test_the_configuration_sets_the_limit_and_the_repeat(playground):
    config = {"episode_length": 6, "action_repeat": 2, "ctrl_dt": 0.02}
    steps = episode(rljax.envs.make(f"playground:{NAME}", **config), push)
    own = own_steps(load(playground, **config), KEY, 6)
    assert steps.truncated.tolist() == [False, False, True] and not steps.terminated.any()
    np.testing.assert_allclose(steps.obs, [x.obs for x in own[1::2]], atol=1e-5)
    rewards = np.reshape([x.reward for x in own], (3, 2))
    np.testing.assert_allclose(steps.reward, rewards.sum(1), atol=1e-5)
    upright = [x.metrics["reward/upright"] for x in own[1::2]]
    np.testing.assert_allclose(steps.info["reward/upright"], upright, atol=1e-5)


def test_options_are_nested_or_dotted_and_checked():
    for options in ({"vision_config": {"nworld": 3}}, {"vision_config.nworld": 3}):
        env = rljax.envs.make(f"playground:{NAME}", **options)
        assert env._env._config.vision_config.nworld == 3
    for options, message in [
        ({"episode_lenght": 5}, "Did you mean 'episode_length'"),
        ({"vision_config": {"nwold": 3}}, r"Did you mean 'vision_config\.nworld'"),
        ({"ctrl_dt": "fast"}, r"'ctrl_dt' must be like its default, 0\.01"),
        ({"action_repeat": 0}, "action_repeat must be"),
        ({"randomize": True}, "no randomiser of its own"),
    ]:
        with pytest.raises(ValueError, match=message):
            rljax.envs.make(f"playground:{NAME}", **options)
    with pytest.raises(ValueError, match=f"Did you mean 'playground:{NAME}'"):
        rljax.envs.make("playground:cartpole_balance")


def randomize(model, keys):
    masses = jax.vmap(lambda key: model.body_mass * jax.random.uniform(key, (), float, 1, 5))(keys)
    in_axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
    damping = model.dof_damping + 1
    return model.tree_replace({"body_mass": masses, "dof_damping": damping}), in_axes


def test_each_episode_has_its_own_physics_and_privileged_state_is_kept(playground):
    class Privileged(playground.wrapper.Wrapper):
        def observe(self, state):
            return state.replace(
                obs={"state": state.obs, "privileged_state": self.mjx_model.body_mass}
            )

        def reset(self, key):
            return self.observe(self.env.reset(key))

        def step(self, state, action):
            return self.observe(self.env.step(state, action))

    task = load(playground, episode_length=3)
    wrapped = playground.wrapper.wrap_for_brax_training(Privileged(task), episode_length=4)
    env = rljax.envs.from_brax(wrapped, randomize=randomize)
    steps = episode(env, push)
    masses = steps.obs["privileged_state"]
    assert len(masses) == 4 and (masses == masses[0]).all()
    (_, drawn), obs = jax.jit(jax.vmap(env.reset))(jax.random.split(KEY, 3))
    assert list(drawn) == ["body_mass"] and len(set(obs["privileged_state"][:, 1].tolist())) == 3

    model = task.mjx_model
    task._mjx_model = model.replace(body_mass=masses[0], dof_damping=model.dof_damping + 1)
    own = own_steps(task, jax.random.split(KEY)[1], 4)
    np.testing.assert_allclose(steps.obs["state"], [x.obs for x in own], atol=1e-5)


def test_true_takes_the_tasks_own_randomiser_and_its_wrapper_is_refused(playground, monkeypatch):
    monkeypatch.setattr(playground.registry, "get_domain_randomizer", {NAME: randomize}.get)
    env = rljax.envs.make(f"playground:{NAME}", randomize=True)
    assert list(jax.eval_shape(env.reset, KEY)[0][1]) == ["body_mass"]
    wrapped = playground.wrapper.wrap_for_brax_training(
        load(playground), randomization_fn=lambda model: randomize(model, KEY[None])
    )
    with pytest.raises(ValueError, match="randomize="):
        rljax.envs.from_brax(wrapped)


def test_the_physics_take_exact_products():
    assert precisions(rljax.envs.make(f"playground:{NAME}")) == {jax.lax.Precision.HIGHEST}
