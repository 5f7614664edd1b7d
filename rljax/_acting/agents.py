"""An environment's agents. To the network and the learner, each is one more row of the batch."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from rljax._algorithms.trajectory import Trajectory
from rljax._core.records import PyTree
from rljax._core.trees import merge_axes, named_entries, split_axis
from rljax.envs._protocol import TimeStep


@dataclasses.dataclass(frozen=True)
class Agents:
    """`shape` is that of one environment's reward: `(A,)`, or `()` for a lone agent."""

    shape: tuple[int, ...] = ()

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def to_rows(self, tree: PyTree) -> PyTree:
        """From leaves `[B, A, ...]` to `[B × A, ...]`, one environment's agents side by side."""
        return merge_axes(tree) if self.shape else tree

    def to_envs(self, tree: PyTree) -> PyTree:
        """Back to leaves `[B, A, ...]`."""
        if not self.shape:
            return tree
        return jax.tree.map(lambda x: split_axis(x, (len(x) // self.count, self.count)), tree)

    def for_each(self, tree: PyTree) -> PyTree:
        """Gives each agent its environment's number: from `[..., B]` to `[..., B × A]`."""
        return jax.tree.map(lambda x: jnp.repeat(x, self.count, -1), tree) if self.shape else tree

    def any(self, flags: jax.Array) -> jax.Array:
        """Whether any of an environment's agents is flagged: from `[..., B × A]` to `[..., B]`."""
        return flags.reshape(*flags.shape[:-1], -1, self.count).any(-1) if self.shape else flags

    def active(self, obs: PyTree) -> jax.Array | None:
        """The flag in an observation. A lone agent's `"active"` is a feature like any other."""
        active = named_entries(obs).get("active") if self.shape else None
        return None if active is None else active.astype(bool)

    def transition(self, obs: PyTree, action: PyTree, result: TimeStep) -> Trajectory:
        """One step of a raw trajectory, from `obs` and `action` in rows and a batch's `result`."""
        return Trajectory(
            obs=obs,
            action=action,
            reward=self.to_rows(result.reward),
            terminated=self.for_each(result.terminated),
            truncated=self.for_each(result.truncated),
            next_obs=self.to_rows(result.obs),
            info=self.for_each(result.info or None),
            active=self.active(obs),
        )
