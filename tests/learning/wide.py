"""Networks with a hidden layer that a mesh can split, and batches with uneven masks."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import rljax
from tests.learning.linear import random_trajectory, spoil

WIDTH = 16
# The norm is always clipped, so a step shows whether that happened once, over all the parts.
SGD = rljax.PPO(
    optimizer=optax.sgd,
    learning_rate=1.0,
    max_grad_norm=0.1,
    entropy_coef=0.1,
    num_epochs=2,
    num_minibatches=1,
)
ADAM = rljax.PPO(learning_rate=1e-2, num_epochs=2, num_minibatches=1)


def networks(num_actions):
    """A feed-forward network, and a linear recurrence without and with `unroll`."""

    def init(key, obs):
        def fill(*shape):
            return 0.5 * jnp.sin(jnp.arange(math.prod(shape), dtype=float) ** 2).reshape(shape)

        head = {"w": fill(WIDTH, num_actions + 1), "b": fill(num_actions + 1)}
        return {"body": fill(obs.size, WIDTH), "head": head}

    def heads(params, hidden):
        out = jnp.tanh(hidden) @ params["head"]["w"]
        out += jnp.broadcast_to(params["head"]["b"], out.shape)
        return rljax.Categorical(out[..., 1:]), out[..., 0]

    def apply(params, obs, carry):
        carry = 0.5 * carry + obs @ params["body"]
        return *heads(params, carry), carry

    def unroll(params, obs, carry, starts, mask):
        """Each step's sum over its episode so far, as one product."""
        episode, count, time = jnp.cumsum(starts), jnp.cumsum(mask), jnp.arange(len(mask))
        sees = (episode[:, None] == episode[None]) & (time[:, None] >= time[None]) & mask[None]
        weights = jnp.where(sees, 0.5 ** (count[:, None] - count[None]), 0)
        before = jnp.where(episode > 0, first[0], carry[:, None]).T
        age = (sees.sum(1))[:, None]
        hidden = weights @ (obs @ params["body"]) + 0.5**age * before
        return heads(params, hidden), hidden[-1]

    first = np.full(WIDTH, 0.25, np.float32)
    scanned = rljax.RecurrentNetwork(init, apply, first)
    plain = rljax.Network(init, lambda params, obs: heads(params, obs @ params["body"]))
    return plain, scanned, dataclasses.replace(scanned, unroll=unroll)


PLAIN, SCANNED, UNROLLED = networks(4)


def uneven(width=16, recurrent=False):
    """Columns with from no live step to all, gaps too, and rubbish under the mask."""
    rng = np.random.default_rng(0)
    log_prob = rng.normal(-1.4, 0.3, (6, width)).astype(np.float32)
    mask = rng.random((6, width)) < np.linspace(-0.2, 1.2, width)
    steps = spoil(random_trajectory(shape=(6, width), log_prob=log_prob), mask)
    carry = rng.normal(size=(width, WIDTH)).astype(np.float32)
    return steps.replace(initial_carry=carry) if recurrent else steps


def split_over(axes):
    """Splits each parameter's hidden axis."""
    return lambda path, shape: {"body": P(None, axes), "head/w": P(axes), "head/b": P()}[path]


def mesh_of(shape, *kinds):
    names = ("data", "model")[: len(shape)]
    return jax.make_mesh(shape, names, tuple(AxisType[kind] for kind in kinds))


def assert_split(state, parts):
    """Each device holds one of `parts` of every parameter and moment with a hidden axis."""
    leaves = [x for x in jax.tree.leaves((state.params, state.opt_state)) if WIDTH in x.shape]
    assert leaves
    assert {x.size // shard.data.size for x in leaves for shard in x.addressable_shards} == {parts}
