"""Ranks a sweep's settings by the interquartile mean over seeds (Agarwal et al., 2021)."""

import math
from typing import Any

import numpy as np

from rljax._core.checks import check_choice, check_range

NUM_RESAMPLES = 2000


def rank(metrics: dict[str, Any], name: str, last: float) -> list[dict[str, Any]]:
    """See `SweepResult.ranking`. Each metric is `[settings, seeds, iterations]`."""
    check_choice("metric", name, sorted(metrics))
    check_range("last", last, 0, 1)
    if metrics[name].shape[-1] == 0:
        raise ValueError("a sweep of 0 iterations has nothing to rank")
    scores = _scores(metrics, name, last)
    num_seeds = scores.shape[1]
    # A fixed stream: the same sweep always gets the same intervals.
    resamples = np.random.default_rng(0).integers(num_seeds, size=(NUM_RESAMPLES, num_seeds))
    rows = []
    for index, seeds in enumerate(scores):
        low, high = np.quantile(_iqm(seeds[resamples]), [0.025, 0.975], method="inverted_cdf")
        rows.append(
            {"index": index, "iqm": float(_iqm(seeds)), "low": float(low), "high": float(high)}
        )
    rows.sort(key=lambda row: -row["iqm"])
    return [{k: math.nan if x == -math.inf else x for k, x in row.items()} for row in rows]


def _scores(metrics: dict[str, Any], name: str, last: float) -> np.ndarray:
    """`[settings, seeds]`, with -inf for a run that has no score."""
    window = max(1, round(last * metrics[name].shape[-1]))
    values = metrics[name][..., -window:].astype(float)
    weights, has_score = np.ones_like(values), np.True_
    if name.startswith(("episode_", "info/")):
        weights = metrics["num_episodes"][..., -window:].astype(float)
        # Where none ended in the window, the metric still holds the last episodes before it.
        weights[..., -1] += weights.sum(-1) == 0
        has_score = metrics["episode_length"][..., -1] > 0
    with np.errstate(invalid="ignore"):
        scores = (np.where(weights > 0, values, 0) * weights).sum(-1) / weights.sum(-1)
    return np.where(has_score & np.isfinite(scores), scores, -np.inf)


def _iqm(x: np.ndarray) -> np.ndarray:
    cut = x.shape[-1] // 4
    return np.sort(x)[..., cut : x.shape[-1] - cut].mean(-1)
