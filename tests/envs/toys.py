"""Small Gymnasium environments whose every number is known."""

import gymnasium
import numpy as np
from gymnasium import spaces

import rljax

MODES = ["NextStep", "SameStep", "Disabled"]


class Counter(gymnasium.Env):
    """Observes `[step, episode]`, pays 1 a step and stops after `length` steps."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, truncate=False):
        self.length, self.truncate, self.episode = length, truncate, -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.episode = 0, self.episode + 1 if seed is None else 0
        return np.array([0.0, self.episode]), {"steps": 0, "level": self.episode}

    def step(self, action):
        assert self.steps < self.length
        self.steps += 1
        over = self.steps == self.length
        info = {"steps": self.steps, "text": "no number", "vector": np.zeros(2)}
        if over:
            info |= {"won": np.True_, "score": {"total": 2.5}}
        obs = np.array([self.steps, self.episode], float)
        return obs, 1.0, over and not self.truncate, over and self.truncate, info


class Echo(gymnasium.Env):
    """Shows one observation for two steps, and keeps its last action, which must be valid."""

    def __init__(self, observation_space=None, obs=0, action_space=None, info=None):
        self.observation_space = observation_space or spaces.Discrete(1)
        self.action_space = action_space or spaces.Discrete(1)
        self.obs, self.info = obs, info or {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.obs, self.info

    def step(self, action):
        assert self.action_space.contains(action), action
        self.action, self.steps = action, self.steps + 1
        return self.obs, 0.0, self.steps == 2, False, self.info


def host(build, mode="NextStep", **options):
    """A host environment whose copy `i` is `build(i)`."""

    def factory(num_envs):
        builders = [lambda i=i: build(i) for i in range(num_envs)]
        return gymnasium.vector.SyncVectorEnv(builders, copy=False, autoreset_mode=mode)

    return rljax.envs.from_gymnasium(factory, **options)
