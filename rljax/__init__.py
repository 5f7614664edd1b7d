"""The on-policy reinforcement-learning core for JAX."""

from rljax import envs
from rljax._core.losses import policy_gradient_loss, ppo_loss, sampled_kl, value_loss
from rljax._core.masks import explained_variance, masked_mean, normalize
from rljax._core.padding import length_mask, pad_episodes
from rljax._core.records import static
from rljax._core.returns import (
    discounted_cumsum,
    discounted_returns,
    gae,
    lambda_returns,
    n_step_returns,
    shift_values,
    td_errors,
    vtrace,
)
from rljax._core.segments import (
    segment_decays,
    segment_ids,
    segment_lengths,
    segment_positions,
    segment_sum,
)
from rljax._core.spaces import Box, Discrete
from rljax._training.cpu import configure_cpu
from rljax.envs._protocol import Env, TimeStep

__all__ = [
    "Box",
    "Discrete",
    "Env",
    "TimeStep",
    "configure_cpu",
    "discounted_cumsum",
    "discounted_returns",
    "envs",
    "explained_variance",
    "gae",
    "lambda_returns",
    "length_mask",
    "masked_mean",
    "n_step_returns",
    "normalize",
    "pad_episodes",
    "policy_gradient_loss",
    "ppo_loss",
    "sampled_kl",
    "segment_decays",
    "segment_ids",
    "segment_lengths",
    "segment_positions",
    "segment_sum",
    "shift_values",
    "static",
    "td_errors",
    "value_loss",
    "vtrace",
]
