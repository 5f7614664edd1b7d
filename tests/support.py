"""Helpers that several test modules share."""

import contextlib
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

ROOT = Path(__file__).parent.parent


def to_numpy(tree):
    def convert(x):
        is_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x)

    return jax.tree.map(convert, tree)


def assert_close(actual, expected, tolerance=1e-5):
    """Same structure, shapes and values. A NaN fails, and a tolerance of 0 asks for equality."""
    actual, expected = to_numpy((actual, expected))
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        name = jax.tree_util.keystr(path)
        assert a.shape == b.shape, name
        np.testing.assert_allclose(
            a.astype(float), b.astype(float), tolerance, tolerance, equal_nan=False, err_msg=name
        )


def distance(a, b):
    """The largest difference between two pytrees."""
    leaves = jax.tree.leaves(jax.tree.map(np.subtract, *to_numpy((a, b))))
    return max(np.abs(x).max() for x in leaves)


@contextlib.contextmanager
def compilations():
    """Yields a list that gains the name of each program that JAX lowers meanwhile."""
    names = []

    def listen(event, duration, **labels):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            names.append(labels.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def run_python(script, timeout=240, cwd=ROOT):
    """Runs a script in a process of its own and returns what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=timeout, cwd=cwd
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def weights_of(state):
    return state.params, state.obs_stats
