"""Learning curves and sweep pictures. Drawing needs matplotlib; importing this module does not."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rljax._acting.episodes import is_episodic
from rljax._algorithms.schedules import is_schedule
from rljax._training.ranking import MIN_SEEDS, OF_SKIPS, iqm_interval, weights

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["curves", "heatmap"]

_Metrics = Mapping[str, Any]
_MAX_POINTS = 150


def curves(
    metrics: _Metrics | Sequence[_Metrics | Sequence[_Metrics]],
    *,
    metric: str = "episode_return",
    labels: Sequence[str] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Host-only: draws a metric against environment steps, and returns the axes.

    `metrics` is what `train`, `Trainer.run` or `sweep` gives: arrays `[iterations]` for one run,
    `[seeds, iterations]` for one curve with a band, or `[settings, seeds, iterations]` for a curve
    a setting. A list draws each entry's curves; an entry that is itself a list makes one curve of
    all that it holds: lone runs, which may differ in length, or several tasks' sweeps. `labels` has
    one text a curve. The steps are the entry `steps`, or else the running total of `num_steps`.

    A curve is the interquartile mean over its runs. From three seeds on it has a band, the 95%
    interval of `SweepResult.ranking`, for which each task's seeds are resampled apart (Agarwal et
    al., 2021). Put tasks on one scale first. Long runs are averaged down to 150 points. Episode
    metrics are weighted by `num_episodes`, so an iteration in which no episode ended counts for
    nothing. Nor, for the learner's metrics, does one whose updates were all skipped.

    A run counts from its first measurement to its last iteration. While its values are not finite
    it counts as the lowest, and where that decides the curve or the band, they have a gap.

    Example:
        >>> import matplotlib.figure, rljax
        >>> metrics = {"episode_return": [0, 9, 20], "num_episodes": [0, 2, 1]}
        >>> ax = rljax.plot.curves(metrics, ax=matplotlib.figure.Figure().subplots())
        >>> ax.lines[0].get_ydata()
        array([ 9., 20.])
    """
    entries = [metrics] if isinstance(metrics, Mapping) else list(metrics)
    groups = [group for entry in entries for group in _groups(entry, metric)]
    runs = [[run for task in group for run in task] for group in groups]
    if not runs or not all(runs):
        raise ValueError("metrics holds no run")
    if labels is not None and (isinstance(labels, str) or len(labels) != len(groups)):
        raise ValueError(f"labels must be a list of {len(groups)}, one a curve, got {labels!r}")
    in_steps = all("steps" in run or "num_steps" in run for own in runs for run in own)
    ax = _axes(ax)
    lines, band = [], ""
    for i, group in enumerate(groups):
        x, values = _resample(runs[i], metric, in_steps)
        sizes = [len(task) for task in group if task]
        mean, low, high = _bands(values, sizes)
        # The ten default colours repeat, so later curves change their dashes.
        style = ["-", "--", ":", "-."][i // 10 % 4]
        lines += ax.plot(x, mean, linestyle=style, marker="o" if len(x) == 1 else None)
        if len(values) > 1:
            band = band or "\n(interquartile mean)"
        if min(sizes) >= MIN_SEEDS:
            band = "\n(interquartile mean, 95% interval)"
            ax.fill_between(x, low, high, color=lines[-1].get_color(), alpha=0.18, linewidth=0)
    if not any(len(line.get_xydata()) for line in lines):  # type: ignore[arg-type]
        note = "no episode has ended" if is_episodic(metric) else "no finite value"
        ax.text(0.5, 0.5, note, ha="center", transform=ax.transAxes)
    ax.set_ylabel(metric.replace("_", " ") + band, parse_math=False)
    ax.set_xlabel("environment steps" if in_steps else "iterations")
    ax.xaxis.set_major_formatter(_short_count)
    ax.grid(alpha=0.25)
    ax.spines[["top", "right"]].set_visible(False)
    if labels is not None:
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
        # The texts are set afterwards, since Matplotlib before 3.10 drops one that starts with "_".
        legend = ax.legend(
            lines, [""] * len(lines), frameon=False, fontsize="small", **(place if i > 3 else {})
        )
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set(text=str(label), parse_math=False)
    return ax


def heatmap(
    ranking: Sequence[Mapping[str, Any]], /, *, ax: "Axes | None" = None, **fields: Sequence[Any]
) -> "Axes":
    """Host-only: draws the scores of a sweep over two fields, and returns the axes.

    `ranking` is the sweep's `result.ranking()`, and `fields` are the two lists that `rljax.grid`
    took, in either order: the first gives the rows. A setting with no score stays blank. Rows of
    your own that have no `"setting"` are laid out by `"index"`, the second field varying fastest.

    Example:
        >>> import matplotlib.figure, rljax
        >>> ranking = [{"index": 1, "iqm": 480.0}, {"index": 0, "iqm": 120.0}]
        >>> ax = matplotlib.figure.Figure().subplots()
        >>> ax = rljax.plot.heatmap(ranking, gamma=[0.99], learning_rate=[1e-4, 1e-3], ax=ax)
        >>> [text.get_text() for text in ax.texts]
        ['120', '480']
    """
    if len(fields) != 2:
        raise ValueError(f"heatmap takes the values of two fields, got {list(fields)}")
    (row_name, rows), (column_name, columns) = fields.items()
    ordered = sorted(ranking, key=lambda entry: entry["index"])
    if [entry["index"] for entry in ordered] != list(range(len(rows) * len(columns))):
        raise ValueError(
            f"{len(rows)} values of {row_name} and {len(columns)} of {column_name} make "
            f"{len(rows) * len(columns)} settings, but ranking has {len(ordered)}"
        )
    scores = np.empty((len(rows), len(columns)))
    for entry, cell in zip(ordered, _cells(ordered, fields), strict=True):
        scores[cell] = entry["iqm"]
    ax = _axes(ax)
    image = ax.imshow(scores, aspect="auto", origin="lower", cmap="viridis")
    ax.figure.colorbar(image, ax=ax, label="episode return\n(interquartile mean over seeds)")
    for axis, name, values in [(ax.yaxis, row_name, rows), (ax.xaxis, column_name, columns)]:
        ticks = [f"{x:g}" if isinstance(x, float | np.floating) else str(x) for x in values]
        axis.set_ticks(range(len(ticks)), ticks, parse_math=False)
        axis.set_label_text(name, parse_math=False)
    # In a larger grid the numbers would overlap.
    if max(scores.shape) <= 12:
        for (row, column), score in np.ndenumerate(scores):
            color = "white" if np.less(image.norm(np.asarray(score)), 0.6) else "black"
            text = f"{score:.4g}" if np.isfinite(score) else "no score"
            ax.text(column, row, text, ha="center", va="center", color=color)
    return ax


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError:
        raise ImportError("rljax.plot needs matplotlib: pip install matplotlib") from None
    return pyplot.subplots(figsize=(8, 4.5), layout="constrained")[1]


def _cells(entries: list[Mapping[str, Any]], fields: Mapping[str, Sequence[Any]]) -> list[Any]:
    """The row and the column of each entry, which come in the order of their `index`."""
    rows, columns = (_places(entries, name, values) for name, values in fields.items())
    if rows is None and columns is None:
        return list(np.ndindex(*map(len, fields.values())))
    # An axis that the entries do not name runs in their order.
    cells = list(zip(rows or _repeats(columns), columns or _repeats(rows), strict=True))
    if sorted(cells) != list(np.ndindex(*map(len, fields.values()))):
        raise ValueError(f"the settings of ranking are not a grid over {' and '.join(fields)}")
    return cells


def _places(entries: list[Mapping[str, Any]], name: str, values: Sequence[Any]) -> list[int] | None:
    """Where in `values` each entry's own value is; None if that cannot be told."""
    starts = np.asarray([x.start if is_schedule(x) else x for x in values])
    is_named = all(name in entry.get("setting", ()) for entry in entries)
    are_numbers = starts.dtype.kind in "fiu" and starts.ndim == 1
    if not is_named or not are_numbers or len(np.unique(starts)) < len(values):
        return None
    places = []
    for entry in entries:
        own = entry["setting"][name]
        places.append(int(np.argmin(np.abs(starts - own))))
        # The sweep holds each value as a float32.
        if not np.isclose(starts[places[-1]], own, rtol=1e-6, atol=0):
            raise ValueError(f"the sweep has {name}={own:g}, which is not among {starts.tolist()}")
    return places


def _repeats(places: list[int] | None) -> list[int]:
    """How often each place has come before."""
    return [places[:i].count(place) for i, place in enumerate(places)] if places else []


def _groups(entry: _Metrics | Sequence[_Metrics], metric: str) -> list[list[list[_Metrics]]]:
    """By curve, task and seed, a dict of `[iterations]` arrays. Lone runs make one task."""
    if not isinstance(entry, Mapping):
        if not isinstance(entry, list | tuple):
            raise TypeError(f"metrics must be dicts of arrays, got a {type(entry).__name__}")
        tasks = [task for part in entry for group in _groups(part, metric) for task in group]
        lone = [task[0] for task in tasks if len(task) == 1]
        return [[lone, *(task for task in tasks if len(task) > 1)]]
    needed = [metric, "num_episodes"] if is_episodic(metric) else [metric]
    for name in needed:
        if name not in entry:
            raise ValueError(f"there is no metric {name!r}; there are {', '.join(entry)}")
    read = [*needed, "steps", "num_steps", *([] if is_episodic(metric) else OF_SKIPS)]
    arrays = {name: np.asarray(entry[name]) for name in read if name in entry}
    shape = arrays[metric].shape
    if not 1 <= len(shape) <= 3 or any(x.shape != shape for x in arrays.values()):
        raise ValueError(
            "metrics must share one shape, [iterations], [seeds, iterations] or [settings, seeds, "
            f"iterations], got {', '.join(f'{name} {x.shape}' for name, x in arrays.items())}"
        )
    shape = (1, 1, *shape)[-3:]
    arrays = {name: x.reshape(shape) for name, x in arrays.items()}
    return [
        [[{name: x[i, j] for name, x in arrays.items()} for j in range(shape[1])]]
        for i in range(shape[0])
    ]


def _resample(runs: list[_Metrics], metric: str, in_steps: bool) -> tuple[np.ndarray, np.ndarray]:
    """Positions `[points]` and values `[seeds, points]`: NaN if absent, and -inf if broken."""
    xs = [_steps(run) if in_steps else 1.0 + np.arange(len(run[metric])) for run in runs]
    edges = np.linspace(0, max(x.max(initial=0) for x in xs), _MAX_POINTS + 1)[1:]
    sums = np.zeros((3, len(runs), _MAX_POINTS))
    is_broken, is_over = np.zeros((2, len(runs), _MAX_POINTS), bool)
    for i, (run, x) in enumerate(zip(runs, xs, strict=True)):
        y, weight, bins = run[metric].astype(float), weights(run, metric), np.searchsorted(edges, x)
        real = np.isfinite(y)
        for total, values in zip(sums[:, i], (np.ones(len(y)), x, y), strict=True):
            np.add.at(total, bins[real], weight[real] * values[real])
        # A point with measurements but no finite one breaks the seed, until a point has one again.
        for point in np.unique(bins[weight > 0]):
            is_broken[i, point:] = sums[0, i, point] == 0
        is_over[i, bins.max(initial=0) + 1 :] = True
    drawn = sums[0].any(axis=0)
    counts, positions, totals = sums[..., drawn]
    x = positions.sum(axis=0) / counts.sum(axis=0)
    seeds = np.full(counts.shape, np.nan)
    for seed, weight, total in zip(seeds, counts, totals, strict=True):
        if (real := weight > 0).any():
            seed[:] = np.interp(x, x[real], total[real] / weight[real], left=np.nan)
    return x, np.select([is_broken[:, drawn], is_over[:, drawn]], [-np.inf, np.nan], seeds)


def _steps(run: _Metrics) -> np.ndarray:
    return run["steps"].astype(float) if "steps" in run else run["num_steps"].cumsum(dtype=float)


def _bands(values: np.ndarray, sizes: list[int]) -> np.ndarray:
    """`[3, points]`, from `[runs, points]` and the runs of each task. A NaN is no run's value.

    Where a task has none, there is no point: a mean of the others would not compare.
    """
    rows = []
    for column in values.T:
        tasks = [x[~np.isnan(x)] for x in np.split(column, np.cumsum(sizes)[:-1])]
        rows.append(iqm_interval(tasks) if all(map(len, tasks)) else (np.nan,) * 3)
    return np.reshape(rows, (-1, 3)).T


def _short_count(x: float, position: float) -> str:
    for size, suffix in [(1e9, "B"), (1e6, "M"), (1e3, "k")]:
        if abs(x) >= size:
            return f"{x / size:g}{suffix}"
    return f"{x:g}"
