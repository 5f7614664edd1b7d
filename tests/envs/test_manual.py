"""The manual's `py` blocks need packages that cannot be installed beside its `python` blocks'."""

import jax
import pytest

import rljax
from tests.test_docs import blocks

PACKAGES = {"playground:": "mujoco_playground", "craftax:": "craftax", "jaxmarl:": "jaxmarl"}


@pytest.mark.slow
@pytest.mark.parametrize("block", blocks("environments.md", "py"), ids=lambda block: block[-40:-1])
def test_a_block_builds_an_environment(block):
    pytest.importorskip(next(package for prefix, package in PACKAGES.items() if prefix in block))
    names = {"jax": jax, "rljax": rljax}
    exec(block, names)
    assert jax.tree.leaves(jax.eval_shape(names["env"].reset, jax.random.key(0))[1])
