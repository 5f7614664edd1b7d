"""`anneal` against Optax's schedules."""

import jax
import numpy as np
import optax
import pytest

import rljax
from tests.support import assert_close

STEPS = np.arange(14)


@pytest.mark.parametrize("warmup", [None, 0, 3])
def test_the_curves_equal_optaxs(warmup):
    rise = warmup or 0
    pieces = [optax.linear_schedule(0, 2.0, rise), optax.linear_schedule(2.0, 0.5, 10 - rise)]
    expected = {
        "linear": optax.join_schedules(pieces, [rise]),
        "cosine": optax.warmup_cosine_decay_schedule(0, 2.0, rise, 10, 0.5),
    }
    for curve, peer in expected.items():
        schedule = rljax.anneal(2.0, 0.5, 10, warmup=warmup, curve=curve)
        assert len(jax.tree.leaves(schedule)) == (3 if warmup is None else 4)
        assert_close(jax.jit(lambda s: s(STEPS))(schedule), jax.jit(peer)(STEPS))


def test_a_warmup_is_swept_and_may_fill_the_schedule():
    values = jax.vmap(lambda w: rljax.anneal(2.0, 1.0, 2, warmup=w)(STEPS[:4]))(STEPS[:3])
    assert_close(values, np.array([[2, 1.5, 1, 1], [0, 2, 1, 1], [0, 1, 1, 1]]))


@pytest.mark.parametrize("option", [{"warmup": -1}, {"warmup": 11}, {"curve": "cos"}])
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        rljax.anneal(1.0, 0.0, 10, **option)
