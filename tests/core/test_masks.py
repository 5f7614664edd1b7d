"""Masked statistics against NumPy's masked arrays, on one device and across several."""

from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import rljax


@pytest.mark.parametrize(("axis", "ddof"), [(None, 0), (0, 1), (-1, 0), ((0, 2), 1)])
@settings(max_examples=25)
@given(seed=st.integers(0, 2**32), live_rate=st.sampled_from([0.7, 0.2, 0.0, 1.0]))
def test_equals_masked_arrays(axis, ddof, seed, live_rate):
    rng = np.random.default_rng(seed)
    x, mask = rng.normal(3, 2, (4, 3, 5)), rng.random((4, 3, 5)) < live_rate
    live, dirty = np.ma.array(x, mask=~mask), np.where(mask, x, np.nan)
    mean = np.ma.filled(live.mean(axis), 0)
    assert_allclose(rljax.masked_mean(dirty, mask, axis=axis), mean, atol=1e-5)
    centred = live - live.mean(axis, keepdims=True)
    count = np.maximum(mask.sum(axis, keepdims=True) - ddof, 1)
    std = np.sqrt((centred**2).sum(axis, keepdims=True) / count)
    actual = rljax.normalize(dirty, mask, axis=axis, ddof=ddof, eps=0.1)
    assert_allclose(actual, np.ma.filled(centred / (std + 0.1), 0), atol=1e-4)


def test_no_mask_means_every_step():
    x = np.random.default_rng(0).normal(size=(4, 3))
    assert_allclose(rljax.masked_mean(x, axis=1), x.mean(1), atol=1e-6)
    assert_allclose(rljax.normalize(x, ddof=1), (x - x.mean()) / x.std(ddof=1), atol=1e-5)


def test_explained_variance():
    rng = np.random.default_rng(0)
    targets, noise = rng.normal(2, 1, (2, 6, 3))
    values, mask = targets + noise / 2, rng.random((6, 3)) < 0.7
    expected = 1 - (targets - values)[mask].var() / targets[mask].var()
    assert_allclose(rljax.explained_variance(values, targets, mask), expected, 1e-5)
    constant = np.full((6, 3), 0.1)
    assert rljax.explained_variance(values, constant, mask) == 0
    assert np.isnan(rljax.explained_variance(values * np.nan, constant, mask))


def test_padding_does_not_enter_the_whitening():
    actual = rljax.normalize([1, 2, 3, np.nan], [1, 1, 1, 0])
    assert_allclose(actual, [-1.224745, 0, 1.224745, 0], atol=1e-6)


@pytest.mark.parametrize("ddof", [0, 1])
def test_one_sample_or_equal_samples_whiten_to_zero(ddof):
    normalize = partial(rljax.normalize, ddof=ddof)
    gradient = jax.jit(jax.grad(lambda x, mask: normalize(x, mask) @ np.arange(7.0)))
    for value in 0.1, -1234.567:
        for count in 0, 1, 3, 7:
            x, mask = np.full(7, value), np.arange(7) < count
            assert_array_equal(normalize(x, mask), 0)
            assert_array_equal(gradient(x, mask), 0)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_large_mean_costs_no_digits(sign):
    x = sign * np.array([1800, 1800.1, 1800.2, 0], np.float32)
    live = x[:3].astype(float)
    expected = (live - live.mean()) / live.std()
    assert_allclose(rljax.normalize(x, [1, 1, 1, 0])[:3], expected, atol=1e-5)


def test_a_live_nan_is_not_hidden():
    x, mask = [1, np.nan, 3, 4], [1, 1, 1, 0]
    assert np.isnan(rljax.masked_mean(x, mask))
    assert_array_equal(rljax.normalize(x, mask), [np.nan, np.nan, np.nan, 0])


def test_the_gradient_of_normalize_equals_differences():
    x, weights, direction = np.random.default_rng(0).normal(size=(3, 7))
    up, down = ((y - y.mean()) / y.std() for y in (x + 1e-6 * direction, x - 1e-6 * direction))
    gradient = jax.jit(jax.grad(lambda x: rljax.normalize(x) @ weights))(x)
    assert_allclose(np.vdot(gradient, direction), (up - down) @ weights / 2e-6, 1e-4)


def test_half_precision_is_summed_in_float32():
    assert rljax.masked_mean(np.full(4096, 60000, np.float16)) == 60000


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("mapping", ["vmap", "shard_map", "two axes"])
def test_every_live_step_weighs_the_same_across_devices(mapping, masked):
    rng = np.random.default_rng(0)
    x, y = rng.normal(np.arange(4)[:, None], 1, (2, 4, 5))
    live = np.arange(5) < np.array([[1], [5], [0], [3]]) if masked else np.ones((4, 5), bool)
    names = ("i", "j") if mapping == "two axes" else "i"

    def statistics(x, y, mask):
        options = dict(mask=mask if masked else None, axis_name=names)
        return (
            rljax.masked_mean(x, **options),
            rljax.explained_variance(y, x, **options),
            rljax.normalize(x, ddof=1, **options),
        )

    if mapping == "vmap":
        mapped = jax.vmap(statistics, axis_name=names, out_axes=(None, None, 0))
    else:
        mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2) if mapping == "two axes" else 4), names)
        split, whole = PartitionSpec(names), PartitionSpec()
        mapped = jax.shard_map(
            statistics, mesh=mesh, in_specs=split, out_specs=(whole, whole, split)
        )
    mean, explained, normalized = jax.jit(mapped)(np.where(live, x, np.nan), y, live)
    assert_allclose(mean, x[live].mean(), 1e-5)
    assert_allclose(explained, 1 - (x - y)[live].var() / x[live].var(), atol=1e-5)
    assert_allclose(normalized, live * (x - x[live].mean()) / x[live].std(ddof=1), atol=1e-5)


def test_the_gradient_is_no_mean_of_per_device_means():
    x, mask = np.array([1.0, 0, 0, 3, 3, 3]), np.array([1, 0, 0, 1, 1, 1], bool)
    loss = jax.shard_map(
        lambda w, x, mask: rljax.masked_mean(w * x, mask, axis_name="i"),
        mesh=Mesh(jax.devices()[:2], "i"),
        in_specs=(PartitionSpec(), PartitionSpec("i"), PartitionSpec("i")),
        out_specs=PartitionSpec(),
    )
    assert jax.jit(jax.grad(loss))(1.0, x, mask) == 2.5
