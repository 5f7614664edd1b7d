"""The on-policy reinforcement-learning core for JAX."""

# `_interrupt` comes first: it acts before JAX is imported.
from rljax import _interrupt, compat, envs, plot  # noqa: F401
from rljax._algorithms.algorithm import Algorithm
from rljax._algorithms.optimizers import muon
from rljax._algorithms.ppo import PPO
from rljax._algorithms.schedules import anneal
from rljax._algorithms.trajectory import Trajectory
from rljax._algorithms.vpg import VPG
from rljax._core.distributions import (
    Beta,
    Categorical,
    Joint,
    Normal,
    TanhNormal,
    masked_entropy,
    masked_kl,
    masked_log_prob,
)
from rljax._core.losses import policy_gradient_loss, ppo_loss, sampled_kl, value_loss
from rljax._core.masks import explained_variance, group_advantages, masked_mean, normalize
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
    segment_mean,
    segment_positions,
    segment_sum,
    sequence_mean,
)
from rljax._core.spaces import Box, Discrete
from rljax._core.tokens import token_log_probs
from rljax._learning.compiler import configure_cpu
from rljax._learning.learner import Learner
from rljax._networks.architectures import cnn, gru, mingru, mlp
from rljax._networks.contract import Network, RecurrentNetwork
from rljax._runs.calls import sweep, train
from rljax._runs.objects import load_run
from rljax._runs.recipe import recipe
from rljax._storage.checkpoint import load, save
from rljax._training.settings import grid
from rljax._training.trainer import Trainer
from rljax.envs._protocol import Env, TimeStep

__all__ = [
    "PPO",
    "VPG",
    "Algorithm",
    "Beta",
    "Box",
    "Categorical",
    "Discrete",
    "Env",
    "Joint",
    "Learner",
    "Network",
    "Normal",
    "RecurrentNetwork",
    "TanhNormal",
    "TimeStep",
    "Trainer",
    "Trajectory",
    "anneal",
    "cnn",
    "compat",
    "configure_cpu",
    "discounted_cumsum",
    "discounted_returns",
    "envs",
    "explained_variance",
    "gae",
    "grid",
    "group_advantages",
    "gru",
    "lambda_returns",
    "length_mask",
    "load",
    "load_run",
    "masked_entropy",
    "masked_kl",
    "masked_log_prob",
    "masked_mean",
    "mingru",
    "mlp",
    "muon",
    "n_step_returns",
    "normalize",
    "pad_episodes",
    "plot",
    "policy_gradient_loss",
    "ppo_loss",
    "recipe",
    "sampled_kl",
    "save",
    "segment_decays",
    "segment_ids",
    "segment_lengths",
    "segment_mean",
    "segment_positions",
    "segment_sum",
    "sequence_mean",
    "shift_values",
    "static",
    "sweep",
    "td_errors",
    "token_log_probs",
    "train",
    "value_loss",
    "vtrace",
]
