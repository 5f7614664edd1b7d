"""The one update loop: advantages, then epochs of minibatches."""

from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from rljax._algorithms import linear_baseline
from rljax._algorithms.algorithm import Algorithm, Metrics, with_arrays
from rljax._algorithms.schedules import at_iteration, is_schedule
from rljax._algorithms.trajectory import Batch, Trajectory, checked
from rljax._core.checks import check_same_shape, is_traced
from rljax._core.losses import sampled_kl
from rljax._core.masks import explained_variance, masked_mean
from rljax._core.records import PyTree, Record
from rljax._core.trees import AxisName, merge_axes, select, strong, sum_over_devices, varying
from rljax._learning.batching import shuffle, standardized, take
from rljax._learning.estimate import baseline_of, complete, next_values_within
from rljax._networks.contract import (
    AnyNetwork,
    Network,
    Output,
    apply_batch,
    apply_one,
    check_network,
    first_carry,
    replay,
)


class LearnerState(Record):
    """`iteration` counts updates. `baseline` holds the linear baseline's weights, or `None`."""

    params: PyTree
    opt_state: PyTree
    algorithm: Algorithm
    iteration: Any
    baseline: Any

    def __post_init__(self) -> None:
        self._set(algorithm=with_arrays(self.algorithm))


State = TypeVar("State", bound=LearnerState)


class Learner:
    """The update step alone, for users who collect their own data.

    Args:
        network: A `Network` or `RecurrentNetwork`.
        axis_name: The name, or tuple of names, of the devices' axis inside your own `shard_map` or
            `pmap`. Every device passes the same key and state, and its own part of the batch.
            Losses, statistics and metrics are then global, and weighted by live steps.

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

    def __init__(self, network: AnyNetwork, axis_name: AxisName = None) -> None:
        check_network(network)
        self._network, self._axis_name = network, axis_name
        self._jitted_init, self._jitted_update = jax.jit(self._init), jax.jit(self._update)

    def init(self, key: jax.Array, algorithm: Algorithm, obs: PyTree) -> LearnerState:
        """Returns a state with `.params`, `.opt_state`, `.algorithm` and `.iteration`.

        `obs` is one example observation, with no batch axis.
        """
        return self._jitted_init(key, with_arrays(algorithm), obs)

    def update(self, key: jax.Array, state: State, trajectory: Trajectory) -> tuple[State, Metrics]:
        """Learns from a trajectory with leaves `[T, B, ...]`; returns the state and scalar metrics.

        The metrics are means over the live steps of the minibatches that were applied. One with a
        non-finite loss or gradient changes nothing and counts in `skipped_updates`.
        """
        trajectory = checked(trajectory)
        self._check_bootstrap(state, trajectory)
        if self._axis_name is not None:
            key = jax.random.fold_in(key, jax.lax.axis_index(self._axis_name))
        return self._jitted_update(key, state, trajectory)

    def _init(self, key: jax.Array, algorithm: Algorithm, obs: PyTree) -> LearnerState:
        params = strong(self._network.init(key, obs))
        iteration = jnp.zeros((), jnp.int32)
        opt_state = algorithm.optimizer(at_iteration(algorithm, iteration).learning_rate).init(
            params
        )
        linear = baseline_of(algorithm) == "linear"
        return LearnerState(
            params=params,
            opt_state=strong(opt_state),
            algorithm=algorithm,
            iteration=iteration,
            baseline=linear_baseline.initial_weights(obs) if linear else None,
        )

    def _update(self, key: jax.Array, state: State, steps: Trajectory) -> tuple[State, Metrics]:
        """`key` is this device's own."""
        axis_name = self._axis_name
        algorithm = at_iteration(state.algorithm, state.iteration)
        steps = complete(self._network, state, steps, axis_name)
        advantage, target = algorithm.advantages(steps)
        check_same_shape(reward=steps.reward, advantages=advantage, targets=target)
        if steps.mask is not None:
            advantage, target = (jnp.where(steps.mask, x, 0) for x in (advantage, target))
        batch = Batch(**vars(steps), advantage=advantage, target=target)
        if algorithm.normalize_advantages != "minibatch":
            batch = batch.replace(advantage=standardized(algorithm, batch, axis_name))

        state, metrics, applied = self._optimize(key, state, algorithm, batch)

        metrics["explained_variance"] = explained_variance(
            steps.value, target, steps.mask, axis_name=axis_name
        )
        if baseline_of(algorithm) == "linear":
            weights = linear_baseline.refit(state.baseline, steps, target, axis_name)
            state = state.replace(baseline=weights)
        adapted = _adapted(state.algorithm, algorithm.after_update(dict(metrics)), applied)
        return state.replace(algorithm=adapted, iteration=state.iteration + 1), metrics

    def _optimize(
        self, key: jax.Array, state: State, algorithm: Algorithm, batch: Batch
    ) -> tuple[State, Metrics, jax.Array]:
        """Runs the epochs. Also returns whether any minibatch was applied."""
        optimizer = optax.with_extra_args_support(algorithm.optimizer(algorithm.learning_rate))
        target_kl = getattr(algorithm, "target_kl", None)
        batch, plan = self._split(key, algorithm, batch)

        def step(carry: Any, inputs: Any) -> tuple[Any, Any]:
            params, opt_state, stopped = carry
            key, indices, advantage = inputs
            minibatch = batch if indices is None else take(batch, indices)
            if advantage is not None:
                minibatch = minibatch.replace(advantage=advantage)
            evaluate = partial(self._gradient, algorithm, key, minibatch)
            grads, metrics, count = evaluate(params)

            flat, unravel = ravel_pytree(grads)
            metrics["grad_norm"] = norm = optax.tree.norm(flat)
            finite = jnp.isfinite(metrics["loss"]) & jnp.isfinite(norm)
            skipped = ~finite & ~stopped
            if target_kl is not None:
                stopped |= metrics["approx_kl"] > 1.5 * target_kl
            if (limit := algorithm.max_grad_norm) is not None:
                scale = jnp.where(norm > limit, limit / jnp.maximum(norm, 1e-30), 1)
                grads = unravel(flat * scale)
            # The extra arguments serve Optax's line searches and plateau schedules.
            updates, new_opt_state = optimizer.update(
                grads,
                opt_state,
                params,
                value=metrics["loss"],
                grad=grads,
                value_fn=partial(self._global_loss, algorithm, key, minibatch),
            )
            applied = finite & ~stopped & (count > 0)
            new = optax.apply_updates(params, updates), new_opt_state
            carry = *select(applied, new, (params, opt_state)), stopped
            return carry, (metrics, jnp.where(applied, count, 0), skipped)

        carry = state.params, state.opt_state, jnp.zeros_like(state.iteration, bool)
        carry, (metrics, counts, skipped) = jax.lax.scan(step, carry, plan)
        # A finite gradient can still overflow in the optimiser. That undoes the whole update.
        finite = jnp.isfinite(ravel_pytree(carry[0])[0]).all()
        old = state.params, state.opt_state
        params, opt_state = jax.lax.cond(finite, lambda: carry[:2], lambda: old)
        counts, skipped = jnp.where(finite, counts, 0), skipped | ~finite
        weights = counts / jnp.maximum(counts.sum(), 1)
        metrics = {k: jnp.where(counts > 0, x * weights, 0).sum() for k, x in metrics.items()}
        metrics["skipped_updates"] = skipped.sum(dtype=jnp.int32)
        return state.replace(params=params, opt_state=opt_state), metrics, counts.any()

    def _split(self, key: jax.Array, algorithm: Algorithm, batch: Batch) -> tuple[Batch, Any]:
        """Returns the batch, and each minibatch's key, indices and, if they differ, advantages."""
        (length, width), count = batch.reward.shape, algorithm.num_minibatches
        if isinstance(self._network, Network):
            batch = merge_axes(batch)
        size = batch.reward.shape[-1]
        if count > size:
            raise ValueError(
                f"num_minibatches={count} exceeds the {size} "
                f"{'samples' if batch.reward.ndim == 1 else 'whole sequences'} in a batch of "
                f"{length} steps × {width} environments (on each device)"
            )
        if size % count and batch.mask is None:
            batch = batch.replace(mask=jnp.ones_like(batch.terminated))
        per_minibatch = algorithm.normalize_advantages == "minibatch"
        standardize = partial(standardized, algorithm, axis_name=self._axis_name)
        if count == 1:
            batch = batch.replace(advantage=standardize(batch)) if per_minibatch else batch
            return batch, (jax.random.split(key, algorithm.num_epochs), None, None)
        keys, indices = shuffle(key, size, algorithm.num_epochs, count)
        # All at once, so that devices exchange the statistics once and not at every step.
        advantages = (
            jax.vmap(lambda i: standardize(take(batch, i)))(indices) if per_minibatch else None
        )
        return batch, (keys, indices, advantages)

    def _gradient(
        self, algorithm: Algorithm, key: jax.Array, batch: Batch, params: PyTree
    ) -> tuple[PyTree, Metrics, jax.Array]:
        """The gradient and the metrics over all devices, and the number of live steps."""
        loss = partial(self._loss, algorithm, key, batch)
        grads, metrics = jax.grad(loss, has_aux=True)(varying(params, self._axis_name))
        (grads, metrics), count = self._average((grads, metrics), batch)
        return grads, metrics, count

    def _global_loss(
        self, algorithm: Algorithm, key: jax.Array, batch: Batch, params: PyTree
    ) -> jax.Array:
        return self._average(self._loss(algorithm, key, batch, params)[0], batch)[0]

    def _average(self, means: PyTree, batch: Batch) -> tuple[PyTree, jax.Array]:
        """Turns this device's means into those of all live steps, with a single exchange."""
        count = (
            jnp.float32(batch.reward.size)
            if batch.mask is None
            else batch.mask.sum(dtype=jnp.float32)
        )
        if self._axis_name is None and batch.mask is None:
            return means, count
        flat, unravel = ravel_pytree((means, jnp.float32(1)))
        flat = varying(jnp.where(count > 0, flat * count, 0), self._axis_name)
        flat = sum_over_devices(flat, self._axis_name)
        return unravel(flat / jnp.maximum(flat[-1], 1))[0], flat[-1].astype(jnp.float32)

    def _loss(
        self, algorithm: Algorithm, key: jax.Array, batch: Batch, params: PyTree
    ) -> tuple[jax.Array, Metrics]:
        """The mean loss and metrics over this device's live steps."""

        def forward(params: PyTree, obs: PyTree) -> Output:
            if isinstance(self._network, Network):
                return apply_batch(self._network, params, obs)[0]
            return replay(self._network, params, obs, batch)[0]

        out = forward(params, batch.obs)

        def apply(other_params: PyTree, obs: PyTree) -> Output:
            return (
                out if other_params is params and obs is batch.obs else forward(other_params, obs)
            )

        loss, metrics = algorithm.loss(key, params, apply, batch)
        if jnp.shape(loss) != batch.reward.shape:
            raise ValueError(
                f"{type(algorithm).__name__}.loss must return one loss a step, shape "
                f"{batch.reward.shape}, got {jnp.shape(loss)}; the learner takes the masked mean"
            )
        approx_kl = sampled_kl(batch.log_prob, out.distribution.log_prob(batch.action))
        metrics = {
            "entropy": out.distribution.entropy(),
            "approx_kl": approx_kl,
            **metrics,
            "loss": loss,
        }
        for name, x in metrics.items():
            if jnp.shape(x) != ():
                check_same_shape(**{"loss": loss, f"the metric {name!r}": x})
                x = masked_mean(x, batch.mask)
            metrics[name] = jnp.asarray(x, loss.dtype)
        return metrics["loss"], metrics

    def _check_bootstrap(self, state: LearnerState, steps: Trajectory) -> None:
        """Refuses a cut episode with nothing to bootstrap from. Traced flags cannot be read."""
        baseline = baseline_of(state.algorithm)
        has_successor = steps.next_obs is not None or (
            baseline != "linear" and steps.next_value is not None
        )
        if has_successor or baseline is None:
            return
        with jax.debug_nans(False):
            cut = jnp.isnan(next_values_within(steps, jnp.zeros(steps.reward.shape)))
        cut = cut if steps.mask is None else cut & steps.mask
        if is_traced(cut) or not cut.any():
            return
        obs = jax.tree.map(lambda x: x[0, 0], steps.obs)
        out, _ = apply_one(self._network, state.params, obs, first_carry(self._network))
        if baseline == "critic" and out.value is None and steps.value is None:
            return
        raise ValueError(
            "trajectory needs next_obs or next_value: an episode in it is truncated or unfinished, "
            "so its last step must bootstrap from the observation that followed"
        )


def _adapted(algorithm: Algorithm, changes: dict[str, Any], applied: jax.Array) -> Algorithm:
    """Sets what `after_update` returned, unless no minibatch was applied to give it metrics."""
    values = {}
    for name, new in changes.items():
        old = getattr(algorithm, name) if name in algorithm._traced else None
        if old is None or is_schedule(old):
            raise ValueError(
                f"after_update may only set traced fields that hold numbers, but {name!r} is "
                f"{'scheduled' if is_schedule(old) else 'unknown, static or None'}"
            )
        values[name] = select(applied, jax.tree.map(jnp.asarray, new), old)
    return algorithm._with(**values)
