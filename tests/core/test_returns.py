"""The estimators against NumPy loops and rlax, in value and in gradient."""

from functools import partial

import jax
import numpy as np
import pytest
import rlax
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import rljax
from tests.core import loops

DATA = ("rewards", "values", "next_values", "log_ratios")
COEFFICIENTS = ("gamma", "lambda_", "max_rho", "max_c", "max_pg")


def make_case(seed, shape, *, masked, per_step, end_rate=0.15, live_rate=0.7):
    rng = np.random.default_rng(seed)
    case = {name: rng.normal(size=shape) for name in DATA}
    for name in COEFFICIENTS:
        case[name] = rng.uniform(0.5, 2 if name.startswith("max") else 1, shape if per_step else ())
    case = {name: np.asarray(x, np.float32) for name, x in case.items()}
    case["terminated"], case["truncated"] = rng.random((2, *shape)) < end_rate
    case["next_values"][case["terminated"]] = np.nan
    case["mask"] = rng.random(shape) < live_rate if masked else None
    if masked:
        for name in DATA + COEFFICIENTS * per_step:
            junk = rng.choice([np.nan, np.inf, -np.inf, 3e38], shape)
            case[name] = np.where(case["mask"], case[name], junk).astype(np.float32)
    return case


@partial(jax.jit, static_argnums=(1, 2, 3))
def estimate_all(case, axis, method, stop_gradient=True):
    r, v, next_v, log_ratios = (case[name] for name in DATA)
    where = dict(mask=case["mask"], axis=axis)
    step = dict(gamma=case["gamma"], terminated=case["terminated"], stop_gradient=stop_gradient)
    common = dict(truncated=case["truncated"], **step, **where)
    traced = dict(lambda_=case["lambda_"], method=method, **common)
    caps = dict(max_rho=case["max_rho"], max_c=case["max_c"], max_pg_rho=case["max_pg"])
    ends = case["terminated"] | (False if case["truncated"] is None else case["truncated"])
    gae = rljax.gae(r, v, next_v, **traced)
    vtrace = rljax.vtrace(r, v, next_v, log_ratios, **caps, **traced)
    results = {
        "discounted_cumsum": rljax.discounted_cumsum(
            r, gamma=case["gamma"], ends=ends, method=method, **where
        ),
        "td_errors": rljax.td_errors(r, v, next_v, mask=case["mask"], **step),
        "shift_values": rljax.shift_values(v, 7.0, **where),
        "gae.advantages": gae.advantages,
        "gae.targets": gae.targets,
        "discounted_returns": rljax.discounted_returns(r, next_v, method=method, **common),
        "discounted_returns.unbootstrapped": rljax.discounted_returns(r, method=method, **common),
        "lambda_returns": rljax.lambda_returns(r, next_v, **traced),
        "vtrace.advantages": vtrace.advantages,
        "vtrace.targets": vtrace.targets,
    }
    for n in (1, 6, 99):
        results[f"n_step_returns.{n}"] = rljax.n_step_returns(r, next_v, n=n, **common)
    return results


@pytest.mark.parametrize(
    ("shape", "axis", "method", "masked", "per_step", "time_limits"),
    [
        ((11, 3), 0, "auto", True, False, True),
        ((3, 8), 1, "auto", False, True, True),
        ((2, 7, 2), -2, "parallel", True, True, True),
        ((13,), 0, "parallel", False, False, False),
        ((2, 9), -1, "scan", True, True, True),
    ],
)
@settings(max_examples=25)
@given(
    seed=st.integers(0, 2**32),
    end_rate=st.sampled_from([0.15, 0.0, 0.4, 1.0]),
    live_rate=st.sampled_from([0.7, 0.3, 1.0, 0.0]),
    extreme=st.dictionaries(st.sampled_from(["gamma", "lambda_"]), st.sampled_from([0, 1])),
)
def test_equals_the_loops(
    shape, axis, method, masked, per_step, time_limits, seed, end_rate, live_rate, extreme
):
    case = make_case(
        seed, shape, masked=masked, per_step=per_step, end_rate=end_rate, live_rate=live_rate
    )
    case |= {name: np.full_like(case[name], x) for name, x in extreme.items()}
    case |= {} if time_limits else {"truncated": None}
    actual, expected = estimate_all(case, axis, method), loops.over_batch(case, axis)
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_allclose(actual[name], expected[name], 1e-4, 1e-4, equal_nan=False, err_msg=name)


@pytest.mark.parametrize(("method", "per_step"), [("auto", False), ("parallel", True)])
def test_gradients_equal_differences_of_the_loops(method, per_step):
    @jax.jit
    def gradients(reals, case, weights):
        def total(reals):
            results = estimate_all(case | reals, 0, method, False)
            return sum((results[name] * weights[name]).sum() for name in results)

        return jax.grad(total)(reals)

    shape, h = (7, 3), 1e-6
    for seed in range(3):
        rng = np.random.default_rng(seed)
        case = make_case(seed, shape, masked=True, per_step=per_step)
        weights = {name: rng.normal(size=shape) for name in loops.over_batch(case, 0)}
        reals = {name: case[name] for name in DATA + COEFFICIENTS}
        for name, gradient in gradients(reals, case, weights).items():
            direction = rng.normal(size=gradient.shape)
            up, down = (
                loops.over_batch(case | {name: case[name] + e * direction}, 0) for e in (h, -h)
            )
            slope = sum(((up[k] - down[k]) * weights[k]).sum() for k in weights) / (2 * h)
            assert_allclose(np.vdot(gradient, direction), slope, 1e-3, 1e-3, False, name)
            if gradient.ndim:
                assert not np.asarray(gradient)[~case["mask"]].any(), name


def test_estimates_are_constants_by_default():
    def total(x, gamma):
        common = dict(gamma=gamma, terminated=np.zeros(3, bool))
        results = (
            *rljax.gae(x, x, x, lambda_=gamma, **common),
            *rljax.vtrace(x, x, x, -x, **common),
            rljax.discounted_returns(x, x, **common),
            rljax.lambda_returns(x, x, lambda_=gamma, **common),
            rljax.n_step_returns(x, x, n=2, **common),
            rljax.td_errors(x, np.ones(3), x, **common),
        )
        return sum(results).sum()

    for gradient in jax.jit(jax.grad(total, (0, 1)))(np.arange(3.0), 0.9):
        assert_array_equal(gradient, 0)


def test_td_errors_train_the_values():
    errors = partial(rljax.td_errors, gamma=0.9, terminated=False)
    assert jax.grad(errors, (0, 1, 2))(1.0, 2.0, 3.0) == (0, -1, 0)


@pytest.mark.parametrize(
    ("shape", "axis", "method", "masked", "per_step"),
    [
        ((11, 3), 0, "auto", True, False),
        ((2, 7, 2), -2, "parallel", True, True),
        ((2, 9), -1, "scan", True, True),
    ],
)
@pytest.mark.parametrize("flag", ["terminated", "truncated"])
@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_a_nan_stays_in_its_episode(shape, axis, method, masked, per_step, flag, junk):
    case = make_case(0, shape, masked=masked, per_step=per_step, end_rate=0, live_rate=1)
    np.moveaxis(case[flag], axis, 0)[2] = True
    clean = estimate_all(case, axis, method)
    for spoiled, spared in (slice(3, None), slice(3)), (slice(3), slice(3, None)):
        dirty = jax.tree.map(np.copy, case)
        for name in DATA + COEFFICIENTS * per_step:
            np.moveaxis(dirty[name], axis, 0)[spoiled] = junk
        for name, y in estimate_all(dirty, axis, method).items():
            if name != "shift_values":
                y, expected = (np.moveaxis(np.asarray(a), axis, 0) for a in (y, clean[name]))
                assert_array_equal(y[spared], expected[spared], name)
                assert not np.isfinite(y[spoiled]).any(), name


@pytest.mark.parametrize("seed", range(3))
def test_equals_rlax(seed):
    case = make_case(seed, (13,), masked=False, per_step=False) | {"truncated": None}
    case["max_c"] = np.asarray(1, np.float32)
    values = np.append(case["values"], np.float32(7))
    case["next_values"] = values[1:]
    ours = estimate_all(case, 0, "parallel")
    for name, expected in rlax_estimates(case, values).items():
        assert_allclose(ours[name], expected, 1e-4, 1e-5, err_msg=name)


@jax.jit
def rlax_estimates(case, values):
    r, v, next_v, lambda_ = case["rewards"], values[:-1], values[1:], case["lambda_"]
    discounts = case["gamma"] * ~case["terminated"]
    ratios, caps = jax.numpy.exp(case["log_ratios"]), (case["max_rho"], case["max_pg"])
    vtrace = rlax.vtrace_td_error_and_advantage(v, next_v, r, discounts, ratios, lambda_, *caps)
    gae = rlax.truncated_generalized_advantage_estimation(r, discounts, lambda_, values)
    return {
        "td_errors": jax.vmap(rlax.td_learning)(v, r, discounts, next_v),
        "gae.advantages": gae,
        "gae.targets": rlax.lambda_returns(r, discounts, next_v, lambda_),
        "lambda_returns": rlax.lambda_returns(r, discounts, next_v, lambda_),
        "discounted_returns": rlax.discounted_returns(r, discounts, next_v),
        "n_step_returns.6": rlax.n_step_bootstrapped_returns(r, discounts, next_v, 6),
        "vtrace.targets": vtrace.errors + v,
        "vtrace.advantages": vtrace.pg_advantage,
    }


def test_vtrace_limits_default_to_one_and_none_lifts_them():
    vtrace = partial(rljax.vtrace, [1, 1], [0, 0], [0, 0], gamma=1.0, terminated=[0, 1])
    assert_allclose(vtrace(np.log([2, 3])), [[2, 1], [2, 1]])
    free = vtrace(np.log([2, 3]), max_rho=None, max_c=None, max_pg_rho=None)
    assert_allclose(free, [[2 * (1 + 3), 3], [2 + 2 * 3, 3]], 1e-6)


def test_a_capped_ratio_that_overflows_has_no_gradient():
    def total(log_ratios):
        options = dict(gamma=0.9, terminated=[0, 0], stop_gradient=False)
        return sum(rljax.vtrace([1, 1], [0, 0], [0, 0], log_ratios, **options)).sum()

    assert_array_equal(jax.jit(jax.grad(total))(np.array([500.0, np.inf])), 0)


def test_shift_values_takes_a_last_value_for_each_sequence():
    values, mask = [[1, 2, 3], [4, 5, 6], [7, 8, 9]], [[1, 1, 1], [1, 1, 0], [1, 0, 1]]
    shifted = rljax.shift_values(values, [10, 20, 30], mask=mask, axis=1)
    assert_array_equal(shifted, [[2, 3, 10], [5, 20, 0], [9, 0, 30]])
    assert_array_equal(rljax.shift_values(values, [10, 20, 30]), [*values[1:], [10, 20, 30]])


@pytest.mark.parametrize("method", ["auto", "scan", "parallel"])
class TestFaultsOfOtherLibraries:
    """Worked by hand, with γ 0.9 and λ 0.8."""

    def gae(self, method, *data, **flags):
        return rljax.gae(*data, gamma=0.9, lambda_=0.8, method=method, **flags)

    def test_a_time_limit_bootstraps_from_the_final_observation_and_a_terminal_not(self, method):
        data, end, none = ([1, 2, 3, 4], [10, 20, 30, 40], [20, 25, 40, 50]), [0, 1, 0, 0], [0] * 4
        advantages, targets = self.gae(method, *data, terminated=none, truncated=end)
        assert_allclose(advantages, [12.24, 4.5, 15.48, 9], 1e-5)
        assert_allclose(targets, [22.24, 24.5, 45.48, 49], 1e-5)
        for truncated in none, end:
            advantages, _ = self.gae(method, *data, terminated=end, truncated=truncated)
            assert_allclose(advantages, [-3.96, -18, 15.48, 9], 1e-5)

    def test_the_dummy_row_of_a_next_step_reset_is_not_trained_on(self, method):
        data = [1, 2, 0, 3, 4], [10, 20, 25, 30, 40], [20, 25, 30, 40, 50]
        flags = dict(terminated=[0] * 5, truncated=[0, 1, 0, 0, 0], mask=[1, 1, 0, 1, 1])
        advantages, targets = self.gae(method, *data, **flags)
        assert_allclose(advantages, [12.24, 4.5, 0, 15.48, 9], 1e-5)
        assert_allclose(targets, [22.24, 24.5, 0, 45.48, 49], 1e-5)

    def test_tool_output_among_tokens_is_no_step(self, method):
        rewards, values, mask = [0, 0, 0, 0, 1], [0.1, 0.2, 9, 9, 0.5], [1, 1, 0, 0, 1]
        flags = dict(terminated=[0, 0, 0, 0, 1], mask=mask)
        next_values = rljax.shift_values(values, 0, mask=mask)
        advantages, _ = self.gae(method, rewards, values, next_values, **flags)
        assert_allclose(advantages, [0.5192, 0.61, 0, 0, 0.5], 1e-5)
        returns = rljax.discounted_returns(rewards, gamma=0.9, method=method, **flags)
        assert_allclose(returns, [0.81, 0.9, 0, 0, 1], 1e-5)
