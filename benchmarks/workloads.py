"""The PPO workloads, for rljax and for Rejax. Each side is imported only where it is built.

Both train separate tanh networks for 4 epochs of 4 minibatches, with Adam and with clipped
gradients and values.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

EPOCHS = MINIBATCHES = 4


@dataclasses.dataclass(frozen=True)
class Workload:
    envs: int
    length: int
    runs: int = 1
    hidden_sizes: tuple[int, ...] = (64, 64)
    # "discrete" is CartPole, "gaussian" Pendulum with both normalisers, "gru" CartPole with a
    # memory, and "cnn" the task `Frames` in bfloat16.
    kind: str = "discrete"

    @property
    def has_peer(self) -> bool:
        return self.kind in ("discrete", "gaussian")


WORKLOADS = {
    "4 envs × 128 steps": Workload(4, 128),
    "4,096 envs × 32 steps": Workload(4096, 32),
    "2,048 runs of 4 × 128": Workload(4, 128, runs=2048),
    "4,096 × 32, layers of 512, 256, 128": Workload(4096, 32, hidden_sizes=(512, 256, 128)),
    "4,096 × 32, Gaussian with both normalisers": Workload(4096, 32, kind="gaussian"),
    "1,024 × 32, gru": Workload(1024, 32, hidden_sizes=(64,), kind="gru"),
    "128 × 32, cnn in bfloat16": Workload(128, 32, hidden_sizes=(512,), kind="cnn"),
}


class Frames:
    """CartPole, with its four numbers as the brightness of four 84 × 84 frames."""

    def __init__(self, env: Any) -> None:
        self.env, self.action_space = env, env.action_space

    def reset(self, key: jax.Array) -> Any:
        state, obs = self.env.reset(key)
        return state, self.draw(obs)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Any:
        state, step = self.env.step(key, state, action)
        return state, step.replace(obs=self.draw(step.obs))

    def draw(self, obs: jax.Array) -> jax.Array:
        return jnp.broadcast_to(jnp.clip(128 + 50 * obs, 0, 255).astype(jnp.uint8), (84, 84, 4))


def rljax_trainer(work: Workload, mesh: Any = None) -> tuple[Any, Any]:
    import rljax

    is_gaussian = work.kind == "gaussian"
    env = rljax.envs.make("Pendulum-v1" if is_gaussian else "CartPole-v1")
    if work.kind == "cnn":
        env, options = Frames(env), {"shared": True, "dtype": jnp.bfloat16}
        network = rljax.cnn(env.action_space, hidden_sizes=work.hidden_sizes, **options)
    else:
        build = rljax.gru if work.kind == "gru" else rljax.mlp
        network = build(env.action_space, hidden_sizes=work.hidden_sizes)
    trainer = rljax.Trainer(
        env,
        network,
        num_envs=work.envs,
        rollout_length=work.length,
        normalize_obs=is_gaussian,
        normalize_rewards=is_gaussian,
        mesh=mesh,
    )
    return trainer, rljax.PPO(
        learning_rate=2.5e-4,
        value_clip_epsilon=0.2,
        entropy_coef=0.01,
        normalize_advantages="minibatch",
        num_epochs=EPOCHS,
        num_minibatches=MINIBATCHES,
    )


def rejax_ppo(work: Workload, iterations: int) -> Any:
    import rejax

    steps, is_gaussian = work.envs * work.length * iterations, work.kind == "gaussian"
    return rejax.PPO.create(
        env="Pendulum-v1" if is_gaussian else "CartPole-v1",
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": tuple(work.hidden_sizes)},
        num_envs=work.envs,
        num_steps=work.length,
        num_epochs=EPOCHS,
        num_minibatches=MINIBATCHES,
        learning_rate=2.5e-4,
        max_grad_norm=0.5,
        normalize_observations=is_gaussian,
        normalize_rewards=is_gaussian,
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
    ).replace(eval_callback=lambda *_: ())
