"""MuJoCo Playground's CartpoleBalance beside Brax's PPO, over seeds 0, 1 and 2.

Both sides take Playground's settings for the task, with the batch cut down for a CPU and with
separate 64-64 networks. The return is the mean of 32 greedy episodes, and at most 1,000.
Playground's reward scale of 10 suits its 60M steps, so Brax also runs with a smaller one.
The CPU seconds are a run's on one thread, with its compilation and its evaluation.
"""

import argparse
import functools
import time

import jax
import jax.numpy as jnp
from brax.training.agents.ppo import networks, train
from mujoco_playground import registry, wrapper

import rljax

TASK, EPISODES = "CartpoleBalance", 32
ENVS, LENGTH, EPOCHS, MINIBATCHES = 128, 30, 16, 4
RATE, GAMMA, CLIP, ENTROPY = 1e-3, 0.995, 0.3, 0.01


def with_rljax(seed: int, iterations: int) -> float:
    env, key = rljax.envs.make(f"playground:{TASK}"), jax.random.key(seed)
    trainer = rljax.Trainer(
        env,
        rljax.mlp(env.action_space, continuous="tanh"),
        num_envs=ENVS,
        rollout_length=LENGTH,
        normalize_obs=True,
        normalize_rewards=True,
    )
    ppo = rljax.PPO(
        learning_rate=RATE,
        gamma=GAMMA,
        clip_epsilon=CLIP,
        entropy_coef=ENTROPY,
        num_epochs=EPOCHS,
        num_minibatches=MINIBATCHES,
    )
    state, _ = trainer.run(trainer.init(key, ppo), iterations)
    return float(trainer.evaluate(key, state, EPISODES)["episode_return"].mean())


def replicated(tree: object, devices: list[jax.Device]) -> object:
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, "i"), jax.P("i"))
    return jax.device_put(jax.tree.map(lambda x: jnp.stack([x] * len(devices)), tree), sharding)


def with_brax(seed: int, iterations: int, reward_scaling: float) -> float:
    # Brax 0.14 calls this function, which JAX has removed.
    jax.device_put_replicated = replicated
    *_, metrics = train.train(
        registry.load(TASK, config_overrides={"impl": "jax"}),
        wrap_env_fn=wrapper.wrap_for_brax_training,
        network_factory=functools.partial(
            networks.make_ppo_networks,
            policy_hidden_layer_sizes=(64, 64),
            value_hidden_layer_sizes=(64, 64),
        ),
        seed=seed,
        num_timesteps=iterations * ENVS * LENGTH,
        episode_length=1000,
        num_envs=ENVS,
        unroll_length=LENGTH,
        batch_size=ENVS // MINIBATCHES,
        num_minibatches=MINIBATCHES,
        num_updates_per_batch=EPOCHS,
        learning_rate=RATE,
        discounting=GAMMA,
        clipping_epsilon=CLIP,
        entropy_cost=ENTROPY,
        normalize_observations=True,
        reward_scaling=reward_scaling,
        num_evals=1,
        num_eval_envs=EPISODES,
        deterministic_eval=True,
    )
    return float(metrics["eval/episode_reward"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=float, default=5e5)
    iterations = int(parser.parse_args().steps) // (ENVS * LENGTH)
    rljax.configure_cpu(1)
    print("| seed | contender | return | CPU seconds |\n| ---: | --- | ---: | ---: |")
    contenders = {"rljax": with_rljax} | {
        f"Brax, rewards × {scale}": functools.partial(with_brax, reward_scaling=scale)
        for scale in (10, 0.1)
    }
    for seed in range(3):
        for name, run in contenders.items():
            jax.clear_caches()
            start = time.process_time()
            score = run(seed, iterations)
            print(
                f"| {seed} | {name} | {score:.0f} | {time.process_time() - start:.0f} |", flush=True
            )


if __name__ == "__main__":
    main()
