"""What the trainer asks of whatever steps its environments."""

import abc
import functools

import jax
import numpy as np

from rljax._acting.agents import Agents
from rljax._acting.policy import Policy
from rljax._algorithms.trajectory import Trajectory
from rljax._core.records import PyTree, Record
from rljax.envs._protocol import TimeStep

# If one step of one agent takes more bytes than this, a rollout keeps as little of it as it can.
LARGE_STEP_BYTES = 1024


class Position(Record):
    """Where a batch of environments stands.

    Attributes:
        env_state: Leaves `[B, ...]`; `None` for a simulator on the host.
        obs: What the agents act on next, as the environment gave it. Leaves are `[B, ...]`.
        carry: A recurrent network's memory, with a row for each agent; otherwise `None`.
    """

    env_state: PyTree
    obs: PyTree
    carry: PyTree


class Rollout(Record):
    """`T` steps, as a collector took them.

    Attributes:
        steps: With raw observations. What the network said is there if it was cheap to keep.
        end: Where the environments stand afterwards.
        end_value: `[T, B]`, the successor's value. It is right at each episode's end and in the
            last row; elsewhere the next step's value serves. `None` if it is yet to be found.
        restarted: `[B]`, true if the episodes under way were dropped first; or `None`.
    """

    steps: Trajectory
    end: Position
    end_value: jax.Array | np.ndarray | None
    restarted: jax.Array | np.ndarray | None = None


class Collector(abc.ABC):
    """Steps and resets a batch of environments under a policy.

    This is what an `Iteration` needs of any collector. Each also has a `rollout`, which gives a
    `Rollout`. That is called by the collector's own driver: inside a program, or from Python.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    @abc.abstractmethod
    def describe(self) -> tuple[PyTree, TimeStep]:
        """The shapes of one environment's state and of one step."""

    @abc.abstractmethod
    def reset(self, key: jax.Array, env_params: PyTree) -> tuple[PyTree, PyTree]:
        """One environment's first state and observation."""

    @functools.cached_property
    def example(self) -> tuple[PyTree, TimeStep]:
        return self.describe()

    @property
    def agents(self) -> Agents:
        return Agents(self.example[1].reward.shape)

    @property
    def example_obs(self) -> PyTree:
        """The shapes of one agent's observation."""
        rank = len(self.agents.shape)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[rank:], x.dtype), self.example[1].obs
        )

    def convert(self, obs: PyTree) -> PyTree:
        """One observation that a user holds, as the environment's adapter would give it."""
        return obs
