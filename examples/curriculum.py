"""Automatic domain randomisation (OpenAI, 2019), with one range: it follows the policy's success.

Half of the episodes are drawn at the edge of the range. The range widens by a step if enough of
those succeed, and narrows if too few do. Their count then starts again.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import rljax


class Curriculum(rljax.PPO):
    """Moves `env_params["width"]` within [0, 1], after each `min_episodes` at the edge."""

    widen_by: float = 0.02
    widen_above: float = 0.7
    narrow_below: float = 0.2
    min_episodes: float = 30

    def init_state(self, key: jax.Array, state: Any, obs: Any, shape: Any) -> Any:
        state = super().init_state(key, state, obs, shape)
        return state.replace(learned=state.learned | {"at_edge": jnp.zeros(2)})

    def finish(self, key: jax.Array, state: Any, apply: Any, batch: Any, metrics: Any) -> Any:
        state, metrics = super().finish(key, state, apply, batch, metrics)
        means = jnp.array([metrics["info/at_edge"], metrics["info/won_at_edge"]])
        played, won = counts = state.learned["at_edge"] + metrics["num_episodes"] * means
        move = 1.0 * (won >= self.widen_above * played) - (won <= self.narrow_below * played)
        is_due, width = played >= self.min_episodes, state.env_params["width"]
        new = {"width": jnp.clip(width + is_due * move * self.widen_by, 0, 1)}
        learned = state.learned | {"at_edge": jnp.where(is_due, 0, counts)}
        return state.replace(env_params=state.env_params | new, learned=learned), metrics | new


class Dock(NamedTuple):
    """Pays 1 for coming within 0.5 of 0 in 24 steps. At a `width` of 1, it starts up to 16 away."""

    width: Any = 1.0
    action_space = rljax.Box(-1, 1, (4,))

    def with_params(self, params: dict) -> "Dock":
        return Dock(**params)

    def reset(self, key: jax.Array) -> Any:
        first, second = jax.random.split(key)
        share, way = jax.random.uniform(first, maxval=2), jax.random.normal(second, (4,))
        distance = 0.75 + 15.25 * self.width * jnp.minimum(share, 1) ** 0.25
        return (place := distance * way / jnp.linalg.norm(way), share >= 1, 0), place

    def step(self, key: jax.Array, env_state: Any, action: jax.Array) -> Any:
        place, at_edge, time = env_state[0] + action, env_state[1], env_state[2] + 1
        won = jnp.linalg.norm(place) < 0.5
        rest = dict(truncated=time == 24, info={"at_edge": at_edge, "won_at_edge": won & at_edge})
        return (place, at_edge, time), rljax.TimeStep(obs=place, reward=won, terminated=won, **rest)


if __name__ == "__main__":
    network, key = rljax.mlp(Dock.action_space, initial_log_scale=-1), jax.random.key(0)
    trainer = rljax.Trainer(Dock(), network, num_envs=64, rollout_length=24, normalize_obs=True)
    for kind, width in (Curriculum, 0.0), (rljax.PPO, 1.0):
        state = trainer.init(key, kind(learning_rate=1e-3, gamma=0.9), env_params={"width": width})
        # By default, `evaluate` would take the range that the curriculum has reached.
        played = trainer.evaluate(key, trainer.run(state, 200)[0], env_params={"width": 1.0})
        print(f"{kind.__name__} wins {played['episode_return'].mean():.0%} over the whole range")
