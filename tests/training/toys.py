"""Small pure environments and networks whose every number is known."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import rljax

KEY = jax.random.key(0)


@dataclasses.dataclass(frozen=True)
class Clock:
    """Observes `[step]`, pays 1 a step and stops after `length` steps. `fault` spoils step 2."""

    length: int = 3
    truncate: bool = True
    fault: str | None = None
    value: float = np.nan
    action_space = rljax.Discrete(2)

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, key, steps, action):
        steps += 1
        over = steps >= self.length
        fields = dict(obs=jnp.full(1, steps, float), reward=1)
        if self.fault:
            spoilt = (steps == 2) & jax.random.bernoulli(key, 0.1)
            fields[self.fault] = jnp.where(spoilt, self.value, fields[self.fault])
        return steps, rljax.TimeStep(
            **fields,
            terminated=over & (not self.truncate),
            truncated=over & self.truncate,
            info={"steps": steps},
        )


@dataclasses.dataclass(frozen=True)
class Guess:
    """Pays 1 for naming a coin that `show` pictures at the first step, `delay` steps later."""

    show: object = lambda coin: 2.0 * coin[None] - 1
    delay: int = 0
    action_space = rljax.Discrete(2)

    def reset(self, key):
        coin = jax.random.bernoulli(key).astype(jnp.int32)
        return (coin, 0), self.show(coin)

    def step(self, key, env_state, action):
        coin, steps = env_state
        over = steps == self.delay
        return (coin, steps + 1), rljax.TimeStep(
            obs=jax.tree.map(jnp.zeros_like, self.show(coin)),
            reward=over & (action == coin),
            terminated=over,
            truncated=False,
        )


def linear(size=1):
    """A linear actor and critic of `size` features, which compiles quickly."""

    def init(key, obs):
        return 0.1 * jax.random.normal(key, (size + 1, 3))

    def apply(params, obs):
        out = obs @ params[1:] + params[0]
        return rljax.Categorical(out[:2]), out[2]

    return rljax.Network(init, apply)


def cartpole(network=None, options=None, **settings):
    env = rljax.envs.make("CartPole-v1", **options or {})
    settings = dict(num_envs=4, rollout_length=16) | settings
    return rljax.Trainer(env, network or linear(4), **settings)


def score(trainer, state, **options):
    return float(trainer.evaluate(KEY, state, 200, **options)["episode_return"].mean())
