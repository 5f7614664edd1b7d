"""`group_advantages` against a loop over groups."""

import numpy as np
import pytest

import rljax
from tests.support import assert_close

FORMULAS = {
    "standardize": lambda r, i: (r[i] - r.mean()) / (r.std(ddof=1) + 1e-6),
    "center": lambda r, i: r[i] - r.mean(),
    "leave_one_out": lambda r, i: r[i] - np.delete(r, i).mean(),
}


@pytest.mark.parametrize("method", FORMULAS)
def test_each_method_equals_its_formula_on_the_live_samples(method):
    rewards = np.random.default_rng(0).normal(size=(6, 5))
    mask = np.tri(6, 5, -1, dtype=bool)[:, ::-1]
    expected = np.zeros((6, 5))
    for row in range(2, 6):
        live = rewards[row, mask[row]]
        expected[row, mask[row]] = [FORMULAS[method](live, i) for i in range(row)]
    rewards[~mask] = np.nan
    actual = rljax.group_advantages(rewards.T, method=method, mask=mask.T, axis=0)
    assert_close(actual.T, expected)
    equal = np.repeat([[0.1], [1e6 + 0.1]], 7, 1)
    assert not rljax.group_advantages(equal, method=method, eps=0).any()


def test_an_unknown_method_is_named():
    with pytest.raises(ValueError, match="method must be one of 'standardize'"):
        rljax.group_advantages([1, 2], method="grpo")
