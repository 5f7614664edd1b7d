"""The set-ups whose files are in version-1/. Run with commit f934f99's rljax, this writes them."""

import json
from pathlib import Path

import jax
import numpy as np

import rljax
from rljax import _cli

FOLDER = Path(__file__).parent / "version-1"
KEY = 5
SMALL = ("--num-envs", "4", "--rollout-length", "32", "--hidden-sizes", "8", "--steps", "2560")
RUNS = {
    "recurrent": ("Hybrid-v0", "--network", "gru", "--carry-size", "4", "--num-minibatches", "2"),
    "host": ("gymnasium:CartPole-v1", "--learning-rate", "0.01"),
}


def trainer():
    """On a task with `info`, whose states and metrics have gained leaves since."""
    env = rljax.envs.make("Hybrid-v0")
    network = rljax.mlp(env.action_space, hidden_sizes=(4,))
    return rljax.Trainer(
        env, network, rollout_length=16, normalize_obs=True, normalize_rewards=True
    )


def algorithms():
    return [rljax.VPG(learning_rate=rljax.anneal(rate, 0.0, 50)) for rate in (0.01, 0.03)]


def sweep(trainer, num_iterations):
    key = jax.random.key(0)
    return rljax.sweep(key, trainer, algorithms(), num_seeds=2, num_iterations=num_iterations)


def learner():
    """With one minibatch and fixed data, an update depends on no random stream."""
    learner = rljax.Learner(rljax.mlp(rljax.Discrete(2), hidden_sizes=(4,)))
    ppo = rljax.PPO(learning_rate=0.01, num_minibatches=1, num_epochs=2)
    steps = np.arange(12).reshape(6, 2)
    trajectory = rljax.Trajectory(
        obs=np.sin(np.arange(36, dtype=np.float32)).reshape(6, 2, 3),
        action=steps % 3 % 2,
        reward=np.cos(steps, dtype=np.float32),
        terminated=steps % 6 >= 4,
        truncated=steps < 0,
    )
    return learner, learner.init(jax.random.key(0), ppo, np.zeros(3, np.float32)), trajectory


def joint(offset=0.0):
    """Enough equal parts that they are now held as one stack, and one part of another kind."""
    parts = [rljax.Categorical(np.float32([offset, i, -i])) for i in range(9)]
    return {"behaviour": rljax.Joint([*parts, rljax.Normal(np.float32([offset]), 0.5)])}


def returns(trainer, state):
    return trainer.evaluate(jax.random.key(KEY), state, 8)["episode_return"].tolist()


def flat(params):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(params)]).tolist()


def write():
    expected, key = {}, jax.random.key(0)
    ours = trainer()
    state, _ = ours.run(ours.init(key, algorithms()[0]), 10)
    rljax.save(FOLDER / "trainer.safetensors", state)
    expected["trainer"] = returns(ours, state)
    result = sweep(ours, 3)
    rljax.save(FOLDER / "sweep.safetensors", result)
    expected["sweep"] = returns(ours, result.member(1, 1))
    ours, state, trajectory = learner()
    for _ in range(3):
        state, _ = ours.update(key, state, trajectory)
    rljax.save(FOLDER / "learner.safetensors", state)
    expected["learner"] = flat(ours.update(key, state, trajectory)[0].params)
    rljax.save(FOLDER / "joint.safetensors", joint())
    (FOLDER / "expected.json").write_text(json.dumps(expected) + "\n")
    for name, flags in RUNS.items():
        assert _cli.main(["train", *flags, *SMALL, "--out", str(FOLDER / name)]) == 0
        for file in (".lock", "curve.png", "history.jsonl"):
            (FOLDER / name / file).unlink()


if __name__ == "__main__":
    write()
