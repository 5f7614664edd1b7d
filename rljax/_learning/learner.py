"""The update alone, for users who collect their own data."""

import jax
import numpy as np
from jax.sharding import Mesh

from rljax._algorithms.algorithm import Algorithm, Metrics, with_arrays
from rljax._algorithms.trajectory import Trajectory, checked, chosen_steps
from rljax._core.checks import as_key, known_values
from rljax._core.records import PyTree
from rljax._core.trees import AxisName
from rljax._learning.hooks import State
from rljax._learning.mesh import Axes, ParamSpecs
from rljax._learning.placement import TRAJECTORY, Role, roles_of
from rljax._learning.state import LearnerState
from rljax._learning.update import Updater
from rljax._networks.contract import AnyNetwork


class Learner:
    """The update step alone, for users who collect their own data.

    Args:
        network: A `Network` or `RecurrentNetwork`.
        axis_name: The name, or tuple of names, of the devices' axis inside your own `shard_map` or
            `pmap`. Every device passes the same key and state, and its own part of the batch.
            Losses, statistics and metrics are then global. An algorithm's hooks see only that part.
        mesh: Take and return global arrays on this mesh, with the batch split along `B`.
        param_specs: A function from one parameter's `(path, shape)` to its `PartitionSpec`. The
            path is its name in a checkpoint, below `params/`. The parameters and the optimiser's
            moments are made, kept and returned with that sharding. By default they are replicated.
        batch_axes: The axes of the mesh that split the batch; by default all.

    Example:
        >>> import jax, numpy as np, rljax
        >>> learner = rljax.Learner(rljax.mlp(rljax.Discrete(2)))
        >>> state = learner.init(jax.random.key(0), rljax.VPG(), np.zeros(3))
        >>> actions, ones = np.arange(8).reshape(4, 2) % 2, np.ones((4, 2))
        >>> trajectory = rljax.Trajectory(
        ...     obs=np.ones((4, 2, 3)), action=actions, reward=actions,
        ...     terminated=ones, truncated=0 * ones,
        ... )
        >>> state, metrics = learner.update(jax.random.key(1), state, trajectory)
        >>> int(state.iteration), int(metrics["skipped_updates"])
        (1, 0)
    """

    def __init__(
        self,
        network: AnyNetwork,
        axis_name: AxisName = None,
        *,
        mesh: Mesh | None = None,
        param_specs: ParamSpecs | None = None,
        batch_axes: Axes = None,
    ) -> None:
        self._updater = Updater(network, mesh, param_specs, batch_axes, axis_name)
        self._placement = self._updater.placement

    def init(self, key: jax.Array, algorithm: Algorithm, obs: PyTree) -> LearnerState:
        """Returns a `LearnerState`. `obs` is one example observation, with no batch axis."""
        roles = [Role.WHOLE] * 3, roles_of(LearnerState)
        program = self._placement.program("init", self._updater.init, *roles)
        return program(as_key(key), with_arrays(algorithm), obs)

    def update(self, key: jax.Array, state: State, trajectory: Trajectory) -> tuple[State, Metrics]:
        """Learns from a trajectory with leaves `[T, B, ...]`; returns the state and scalar metrics.

        The metrics are weighted means over the steps of the minibatches that were applied. One
        with a non-finite loss or gradient changes nothing and counts in `skipped_updates`. A step
        whose observation or reward is not finite is masked, and counts in `lost_steps`.
        """
        if not isinstance(state, LearnerState):
            raise TypeError(f"state must be what learner.init gave, got a {type(state).__name__}")
        trajectory = checked(trajectory, state.algorithm.vtrace).replace(_raw=None)
        width = trajectory.reward.shape[1]
        self._placement.check_divides(f"the trajectory's B={width}", width)
        self._check_bootstrap(state, trajectory)
        roles = roles_of(type(state))
        program = self._placement.program(
            jax.tree.structure(roles),
            self._update,
            [Role.WHOLE, roles, TRAJECTORY],
            (roles, Role.WHOLE),
        )
        return program(as_key(key), self._updater.widened(state), trajectory)

    def _update(self, key: jax.Array, state: State, steps: Trajectory) -> tuple[State, Metrics]:
        steps = self._updater.derive(state, steps)
        return self._updater.update(key, self._placement.own_key, state, steps, episodes={})

    def _check_bootstrap(self, state: LearnerState, steps: Trajectory) -> None:
        """Refuses a cut episode with nothing to bootstrap from."""
        baseline, has_next_obs = state.algorithm._baseline, steps.next_obs is not None
        if baseline is None or (baseline == "critic" and steps.next_value is not None):
            return
        if (has_next_obs and (baseline == "linear" or steps.value is None)) or not _has_cut(steps):
            return
        if baseline == "critic" and not self._has_critic(state, steps):
            if steps.value is None:
                return
            raise ValueError(
                "trajectory has value, so it needs next_value too: an episode in it is truncated "
                "or unfinished, and the network has no critic to bootstrap from"
            )
        if has_next_obs:
            return
        raise ValueError(
            "trajectory needs next_obs or next_value: an episode in it is truncated or unfinished, "
            "so its last step must bootstrap from the observation that followed"
        )

    def _has_critic(self, state: LearnerState, steps: Trajectory) -> bool:
        batcher, placement = self._updater.batcher(state), self._placement

        def probe(params: PyTree, steps: Trajectory) -> float | None:
            return 0.0 if batcher.has_critic(params, steps) else None

        roles = [Role.PARAMS, TRAJECTORY], Role.WHOLE
        program = placement.program("has critic", placement.per_device(probe, *roles), *roles)
        return jax.eval_shape(program, state.params, steps) is not None


def _has_cut(steps: Trajectory) -> bool:
    """Whether an episode with a chosen step stops but does not terminate. Traced flags give no."""
    ones = np.ones(steps.reward.shape, bool)
    masks = (ones if x is None else x for x in (steps.mask, chosen_steps(steps)))
    flags = [known_values(x) for x in (steps.terminated, steps.truncated, *masks)]
    if not all(x.size for x in flags):
        return False
    terminated, truncated, live, chosen = flags
    ended = live & (terminated | truncated)
    episode, is_last = ended.cumsum(0) - ended, live[::-1].cumsum(0)[::-1] == 1
    has_chosen = np.maximum.accumulate(np.where(chosen, episode, -1)) == episode
    return bool((live & has_chosen & ~terminated & (truncated | is_last)).any())
