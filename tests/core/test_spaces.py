"""Spaces: construction, equality, and fitting actions to them."""

import copy
import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from rljax import Box, Discrete
from rljax._core.spaces import check_space, fit_to_space

INF = np.inf


def test_a_numpy_count_becomes_a_python_one():
    assert type(Discrete(np.int64(3)).n) is int


@pytest.mark.parametrize(
    ("box", "low", "high"),
    [
        (Box(-1, 1, (2,)), [-1, -1], [1, 1]),
        (Box(-1, 1, 2), [-1, -1], [1, 1]),
        (Box(0, [1, 2], [2, 2]), [[0, 0], [0, 0]], [[1, 2], [1, 2]]),
        (Box([0, -INF], INF), [0, -INF], [INF, INF]),
        (Box(3, 3, ()), 3, 3),
    ],
)
def test_bounds_take_the_shape(box, low, high):
    assert box.shape == np.shape(low)
    assert_array_equal(box.low, np.float32(low), strict=True)
    assert_array_equal(box.high, np.float32(high), strict=True)


def test_a_bound_past_float32_is_infinite():
    assert Box(0, np.finfo(np.float64).max).high == INF


def test_spaces_are_immutable():
    high = np.ones(2, np.float32)
    box = Box(0, high)
    high[0] = 9
    assert_array_equal(box.high, [1, 1])
    with pytest.raises(ValueError, match="read-only"):
        box.high[0] = 9
    for space, name in (box, "low"), (Discrete(2), "n"):
        with pytest.raises(AttributeError):
            setattr(space, name, 1)


def test_spaces_are_values():
    def spaces():
        return [Discrete(2), Discrete(3), Box(0, 1, ()), Box(0, 1, (1,)), Box(0, 2), Box(-1, 1)]

    assert_array_equal([[a == b for a in spaces()] for b in spaces()], np.eye(6))
    assert len({*spaces(), *spaces()}) == 6
    assert pickle.loads(pickle.dumps(spaces())) == copy.deepcopy(spaces()) == spaces()


def test_bounds_may_be_traced():
    fit = jax.jit(
        jax.vmap(lambda limit: fit_to_space(Box(-limit, limit, (2,)), np.array([-2, 2.0])))
    )
    assert_array_equal(fit(np.array([1.0, 3.0])), [[-1, 1], [-2, 2]])


def test_fit_reshapes_and_clips_each_part():
    space = {"gear": Discrete(3), "arm": (Box(0, [1, 2], (2, 2)), Box(-INF, 0, ()))}
    action = {"gear": 2, "arm": (np.array([-1.0, 5.0, 5.0, 0.5]), np.array([-9.0]))}
    fitted = jax.tree.map(lambda x: x.tolist(), jax.jit(lambda a: fit_to_space(space, a))(action))
    assert fitted == {"gear": 2, "arm": ([[0, 2], [1, 0.5]], -9)}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Discrete(0), ValueError, "n must be a static integer of at least 1, got 0"),
        (lambda: Discrete(2.0), ValueError, "n must be a static integer"),
        (lambda: Discrete(True), ValueError, "n must be a static integer"),
        (lambda: Box(1, [2, 0]), ValueError, "low must not exceed high"),
        (lambda: Box(np.nan, 1), ValueError, "low must be within"),
        (lambda: Box(0, None, (2,)), TypeError, "high must hold real numbers"),
        (lambda: Box("0", 1), TypeError, "low must hold real numbers"),
        (lambda: Box([0, 0], 1, (3,)), ValueError, r"low \(2,\) and high \(\) .* shape \(3,\)"),
        (lambda: Box([0, 0], [1, 1, 1]), ValueError, "do not broadcast"),
        (lambda: Box(0, 1, (2.0,)), ValueError, "each size in shape"),
        (lambda: Box(0, 1, (-1,)), ValueError, "each size in shape"),
        (lambda: check_space("space", 3), TypeError, "space must be an rljax.Discrete"),
        (lambda: check_space("space", {}), TypeError, "or a pytree of them, got {}"),
        (lambda: check_space("space", [Discrete(2), "box"]), TypeError, "space must be"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
