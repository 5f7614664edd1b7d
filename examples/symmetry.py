"""Symmetry in PPO (Mittal et al., 2024): mirrored samples, and a loss for being asymmetric.

With L and K the mirrors of observations and of actions, a mirrored sample keeps the original's
advantage, target and old probability. So its ratio is π(K a | L s) / π_old(a | s). The loss gains

    mirror_coef ‖K μ(s) − μ(L s)‖²
"""

from typing import Any

import jax
import jax.numpy as jnp

import rljax


class Symmetric(rljax.PPO):
    """The mirrors work in the task's own units, on arrays with any leading axes.

    A memory is not mirrored, so give a recurrent network rollouts that start with their episodes.
    """

    mirror_obs: Any = rljax.static(jnp.negative)
    mirror_action: Any = rljax.static(jnp.negative)
    mirrored_share: float = 0.5
    mirror_coef: float = 1.0

    def loss(self, key: jax.Array, params: Any, apply: Any, batch: Any) -> Any:
        assert self.kl_coef is None, "kl_coef would compare a mirrored policy with the rollout's"
        # To mirror `batch.obs` would be to mirror about the running mean.
        obs = apply.normalize(self.mirror_obs(batch.raw_obs))
        mirrored = batch.replace(obs=obs, action=self.mirror_action(batch.action))
        loss, metrics = super().loss(key, params, apply, batch)
        loss += self.mirrored_share * (super().loss(key, params, apply, mirrored)[0] - loss)

        here, there = (apply(params, x).distribution.mode() for x in (batch.obs, obs))
        gap = ((self.mirror_action(here) - there) ** 2).sum(-1)
        return loss + self.mirror_coef * gap, metrics | {"asymmetry": gap}


class Park:
    """Bring a cart to rest at 0 within 32 steps. It always starts 2 to 4 to the right."""

    action_space = rljax.Box(-1, 1, (1,))

    def reset(self, key: jax.Array) -> Any:
        cart = jnp.array([jax.random.uniform(key, minval=2, maxval=4), 0])
        return (cart, 0), cart

    def step(self, key: jax.Array, env_state: Any, action: jax.Array) -> Any:
        (place, speed), time = env_state
        speed = 0.7 * speed + 0.05 * action[0]
        cart, ends = jnp.array([place + speed, speed]), dict(terminated=False, truncated=time == 31)
        return (cart, time + 1), rljax.TimeStep(obs=cart, reward=-abs(cart[0]), **ends)


if __name__ == "__main__":
    options = dict(num_envs=32, rollout_length=32, normalize_obs=True, normalize_rewards=True)
    trainer, key = rljax.Trainer(Park(), rljax.mlp(Park.action_space), **options), jax.random.key(0)
    for kind in Symmetric, rljax.PPO:
        state, _ = trainer.run(trainer.init(key, kind(learning_rate=1e-3, gamma=0.95)), 100)
        network, params = trainer.policy(state)
        right, left = (network.apply(params, jnp.array([x, 0]))[0].mode()[0] for x in (3, -3))
        print(f"{kind.__name__}: the mean push is {right:.2f} at 3, and {left:.2f} at -3")
