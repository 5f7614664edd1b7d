"""The data that the learner takes, and its checks."""

from collections.abc import Callable
from typing import TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np

from rljax._core.checks import as_array, check_flags, check_same_shape, known_values
from rljax._core.conventions import ArrayLike, float_dtype, live_only
from rljax._core.distributions import Distribution
from rljax._core.records import PyTree, Record
from rljax._core.trees import take_rows
from rljax._networks.model import Rows

_FLAGS = ("terminated", "truncated", "mask", "active", "context")
_REALS = ("reward", "log_prob", "value", "next_value", "weight")


class Trajectory(Record):
    """`T` steps of `B` environments or padded episodes. Leaves are `[T, B, ...]`.

    The first five fields are required. The learner derives `log_prob`, `value` and `distribution`
    from the current parameters, `next_value` from `next_obs` and `episode_step` from the flags.

    Attributes:
        obs: What the network saw, a pytree. `raw_obs` is that before `normalize_obs`.
        action: What the distribution's `sample` gave, before `to_action` and any clipping.
        reward: `[T, B]`, the reward that followed the action.
        terminated: `[T, B]`, whether the task ended at this step.
        truncated: `[T, B]`, whether a time limit cut the episode short at this step.
        log_prob: `[T, B]`, of the action under the policy that chose it.
        value: `[T, B]`, the value of `obs`.
        next_value: `[T, B]`, the value of `next_obs`.
        next_obs: The true successor: at an episode's end its final observation. This or
            `next_value` is needed to bootstrap wherever an episode is cut and not terminated.
        distribution: The policy that chose the action.
        episode_step: `[T, B]`, the number of earlier steps in the episode.
        mask: `[T, B]`, true on live steps. The others do not exist, whatever they hold. The
            learner also masks a step whose observation or reward is not finite, or the successor
            that it bootstraps from, and truncates the step before it.
        initial_carry: Leaves `[B, ...]`, a recurrent network's carry before the first step.
        extras: Any pytree with leaves `[T, B, ...]`, passed on to the algorithm.
        info: The environment's `info` at each step, as `Trainer.collect` gives it.
        active: `[T, B]`, false where an agent's action was ignored: it is dead, or it is not its
            turn. Such a step stays in the returns and trains the critic, but not the policy.
        log_ratio: `[T, B]`, the current policy's `log_prob` less the one given. The learner sets
            it, for an algorithm with `vtrace=True`.
        context: `[T, B]`, true on a row whose action the policy did not choose, as in a prompt or
            a tool's output. The network reads it, but no time passes and it trains nothing. Its
            reward and its end flags move to its episode's previous chosen step.
        weight: `[T, B]`, finite and not negative. A minibatch's loss is Σ weight × loss / Σ weight.
            By default 1, but 0 on an inactive step if the network has no critic.

    Example:
        >>> import numpy as np, rljax
        >>> zeros = np.zeros((5, 2))
        >>> rljax.Trajectory(
        ...     obs=np.ones((5, 2, 3)), action=zeros.astype(int), reward=zeros,
        ...     terminated=zeros, truncated=zeros,
        ... ).replace(reward=zeros + 1).reward.shape
        (5, 2)
    """

    obs: PyTree
    action: PyTree
    reward: ArrayLike
    terminated: ArrayLike
    truncated: ArrayLike
    log_prob: ArrayLike = None
    value: ArrayLike = None
    next_value: ArrayLike = None
    next_obs: PyTree = None
    distribution: Distribution | None = None
    episode_step: ArrayLike = None
    mask: ArrayLike = None
    initial_carry: PyTree = None
    extras: PyTree = None
    info: dict[str, jax.Array] | None = None
    active: ArrayLike = None
    log_ratio: ArrayLike = None
    context: ArrayLike = None
    weight: ArrayLike = None
    # Where episodes ended before the flags of `context` rows moved, which the memory must know.
    _ended: ArrayLike = None
    # The steps that the simulator got wrong, which `lost_steps` counts.
    _lost: ArrayLike = None
    # `obs` and `next_obs` before `normalize_obs`; empty if they are unknown.
    _raw: tuple[PyTree, ...] | None = None

    @property
    def raw_obs(self) -> PyTree:
        """`obs` as the task gave it, before a `Trainer`'s `normalize_obs`."""
        return _raw(self)[0]

    @property
    def raw_next_obs(self) -> PyTree:
        """`next_obs` as the task gave it."""
        return _raw(self)[1]


class Batch(Trajectory):
    """A minibatch, as a loss sees it.

    Attributes:
        advantage: Standardised as the algorithm asks.
        target: What the critic should have said.
    """

    advantage: jax.Array
    target: jax.Array


Steps = TypeVar("Steps", bound=Trajectory)


def checked(trajectory: Trajectory, vtrace: bool) -> Trajectory:
    """Refuses wrong shapes, and makes the flags bool and the reals at least float32."""
    if not isinstance(trajectory, Trajectory):
        raise TypeError(f"trajectory must be an rljax.Trajectory, got {type(trajectory).__name__}")
    for name in ("obs", "action", "reward", "terminated", "truncated"):
        if not jax.tree.leaves(getattr(trajectory, name)):
            raise ValueError(f"trajectory.{name} is required, but holds no array")
    if vtrace and trajectory.log_prob is None and trajectory.distribution is None:
        raise ValueError("vtrace=True needs trajectory.log_prob, of the policy that acted")
    given = {name: getattr(trajectory, name) for name in (*_REALS, *_FLAGS, "episode_step")}
    arrays = {name: as_array(name, x) for name, x in given.items() if x is not None}
    shape = arrays["reward"].shape
    chex.assert_equal(
        len(shape) == 2 and 0 not in shape,
        True,
        custom_message=f"trajectory.reward must have a shape [T, B] that is not empty, got {shape}",
        include_default_message=False,
    )
    check_same_shape(**arrays)
    for name, x in arrays.items():
        if name in _FLAGS and x.dtype != bool:
            check_flags(name, known_values(x, None if name == "mask" else arrays.get("mask")))
            arrays[name] = x.astype(bool)
        elif name in _REALS:
            arrays[name] = x.astype(float_dtype(x))
    trajectory = trajectory.replace(**arrays)
    if trajectory.weight is not None:
        weight = known_values(trajectory.weight, chosen_steps(trajectory))
        if (bad := weight[~(np.isfinite(weight) & (weight >= 0))]).size:
            raise ValueError(f"trajectory.weight must be finite and not negative, got {bad[0]}")
    for path, leaf in jax.tree.leaves_with_path(trajectory):
        leading = shape[1:] if path[0].name == "initial_carry" else shape
        chex.assert_equal(
            jnp.shape(leaf)[: len(leading)],
            leading,
            custom_message=f"trajectory{jax.tree_util.keystr(path)} {jnp.shape(leaf)} must be an "
            f"array whose shape starts with {leading}, since reward is {shape}",
            include_default_message=False,
        )
    return trajectory


def change_observations(steps: Steps, change: Callable[[PyTree, PyTree], PyTree]) -> Steps:
    """With the pair `change(obs, next_obs)` in their place, and likewise for the raw ones."""
    obs, next_obs = change(steps.obs, steps.next_obs)
    return steps.replace(obs=obs, next_obs=next_obs, _raw=steps._raw and change(*steps._raw))


def _raw(steps: Trajectory) -> tuple[PyTree, ...]:
    if steps._raw is not None and not steps._raw:
        raise ValueError(
            "raw_obs is unknown, since this trajectory is not from trainer.collect. Change that "
            "one with trajectory.replace, which keeps it"
        )
    return steps._raw or (steps.obs, steps.next_obs)


def chosen_steps(steps: Trajectory) -> jax.Array | None:
    """The live rows that are no context. `None` is everywhere."""
    return _both(steps.mask, None if steps.context is None else ~steps.context)


def acting_steps(steps: Trajectory) -> jax.Array | None:
    """Those of them on which the policy's action counts."""
    return _both(chosen_steps(steps), steps.active)


def network_rows(steps: Trajectory) -> Rows:
    """The rows as a network reads them: with the context, and with each end where it was."""
    ended = steps.terminated | steps.truncated if steps._ended is None else steps._ended
    live, active = steps.mask, steps.active
    if steps.context is not None:
        live, active = None if live is None else live | steps.context, acting_steps(steps)
    return Rows(steps.obs, steps.action, ended, live, active, steps.initial_carry)


def step_spans(steps: Trajectory) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A turn is a chosen step and the `context` after it in its episode. For each row, `[T, B]`:
    its turn's first row, the turn's last row that is read, and the row after the turn."""
    read, chosen = network_rows(steps), chosen_steps(steps)
    row, top = jnp.indices(steps.reward.shape)[0], len(steps.reward) - 1
    assert chosen is not None
    end = jax.lax.cummin(jnp.where(read.ended | jnp.roll(chosen, -1, 0), row, top), reverse=True)
    last = take_rows(jax.lax.cummax(live_only(row, read.live)), end)
    return jax.lax.cummax(live_only(row, chosen)), last, jnp.minimum(end + 1, top)


def _both(a: jax.Array | None, b: jax.Array | None) -> jax.Array | None:
    if a is None or b is None:
        return b if a is None else a
    return a & b
