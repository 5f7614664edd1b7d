import dataclasses
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rljax
from tests.envs.toys import Counter, host


class Walk:
    """A good environment, but for the parts that a test replaces."""

    def __init__(self, start=None, change=None, action_space=None):
        self.start = start or (lambda: (jnp.zeros(()), obs()))
        self.change = change or (lambda x: {})
        self.action_space = action_space or {"a": rljax.Discrete(2), "b": rljax.Box(-1, 1, (1,))}

    def reset(self, key):
        return self.start()

    def step(self, key, x, action):
        fields = {"obs": obs(), "reward": 1, "terminated": x >= 4, "truncated": False, "x": x + 1}
        fields |= self.change(x)
        return fields.pop("x"), rljax.TimeStep(**fields)


def obs(a=(True, False), b=None, x=0.0):
    return {"x": jnp.full(1, x), "action_mask": {"a": jnp.array(a), "b": b}}


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Hybrid-v0", "gymnasium:Taxi-v4"])
def test_good_environments_pass(name):
    assert rljax.envs.check(rljax.envs.make(name)) is None


def test_a_final_observation_may_allow_no_action():
    assert rljax.envs.check(Walk(change=lambda x: {"obs": obs(a=(x < 4, False))})) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"reward": jnp.ones(1)}, r"reward must be a scalar, got shape \(1,\)"),
        (lambda x: {"reward": 1 / (x - 3)}, "reward is inf"),
        (lambda x: {"terminated": jnp.zeros(2, bool)}, "terminated must be a scalar"),
        (lambda x: {"truncated": 0.5}, "truncated must be true or false"),
        (lambda x: {"truncated": None}, "truncated must be a scalar"),
        (lambda x: {"info": {"speed": jnp.ones(3)}}, r"info\['speed'\] must be a scalar"),
        (lambda x: {"info": {"deep": {"er": 1}}}, r"info\['deep'\] must be a scalar"),
        (lambda x: {"info": [1]}, "flat dict"),
        (lambda x: {"x": x.astype(int)}, r"env_state is float32\[\] in reset but later int32"),
        (lambda x: {"x": (x, x)}, "env_state is .* in reset but later"),
        (lambda x: {"obs": obs() | {"x": jnp.ones(2)}}, r"obs\['x'\] is float32\[1\] in reset"),
        (lambda x: {"obs": obs(x=jnp.log(2 - x))}, r"obs\['x'\] is not finite"),
        (lambda x: {"obs": obs(a=(x < 2, False))}, r"action_mask\['a'\] allows no action"),
        (lambda x: {"reward": 1 if x > 2 else 0}, "step fails under jax.jit. TracerBool"),
        (lambda x: {"reward": np.random.default_rng().random()}, "must come from the key"),
    ],
)
def test_faults_in_step(change, message):
    with pytest.raises(ValueError, match=message):
        rljax.envs.check(Walk(change=change))


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (lambda: jnp.zeros(2), r"reset must return \(env_state, obs\)"),
        (lambda: (obs(), ()), "is the order"),
        (lambda: (0.0, obs(a=(True,) * 3)), r"must have shape \(2,\), got \(3,\)"),
        (lambda: (0.0, obs(a=(0.0, -1e9))), "must be true or false"),
        (lambda: (0.0, {"action_masks": jnp.ones(2)}), "would mask nothing; name it 'action_mask'"),
        (lambda: (0.0, obs(b=jnp.ones(1))), "a Box has no mask"),
        (lambda: (0.0, {"action_mask": jnp.ones(2)}), "the action space's structure"),
    ],
)
def test_faults_in_reset(start, message):
    with pytest.raises(ValueError, match=message):
        rljax.envs.check(Walk(start=start))


def test_faults_in_the_interface():
    with pytest.raises(ValueError, match="no `action_space`"):
        rljax.envs.check(object())
    with pytest.raises(ValueError, match="from_gymnasium"):
        rljax.envs.check(gymnasium.make("CartPole-v1"))
    env = Walk()
    env.step = lambda key, x, action: x.position
    with pytest.raises(ValueError, match=r"Does reset return \(env_state, obs\)"):
        rljax.envs.check(env)
    env.step = lambda key, x, action: (x, obs(), 1.0, False, False)
    with pytest.raises(ValueError, match="step must return"):
        rljax.envs.check(env)
    env.step = lambda key, x, action: (x, (obs(), 1.0, False, False))
    with pytest.raises(ValueError, match="got a tuple"):
        rljax.envs.check(env)


@pytest.mark.parametrize(
    ("reward", "message"),
    [(lambda r: np.nan, "reward is nan"), (lambda r: np.random.default_rng().random(), "seed")],
)
def test_faults_on_the_host(reward, message):
    with pytest.raises(ValueError, match=message):
        rljax.envs.check(host(lambda i: gymnasium.wrappers.TransformReward(Counter(), reward)))


class Team:
    """Three agents, of whom the last is out and has no legal action."""

    action_space = rljax.Discrete(2)

    def __init__(self, reward=lambda r: r, **obs):
        mask = jnp.array([[True, False], [False, True], [False, False]])
        self.obs = {"x": jnp.ones((3, 4)), "action_mask": mask, "active": jnp.arange(3) < 2} | obs
        self.reward = reward

    def reset(self, key):
        return (), self.obs

    def step(self, key, state, action):
        # Infinite unless each active agent has obeyed its own mask.
        reward = jnp.ones(3) / ((action[0] == 0) & (action[1] == 1))
        step = rljax.TimeStep(obs=self.obs, reward=reward, terminated=False, truncated=False)
        return (), step.replace(reward=self.reward(reward))


def test_several_agents_pass():
    assert rljax.envs.check(Team()) is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": jnp.sum}, r"reward must have shape \(3,\), as the actions do, got \(\)"),
        ({"reward": lambda r: r[:, None]}, r"reward must have shape \(3,\).* got \(3, 1\)"),
        ({"reward": lambda r: r[:2]}, r"reward must have shape \(3,\).* got \(2,\)"),
        ({"x": jnp.ones((4, 3))}, r"obs\['x'\] has shape \(4, 3\)"),
        ({"active": jnp.ones((3, 1), bool)}, r"\['active'\] must have shape \(3,\)"),
        ({"active": jnp.ones(3, bool)}, "allows no action"),
    ],
)
def test_faults_with_several_agents(changes, message):
    with pytest.raises(ValueError, match=message):
        rljax.envs.check(Team(**changes))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Fields:
    x: Any
    action_mask: Any
    active: Any = None


class Named(NamedTuple):
    x: Any
    action_mask: Any
    active: Any = None


@pytest.mark.parametrize("kind", [Fields, Named])
def test_any_pytree_has_its_mask_and_its_active_agents_checked(kind):
    class Game:
        action_space = rljax.Discrete(3)

        def __init__(self, mask=(False, True, False), active=(True, False)):
            self.obs = kind(jnp.zeros((2, 1)), jnp.array([mask] * 2), jnp.array(active))

        def reset(self, key):
            return (), self.obs

        def step(self, key, env_state, action):
            # An illegal action gives an infinite reward.
            reward = jnp.ones(2) / (action[0] == 1)
            return (), rljax.TimeStep(obs=self.obs, reward=reward, terminated=False, truncated=True)

    assert rljax.envs.check(Game()) is None
    with pytest.raises(ValueError, match="allows no action"):
        rljax.envs.check(Game(mask=(False,) * 3))
    with pytest.raises(ValueError, match=r"'active'\] must have shape \(2,\)"):
        rljax.envs.check(Game(active=[[True], [False]]))


def test_a_property_that_fails_is_not_taken_for_a_missing_one():
    class Broken:
        action_space = property(lambda self: self.misspelt)
        reset = step = print

    with pytest.raises(AttributeError, match="misspelt"):
        rljax.envs.check(Broken())
