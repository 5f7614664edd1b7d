"""An update, in order: derive the values, prepare, find the advantages, learn, finish."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from rljax._algorithms.algorithm import Algorithm, Metrics, bind
from rljax._algorithms.schedules import is_schedule
from rljax._algorithms.trajectory import Batch, Trajectory, acting_steps, checked
from rljax._core.checks import check_same_shape
from rljax._core.conventions import live_only
from rljax._core.records import PyTree, replace_unchecked, traced_fields
from rljax._core.trees import (
    AxisName,
    overlay,
    select,
    sum_over_devices,
    varying,
    with_fixed_dtypes,
)
from rljax._learning import glitches, values
from rljax._learning.batching import Batcher
from rljax._learning.epochs import run_epochs
from rljax._learning.filling import fill_inactive, fill_masked, with_own_pictures, with_weight
from rljax._learning.hooks import (
    State,
    added_metrics,
    call_hook,
    check_metric_names,
    hook_key,
    same_arrays,
)
from rljax._learning.mesh import Axes, ParamSpecs, placement_for
from rljax._learning.optimizer import Optimizer
from rljax._learning.placement import TRAJECTORY, Role, roles_of, roles_of_steps
from rljax._learning.state import LearnerState, current_algorithm
from rljax._networks.contract import AnyNetwork
from rljax._networks.model import model_of

# Gives the state with its statistics moved on, and the steps with their rewards scaled.
Scale = Callable[[Any, Trajectory], tuple[Any, Trajectory]]


class Updater:
    """The pure functions that `Learner` and `Trainer` compile.

    Each takes and returns the whole batch, and an algorithm's hooks see it so. What rljax itself
    does to it runs `per_device`. A `key` is the same on all devices.
    """

    def __init__(
        self,
        network: AnyNetwork,
        mesh: Mesh | None,
        param_specs: ParamSpecs | None,
        batch_axes: Axes,
        axis_name: AxisName = None,
    ) -> None:
        self.placement = placement_for(mesh, param_specs, batch_axes, axis_name)
        self.model = model_of(network, self.placement.sample_axes)
        self.placement.avoids_copies = network.frozen is not None
        self._users_axis = axis_name

    def init(
        self,
        key: jax.Array,
        algorithm: Algorithm,
        obs: PyTree,
        shape: tuple[int, int] | None = None,
        set_units: Callable[[PyTree], PyTree] = lambda params: params,
    ) -> LearnerState:
        params = self.placement.pin(Role.PARAMS, set_units(self.model.init(key, obs)))
        iteration = jnp.zeros((), jnp.int32)
        state = LearnerState(
            params=params, opt_state=None, algorithm=algorithm, iteration=iteration
        )
        state = current_algorithm(state).init_state(hook_key(key, 0), state, obs, shape)
        if not (isinstance(state, LearnerState) and isinstance(state.learned, dict)):
            raise TypeError(
                f"{type(algorithm).__name__}.init_state must return the state, with a dict as its "
                "learned: state.replace(learned=state.learned | {...})"
            )
        state = self.widened(with_fixed_dtypes(state))
        trained = self.model.trained(state.params)
        opt_state = Optimizer(state, trained, self.placement).init(trained)
        return state.replace(opt_state=with_fixed_dtypes(opt_state))

    def widened(self, state: State) -> State:
        """With float32 for any trained half-precision weights that a user put in."""
        return replace_unchecked(state, params=self.model.widen(state.params))

    def derive(
        self,
        state: LearnerState,
        steps: Trajectory,
        end_value: jax.Array | None = None,
        is_collected: bool = False,
    ) -> Trajectory:
        """Masks lost steps, and fills in masked rows and all that `steps` lacks.

        `end_value` is as in `with_values`. If `is_collected`, the lost steps are marked already.
        """
        if steps.initial_carry is not None and self.model.first_carry() is None:
            raise ValueError("trajectory.initial_carry is set, but the network is not recurrent")
        batcher = self.batcher(state)

        def derive(state: LearnerState, steps: Trajectory, end_value: PyTree) -> Trajectory:
            if steps.initial_carry is None:
                steps = steps.replace(initial_carry=self.model.first_carries(steps.reward.shape[1]))
            if steps.context is not None:
                steps = steps.replace(context=live_only(steps.context, steps.mask))
            steps, obs = steps if is_collected else glitches.with_lost(steps), steps.obs
            steps = glitches.contained(steps, has_memory=batcher.axis == 1)
            steps = varying(fill_masked(steps), self.placement.axis_name)
            if steps.episode_step is None:
                steps = steps.replace(episode_step=values.count_episode_steps(steps))
            steps = values.with_outputs(batcher, state.params, steps)
            steps = values.with_values(batcher, state, steps, end_value)
            steps = glitches.without_lost(steps, self.model.first_carry())
            return with_own_pictures(steps, obs) if is_collected else steps

        roles = [roles_of(type(state)), TRAJECTORY, Role.COLUMNS], TRAJECTORY
        return self.placement.per_device(derive, *roles)(state, steps, end_value)

    def update(
        self,
        key: jax.Array,
        own_key: Callable[[jax.Array], jax.Array],
        state: State,
        steps: Trajectory,
        episodes: Metrics,
        scale_rewards: Scale | None = None,
    ) -> tuple[State, Metrics]:
        """Learns from what `derive` gave. On each device, the epochs draw from `own_key(key)`.

        `finish` and `after_update` see `episodes` among the metrics.
        """
        counts = jnp.stack([steps._lost, steps.mask]).sum((1, 2), jnp.int32)
        num_lost, num_live = sum_over_devices(counts, self._users_axis)
        state, batch, undone = self.estimate(key, state, steps, scale_rewards)

        algorithm, batcher = current_algorithm(state, self._users_axis), self.batcher(state)
        epochs = self.placement.per_device(
            lambda key, *others: run_epochs(own_key(key), batcher, *others),
            [Role.WHOLE, roles_of(type(state)), roles_of_steps(Batch)],
            Role.WHOLE,
        )
        trained, opt_state, metrics, changes, has_stepped = epochs(key, state, batch)
        check_metric_names(algorithm, metrics, lambda name: name in changes)
        metrics |= changes
        is_all_lost = (num_lost > 0) & (num_live == 0)
        planned = algorithm.num_epochs * algorithm.num_minibatches
        metrics["skipped_updates"] = undone + jnp.where(
            is_all_lost, planned, metrics["skipped_updates"]
        )
        metrics["lost_steps"] = num_lost
        state = state.replace(
            params=overlay(state.params, trained),
            opt_state=opt_state,
            iteration=state.iteration + 1,
        )
        state = _adapted(state, changes, has_stepped)

        given = episodes | metrics
        state, returned, undone = call_hook(
            algorithm, "finish", hook_key(key, 2), state, batcher, with_weight(batch), given
        )
        metrics |= added_metrics(algorithm, given, returned)
        metrics["skipped_updates"] += undone
        changes = bind(algorithm, state.learned, self._users_axis).after_update(episodes | metrics)
        return _adapted(state, changes, has_stepped), metrics

    def estimate(
        self, key: jax.Array, state: State, steps: Trajectory, scale_rewards: Scale | None
    ) -> tuple[State, Batch, jax.Array | int]:
        """An update as far as its raw advantages. Also returns 1 if `prepare` was undone."""
        state, steps, undone = self._prepare(key, state, steps)
        if scale_rewards is not None:
            state, steps = scale_rewards(state, steps)
        algorithm = current_algorithm(state, self._users_axis)
        advantage, target = algorithm.advantages(with_weight(steps))
        check_same_shape(reward=steps.reward, advantages=advantage, targets=target)
        advantage, target = live_only(advantage, acting_steps(steps)), live_only(target, steps.mask)
        return state, Batch(**vars(steps), advantage=advantage, target=target), undone

    def _prepare(
        self, key: jax.Array, state: State, steps: Trajectory
    ) -> tuple[State, Trajectory, jax.Array | int]:
        batcher, per_device = self.batcher(state), self.placement.per_device

        def complete(state: State, steps: Trajectory) -> Trajectory:
            if state.algorithm.vtrace:
                steps = values.with_vtrace(batcher, state, steps)
            steps = fill_inactive(values.without_context(steps))
            if steps.weight is not None or steps.active is None:
                return steps
            # Without a critic, an inactive step trains nothing, and so is in no mean.
            has_critic = batcher.has_critic(state.params, steps)
            return steps if has_critic else steps.replace(weight=steps.active.astype(float))

        def refill(steps: Trajectory) -> Trajectory:
            return fill_inactive(values.without_context(fill_masked(steps)))

        steps = per_device(complete, [roles_of(type(state)), TRAJECTORY], TRAJECTORY)(state, steps)
        algorithm, given = current_algorithm(state, self._users_axis), with_weight(steps)
        state, new, undone = call_hook(
            algorithm, "prepare", hook_key(key, 1), state, batcher, given
        )
        if new.weight is given.weight:
            new = new.replace(weight=steps.weight)
        if not same_arrays(new, steps):
            new = per_device(refill, [TRAJECTORY], TRAJECTORY)(checked(new, vtrace=False))
        return state, new, undone

    def batcher(self, state: LearnerState) -> Batcher:
        parts = state.algorithm.num_minibatches * state.algorithm.num_microbatches
        return Batcher(self.model, self.placement, parts)


def _adapted(state: State, changes: dict[str, Any], has_stepped: jax.Array) -> State:
    """Sets fields of the algorithm, unless no minibatch was applied to give metrics."""
    algorithm, new_values = state.algorithm, {}
    for name, new in changes.items():
        old = vars(algorithm)[name] if name in traced_fields(algorithm) else None
        if old is None or is_schedule(old):
            raise ValueError(
                f"after_update may only set traced fields that hold numbers, but {name!r} is "
                f"{'scheduled' if is_schedule(old) else 'unknown, static or None'}"
            )
        new_values[name] = select(has_stepped, jax.tree.map(jnp.asarray, new), old)
    return state.replace(algorithm=replace_unchecked(algorithm, **new_values))
