"""Random Network Distillation (Burda et al., 2018): PPO that also seeks what is new to it.

bonus = mean (predictor(s') − target(s'))² / std(its discounted sums),  A = A_reward + c A_bonus
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

import rljax


def with_rnd(network: Any) -> Any:
    embed, names = rljax.mlp(rljax.Discrete(32), critic=False), ("rnd_target", "rnd_predictor")

    def init(key: jax.Array, obs: Any) -> Any:
        key, second, *keys = jax.random.split(key, 4)
        pair = {x: embed.init(keys[i], jax.tree.leaves(obs)) for i, x in enumerate(names)}
        return network.init(key, obs) | pair | {"rnd_critic": network.init(second, obs)["critic"]}

    def apply(params: Any, obs: Any, *carry: Any) -> Any:
        out, n = network.apply(params, obs, *carry), 2 + len(carry)
        value = network.apply(params | {"critic": params["rnd_critic"]}, obs, *carry)[1]
        # As in the paper, the two read standardised inputs within ±5, so use `normalize_obs`.
        seen = [jnp.clip(x, -5, 5) if x.dtype.kind == "f" else x for x in jax.tree.leaves(obs)]
        target, guess = (embed.apply(params[x], seen)[0].logits for x in names)
        error = jnp.mean((guess - 100 * target) ** 2)  # Logits start with a gain of 0.01.
        return *out[:n], dict(*out[n:], v_int=value, error=error)

    old = network.frozen or (lambda path: False)
    return replace(network, init=init, apply=apply, frozen=lambda p: names[0] in p or old(p))


class RND(rljax.PPO):
    bonus_coef: float = 0.5
    bonus_gamma: float = 0.9

    def init_state(self, key: jax.Array, state: Any, obs: Any, shape: Any) -> Any:
        assert shape, "RND follows each environment across rollouts; use a Trainer, not a Learner"
        state = state.replace(learned=state.learned | {"rnd": (jnp.zeros(shape[1]), jnp.zeros(3))})
        return super().init_state(key, state, obs, shape)

    def prepare(self, key: jax.Array, state: Any, apply: Any, steps: Any) -> Any:
        state, steps = super().prepare(key, state, apply, steps)
        now, after = (apply(state.params, obs).extras for obs in (steps.obs, steps.next_obs))
        (last, moments), ended = state.learned["rnd"], steps.terminated | steps.truncated
        live, gamma = jnp.ones_like(ended) if steps.mask is None else steps.mask, self.bonus_gamma
        rows = jnp.where(live, gamma, 1), jnp.where(live, after["error"], 0)
        last, sums = jax.lax.scan(lambda total, row: (row[0] * total + row[1],) * 2, last, rows)
        moments += jnp.stack([jnp.sum(sums**power, where=live) for power in range(3)])
        std = jnp.sqrt(moments[2] / moments[0] - (moments[1] / moments[0]) ** 2 + 1e-8)
        # An end leads on to the next episode. If that is beyond the batch, it gets the mean value.
        fresh = rljax.shift_values(now["v_int"], rljax.masked_mean(now["v_int"], live), mask=live)
        stream = after["error"] / std, now["v_int"], jnp.where(ended, fresh, after["v_int"])
        rest = dict(gamma=gamma, lambda_=self.gae_lambda, terminated=ended & False, mask=live)
        steps = steps.replace(extras=dict(steps.extras or {}, bonus=rljax.gae(*stream, **rest)))
        return state.replace(learned=state.learned | {"rnd": (last, moments)}), steps

    def advantages(self, steps: Any) -> Any:
        advantages, targets = super().advantages(steps)
        return advantages + self.bonus_coef * steps.extras["bonus"].advantages, targets

    def loss(self, key: jax.Array, params: Any, apply: Any, batch: Any) -> Any:
        loss, metrics = super().loss(key, params, apply, batch)
        now, after = (apply(params, obs).extras for obs in (batch.obs, batch.next_obs))
        critic = rljax.value_loss(now["v_int"], batch.extras["bonus"].targets)
        return loss + self.value_coef * critic + after["error"], metrics | {"error": after["error"]}


class Lock:  # Pays 1 for a code of 16 digits. A wrong digit ends the episode.
    action_space = rljax.Discrete(4)

    def reset(self, key: jax.Array) -> Any:
        return 0, jax.nn.one_hot(0, 17)

    def step(self, key: jax.Array, done: Any, action: Any) -> Any:
        done = jnp.where(action == done % 4, done + 1, 0)
        obs, won, over = jax.nn.one_hot(done, 17), done == 16, done % 16 == 0
        return done, rljax.TimeStep(obs=obs, reward=won, terminated=over, truncated=False)


if __name__ == "__main__":
    trainer = rljax.Trainer(Lock(), with_rnd(rljax.mlp(Lock.action_space)), num_envs=4)
    state = trainer.init(jax.random.key(0), RND(learning_rate=1e-3, entropy_coef=0.01))
    print("share of episodes won:", trainer.run(state, 100)[1]["episode_return"][-10:].mean())
