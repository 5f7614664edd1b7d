"""The one update loop: epochs of minibatches, each a gradient and, if it is allowed, a step."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from rljax._algorithms.algorithm import Algorithm, Metrics
from rljax._algorithms.controllers import Controller, Step
from rljax._algorithms.trajectory import Batch, acting_steps
from rljax._core.conventions import live_only
from rljax._core.masks import explained_variance, normalize
from rljax._core.records import PyTree, Record, static
from rljax._core.segments import segment_ids, segment_sum
from rljax._core.trees import AxisName, select
from rljax._learning.batching import Batcher, shuffle
from rljax._learning.gradient import OF_ALL_STEPS, Objective
from rljax._learning.optimizer import Optimizer
from rljax._learning.placement import Role
from rljax._learning.state import LearnerState, current_algorithm


class Minibatch(NamedTuple):
    """Its key and, unless they are the whole batch's, its indices and advantages."""

    key: jax.Array
    indices: jax.Array | None
    advantage: jax.Array | None


class Carry(NamedTuple):
    """What one minibatch hands to the next. The first two are as `Optimizer.step` takes them."""

    params: PyTree
    opt_state: PyTree
    rate: jax.Array
    controllers: list[Controller]


class Outcome(NamedTuple):
    """Of the epochs. `changes` are the controllers' new values for the algorithm's fields."""

    trained: PyTree
    opt_state: PyTree
    metrics: Metrics
    changes: Metrics
    has_stepped: jax.Array


class Report(Record):
    """A minibatch's metrics as one vector, which is one write and not one for each.

    Attributes:
        row: The metrics, then the two weights of a `Gradient` that was applied, and `skipped`.
        names: The metrics' names.
    """

    row: jax.Array
    names: tuple[str, ...] = static(())


def run_epochs(key: jax.Array, batcher: Batcher, state: LearnerState, batch: Batch) -> Outcome:
    algorithm, trained = current_algorithm(state), batcher.model.trained(state.params)
    optimizer = Optimizer(state, trained, batcher.placement)
    optimizer.check(state.opt_state)
    samples, minibatches = _minibatches(key, algorithm, batcher, batch)

    def step(now: Carry, minibatch: Minibatch) -> tuple[Carry, Report]:
        part = samples if minibatch.indices is None else batcher.take(samples, minibatch.indices)
        if minibatch.advantage is not None:
            part = part.replace(advantage=minibatch.advantage)
        objective = Objective(batcher, algorithm, state, minibatch.key, part)
        gradient = objective.gradient(optimizer.tree_of(now.params), optimizer.pack)
        metrics = gradient.metrics | {"grad_norm": optax.tree.norm(gradient.grads)}

        is_finite = jnp.isfinite(metrics["loss"]) & jnp.isfinite(metrics["grad_norm"])
        plan, controllers = Step(now.rate, jnp.array(True), is_finite & (gradient.weight > 0)), []
        for controller in now.controllers:
            controller, plan = controller.before_step(plan, metrics)
            controllers.append(controller)
        allowed, skipped = plan.is_wanted & plan.has_gradient, plan.is_wanted & ~is_finite

        grads = _clip(gradient.grads, metrics["grad_norm"], algorithm.max_grad_norm)
        old = now.params, now.opt_state
        new = optimizer.step(plan.rate, grads, *old, value=metrics["loss"], value_fn=objective.loss)
        new = batcher.placement.pin((Role.PARAMS, Role.LIKE_PARAMS), select(allowed, new, old))

        dtype = metrics["loss"].dtype
        sums = *metrics.values(), gradient.weight, gradient.active_weight
        row = jnp.where(allowed, jnp.stack([x.astype(dtype) for x in sums]), 0)
        report = Report(row=jnp.append(row, skipped.astype(dtype)), names=tuple(metrics))
        return Carry(new[0], new[1], plan.rate, controllers), report

    rate = jnp.asarray(algorithm.learning_rate)
    controllers = [own.start() for own in algorithm._controllers()]
    start = Carry(*optimizer.for_loop(trained, state.opt_state), rate, controllers)
    end, reports = jax.lax.scan(step, start, minibatches)

    # A finite gradient can still overflow in the optimiser. That undoes the whole update.
    finite = jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(end.params)], bool).all()
    end, (metrics, has_stepped) = select(finite, end, start), _summarize(reports, finite)
    changes = {k: x for own in end.controllers for k, x in own.after_epochs(end.rate).items()}
    metrics["explained_variance"] = explained_variance(
        batch.value, batch.target, batch.mask, axis_name=batcher.placement.axis_name
    )
    return Outcome(*optimizer.from_loop(end.params, end.opt_state), metrics, changes, has_stepped)


def _minibatches(
    key: jax.Array, algorithm: Algorithm, batcher: Batcher, batch: Batch
) -> tuple[Batch, Minibatch]:
    """Returns the batch as samples with standardised advantages, and all epochs' minibatches."""
    standardize = partial(_standardize, algorithm, axis_name=batcher.placement.axis_name)
    count = algorithm.num_minibatches
    by_minibatch = algorithm.normalize_advantages == "minibatch" and count > 1
    samples = batcher.to_samples(
        batch if by_minibatch else batch.replace(advantage=standardize(batch))
    )
    (length, width), size = batch.reward.shape, batcher.size(samples)
    if count > size:
        raise ValueError(
            f"num_minibatches={count} exceeds the {size} "
            f"{'whole sequences' if batcher.axis else 'samples'} in a batch of {length} steps × "
            f"{width // batcher.placement.num_shards} environments (on each device)"
        )
    if count == 1:
        return samples, Minibatch(jax.random.split(key, algorithm.num_epochs), None, None)
    if size % count and samples.mask is None:
        samples = samples.replace(mask=jnp.ones_like(samples.terminated))
    keys, indices = shuffle(key, size, algorithm.num_epochs, count)
    if not by_minibatch:
        return samples, Minibatch(keys, indices, None)
    # All at once, so that devices exchange the statistics once and not at every step.
    advantages = jax.vmap(lambda i: standardize(batcher.take(samples, i)))(indices)
    return samples, Minibatch(keys, indices, advantages)


def _standardize(algorithm: Algorithm, batch: Batch, axis_name: AxisName) -> jax.Array:
    """The advantages, normalised and then made positive as the algorithm asks."""
    x, mask = batch.advantage, acting_steps(batch)
    if algorithm.normalize_advantages == "episode":
        x = _normalize_episodes(x, batch.terminated | batch.truncated, mask)
    elif algorithm.normalize_advantages != "none":
        x = normalize(x, mask, axis_name=axis_name)
    if algorithm.positive_advantages:
        least = jnp.min(x, where=mask, initial=jnp.inf)
        # Unlike `pmin`, this has a gradient.
        least = least if axis_name is None else jax.lax.all_gather(least, axis_name).min()
        x = live_only(x - least, mask)
    return x


def _normalize_episodes(x: jax.Array, ends: jax.Array, mask: jax.Array | None) -> jax.Array:
    ids = segment_ids(ends)

    def total(x: jax.Array) -> jax.Array:
        return jnp.take_along_axis(segment_sum(live_only(x, mask), ends=ends), ids, 0)

    count = jnp.maximum(total(jnp.ones_like(x)), 1)
    # The second pass removes the first one's rounding, so that equal advantages give zeros.
    for _ in range(2):
        x = x - total(x) / count
    # The root of 0 has no finite gradient.
    return live_only(x / (jnp.sqrt(jnp.maximum(total(x**2) / count, 1e-36)) + 1e-8), mask)


def _clip(grads: PyTree, norm: jax.Array, limit: jax.Array | None) -> PyTree:
    if limit is None:
        return grads
    scale = jnp.where(norm > limit, limit / jnp.maximum(norm, 1e-30), 1)
    return jax.tree.map(lambda g: g * scale.astype(g.dtype), grads)


def _summarize(reports: Report, kept: jax.Array) -> tuple[Metrics, jax.Array]:
    """Means over the steps that were learnt from, and whether there were any."""
    rows, names = reports.row, reports.names
    weight, active, skipped = jnp.unstack(rows[:, len(names) :], axis=1)
    is_of_all = jnp.array([[name in OF_ALL_STEPS for name in names]])
    counts = jnp.where(kept, jnp.where(is_of_all, weight[:, None], active[:, None]), 0)
    weights = counts / jnp.where(counts > 0, counts.sum(0, keepdims=True), 1)
    means = jnp.where(counts > 0, rows[:, : len(names)] * weights, 0).sum(0)
    metrics = dict(zip(names, jnp.unstack(means), strict=True))
    metrics["skipped_updates"] = ((skipped > 0) | ~kept).sum(dtype=jnp.int32)
    return metrics, counts.any()
