import jax
import jax.numpy as jnp
import pytest

from rljax._acting.joined import MAX_SIZE, join, separate, shapes_to_join
from tests.support import assert_close


@pytest.mark.parametrize("shapes", [[], [(2, 3), (), (0, 4), (MAX_SIZE + 1,), (5,)]])
def test_joining_loses_nothing(shapes):
    floats = [jax.random.normal(jax.random.key(i), shape) for i, shape in enumerate(shapes)]
    leaves = [jax.random.key(0), *floats, jnp.int32(2**24 + 1), jnp.ones(2, jnp.float16)]
    plan = shapes_to_join(leaves)
    joined = join(leaves, plan)
    assert len(joined) == 4 + bool(shapes)
    back = separate(joined, plan)
    assert [(x.shape, x.dtype) for x in back] == [(x.shape, x.dtype) for x in leaves]
    assert_close(back, leaves, 0)
