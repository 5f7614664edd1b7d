"""The CPU's fast path against the plain scan, and what "auto" compiles to."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import rljax

assert_close = partial(assert_allclose, rtol=1e-5, atol=1e-5, equal_nan=False)


def cumsum(x, gamma, ends, *, axis=0, method="auto"):
    return rljax.discounted_returns(x, gamma=gamma, terminated=ends, axis=axis, method=method)


def make_data(shape):
    rng = np.random.default_rng(0)
    return rng.normal(size=shape), rng.uniform(0.5, 1, shape), rng.random(shape) < 0.2


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((5, 64), 0),
        ((5, 2, 17), 0),
        ((5, 35), 0),
        ((1, 1), 0),
        ((5, 0), 0),
        ((24, 5), 1),
        ((11, 5), 1),
        ((2, 7, 5), 2),
        ((3, 5, 4), 1),
    ],
)
def test_every_tiling_equals_the_plain_scan(shape, axis):
    x, gammas, ends = make_data(shape)
    for gamma in 0.9, gammas:
        expected = cumsum(x, gamma, ends, axis=axis, method="scan")
        assert_close(cumsum(x, gamma, ends, axis=axis), expected)


@pytest.mark.parametrize("in_axes", [(0, None, 0), (None, 0, None), (None, None, 0)])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_fast_path_maps_over_any_argument(in_axes, axis):
    x, gammas, ends = make_data((3, 5, 4))
    data = [
        a[0] if i is None else a for a, i in zip((x, gammas[:, 0, 0], ends), in_axes, strict=True)
    ]
    fast, plain = (
        jax.vmap(partial(cumsum, axis=axis, method=m), in_axes) for m in ("auto", "scan")
    )
    assert_close(fast(*data), plain(*data))
    assert "gather" not in jax.jit(fast).lower(*data).as_text()


@pytest.mark.parametrize("stop_gradient", [True, False])
def test_auto_equals_the_plain_scan_in_gradients_through_two_maps(stop_gradient):
    x, gammas, ends = make_data((3, 3, 3))

    def derivatives(method):
        def one(x, gamma, ends):
            options = dict(method=method, stop_gradient=stop_gradient)
            return x * rljax.discounted_returns(x, gamma=gamma, terminated=ends, **options)

        def total(x, gamma):
            return (jax.vmap(jax.vmap(one, (0, None, 0)))(x, gamma, ends) ** 2).sum()

        return jax.tree.leaves(jax.jit(jax.value_and_grad(total, (0, 1)))(x, gammas[:, 0, 0]))

    for fast, plain in zip(derivatives("auto"), derivatives("scan"), strict=True):
        assert_close(fast, plain)


def test_the_fast_path_runs_in_shard_map():
    x, _, ends = make_data((5, 8))
    mesh, spec = jax.sharding.Mesh(jax.devices()[:4], "batch"), PartitionSpec(None, "batch")
    specs = dict(in_specs=(spec, PartitionSpec(), spec), out_specs=spec)
    actual = jax.jit(jax.shard_map(cumsum, mesh=mesh, **specs))(x, 0.9, ends)
    assert_close(actual, cumsum(x, 0.9, ends, method="scan"))


def test_the_fast_path_needs_no_second_buffer():
    x, _, ends = make_data((64, 128))
    for axis in 0, 1:
        compiled = jax.jit(partial(cumsum, axis=axis)).lower(x, 0.9, ends).compile()
        memory = compiled.memory_analysis()
        assert memory.temp_size_in_bytes < memory.output_size_in_bytes / 2


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "in_shardings"])
def test_a_sharded_batch_needs_no_communication(axis, kind):
    x, _, ends = make_data((64, 64))
    mesh = jax.make_mesh((4,), ("batch",), (getattr(AxisType, kind, AxisType.Auto),))
    sharding = NamedSharding(mesh, PartitionSpec(*[None] * (1 - axis), "batch"))

    def function(x, ends):
        return cumsum(x, 0.9, ends, axis=axis)

    if kind == "in_shardings":
        jitted, data = jax.jit(function, in_shardings=sharding), (x, ends)
    else:
        jitted, data = jax.jit(function), jax.device_put((x, ends), sharding)
    text = jitted.lower(*data).compile().as_text()
    assert not any(op in text for op in ("all-gather", "all-reduce", "all-to-all", "collective-"))
    assert_close(jitted(*data), cumsum(x, 0.9, ends, axis=axis, method="scan"))


def lower(method, platform, length):
    def gae(x, ends):
        return rljax.gae(x, x, x, gamma=0.9, lambda_=0.8, terminated=ends, method=method)

    x, _, ends = make_data((length, 4))
    return jax.export.export(jax.jit(gae), platforms=[platform])(x, ends).mlir_module()


@pytest.mark.parametrize(
    ("method", "platform", "loops"),
    [
        ("auto", "cpu", True),
        ("auto", "cuda", False),
        ("auto", "tpu", False),
        ("scan", "cuda", True),
        ("parallel", "cpu", False),
    ],
)
def test_auto_loops_over_time_only_on_a_cpu(method, platform, loops):
    assert ("stablehlo.while" in lower(method, platform, 16)) == loops


def test_the_cpu_program_does_not_grow_with_the_length():
    short, long = (lower("auto", "cpu", length).count("stablehlo.") for length in (16, 1024))
    assert short == long


@pytest.mark.parametrize("method", ["auto", "scan", "parallel"])
def test_a_long_sequence_equals_the_geometric_series(method):
    gamma, length = np.float32(0.999), 500
    expected = (1 - float(gamma) ** np.arange(length, 0, -1)) / (1 - float(gamma))
    actual = cumsum(np.ones(length), gamma, np.zeros(length, bool), method=method)
    assert_allclose(actual, expected, 1e-4)
