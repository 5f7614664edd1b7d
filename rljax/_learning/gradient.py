"""One minibatch's gradient: weighted sums, over microbatches and then over devices."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from rljax._algorithms.algorithm import Algorithm, Metrics
from rljax._algorithms.trajectory import Batch, acting_steps
from rljax._core.checks import check_same_shape
from rljax._core.conventions import live_only
from rljax._core.losses import sampled_kl
from rljax._core.records import PyTree, Record
from rljax._core.trees import overlay, sum_over_devices, varying
from rljax._learning.batching import Batcher
from rljax._learning.filling import with_weight
from rljax._learning.hooks import check_metric_names, is_next_obs, with_normalize
from rljax._learning.placement import Role
from rljax._learning.state import LearnerState
from rljax._networks.contract import Output

Pack = Callable[[PyTree], PyTree]
# These are means over all that trains. Every other metric leaves the inactive steps out.
OF_ALL_STEPS = ("loss", "value_loss", "grad_norm")
LEARNERS_METRICS = ("loss", "grad_norm", "explained_variance", "skipped_updates", "lost_steps")


class Gradient(Record):
    """Of some steps. While it is being added up, it holds sums and not yet means.

    Attributes:
        grads: Of the mean loss.
        metrics: Each one's mean, with `"loss"` among them.
        weight: The sum of the steps' weights.
        active_weight: The same, over the steps on which an agent was active.
    """

    grads: PyTree
    metrics: Metrics
    weight: jax.Array
    active_weight: jax.Array


@dataclasses.dataclass(frozen=True)
class Objective:
    """An algorithm's loss on one minibatch, as a function of the trained parameters."""

    batcher: Batcher
    algorithm: Algorithm
    state: LearnerState
    key: jax.Array
    minibatch: Batch

    def gradient(self, trained: PyTree, pack: Pack) -> Gradient:
        """Over all devices. `pack` lays the gradient out as the optimiser wants it."""
        axis_name = self.batcher.placement.axis_name
        sums = self._over_microbatches(varying(trained, axis_name), pack)
        if axis_name is not None:
            # As one vector, so that the devices meet once.
            vector, unravel = ravel_pytree(sums)
            sums = unravel(sum_over_devices(varying(vector, axis_name), axis_name))

        weight, active = (jnp.where(x > 0, x, 1) for x in (sums.weight, sums.active_weight))
        scale = self.minibatch.reward.size / weight
        return sums.replace(
            grads=jax.tree.map(
                lambda g, p: (g * scale.astype(g.dtype)).astype(p.dtype), sums.grads, pack(trained)
            ),
            metrics={
                name: total / (weight if name in OF_ALL_STEPS else active).astype(total.dtype)
                for name, total in sums.metrics.items()
            },
        )

    def loss(self, trained: PyTree) -> jax.Array:
        """The mean loss, for a line search. Its gradient, too, is that of all devices' steps."""
        fixed = jax.lax.stop_gradient(trained)
        gradient = self.gradient(fixed, lambda grads: grads)
        moved = optax.tree.sub(trained, fixed)
        return gradient.metrics["loss"] + optax.tree.vdot(gradient.grads, moved)

    def _over_microbatches(self, trained: PyTree, pack: Pack) -> Gradient:
        count, size = self.algorithm.num_microbatches, self.batcher.size(self.minibatch)
        if count == 1:
            return self._of_part(trained, pack, self.key, self.minibatch)
        if size % count:
            raise ValueError(
                f"num_microbatches={count} must divide the {size} "
                f"{'whole sequences' if self.batcher.axis else 'samples'} of a minibatch "
                "(on each device)"
            )

        def add(grads: PyTree, inputs: tuple[jax.Array, jax.Array]) -> tuple[PyTree, Gradient]:
            key, indices = inputs
            part = self._of_part(trained, pack, key, self.batcher.take(self.minibatch, indices))
            grads = jax.tree.map(lambda total, g: total + g.astype(total.dtype), grads, part.grads)
            return self.batcher.placement.pin(Role.PARAMS, grads), part.replace(grads=None)

        zeros = jax.tree.map(
            lambda x: jnp.zeros_like(x, jnp.promote_types(x.dtype, "float32")), pack(trained)
        )
        inputs = jax.random.split(self.key, count), jnp.arange(size).reshape(count, -1)
        grads, parts = jax.lax.scan(add, zeros, inputs)
        return jax.tree.map(jnp.sum, parts).replace(grads=grads)

    def _of_part(self, trained: PyTree, pack: Pack, key: jax.Array, part: Batch) -> Gradient:
        """Sums over this device's steps. The gradient is divided by the minibatch's full size."""
        weights, acting = part.weight, acting_steps(part)

        def weigh(x: jax.Array, mask: jax.Array | None) -> jax.Array:
            x = jnp.broadcast_to(x, part.reward.shape)
            if weights is None:
                return live_only(x, mask)
            # A negative weight, which cannot be refused under `jit`, has the step skipped.
            factor = jnp.where(weights < 0, jnp.nan, weights).astype(x.dtype)
            return live_only(factor * live_only(x, weights != 0), mask)

        def loss(trained: PyTree) -> tuple[jax.Array, Metrics]:
            per_step = self._per_step(trained, key, with_weight(part))
            return weigh(per_step["loss"], part.mask).sum() / self.minibatch.reward.size, per_step

        grads, per_step = jax.grad(loss, has_aux=True)(trained)
        grads = pack(grads)
        terms = [weigh(x, part.mask if k in OF_ALL_STEPS else acting) for k, x in per_step.items()]
        # Stacked, the metrics take one reduction and not one each.
        sums = dict(zip(per_step, jax.vmap(jnp.sum)(jnp.stack(terms)), strict=True))
        weight, active_weight = (
            jnp.full_like(sums["loss"], part.reward.size)
            if mask is None and weights is None
            else weigh(jnp.ones_like(sums["loss"]), mask).sum()
            for mask in (part.mask, acting)
        )
        if part.mask is not None or weights is not None:
            # With no live step to copy, the filler may be such that the gradient is NaN.
            grads = jax.tree.map(lambda g: jnp.where(weight > 0, g, 0), grads)
        grads = self.batcher.placement.pin(Role.PARAMS, grads)
        return Gradient(grads=grads, metrics=sums, weight=weight, active_weight=active_weight)

    def _per_step(self, trained: PyTree, key: jax.Array, part: Batch) -> Metrics:
        """The loss and the metrics, each a scalar or one number a step."""
        params = overlay(self.state.params, trained)
        out = self.batcher.apply(params, part.obs, part)

        def apply(other: PyTree, obs: PyTree, *, successors: bool = False) -> Output:
            if other is params and obs is part.obs and not successors:
                return out
            return self.batcher.apply(other, obs, part, successors or is_next_obs(obs, part))

        loss, own_metrics = self.algorithm.loss(
            key, params, with_normalize(apply, self.state), part
        )
        if jnp.shape(loss) != part.reward.shape:
            raise ValueError(
                f"{type(self.algorithm).__name__}.loss must return one loss a step, shape "
                f"{part.reward.shape}, got {jnp.shape(loss)}; the learner takes the masked mean"
            )
        check_metric_names(self.algorithm, own_metrics, lambda name: name in LEARNERS_METRICS)
        metrics = {
            "entropy": out.distribution.entropy(),
            "approx_kl": sampled_kl(part.log_prob, out.distribution.log_prob(part.action)),
        }
        for controller in self.algorithm._controllers():
            metrics |= controller.measure(part, out)
        metrics |= own_metrics | {"loss": loss}
        for name, x in metrics.items():
            if jnp.shape(x) != ():
                check_same_shape(**{"loss": loss, f"the metric {name!r}": x})
        dtype = jnp.promote_types(loss.dtype, jnp.float32)
        return {name: jnp.asarray(x, dtype) for name, x in metrics.items()}
