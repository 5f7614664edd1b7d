"""Small environments of several agents, whose every number is known."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import rljax
from tests.training.toys import Guess

AGENTS = np.arange(3)


@dataclasses.dataclass(frozen=True)
class Relay:
    """Three agents for 5 steps. Agents 0 and 1 take turns, and agent 2 dies after two steps.

    Agent `i` is paid `pay * (i + 1)` at every step, and all get the sum of the active agents'
    actions. Action `i` is never legal for agent `i`. An inactive agent's mask is all `idle_mask`.
    """

    pay: float = 1.0
    truncate: bool = True
    idle_mask: bool = True
    secret: float = 1.0
    action_space = rljax.Discrete(3)

    def with_params(self, params):
        return dataclasses.replace(self, **params)

    def reset(self, key):
        return 0, self.observe(key, jnp.int32(0))

    def step(self, key, steps, action):
        team = jnp.where(self.active(steps), action, 0).sum()
        over = steps == 4
        return steps + 1, rljax.TimeStep(
            obs=self.observe(key, steps + 1),
            reward=self.pay * (AGENTS + 1.0) + team,
            terminated=over & (not self.truncate),
            truncated=over & self.truncate,
            info={"team": team},
        )

    def active(self, steps):
        return jnp.stack([steps % 2 == 0, steps % 2 == 1, steps < 2])

    def observe(self, key, steps):
        active = self.active(steps)
        own = [jnp.full(3, steps / 5), AGENTS - 1.0, jax.random.normal(key, (3,))]
        return {
            "own": jnp.stack(own, 1),
            "world_state": self.secret * jnp.tile(own[2], (3, 1)),
            "active": active,
            "action_mask": jnp.where(active[:, None], ~np.eye(3, dtype=bool), self.idle_mask),
        }


@dataclasses.dataclass(frozen=True)
class Copies:
    """Three independent copies of a task whose episodes are all equally long."""

    task: object = dataclasses.field(default_factory=lambda: Guess(delay=1))
    action_space = rljax.Discrete(2)

    def reset(self, key):
        return jax.vmap(self.task.reset)(jax.random.split(key, 3))

    def step(self, key, env_state, action):
        env_state, step = jax.vmap(self.task.step)(jax.random.split(key, 3), env_state, action)
        ends = dict(terminated=step.terminated[0], truncated=step.truncated[0])
        return env_state, rljax.TimeStep(obs=step.obs, reward=step.reward, **ends)


class Bids:
    """Two players bid 0, 1 or 2 in turn, but the second never 2. The difference is paid last."""

    action_space = rljax.Discrete(3)

    def reset(self, key):
        return (0, 0), self.observe(jnp.int32(0))

    def step(self, key, env_state, action):
        turn, first = env_state
        lead = (first - action[1]) * turn
        return (turn + 1, action[0]), rljax.TimeStep(
            obs=self.observe(turn + 1),
            reward=jnp.stack([lead, -lead]),
            terminated=turn == 1,
            truncated=False,
        )

    def observe(self, turn):
        active = jnp.arange(2) == turn
        legal = np.array([[True, True, True], [True, True, False]])
        return {"seat": jnp.eye(2), "active": active, "action_mask": legal & active[:, None]}


def table():
    """For `Bids`: each seat's logits and value are a row of the parameters."""

    def apply(params, obs):
        row = obs["seat"] @ params
        return rljax.Categorical(row[:3], action_mask=obs["action_mask"]), row[3]

    return rljax.Network(lambda key, obs: jnp.zeros((2, 4)), apply)
