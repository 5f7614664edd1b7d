"""Ranks a sweep's settings by the interquartile mean over seeds (Agarwal et al., 2021)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rljax._acting.episodes import is_episodic
from rljax._core.checks import check_choice, check_range

NUM_RESAMPLES = 2000
MIN_SEEDS = 3
# What `weights` tells a skipped iteration by.
OF_SKIPS = ("skipped_updates", "grad_norm")
_COUNTS = ("iteration", "steps", "num_steps", "num_episodes", "skipped_updates", "lost_steps")


def rank(scores: np.ndarray, lowest_first: bool = False) -> list[dict[str, Any]]:
    """See `SweepResult.ranking`. `scores` is `[settings, seeds]`."""
    sign = -1 if lowest_first else 1
    scores = np.where(np.isfinite(scores), sign * scores, -np.inf)
    rows = []
    for index, seeds in enumerate(scores):
        middle, low, high = iqm_interval([seeds])
        low, high = (-high, -low) if lowest_first else (low, high)
        rows.append({"index": index, "iqm": sign * middle, "low": low, "high": high})
    return sorted(rows, key=lambda row: math.inf if math.isnan(row["iqm"]) else -sign * row["iqm"])


def iqm_interval(tasks: Sequence[np.ndarray]) -> tuple[float, float, float]:
    """The interquartile mean of all tasks' scores, and its 95% bootstrap interval.

    Each task's seeds are resampled apart. The stream is fixed, so the same scores give the same.
    A figure that an infinite score decides is NaN, and so is the interval of too few seeds.
    """
    middle, fewest = _iqm(np.concatenate(tasks)), min(map(len, tasks))
    ends = np.full(2, np.nan)
    if fewest >= MIN_SEEDS and np.isfinite(middle):
        rng = np.random.default_rng(0)
        drawn = [x[rng.integers(len(x), size=(NUM_RESAMPLES, len(x)))] for x in tasks]
        ends = np.quantile(_iqm(np.concatenate(drawn, 1)), [0.025, 0.975], method="inverted_cdf")
        # The percentiles of n seeds lie too close, by sqrt(n / (n - 1)) times Student's t over
        # the normal's 1.96. That is a little under n / (n - 2).
        ends = middle + (ends - middle) * fewest / (fewest - 2)
    iqm, low, high = (float(x) if np.isfinite(x) else math.nan for x in (middle, *ends))
    return iqm, low, high


def late_means(metrics: dict[str, Any], name: str, last: float) -> np.ndarray:
    """A metric's mean over the `last` part of its last axis; NaN if nothing was measured there."""
    late = window(metrics, name, last)
    values, counts = np.asarray(metrics[name], float)[..., late], weights(metrics, name)[..., late]
    with np.errstate(invalid="ignore"):
        return (np.where(counts > 0, values, 0) * counts).sum(-1) / counts.sum(-1)


def is_fair(metrics: dict[str, Any], last: float, num_envs: int) -> np.ndarray:
    """Whether the episodes that ended in the `last` part stand for all that were played in it.

    Copies that began together end their long episodes together, and a short window sees either
    none of those or too many. So it must be two mean episodes long, and the episodes that ended
    must add up to its steps, within their own sampling error.
    """
    late = window(metrics, "episode_length", last)
    count, steps = (metrics[x][..., late].sum(-1, float) for x in ("num_episodes", "num_steps"))
    error = np.abs(count * late_means(metrics, "episode_length", last) - steps)
    tolerance = np.clip(np.maximum(count, 1) ** -0.5, 0.05, 0.25)
    return (count >= 2 * num_envs) & (error <= tolerance * steps)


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
