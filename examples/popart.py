"""PopArt (van Hasselt et al., 2016): a critic that learns targets of any size.

The value is σ (w·h + b) + μ, and its error is measured in units of σ. Before each update, μ and σ
follow the targets G, and the last layer changes so that every value stays as it was:

    μ' = (1 − β) μ + β mean(G),  ν' = (1 − β) ν + β mean(G²),  σ'² = ν' − μ'²
    w' = σ w / σ',  b' = (σ b + μ − μ') / σ'
"""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

import rljax


def with_popart(network: Any) -> Any:
    def init(key: jax.Array, obs: Any) -> Any:
        params = network.init(key, obs)
        return params | {"critic": params["critic"] | {"popart": (jnp.zeros(()), jnp.ones(()))}}

    def apply(params: Any, obs: Any, *carry: Any) -> Any:
        policy, value, *rest = network.apply(params, obs, *carry)
        mean, std = params["critic"]["popart"]
        return policy, std * value + mean, *rest

    old = network.frozen or (lambda path: False)
    return replace(network, init=init, apply=apply, frozen=lambda p: "/popart/" in p or old(p))


class PopArt(rljax.PPO):
    beta: float = 0.1

    def prepare(self, key: jax.Array, state: Any, apply: Any, steps: Any) -> Any:
        if getattr(state, "reward_stats", None) is not None:
            raise ValueError("PopArt takes the place of normalize_rewards; leave that off")
        state, steps = super().prepare(key, state, apply, steps)
        targets, critic = super().advantages(steps)[1], state.params["critic"]
        (mean, std), head = critic["popart"], critic["head"]

        new_mean = mean + self.beta * rljax.masked_mean(targets - mean, steps.mask)
        # ν' − μ'², in a form that a large mean costs no digits.
        old = std**2 + (mean - new_mean) ** 2
        var = old + self.beta * rljax.masked_mean((targets - new_mean) ** 2 - old, steps.mask)
        new_std = jnp.maximum(jnp.sqrt(var), 1e-4)

        kernel, bias = std * head["kernel"], std * head["bias"] + (mean - new_mean)
        head = {"kernel": kernel / new_std, "bias": bias / new_std}
        critic = critic | {"head": head, "popart": (new_mean, new_std)}
        return state.replace(params=state.params | {"critic": critic}), steps

    def loss(self, key: jax.Array, params: Any, apply: Any, batch: Any) -> Any:
        mean, std = params["critic"]["popart"]

        @functools.wraps(apply)  # Keeps `apply.normalize`.
        def normalized(*args: Any, **options: Any) -> Any:
            out = apply(*args, **options)
            return out.replace(value=(out.value - mean) / std)

        batch = batch.replace(value=(batch.value - mean) / std, target=(batch.target - mean) / std)
        return super().loss(key, params, normalized, batch)


class Thousandfold(rljax.envs.Wrapper):
    def step(self, key: jax.Array, env_state: Any, action: Any) -> Any:
        env_state, step = self.env.step(key, env_state, action)
        return env_state, step.replace(reward=1000 * step.reward)


if __name__ == "__main__":
    env = Thousandfold(rljax.envs.make("CartPole-v1"))
    network = rljax.mlp(env.action_space, hidden_sizes=(32, 32), shared=True)
    for algorithm, model in (PopArt, with_popart(network)), (rljax.PPO, network):
        trainer = rljax.Trainer(env, model, num_envs=8)
        state = trainer.init(jax.random.key(0), algorithm(learning_rate=3e-3))
        lengths = trainer.run(state, 60)[1]["episode_length"]
        print(f"{algorithm.__name__} balances for {lengths[-6:].mean():.0f} steps of 500")
