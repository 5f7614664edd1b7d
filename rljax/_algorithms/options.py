"""The fields that only some algorithms have, read in one place."""

import dataclasses

from rljax._algorithms.algorithm import Algorithm, Real
from rljax._algorithms.baselines import Baseline, Critic, NoBaseline
from rljax._algorithms.linear_baseline import LinearBaseline
from rljax._algorithms.ppo import PPO
from rljax._algorithms.vpg import VPG

BASELINES = {"critic": Critic(), "linear": LinearBaseline(), None: NoBaseline()}


@dataclasses.dataclass(frozen=True)
class Options:
    """See `PPO` and `VPG` for the first four.

    Attributes:
        reads_next_obs: Whether the update may need more of a successor than the network's value.
    """

    baseline: Baseline
    positive_advantages: bool
    target_kl: Real
    desired_kl: Real
    reads_next_obs: bool


def options_of(algorithm: Algorithm) -> Options:
    """Any subclass may declare the first three. Only `PPO` gives `desired_kl` its meaning."""
    # A subclass may also use the name `baseline` for a number of its own.
    name = getattr(algorithm, "baseline", "critic")
    name = name if isinstance(name, str | None) and name in BASELINES else "critic"
    return Options(
        baseline=BASELINES[name],
        positive_advantages=getattr(algorithm, "positive_advantages", False),
        target_kl=getattr(algorithm, "target_kl", None),
        desired_kl=algorithm.desired_kl if isinstance(algorithm, PPO) else None,
        reads_next_obs=type(algorithm) not in (PPO, VPG) or algorithm.vtrace or name == "linear",
    )
