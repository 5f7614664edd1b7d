"""Phasic policy gradient (Cobbe et al., 2021): PPO, then a phase on the last `period` rollouts.

That phase teaches the policy's layers the value, through a second head, and holds the policy still:

    (V_aux − target)² / 2 + clone_coef KL(π_before ‖ π) + (V − target)² / 2
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

import rljax


def with_aux_head(shared: Any) -> Any:
    """Two copies of a `shared=True` network. The first one's value is V_aux, and the second's V."""

    def apply(params: Any, obs: Any, *carry: Any) -> Any:
        own, other = (shared.apply(params[i], obs, *(x[i] for x in carry)) for i in (0, 1))
        return own[0], other[1], *zip(own[2:], other[2:], strict=True), own[1]

    both = replace(shared, init=lambda k, obs: [shared.init(x, obs) for x in jax.random.split(k)])
    carry = {"initial_carry": (shared.initial_carry,) * 2} if hasattr(shared, "unroll") else {}
    return replace(both, apply=apply, **carry)


class Auxiliary(rljax.Algorithm):
    clone_coef: float = 1.0
    gamma = 0.0  # The stored targets come as rewards, and so are the targets again.

    def loss(self, key: jax.Array, params: Any, apply: Any, batch: Any) -> Any:
        out = apply(params, batch.obs)
        aux, critic = (rljax.value_loss(x, batch.target) for x in (out.extras, out.value))
        return aux + self.clone_coef * batch.distribution.kl(out.distribution) + critic, {}


class PPG(rljax.PPO):
    network: Any = rljax.static(None)
    period: int = rljax.static(32)
    auxiliary: Any = Auxiliary(num_epochs=6, num_minibatches=32)
    num_epochs = 1

    def init_state(self, key: jax.Array, state: Any, obs: Any, shape: Any) -> Any:
        state = super().init_state(key, state, obs, shape)
        carry, flag = getattr(self.network, "initial_carry", None), jnp.array(False)
        action = self.network.apply(state.params, obs, *[carry] * bool(carry))[0].mode()
        row = dict(obs=obs, action=action, reward=jnp.zeros(()), terminated=flag, mask=flag)
        rows = jax.tree.map(lambda x: jnp.zeros((self.period, *shape, *x.shape), x.dtype), row)
        carry = jax.tree.map(lambda x: jnp.zeros((self.period, shape[1], *x.shape), x.dtype), carry)
        return state.replace(learned=state.learned | {"kept": (rows, carry)})

    def finish(self, key: jax.Array, state: Any, apply: Any, batch: Any, metrics: Any) -> Any:
        state, metrics = super().finish(key, state, apply, batch, metrics)
        # `apply` follows this rollout's memory, so each older one keeps its own ends and carry.
        new = dict(obs=batch.raw_obs, action=batch.action, reward=batch.target, mask=batch.mask)
        new = new | {"terminated": batch.terminated | batch.truncated}, batch.initial_carry
        slot = (state.iteration - 1) % self.period
        kept = jax.tree.map(lambda xs, x: xs.at[slot].set(x), state.learned["kept"], new)

        def auxiliary_phase() -> Any:
            rows = jax.tree.map(jnp.hstack, kept[0] | {"obs": apply.normalize(kept[0]["obs"])})
            rows |= dict(truncated=rows["terminated"], next_value=rows["reward"])
            steps = rljax.Trajectory(**rows, initial_carry=jax.tree.map(jnp.concat, kept[1]))
            learner, obs = rljax.Learner(self.network), jax.tree.map(lambda x: x[0, 0], batch.obs)
            inner = learner.init(key, self.auxiliary, obs).replace(params=state.params)
            return learner.update(key, inner, steps)[0].params

        params = jax.lax.cond(slot == self.period - 1, auxiliary_phase, lambda: state.params)
        return state.replace(params=params, learned=state.learned | {"kept": kept}), metrics


if __name__ == "__main__":
    env, key = rljax.envs.make("CartPole-v1"), jax.random.key(0)
    network = with_aux_head(rljax.gru(env.action_space, shared=True))
    trainer = rljax.Trainer(env, network, num_envs=16, normalize_obs=True, normalize_rewards=True)
    ppg = PPG(network=network, period=8, learning_rate=2e-3)
    state, _ = trainer.run(trainer.init(key, ppg), 64)
    print(f"greedy return: {trainer.evaluate(key, state)['episode_return'].mean():.1f}")
