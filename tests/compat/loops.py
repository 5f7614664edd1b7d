"""Plain NumPy loops for the wrappers to be held against."""

import numpy as np


def assert_close(actual, expected):
    """The same nesting, the same shapes, and values within 2e-5."""
    if isinstance(actual, list | tuple):
        for a, b in zip(actual, expected, strict=True):
            assert_close(a, b)
    else:
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=2e-5, equal_nan=False)


def draw(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def suffix_sums(x, decay, ends=None):
    """Each step's decayed sum up to its sequence's end, added up forwards."""
    if np.ndim(x) == 2:
        return np.array([suffix_sums(row, decay) for row in x])
    sums = np.zeros(len(x))
    for t in range(len(x)):
        for k in range(t, len(x)):
            sums[t] += decay ** (k - t) * x[k]
            if ends is not None and ends[k]:
                break
    return sums
