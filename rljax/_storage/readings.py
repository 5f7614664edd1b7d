"""Which rows of a metric hold a measurement, and which only a placeholder."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rljax._acting.episodes import is_episodic

# What `weights` tells a skipped iteration by.
OF_SKIPS = ("skipped_updates", "grad_norm")
_COUNTS = ("iteration", "steps", "num_steps", "num_episodes", "skipped_updates")


def weights(metrics: Mapping[str, Any], name: str) -> np.ndarray:
    """What each iteration counts for in a mean of the metric `name`."""
    if is_episodic(name):
        return np.asarray(metrics["num_episodes"])
    if name in _COUNTS or "skipped_updates" not in metrics:
        return np.ones(np.shape(metrics[name]))
    # With every update skipped, the learner has nothing to average and reports 0.
    is_empty = (np.asarray(metrics[name]) == 0) & (np.asarray(metrics.get("grad_norm", 0)) == 0)
    return np.where(is_empty & (np.asarray(metrics["skipped_updates"]) > 0), 0.0, 1.0)
