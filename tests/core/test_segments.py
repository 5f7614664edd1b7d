"""Packed episodes against `np.split`."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import rljax


def by_splitting(x, ends, decay):
    parts = np.split(x, np.flatnonzero(ends[:-1]) + 1)
    zeros = [0] * (len(x) - len(parts))
    positions = np.concatenate([np.arange(len(part)) for part in parts])
    return (
        np.concatenate([[k] * len(part) for k, part in enumerate(parts)]),
        positions,
        [len(part) for part in parts] + zeros,
        [part.sum() for part in parts] + zeros,
        decay**positions,
    )


@pytest.mark.parametrize(("shape", "axis"), [((40,), 0), ((3, 9), 1), ((2, 10, 3), -2)])
@settings(max_examples=30)
@given(
    seed=st.integers(0, 2**32),
    end_rate=st.sampled_from([0.3, 0.05, 0.0, 1.0]),
    decay=st.sampled_from([0.9, 0.0, 1.0]),
)
def test_equals_splitting(shape, axis, seed, end_rate, decay):
    rng = np.random.default_rng(seed)
    x, ends = rng.normal(size=shape), rng.random(shape) < end_rate
    results = (
        rljax.segment_ids(ends, axis=axis),
        rljax.segment_positions(ends, axis=axis),
        rljax.segment_lengths(ends, axis=axis),
        rljax.segment_sum(x, ends=ends, axis=axis),
        rljax.segment_decays(ends, decay=decay, axis=axis),
    )
    x, ends, *results = (np.moveaxis(np.asarray(a), axis, -1) for a in (x, ends, *results))
    for index in np.ndindex(x.shape[:-1]):
        actual = [y[index] for y in results]
        assert_allclose(actual, by_splitting(x[index], ends[index], decay), atol=1e-5)


def test_no_episode_is_counted_one_step_short():
    ends = [0, 0, 1] * 3
    assert_array_equal(rljax.segment_sum([1] * 9, ends=ends), [3, 3, 3] + [0] * 6)


def test_a_nan_stays_in_its_episode():
    sums = rljax.segment_sum([1, 2, np.nan, 4, 5, 6], ends=[0, 1, 0, 1, 0, 0])
    assert_array_equal(sums, [3, np.nan, 11, 0, 0, 0])


def test_a_long_episode_keeps_its_digits():
    x = np.full(2**18, 0.1, np.float32)
    assert_allclose(rljax.segment_sum(x, ends=x < 0)[0], x.sum(dtype=float), 1e-5)


def test_gradients():
    ends, weights = [0, 1, 0, 0, 1, 0], np.arange(1.0, 7)
    gradient = jax.jit(jax.grad(lambda x: rljax.segment_sum(x, ends=ends) @ weights))(weights)
    assert_array_equal(gradient, [1, 1, 2, 2, 2, 3])
    slope = jax.jit(jax.grad(lambda decay: rljax.segment_decays(ends, decay=decay).sum()))
    for decay in 0.0, 0.5:
        assert_allclose(slope(decay), 2 + 2 * decay)
