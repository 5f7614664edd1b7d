"""What is subtracted from a return: the interface, the network's critic, or nothing."""

import abc

import jax
import jax.numpy as jnp

from rljax._algorithms.trajectory import Batch, Trajectory
from rljax._core.records import PyTree
from rljax._core.trees import AxisName

# The values of the observations and, if they are known, of their successors. Each is `[T, B]`.
Values = tuple[jax.Array, jax.Array | None]


class Baseline(abc.ABC):
    """A source of values. Its own weights, if any, are `state.baseline`."""

    # The fields of a trajectory from which it can value a successor; none if it never needs to.
    bootstraps_from: tuple[str, ...] = ()

    def init(self, obs: PyTree) -> PyTree:
        """The first weights, for one example observation."""
        return None

    @abc.abstractmethod
    def values(self, weights: PyTree, steps: Trajectory) -> Values:
        """`steps` holds the network's values, if it has a critic."""

    def refit(self, weights: PyTree, batch: Batch, axis_name: AxisName) -> PyTree:
        """The weights after an update on `batch`, whose leaves are `[T, B, ...]`."""
        return weights


class NoBaseline(Baseline):
    def values(self, weights: None, steps: Trajectory) -> Values:
        return jnp.zeros_like(steps.reward), jnp.zeros_like(steps.reward)


class Critic(Baseline):
    """The network's own values, which the loss trains. Without a critic there is no baseline."""

    bootstraps_from = ("next_obs", "next_value")

    def values(self, weights: None, steps: Trajectory) -> Values:
        if steps.value is None:
            return NoBaseline().values(weights, steps)
        return steps.value, steps.next_value
