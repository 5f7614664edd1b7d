"""The vanilla policy gradient."""

import warnings

import jax
import jax.numpy as jnp

from rljax._algorithms.algorithm import Algorithm, Apply, Metrics, Real, critic_value, weighted
from rljax._algorithms.trajectory import Batch, Trajectory
from rljax._core.checks import check_choice
from rljax._core.losses import policy_gradient_loss, value_loss
from rljax._core.records import PyTree, static


class VPG(Algorithm):
    """The vanilla policy gradient (Williams, 1992). The loss of a step is

        -A log π(a|s) + value_coef (V - target)² / 2 - entropy_coef H(π)

    It has the fields of `Algorithm`, with defaults that take one gradient step on full returns
    (`gae_lambda=1`, `num_epochs=1`, `num_minibatches=1`, `learning_rate=3e-3`), and these, all
    static.

    Attributes:
        baseline: What is subtracted from the return: critic (the network's value), linear (a
            ridge regression on the observation and the step, refitted after each update) or None.
            The last two have no value loss, and None does not bootstrap.
        positive_advantages: Subtract the least advantage, after any normalisation.
        entropy_method: Either regularized (the entropy bonus is in the loss) or max (it is
            detached and added to the reward, for maximum-entropy RL).
        softplus_entropy: Pass the entropy bonus through a softplus, which keeps it positive.

    Example:
        >>> import rljax
        >>> rljax.VPG(baseline="linear", normalize_advantages="episode").num_epochs
        1
    """

    learning_rate: Real = 3e-3
    gae_lambda: Real = 1.0
    num_epochs: int = static(1)
    num_minibatches: int = static(1)
    baseline: str | None = static("critic")
    positive_advantages: bool = static(False)
    entropy_method: str = static("regularized")
    softplus_entropy: bool = static(False)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("baseline", self.baseline, ("critic", "linear", None))
        check_choice("entropy_method", self.entropy_method, ("regularized", "max"))
        check_choice("positive_advantages", self.positive_advantages, (False, True))
        check_choice("softplus_entropy", self.softplus_entropy, (False, True))
        if self.entropy_method == "max" and self.normalize_advantages != "none":
            raise ValueError(
                "entropy_method='max' needs normalize_advantages='none': centring the advantages "
                "would take the mean entropy bonus out again"
            )
        # Warnings and not errors, since a sweep may well pass through these values.
        if (self.entropy_method == "max" or self.softplus_entropy) and _is(self.entropy_coef, 0):
            message = "entropy_method and softplus_entropy have no effect without entropy_coef"
            warnings.warn(message, stacklevel=3)
        is_set = isinstance(self.value_coef, int | float) and not _is(self.value_coef, 0, 0.5)
        if self.baseline != "critic" and is_set:
            warnings.warn(f"value_coef has no effect with baseline={self.baseline!r}", stacklevel=3)

    def advantages(self, trajectory: Trajectory) -> tuple[jax.Array, jax.Array]:
        if self.entropy_method == "max":
            assert trajectory.distribution is not None
            bonus = self._bonus(trajectory.distribution.entropy())
            if trajectory.active is not None:
                bonus = jnp.where(trajectory.active, bonus, 0)
            trajectory = trajectory.replace(reward=trajectory.reward + bonus)
        return super().advantages(trajectory)

    def loss(
        self, key: jax.Array, params: PyTree, apply: Apply, batch: Batch
    ) -> tuple[jax.Array, Metrics]:
        out = apply(params, batch.obs)
        log_prob = out.distribution.log_prob(batch.action)
        policy = policy_gradient_loss(log_prob, batch.advantage, stop_gradient=False)
        entropy = out.distribution.entropy()
        loss = policy - self._bonus(entropy) if self.entropy_method == "regularized" else policy
        if self.baseline == "critic":
            value = value_loss(critic_value(self, out), batch.target, stop_gradient=False)
            loss += weighted(self.value_coef, value)
        else:
            value = value_loss(batch.value, batch.target, stop_gradient=False)
        return loss, dict(policy_loss=policy, value_loss=value, entropy=entropy)

    def _bonus(self, entropy: jax.Array) -> jax.Array | float:
        softened = jax.nn.softplus(entropy) if self.softplus_entropy else entropy
        return weighted(self.entropy_coef, softened)


def _is(value: Real, *numbers: float) -> bool:
    """Whether a traced field is plainly off or one of `numbers`."""
    return value is None or (isinstance(value, int | float) and value in numbers)
