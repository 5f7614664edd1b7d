"""Proximal policy optimisation."""

from typing import Any

import jax
import jax.numpy as jnp

from rljax._algorithms.algorithm import (
    Algorithm,
    Apply,
    Metrics,
    Real,
    critic_value,
    estimate_by,
    refuse_zero,
    weighted,
)
from rljax._algorithms.controllers import AdaptivePenalty, AdaptiveRate, Controller, exact_kl
from rljax._algorithms.schedules import is_schedule
from rljax._algorithms.trajectory import Batch, Trajectory
from rljax._core.losses import ppo_loss, value_loss
from rljax._core.records import PyTree
from rljax._core.returns.off_policy import vtrace_without_ratio


class PPO(Algorithm):
    """Proximal policy optimisation (Schulman et al., 2017), clipped or with a KL penalty.

    With ρ = π(a|s) / π_old(a|s), the loss of a step is

        -min(ρA, clip(ρ, 1 - ε, 1 + ε_high) A) + kl_coef KL(π_old || π)
            + value_coef (V - target)² / 2 - entropy_coef H(π) + barrier_coef KL(uniform || π)

    It has the fields of `Algorithm` and these, all traced; `None` turns each off.

    Attributes:
        clip_epsilon: How far the probability ratio may move from 1 before it is clipped.
        clip_epsilon_high: Another distance for the upper side, for asymmetric clipping.
        value_clip_epsilon: How far a value may move from the rollout's before it is clipped.
        target_kl: Stop an update once a minibatch's approximate KL passes 1.5 times this.
        kl_coef: The weight of a penalty on the exact KL from the rollout's policy.
        kl_coef_target: Adapt kl_coef: double it after an update whose mean KL is above 1.5 times
            this, and halve it below two thirds of this, but not past 1e-6 or 1e6.
        desired_kl: Adapt the learning rate before each minibatch's step but an update's first:
            divide it by 1.5 if the exact KL is above twice this, and multiply it by 1.5 if that is
            below half of this, but not past 1e-5 or 1e-2.
        barrier_coef: The weight of KL(uniform || π) over the legal discrete actions, a log barrier
            (Agarwal et al., 2021). Unlike the entropy bonus, it lasts as an action dies out.

    Example:
        >>> import rljax
        >>> penalised = rljax.PPO(clip_epsilon=None, kl_coef=1.0, kl_coef_target=0.01)
        >>> float(penalised.after_update({"kl": 0.1})["kl_coef"])
        2.0
    """

    clip_epsilon: Real = 0.2
    clip_epsilon_high: Real = None
    value_clip_epsilon: Real = None
    target_kl: Real = None
    kl_coef: Real = None
    kl_coef_target: Real = None
    desired_kl: Real = None
    barrier_coef: Real = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_ranges("clip_epsilon", "clip_epsilon_high", "value_clip_epsilon")
        self._check_ranges("target_kl", "kl_coef", "kl_coef_target", "desired_kl", "barrier_coef")
        refuse_zero("desired_kl", self.desired_kl, "would only ever lower the learning rate")
        if self.desired_kl is not None and is_schedule(self.learning_rate):
            raise ValueError("desired_kl adapts learning_rate, which must then be no schedule")
        if self.clip_epsilon is None and self.clip_epsilon_high is not None:
            raise ValueError("clip_epsilon_high needs clip_epsilon, but None turns clipping off")
        if self.kl_coef_target is not None and (self.kl_coef is None or is_schedule(self.kl_coef)):
            raise ValueError("kl_coef_target adapts kl_coef, which must then start as a number")

    def advantages(self, trajectory: Trajectory) -> tuple[jax.Array, jax.Array]:
        """As `Algorithm`'s. V-trace's leading ratio is left out, since the loss applies it."""
        if self.vtrace:
            return estimate_by(vtrace_without_ratio, self, trajectory, trajectory.log_ratio)
        return super().advantages(trajectory)

    def loss(
        self, key: jax.Array, params: PyTree, apply: Apply, batch: Batch
    ) -> tuple[jax.Array, Metrics]:
        out = apply(params, batch.obs)
        log_prob = out.distribution.log_prob(batch.action)
        ratio = jnp.exp(log_prob - batch.log_prob)
        if self.clip_epsilon is None:
            policy, clipped = -ratio * batch.advantage, jnp.zeros_like(ratio)
        else:
            low, high = self.clip_epsilon, self.clip_epsilon_high
            policy = ppo_loss(
                log_prob,
                batch.log_prob,
                batch.advantage,
                clip_epsilon=low,
                clip_epsilon_high=high,
                stop_gradient=False,
            )
            clipped = (ratio < 1 - low) | (ratio > 1 + (low if high is None else high))
        value = value_loss(
            critic_value(self, out),
            batch.target,
            old_values=None if self.value_clip_epsilon is None else batch.value,
            clip_epsilon=self.value_clip_epsilon,
            stop_gradient=False,
        )
        entropy = out.distribution.entropy()
        loss = policy + weighted(self.value_coef, value) - weighted(self.entropy_coef, entropy)
        metrics = dict(policy_loss=policy, value_loss=value, entropy=entropy, clip_fraction=clipped)
        if self.kl_coef is not None:
            metrics["kl"] = exact_kl(batch, out)
            metrics["kl_coef"] = self.kl_coef
            loss += self.kl_coef * metrics["kl"]
        if self.barrier_coef is not None:
            loss += self.barrier_coef * _barrier(out.distribution)
        return loss, metrics

    def _controllers(self) -> list[Controller]:
        controllers = super()._controllers()
        if self.desired_kl is not None:
            if self.num_minibatches * self.num_epochs == 1:
                raise ValueError(
                    "desired_kl leaves an update's first step alone, so it needs num_epochs or "
                    "num_minibatches above 1"
                )
            controllers.append(AdaptiveRate(target=self.desired_kl))
        if self.kl_coef_target is not None:
            controllers.append(AdaptivePenalty(target=self.kl_coef_target, coef=self.kl_coef))
        return controllers


def _barrier(distribution: Any) -> jax.Array:
    if (barrier := getattr(distribution, "_barrier", lambda: None)()) is None:
        raise ValueError(
            "barrier_coef needs a policy with an rljax.Categorical, but the network's is a "
            f"{type(distribution).__name__}; pass barrier_coef=None"
        )
    return barrier
