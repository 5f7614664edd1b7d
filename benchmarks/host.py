"""PPO on Gymnasium's CartPole beside Stable-Baselines3, which gets an environment of its own.

Both step 4 copies for 128 steps in this process, and train separate 64-64 tanh networks for 4
epochs of 4 minibatches. A timing includes initialisation, and rljax's compilation is timed apart.
"""

import argparse
import importlib.metadata
import json
import sys
import time
from collections.abc import Callable

import numpy as np
from peers import environment, race, spread

ENVS, LENGTH, ITERATIONS = 4, 128, 40


def build_rljax() -> Callable[[int], object]:
    import jax

    import rljax

    rljax.configure_cpu(1)
    env = rljax.envs.make("gymnasium:CartPole-v1")
    trainer = rljax.Trainer(env, rljax.mlp(env.action_space), num_envs=ENVS, rollout_length=LENGTH)
    ppo = rljax.PPO(
        learning_rate=2.5e-4,
        value_clip_epsilon=0.2,
        entropy_coef=0.01,
        normalize_advantages="minibatch",
    )
    return lambda seed: jax.block_until_ready(
        trainer.run(trainer.init(jax.random.key(seed), ppo), ITERATIONS)
    )


def build_sb3() -> Callable[[int], object]:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    return lambda seed: PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", ENVS),
        n_steps=LENGTH,
        batch_size=ENVS * LENGTH // 4,
        n_epochs=4,
        learning_rate=2.5e-4,
        clip_range_vf=0.2,
        ent_coef=0.01,
        seed=seed,
        device="cpu",
    ).learn(ENVS * LENGTH * ITERATIONS)


def work(side: str) -> None:
    train = {"rljax": build_rljax, "sb3": build_sb3}[side]()

    def timed(seed: int) -> float:
        start = time.perf_counter()
        train(seed)
        return time.perf_counter() - start

    print(timed(0) - timed(0), flush=True)
    for line in sys.stdin:
        print(timed(int(line)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("side", nargs="?", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        return work(json.loads(args.side))
    gymnasium = f"gymnasium=={importlib.metadata.version('gymnasium')}"
    sb3 = environment("sb3", "stable-baselines3==2.9.0", "torch==2.13.0", gymnasium)
    contenders = {
        "rljax": (sys.executable, {}, "rljax"),
        "SB3, default threads": (sb3, {}, "sb3"),
        "SB3, one thread": (sb3, {"OMP_NUM_THREADS": "1"}, "sb3"),
    }
    results = race("host.py", contenders, args.repeats)
    speeds = {name: ENVS * LENGTH * ITERATIONS / x for name, (_, x) in results.items()}
    peer = max(np.median(x) for name, x in speeds.items() if name != "rljax")
    print("| contender | steps a second | × SB3 | more on the first call |")
    print("| --- | ---: | ---: | ---: |")
    for name, x in speeds.items():
        print(f"| {name} | {spread(x)} | {np.median(x) / peer:.2f} | {results[name][0]:.1f} s |")


if __name__ == "__main__":
    main()
