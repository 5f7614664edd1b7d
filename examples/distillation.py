"""Teacher-student distillation (Lee et al., 2020), on the student's own rollouts as in DAgger.

The teacher sees privileged state. The student has only sensors and a memory, and minimises

    ‖the student's mean action − the teacher's‖²
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import rljax


class Distillation(rljax.Algorithm):
    """`teacher(raw_obs)` is a feed-forward network's `apply`, with its parameters bound."""

    teacher: Any = rljax.static(None)

    def prepare(self, key: jax.Array, state: Any, apply: Any, steps: Any) -> Any:
        state, steps = super().prepare(key, state, apply, steps)
        # The teacher has a normaliser of its own, so it must not read `steps.obs`.
        advice = jax.vmap(jax.vmap(lambda obs: self.teacher(obs)[0].mode()))(steps.raw_obs)
        return state, steps.replace(extras=dict(steps.extras or {}, advice=advice))

    def loss(self, key: jax.Array, params: Any, apply: Any, batch: Any) -> Any:
        out = apply(params, batch.obs)
        error = ((out.distribution.mode() - batch.extras["advice"]) ** 2).sum(-1)
        # The critic learns too, so that PPO can fine-tune the student afterwards.
        return error + self.value_coef * rljax.value_loss(out.value, batch.target), {"error": error}


class Hover:
    """Stay at a height of 20 for 64 steps. No sensor shows the speed, or the weight of the load."""

    action_space = rljax.Box(-1, 1, (1,))

    def reset(self, key: jax.Array) -> Any:
        offset, load = jax.random.uniform(key, (2,), minval=-0.7, maxval=0.7)
        return self.observe(20 + offset, 0.0, load, 0)

    def step(self, key: jax.Array, env_state: Any, action: jax.Array) -> Any:
        height, speed, load, time = env_state
        speed = 0.9 * speed + 0.05 * (action[0] - load)
        env_state, obs = self.observe(height + speed, speed, load, time + 1)
        reward, is_over = 1 / (1 + 3 * abs(height + speed - 20)), time == 63
        return env_state, rljax.TimeStep(
            obs=obs, reward=reward, terminated=False, truncated=is_over
        )

    def observe(self, *env_state: Any) -> Any:
        return env_state, {"height": env_state[0], "privileged_state": jnp.array(env_state[1:3])}


def train(key: jax.Array) -> list[tuple[rljax.Trainer, Any]]:
    """The teacher's trainer and state, and the student's."""
    options = dict(num_envs=64, rollout_length=32, normalize_obs=True, normalize_rewards=True)
    first = rljax.Trainer(Hover(), rljax.mlp(Hover.action_space), **options)
    rate = rljax.anneal(3e-3, 0, 150)
    teacher, _ = first.run(first.init(key, rljax.PPO(learning_rate=rate, gamma=0.95)), 150)

    network, params = first.policy(teacher)
    algorithm = Distillation(teacher=partial(network.apply, params), learning_rate=rate, gamma=0.95)
    student = rljax.gru(Hover.action_space, carry_size=32, critic_only=["privileged_state"])
    second = rljax.Trainer(Hover(), student, **options)
    return [(first, teacher), (second, second.run(second.init(key, algorithm), 150)[0])]


if __name__ == "__main__":
    key = jax.random.key(0)
    for name, (trainer, state) in zip(["teacher", "student"], train(key), strict=True):
        print(f"the {name}'s return: {trainer.evaluate(key, state)['episode_return'].mean():.1f}")
    network, params = trainer.policy(state, critic=False)
    policy = network.apply(params, {"height": 19.5}, network.initial_carry)[0]
    print("from its height alone, the student's thrust at 19.5:", policy.to_action(policy.mode()))
