"""The fields that only some algorithms have, read in one place."""

import dataclasses

from rljax._algorithms.algorithm import Algorithm, Real
from rljax._algorithms.baselines import Baseline, Critic, NoBaseline
from rljax._algorithms.linear_baseline import LinearBaseline
from rljax._algorithms.ppo import PPO

BASELINES = {"critic": Critic(), "linear": LinearBaseline(), None: NoBaseline()}


@dataclasses.dataclass(frozen=True)
class Options:
    """See `PPO` and `VPG` for their meanings."""

    baseline: Baseline
    positive_advantages: bool
    target_kl: Real
    desired_kl: Real


def options_of(algorithm: Algorithm) -> Options:
    """Any subclass may declare the first three. Only `PPO` gives `desired_kl` its meaning."""
    return Options(
        baseline=BASELINES.get(getattr(algorithm, "baseline", "critic"), BASELINES["critic"]),
        positive_advantages=getattr(algorithm, "positive_advantages", False),
        target_kl=getattr(algorithm, "target_kl", None),
        desired_kl=algorithm.desired_kl if isinstance(algorithm, PPO) else None,
    )
