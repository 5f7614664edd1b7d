"""Ranks a sweep's settings by the interquartile mean over seeds (Agarwal et al., 2021)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rljax._acting.episodes import is_episodic
from rljax._core.checks import check_choice, check_range

NUM_RESAMPLES = 2000
# What `weights` tells a skipped iteration by.
OF_SKIPS = ("skipped_updates", "grad_norm")
_COUNTS = ("iteration", "steps", "num_steps", "num_episodes", "skipped_updates")


def rank(scores: np.ndarray, lowest_first: bool = False) -> list[dict[str, Any]]:
    """See `SweepResult.ranking`. `scores` is `[settings, seeds]`."""
    sign = -1 if lowest_first else 1
    scores = sign * scores
    scores = np.where(np.isfinite(scores), scores, -np.inf)
    rows = []
    for index, seeds in enumerate(scores):
        middle, low, high = iqm_interval([seeds])
        low, high = (-high, -low) if lowest_first else (low, high)
        figures = {"iqm": sign * middle, "low": low, "high": high}
        rows.append(
            {"index": index}
            | {k: float(x) if np.isfinite(x) else math.nan for k, x in figures.items()}
        )
    return sorted(rows, key=lambda row: math.inf if math.isnan(row["iqm"]) else -sign * row["iqm"])


def iqm_interval(tasks: Sequence[np.ndarray]) -> tuple[float, float, float]:
    """The interquartile mean of all tasks' scores, and its 95% percentile bootstrap interval.

    Each task's seeds are resampled apart. The stream is fixed, so the same scores give the same.
    """
    middle = float(_iqm(np.concatenate(tasks)))
    if all(len(x) == 1 for x in tasks):
        return middle, middle, middle
    rng = np.random.default_rng(0)
    drawn = [x[rng.integers(len(x), size=(NUM_RESAMPLES, len(x)))] for x in tasks]
    low, high = np.quantile(_iqm(np.concatenate(drawn, 1)), [0.025, 0.975], method="inverted_cdf")
    return middle, low, high


def late_means(metrics: dict[str, Any], name: str, last: float) -> np.ndarray:
    """A metric's mean over the `last` part of its last axis; NaN if nothing was measured there."""
    late = window(metrics, name, last)
    values, counts = np.asarray(metrics[name], float)[..., late], weights(metrics, name)[..., late]
    with np.errstate(invalid="ignore"):
        return (np.where(counts > 0, values, 0) * counts).sum(-1) / counts.sum(-1)


def window(metrics: dict[str, Any], name: str, last: float) -> slice:
    """The `last` part of the iterations, and at least one."""
    check_choice("metric", name, sorted(metrics))
    check_range("last", last, 0, 1)
    if metrics[name].shape[-1] == 0:
        raise ValueError("a sweep of 0 iterations has nothing to rank")
    return slice(-max(1, round(last * metrics[name].shape[-1])), None)


def weights(metrics: Mapping[str, Any], name: str) -> np.ndarray:
    """What each iteration counts for in a mean of the metric `name`; 0 if nothing was measured."""
    if is_episodic(name):
        return np.asarray(metrics["num_episodes"], float)
    if name in _COUNTS or "skipped_updates" not in metrics:
        return np.ones(np.shape(metrics[name]))
    # With every update skipped, the learner has nothing to average and reports 0.
    is_empty = (np.asarray(metrics[name]) == 0) & (np.asarray(metrics.get("grad_norm", 0)) == 0)
    return np.where(is_empty & (np.asarray(metrics["skipped_updates"]) > 0), 0.0, 1.0)


def _iqm(x: np.ndarray) -> np.ndarray:
    cut = x.shape[-1] // 4
    return np.sort(x)[..., cut : x.shape[-1] - cut].mean(-1)
