"""Ranks a sweep's settings by the interquartile mean over seeds (Agarwal et al., 2021)."""

import math
from typing import Any

import numpy as np

from rljax._acting.episodes import is_episodic
from rljax._core.checks import check_choice, check_range

NUM_RESAMPLES = 2000


def rank(
    metrics: dict[str, Any], name: str, last: float, lowest_first: bool = False
) -> list[dict[str, Any]]:
    """See `SweepResult.ranking`. Each metric is `[settings, seeds, iterations]`."""
    check_choice("metric", name, sorted(metrics))
    check_range("last", last, 0, 1)
    if metrics[name].shape[-1] == 0:
        raise ValueError("a sweep of 0 iterations has nothing to rank")
    sign = -1 if lowest_first else 1
    scores = sign * _scores(metrics, name, last)
    scores = np.where(np.isfinite(scores), scores, -np.inf)
    num_seeds = scores.shape[1]
    # A fixed stream: the same sweep always gets the same intervals.
    resamples = np.random.default_rng(0).integers(num_seeds, size=(NUM_RESAMPLES, num_seeds))
    rows = []
    for index, seeds in enumerate(scores):
        low, high = np.quantile(_iqm(seeds[resamples]), [0.025, 0.975], method="inverted_cdf")
        low, high = (-high, -low) if lowest_first else (low, high)
        figures = {"iqm": sign * _iqm(seeds), "low": low, "high": high}
        rows.append(
            {"index": index}
            | {k: float(x) if np.isfinite(x) else math.nan for k, x in figures.items()}
        )
    return sorted(rows, key=lambda row: math.inf if math.isnan(row["iqm"]) else -sign * row["iqm"])


def _scores(metrics: dict[str, Any], name: str, last: float) -> np.ndarray:
    """`[settings, seeds]`, with NaN for a run that has no score."""
    window = max(1, round(last * metrics[name].shape[-1]))
    values = metrics[name][..., -window:].astype(float)
    weights, has_score = np.ones_like(values), np.True_
    if is_episodic(name):
        weights = metrics["num_episodes"][..., -window:].astype(float)
        # Where none ended in the window, the metric still holds the last episodes before it.
        weights[..., -1] += weights.sum(-1) == 0
        has_score = metrics["episode_length"][..., -1] > 0
    elif name not in ("num_episodes", "num_steps", "skipped_updates") and "grad_norm" in metrics:
        # An iteration that skipped every step reports 0 for all that it would have measured.
        weights[((metrics["skipped_updates"] > 0) & (metrics["grad_norm"] == 0))[..., -window:]] = 0
    with np.errstate(invalid="ignore"):
        scores = (np.where(weights > 0, values, 0) * weights).sum(-1) / weights.sum(-1)
    return np.where(has_score, scores, np.nan)


def _iqm(x: np.ndarray) -> np.ndarray:
    cut = x.shape[-1] // 4
    return np.sort(x)[..., cut : x.shape[-1] - cut].mean(-1)
