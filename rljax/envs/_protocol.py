"""What the trainer asks of an environment."""

import abc
from typing import Any, Protocol

import jax

from rljax._core.records import PyTree, Record


class TimeStep(Record):
    """What followed one action.

    `obs` is the true successor, a pytree: at an episode's end, its final observation. `reward`,
    `terminated` (the task ended) and `truncated` (a time limit cut it short) have shape `[]`.
    `info` is a flat dict of scalars. With `A` agents, `reward` and each leaf of `obs` start with
    an axis `[A]`.

    Example:
        >>> import rljax
        >>> rljax.TimeStep(obs=[0.0], reward=1.0, terminated=False, truncated=True).truncated
        True
    """

    obs: PyTree
    reward: Any
    terminated: Any
    truncated: Any
    info: dict[str, Any] | None = None


class Env(Protocol):
    """One pure environment. It never resets itself: the trainer batches and resets it.

    It may also have `with_params(params)`, which returns the same task under other numbers, with
    the same `action_space`. The trainer calls that only if given `env_params`: with their values,
    which it may refuse, and then with tracers.

    Example:
        >>> import jax.numpy as jnp, rljax
        >>> class Coin:
        ...     action_space = rljax.Discrete(2)
        ...     def reset(self, key):
        ...         return (), jnp.zeros(1)
        ...     def step(self, key, env_state, action):
        ...         return (), rljax.TimeStep(
        ...             obs=jnp.zeros(1), reward=action, terminated=True, truncated=False
        ...         )
        >>> rljax.envs.check(Coin())
    """

    action_space: PyTree

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        """Returns `(env_state, obs)` at the start of an episode."""

    def step(self, key: jax.Array, env_state: PyTree, action: PyTree) -> tuple[PyTree, TimeStep]:
        """Returns the next `env_state` and what followed `action`."""


class HasSpace:
    """An adapter that knows its task's observation space.

    Attributes:
        non_pixels: The `keystr` paths of the uint8 entries whose declared bound shows them to be no
            pixels.
    """

    non_pixels: frozenset[str] = frozenset()


class Simulator(Protocol):
    """`B` running copies of a host environment. All leaves are NumPy arrays `[B, ...]`."""

    def reset(self, seed: int) -> PyTree:
        """Starts a new episode in every copy and returns the observations."""

    def step(self, action: PyTree) -> tuple[TimeStep, PyTree, Any]:
        """Returns `(timestep, obs, live)`, in arrays that no later step overwrites.

        `timestep.obs` is the true successor and `obs` is what to act on next. `live` is false
        where the simulator spent this step on a reset and ignored the action. An entry of `info`
        is NaN where a copy did not report it.
        """

    def restart(self, rows: Any, obs: PyTree) -> PyTree | None:
        """Starts new episodes in the copies `rows` and puts them in `obs`; `None` if it cannot."""

    def close(self) -> None:
        """Releases the copies."""


class HostEnv(abc.ABC):
    """An environment that runs outside JAX. Only `Trainer` takes one."""

    action_space: PyTree
    # One step with the shapes and dtypes of all, and no batch axis. `info` may gain names.
    example: TimeStep
    # Whether its simulators can `restart` some copies alone.
    can_restart = False
    # Whether it steps its copies natively, so that a thousand cost little more than their steps.
    is_batched = False

    @property
    def samples(self) -> PyTree:
        """Some observations, `[N, ...]`, from which a normaliser can start."""
        return jax.tree.map(lambda x: x[None], self.example.obs)

    @abc.abstractmethod
    def open(self, num_envs: int) -> Simulator:
        """Starts `num_envs` copies that share nothing with those opened before."""

    def open_for_evaluation(self, num_envs: int) -> Simulator:
        """As `open`, but where training cuts a game into several episodes, a game is one."""
        return self.open(num_envs)

    def convert(self, obs: PyTree) -> PyTree:
        """One observation, the simulator's own or one converted already, like `example.obs`."""
        return obs


def can_stagger(env: Env | HostEnv) -> bool:
    return not isinstance(env, HostEnv) or env.can_restart
