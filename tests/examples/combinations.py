"""Checks that an example works with a memory, a sweep, a mesh and a resume."""

import jax
import optax

import rljax
from tests.learning.linear import KEY
from tests.learning.wide import mesh_of
from tests.support import assert_close, distance

# The seeds of the learning tests. No setting was chosen on them.
FRESH = jax.random.key(7031)
SIZES = dict(num_envs=4, rollout_length=10)
# One whole batch needs no shuffle, and Adam would hide a gradient of the wrong size.
PLAIN = dict(optimizer=optax.sgd, learning_rate=0.1, num_epochs=1, num_minibatches=1)


def small_gru(env, **options):
    return rljax.gru(env.action_space, hidden_sizes=(), carry_size=4, **options)


def trained(state):
    return state.params, state.learned, state.env_params


def check_combinations(env, network, settings, folder, env_params=None, **options):
    """Takes two settings, and returns the last one's state after two iterations on a mesh."""
    lone = rljax.Trainer(env, network, **SIZES | options)
    lone_start = lone.init(jax.random.split(KEY, 1)[0], settings[1], env_params=env_params)
    whole, _ = lone.run(lone_start, 4)
    each = env_params and [env_params] * 2
    result = rljax.sweep(KEY, lone, settings, num_seeds=1, num_iterations=4, env_params=each)
    assert_close(trained(result.member(1, 0)), trained(whole), 1e-4)
    assert distance(result.member(0, 0).params, whole.params) > 1e-3

    split = rljax.Trainer(env, network, **SIZES | options, mesh=mesh_of((4,), "Explicit"))
    start = split.init(KEY, settings[1], env_params=env_params)
    (first, _), (second, metrics) = split.run(start, 1), split.run(start, 2)
    assert not metrics["skipped_updates"].any()
    rljax.save(folder / "first", first)
    assert_close(split.run(rljax.load(folder / "first", like=start), 1)[0], second, 0)

    # An iteration on four devices is one device's update from the same rollout.
    collected, steps = split.collect(first)
    rljax.save(folder / "collected", collected)
    collected = rljax.load(folder / "collected", like=lone_start)
    assert_close(trained(lone.update(collected, jax.device_get(steps))[0]), trained(second), 1e-4)
    assert distance(first.params, second.params) > 1e-3
    return second
