"""Controllers, which keep an update's policy near the rollout's."""

from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp

from rljax._algorithms.trajectory import Batch
from rljax._core.records import Record
from rljax._networks.contract import Output

Metrics = dict[str, jax.Array]
# Beside `kl`, which a loss may replace with a figure of its own.
_EXACT_KL = "<exact kl>"


class Step(NamedTuple):
    """A minibatch's step. It is taken if it is wanted, and has a gradient to follow."""

    rate: jax.Array
    is_wanted: jax.Array
    has_gradient: jax.Array


class Controller(Record):
    """Lasts for one update, and holds its own state. Each method does nothing by default.

    Attributes:
        target: The KL that it aims for.
        adapts: The algorithm's field that it changes, if any.
    """

    target: Any
    adapts: ClassVar[str | None] = None

    def start(self) -> Self:
        """With its state before the first minibatch."""
        return self

    def measure(self, batch: Batch, out: Output) -> Metrics:
        """What it needs to know of each step of a minibatch, beyond the usual metrics."""
        return {}

    def before_step(self, step: Step, metrics: Metrics) -> tuple[Self, Step]:
        """Given a minibatch's metrics, from which it takes out any that are for it alone."""
        return self, step

    def after_epochs(self, last_rate: jax.Array) -> Metrics:
        """New values for the algorithm's fields, which are reported as metrics too."""
        return {}

    def after_update(self, metrics: Metrics) -> Metrics:
        """New values for the algorithm's fields, given the whole update's metrics."""
        return {}


class EarlyStop(Controller):
    """`target_kl`."""

    has_stopped: Any = None

    def start(self) -> Self:
        return self.replace(has_stopped=jnp.zeros_like(self.target, bool))

    def before_step(self, step: Step, metrics: Metrics) -> tuple[Self, Step]:
        stops = self.has_stopped | (metrics["approx_kl"] > 1.5 * self.target)
        # A step that is not finite says nothing of the KL, and must still count as skipped.
        is_wanted = step.is_wanted & ~jnp.where(step.has_gradient, stops, self.has_stopped)
        return self.replace(has_stopped=stops), step._replace(is_wanted=is_wanted)


class AdaptiveRate(Controller):
    """`desired_kl`."""

    has_stepped: Any = None
    adapts = "learning_rate"

    def start(self) -> Self:
        return self.replace(has_stepped=jnp.zeros_like(self.target, bool))

    def measure(self, batch: Batch, out: Output) -> Metrics:
        return dict.fromkeys(("kl", _EXACT_KL), exact_kl(batch, out))

    def before_step(self, step: Step, metrics: Metrics) -> tuple[Self, Step]:
        kl, is_taken = metrics.pop(_EXACT_KL), step.is_wanted & step.has_gradient
        too_far, too_near = kl > 2 * self.target, (kl > 0) & (kl < self.target / 2)
        factor = jnp.where(too_far, 1 / 1.5, jnp.where(too_near, 1.5, 1))
        adapted = _rescale(step.rate, factor, 1e-5, 1e-2)
        rate = jnp.where(self.has_stepped & is_taken, adapted, step.rate)
        return self.replace(has_stepped=self.has_stepped | is_taken), step._replace(rate=rate)

    def after_epochs(self, last_rate: jax.Array) -> Metrics:
        return {"learning_rate": last_rate}


class AdaptivePenalty(Controller):
    """`kl_coef_target`."""

    coef: Any
    adapts = "kl_coef"

    def after_update(self, metrics: Metrics) -> Metrics:
        kl = metrics["kl"]
        factor = jnp.where(kl > 1.5 * self.target, 2.0, jnp.where(kl < self.target / 1.5, 0.5, 1.0))
        # No factor would ever move a coefficient of 0.
        coef = jnp.where((self.coef == 0) & (factor > 1), 1e-6 / factor, self.coef)
        return {"kl_coef": _rescale(coef, factor, 1e-6, 1e6)}


def exact_kl(batch: Batch, out: Output) -> jax.Array:
    """KL(the rollout's policy ‖ the current one) at each step."""
    if not (hasattr(batch.distribution, "kl") and hasattr(out.distribution, "kl")):
        raise ValueError(
            "kl_coef and desired_kl need the exact KL, and the network's distribution has no kl; "
            "from unroll, only rljax's own distributions keep it. Use target_kl or sampled_kl"
        )
    return batch.distribution.kl(out.distribution)  # type: ignore[union-attr]


def _rescale(x: Any, factor: jax.Array, low: float, high: float) -> jax.Array:
    """`x * factor`, which stops at `[low, high]`, and from outside it can only come closer."""
    return jnp.clip(x * factor, jnp.minimum(x, low), jnp.maximum(x, high))
