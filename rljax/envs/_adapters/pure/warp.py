"""MuJoCo Warp, whose copies share one buffer of contacts.

A step finds all its contacts anew. So the state leaves the buffer out, and each call gets an empty
one, with room for all the copies that it is mapped over.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from rljax._core.records import PyTree
from rljax._core.trees import merge_axes, name_of, repeat, split_axis
from rljax.envs._adapters.pure.base import Adapter
from rljax.envs._protocol import TimeStep

# A task's `naconmax` is taken to be for this many copies, the fewest that Playground trains on.
COPIES = 1024
# In fewer copies, one that has many contacts is not evened out by the others.
MIN_COPIES = 16


def uses_warp(task: Any) -> bool:
    impl = getattr(getattr(task, "mjx_model", None), "impl", None)
    return getattr(impl, "value", None) == "warp"


class Warp(Adapter):
    """Around the adapter of `task`. Its state is a dict of each copy's own leaves."""

    def __init__(self, env: Adapter, task: Any) -> None:
        from mujoco.mjx.third_party.mujoco_warp._src.types import OverflowType
        from mujoco.mjx.warp.types import DATA_NON_VMAP

        self._env, self._config = env, getattr(task, "_config", {})
        self.action_space, self._shared = env.action_space, DATA_NON_VMAP
        # A solver that stops at its limit has still given a step.
        self._faults = sum(x.value for x in OverflowType if "ITERATIONS" not in str(x.name))
        self._shapes: dict[int, PyTree] = {}

    def _reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        def reset(count: int, key: jax.Array) -> tuple[PyTree, PyTree]:
            with self._room_for(count):
                state, obs = self._env._reset(key)
            return self._own(state), obs

        return _counted(reset)(key)

    def _step(self, key: jax.Array, state: PyTree, action: PyTree) -> tuple[PyTree, TimeStep]:
        def step(count: int, key: jax.Array, own: PyTree, action: PyTree) -> PyTree:
            state, result = self._env._step(key, self._whole(own, count), action)
            own = self._own(state)
            flags = sum(
                x & self._faults for name, x in own.items() if name.endswith("_impl/overflow")
            )
            # The physics dropped some contacts, so the trainer must count the step as lost.
            return own, result.replace(reward=jnp.where(flags != 0, jnp.nan, result.reward))

        return _counted(step)(key, state, action)

    def _own(self, state: PyTree) -> dict[str, jax.Array]:
        named = {name_of(path): x for path, x in jax.tree.leaves_with_path(state)}
        return {k: x for k, x in named.items() if k.rpartition("_impl/")[2] not in self._shared}

    def _whole(self, own: dict[str, jax.Array], count: int) -> PyTree:
        if count not in self._shapes:
            with self._room_for(count):
                self._shapes[count] = jax.eval_shape(lambda: self._env._reset(jax.random.key(0))[0])

        def leaf(path: tuple[Any, ...], like: Any) -> jax.Array:
            return own[name] if (name := name_of(path)) in own else jnp.zeros_like(like)

        return jax.tree.map_with_path(leaf, self._shapes[count])

    @contextlib.contextmanager
    def _room_for(self, count: int) -> Iterator[None]:
        """A task reads the sizes from its configuration as it resets."""
        sizes = {x: self._config[x] for x in ("naconmax", "naccdmax") if self._config.get(x)}
        share = max(count, MIN_COPIES) / COPIES
        self._config.update({name: math.ceil(share * size) for name, size in sizes.items()})
        try:
            yield
        finally:
            self._config.update(sizes)


def _counted(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`function(count, *arguments)` of one copy, told how many all its `vmap`s make together."""

    @jax.custom_batching.custom_vmap
    def batch(*rows: PyTree) -> PyTree:
        return jax.vmap(functools.partial(function, len(rows[0])))(*rows)

    @batch.def_vmap
    def mapped(size: int, is_batched: PyTree, *rows: PyTree) -> tuple[PyTree, PyTree]:
        table = jax.tree.map(lambda x, has: x if has else repeat(x, size), list(rows), is_batched)
        result = split_axis(batch(*merge_axes(table)), table[0].shape[:2])
        return result, jax.tree.map(lambda _: True, result)

    return lambda *arguments: jax.tree.map(lambda x: x[0], batch(*repeat(arguments, 1)))
