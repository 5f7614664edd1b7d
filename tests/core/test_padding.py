"""Padding keeps every step, or says why it cannot."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import rljax


@settings(max_examples=40)
@given(
    lengths=st.lists(st.integers(0, 6), min_size=1, max_size=4),
    length=st.sampled_from([None, 6, 9]),
    multiple_of=st.sampled_from([1, 4]),
    axis=st.sampled_from([0, 1]),
)
def test_episodes_come_back_whole(lengths, length, multiple_of, axis):
    rng = np.random.default_rng(0)
    episodes = [
        {"obs": rng.integers(1, 255, (n, 2, 3), np.uint8), "reward": rng.random(n).tolist()}
        for n in lengths
    ]
    batch, mask = rljax.pad_episodes(
        iter(episodes), length=length, multiple_of=multiple_of, axis=axis
    )
    steps, least = mask.shape[axis], length or max(lengths)
    assert steps % multiple_of == 0 and least <= steps < least + multiple_of
    assert (mask.dtype, batch["obs"].dtype) == (bool, np.uint8)
    for i, episode in enumerate(episodes):
        live = mask.take(i, 1 - axis)
        assert live.tolist() == [True] * lengths[i] + [False] * (steps - lengths[i])
        for name, x in batch.items():
            assert x.take(i, 1 - axis)[live].tolist() == np.asarray(episode[name]).tolist()
            assert not x.take(i, 1 - axis)[~live].any()


def test_an_episode_of_integers_does_not_round_the_others():
    batch, _ = rljax.pad_episodes([[1, 2], [0.5], [], jnp.ones(1)], axis=1)
    assert_array_equal(batch, [[1, 2], [0.5, 0], [0, 0], [1, 0]])


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_length_mask(axis):
    lengths = np.array([[0, 4, 2], [1, 3, 4]])
    expected = np.stack([t < lengths for t in range(4)], axis)
    assert_array_equal(rljax.length_mask(lengths, 4, axis=axis), expected, strict=True)


@pytest.mark.parametrize(
    ("episodes", "options", "message"),
    [
        ([], {}, "episodes is empty"),
        ([[1], [1, 2, 3]], dict(length=2), "length is 2, but episodes[1] has 3 steps"),
        ([{"a": [1], "b": [1, 2]}], {}, "episodes[0] must have one length along axis 0"),
        ([{"a": 1.0}], {}, "got ['a'] ()"),
        ([{"a": [1]}, {"b": [1]}], {}, "episodes[1] is PyTreeDef({'b': *})"),
        ([np.ones((2, 3)), np.ones((2, 1))], {}, "episodes[1] (2, 1) and episodes[0] (2, 3)"),
        ([[[1, 2], [3]]], {}, "episodes[0] must be an array with rows of one length"),
        ([[1]], dict(multiple_of=0), "multiple_of must be"),
        ([[1]], dict(axis=2), "axis must be one of 0, 1"),
    ],
)
def test_bad_episodes_are_refused(episodes, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        rljax.pad_episodes(episodes, **options)


@pytest.mark.parametrize("lengths", [[5], [-1], [1.5], [np.nan]])
def test_bad_lengths_are_refused(lengths):
    with pytest.raises(ValueError, match=f"lengths must .* got {lengths[0]}"):
        rljax.length_mask(lengths, 4)
