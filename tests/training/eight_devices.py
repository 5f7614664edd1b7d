"""Checks on 8 devices, which take a process of their own, with `JAX_NUM_CPU_DEVICES=8`."""

import functools
import sys

import jax

import rljax
from benchmarks.h100 import COLLECTIVES, instructions
from tests.learning.linear import KEY, OBS
from tests.learning.wide import ADAM, PLAIN, SGD, assert_split, mesh_of, split_over, uneven
from tests.support import assert_close
from tests.training.toys import cartpole


@functools.cache
def on_one_device(algorithm):
    learner = rljax.Learner(PLAIN)
    state, metrics = learner.update(KEY, learner.init(KEY, algorithm, OBS), uneven())
    return state.params, metrics


def check_step(mesh, algorithm, axes, parts, batch_axes=None, num_microbatches=1):
    specs = split_over(axes) if axes else None
    learner = rljax.Learner(PLAIN, mesh=mesh, param_specs=specs, batch_axes=batch_axes)
    state = learner.init(KEY, algorithm.replace(num_microbatches=num_microbatches), OBS)
    assert_split(state, parts)
    state, metrics = learner.update(KEY, state, uneven())
    assert_split(state, parts)
    assert_close((state.params, metrics), on_one_device(algorithm))


def split_steps():
    check_step(mesh_of((8,), "Explicit"), SGD, "data", 8)
    check_step(mesh_of((2, 4), "Auto", "Auto"), SGD, "model", 4, "data", num_microbatches=3)


def more_split_steps():
    explicit = mesh_of((2, 4), "Explicit", "Explicit")
    check_step(mesh_of((8,), "Auto"), ADAM, "data", 8, num_microbatches=2)
    check_step(explicit, ADAM, ("data", "model"), 8)
    check_step(explicit, SGD, "model", 4, batch_axes=())
    check_step(explicit, SGD, None, 1, batch_axes="model", num_microbatches=2)


def collectives():
    """A minibatch's step makes one, and a rollout's step and a microbatch make none."""
    trainer = cartpole(
        mesh=mesh_of((8,), "Explicit"),
        num_envs=16,
        rollout_length=23,
        normalize_obs=True,
        normalize_rewards=True,
    )
    algorithm = rljax.PPO(
        num_epochs=5,
        num_minibatches=2,
        normalize_advantages="minibatch",
        target_kl=0.1,
        desired_kl=0.01,
        num_microbatches=23,
    )
    state = jax.eval_shape(trainer.init, KEY, algorithm)
    lines = list(instructions(jax.jit(lambda x: trainer.run(x, 3)).lower(state).compile()))
    assert {3 * 23, 3 * 10, 3 * 10 * 23} <= {line.times for line in lines}
    repeats = [line.times for line in lines if line.operation in COLLECTIVES]
    assert [times for times in repeats if times > 3] == [3 * 10], repeats


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
