"""A causal transformer with a real vocabulary, through the learner."""

import math
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import rljax
from tests.support import assert_close, distance

T, B, WIDTH, VOCABULARY = 32, 8, 8, 150_000
KEY = jax.random.key(0)


class NextTokens(NamedTuple):
    hidden: jax.Array
    unembedding: jax.Array

    def log_prob(self, tokens):
        return rljax.token_log_probs(*self, tokens).log_probs

    def entropy(self):
        return rljax.token_log_probs(*self, jnp.zeros(T, int)).entropies


def init(key, obs):
    shapes = dict(embedding=(VOCABULARY, WIDTH), unembedding=(WIDTH, VOCABULARY))
    shapes |= dict(attention=(3, WIDTH, WIDTH), critic=(WIDTH,))
    keys = jax.random.split(key, len(shapes))
    return {name: jax.random.normal(keys[i], shapes[name]) / 2 for i, name in enumerate(shapes)}


def attend(params, tokens, visible):
    x = params["embedding"][tokens]
    query, key, value = x @ params["attention"]
    return x + jax.nn.softmax(query @ key.T, where=visible) @ value


def apply(params, token, carry):
    tokens, t = carry[0].at[carry[1]].set(token), carry[1]
    hidden = attend(params, tokens, jnp.tri(T, dtype=bool))[t]
    distribution = rljax.Categorical(hidden @ params["unembedding"])
    return distribution, hidden @ params["critic"], (tokens, t + 1)


def unroll(params, tokens, carry, starts, mask):
    """Each row of the test begins with an episode, so the carry holds nothing."""
    episode = starts.cumsum()
    visible = jnp.tri(T, dtype=bool) & (episode[:, None] == episode[None]) & mask[None]
    hidden = attend(params, tokens, visible)
    return (NextTokens(hidden, params["unembedding"]), hidden @ params["critic"]), carry


def param_specs(path, shape):
    return {"embedding": P("model"), "unembedding": P(None, "model")}.get(path, P())


@pytest.mark.slow
def test_it_takes_the_step_of_scanning_apply_without_the_logits():
    rng = np.random.default_rng(0)
    text, time = rng.integers(VOCABULARY, size=(T + 1, B), dtype=np.int32), np.arange(T)[:, None]
    lengths = rng.integers(T // 2, T + 1, B)
    steps = rljax.Trajectory(
        obs=text[:-1],
        action=np.where(time < lengths, text[1:], -100),
        reward=rng.normal(size=(T, B)),
        terminated=(time == lengths - 1) | (rng.random((T, B)) < 0.1),
        truncated=np.zeros((T, B), bool),
        mask=time < lengths,
    )
    ppo = rljax.PPO(optimizer=optax.sgd, learning_rate=1.0, entropy_coef=0.1)
    ppo = ppo.replace(num_epochs=1, num_minibatches=1)
    carry = np.zeros(T, np.int32), np.int32(0)

    plain = rljax.Learner(rljax.RecurrentNetwork(init, apply, carry))
    expected, expected_metrics = plain.update(KEY, plain.init(KEY, ppo, text[0, 0]), steps)

    learner = rljax.Learner(
        rljax.RecurrentNetwork(init, apply, carry, unroll=unroll),
        mesh=jax.make_mesh((2, 2), ("data", "model")),
        param_specs=param_specs,
        batch_axes="data",
    )
    start = learner.init(KEY, ppo.replace(num_microbatches=2), text[0, 0])
    program = jax.jit(learner.update).lower(KEY, start, steps).compile()
    state, metrics = program(KEY, start, steps)
    assert_close(state.params, expected.params)
    assert_close(metrics, expected_metrics, 1e-4)
    assert distance(state.params["unembedding"], start.params["unembedding"]) > 1e-3
    assert state.params["unembedding"].addressable_data(0).shape == (WIDTH, VOCABULARY // 2)

    # No array is much larger than a device's half of the unembedding. One sequence's logits would
    # be four times that, and so would the unembedding's gradient for each of a device's sequences.
    shapes = re.findall(r"f32\[([\d,]+)\]", program.as_text())
    largest = max(math.prod(map(int, shape.split(","))) for shape in shapes)
    assert largest < 1.1 * WIDTH * VOCABULARY / 2
