"""The work that is timed and counted.

Unless it is the recipe, it is PPO with Adam for 4 epochs of 4 minibatches, with clipped gradients
and values, and the settings below.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

EPOCHS = MINIBATCHES = 4
RATE, GAMMA, LAMBDA, CLIP, ENTROPY = 2.5e-4, 0.99, 0.95, 0.2, 0.01


class Work(NamedTuple):
    """`task` is a name for `ours.make`, and `network` may be `"recipe"`."""

    envs: int
    length: int
    iterations: int = 50
    runs: int = 1
    task: str = "CartPole-v1"
    network: str = "mlp"
    hidden_sizes: Sequence[int] = (64, 64)
    shared: bool = False
    dtype: str = "float32"
    normalize: bool = False
    has_peer: bool = True

    @property
    def steps(self) -> int:
        return self.envs * self.length * self.iterations * self.runs


ALONE = Work(1024, 32, has_peer=False)
ON_ACCELERATOR = {
    "4 envs × 128 steps": Work(4, 128),
    "4,096 envs × 32 steps": Work(4096, 32),
    "2,048 runs of 4 × 128": Work(4, 128, runs=2048),
    "4,096 × 32, layers of 512, 256, 128": Work(4096, 32, hidden_sizes=(512, 256, 128)),
    "4,096 × 32, Gaussian, normalised": Work(4096, 32, task="Pendulum-v1", normalize=True),
    "1,024 × 32, gru": ALONE._replace(network="gru", hidden_sizes=(64,)),
    "1,024 × 32, mingru": ALONE._replace(network="mingru", hidden_sizes=(64,)),
    "128 × 32, cnn in bfloat16": ALONE._replace(
        envs=128, task="frames", network="cnn", hidden_sizes=(512,), shared=True, dtype="bfloat16"
    ),
    "16 × 128, textbook": ALONE._replace(envs=16, length=128, normalize=True),
    "16 × 128, the recipe": ALONE._replace(envs=16, length=128, network="recipe"),
    "1,024 × 32, textbook": ALONE._replace(normalize=True),
    "1,024 × 8, the recipe for 10M steps": Work(1024, 8, 1221, network="recipe", has_peer=False),
}


def gae_inputs(shape: Sequence[int], axis: int) -> list[np.ndarray]:
    """Rewards, values, next values, terminals and time limits."""
    rng = np.random.default_rng(0)
    rewards, values, final_values = rng.standard_normal((3, *shape), np.float32)
    terminated, truncated = rng.random((2, *shape), np.float32) < 0.01
    next_values = np.where(terminated | truncated, final_values, np.roll(values, -1, axis))
    return [rewards, values, next_values, terminated, truncated]
