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


def test_means_count_live_steps_and_every_end():
    rng = np.random.default_rng(0)
    x, ends, mask = rng.normal(size=(3, 20)), rng.random((3, 20)) < 0.3, rng.random((3, 20)) < 0.6
    x[~mask] = np.nan
    slots, steps, means = np.zeros((3, 20)), np.zeros((3, 20)), []
    for row in range(3):
        for slot, places in enumerate(np.split(np.arange(20), np.flatnonzero(ends[row]) + 1)):
            if (live := places[mask[row, places]]).size:
                slots[row, slot] = steps[row, live] = x[row, live].mean()
                means.append(slots[row, slot])
    options = dict(ends=ends, mask=mask, axis=1)
    assert (ends & ~mask).any()
    np.testing.assert_allclose(rljax.segment_mean(x, **options), slots, atol=1e-6)
    np.testing.assert_allclose(rljax.segment_mean(x, **options, per_step=True), steps, atol=1e-6)
    np.testing.assert_allclose(rljax.sequence_mean(x, **options), np.mean(means), atol=1e-6)

    def on_each_device(x, mask, ends):
        return rljax.sequence_mean(x, mask, ends=ends, axis_name="i")

    spread = jax.vmap(on_each_device, axis_name="i")(x, mask, ends)
    np.testing.assert_allclose(spread, np.mean(means), atol=1e-6)
    mask[0] = False
    by_rows = np.nanmean(x[1:], 1).mean()
    np.testing.assert_allclose(rljax.sequence_mean(x, mask, axis=1), by_rows, atol=1e-6)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_means_keep_their_inputs_sharding(kind):
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("i",), (kind,)), jax.P(None, "i"))
    x, ends = np.arange(12.0).reshape(3, 4), np.eye(3, 4, dtype=bool)

    def means(x, ends):
        steps = rljax.segment_mean(x, ends=ends, mask=x > 0, per_step=True)
        return (
            steps,
            rljax.sequence_mean(x, ends=ends),
            rljax.group_advantages(x, axis=0, method="leave_one_out"),
        )

    results = means(*jax.device_put((x, ends), sharding))
    jax.tree.map(np.testing.assert_allclose, results, means(x, ends))
    assert all(y.sharding.is_equivalent_to(sharding, 2) for y in results[::2])
