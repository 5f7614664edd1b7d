"""`rljax sweep`: a grid of settings over several seeds, ranked."""

import itertools
import math
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import rljax
from rljax._cli import build, pictures, tables
from rljax._cli import folder as files
from rljax._cli import settings as table
from rljax._cli.console import Progress, Stopped, say, status
from rljax._cli.presets import Settings
from rljax._cli.skips import PATIENCE
from rljax._training import memory

_MAX_SETTINGS = 10_000
_SHOWN = 20


def sweep(flags: Settings) -> None:
    out = flags.pop("out", None)
    if "env" not in flags:
        raise ValueError("sweep needs an environment, as in `rljax sweep CartPole-v1`")
    if out is not None:
        files.check_free(Path(out))
    env = rljax.envs.make(flags["env"])
    settings = build.resolve("sweep", env, flags)
    build.check_effect(settings, flags)
    fields = table.FIELDS[settings["algorithm"]]
    axes = {name: x for name, x in flags.items() if name in fields and isinstance(x, list)}
    if (size := math.prod(map(len, axes.values()))) > _MAX_SETTINGS:
        raise ValueError(f"the flags make {size} settings, and the limit is {_MAX_SETTINGS}")
    runs, iterations = size * settings["num_seeds"], settings["steps"] // build.batch_size(settings)
    request = f"the metrics of {runs} runs of {iterations} iterations"
    memory.check_memory(runs * iterations * memory.METRICS_BYTES, 1, request, "lower one of them")
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    algorithms = build.make_algorithms([settings | point for point in points])
    trainer, key = build.make_trainer(env, settings), jax.random.key(settings["seed"])
    options = {name: settings[name] for name in ("num_seeds", "chunk_size")}
    start = time.perf_counter()
    with status("compiling"):
        result = rljax.sweep(key, trainer, algorithms, num_iterations=0, **options)
        jax.block_until_ready(result)
    compile_seconds = time.perf_counter() - start

    with files.create(out, "sweep", settings) as folder:
        say(f"{size} settings x {settings['num_seeds']} seeds in {folder}")
        result, progress = _run(result, settings)
        ranking = result.ranking()
        columns = _columns(ranking, points, result.metrics)
        # First, so that a full disk cannot lose the outcome.
        say("late training return: the interquartile mean over seeds, and its 95% interval")
        _print(columns)
        tables.write(folder / files.RANKING, columns)
        rljax.save(folder / files.SWEEP_METRICS, result.metrics)
        speed = runs * progress.done / progress.seconds
        summary = {"steps": progress.done, "compile_seconds": compile_seconds}
        summary |= {"train_seconds": progress.seconds, "steps_per_second": speed}
        files.write_json(folder / files.SUMMARY, summary)
        pictures.draw_sweep(folder, settings["env"], axes, points, result.metrics, ranking)
    if progress.signal:
        raise Stopped(progress.signal, f"stopped; the ranking is that after {progress.done} steps")
    _report_skips(result.metrics, settings)
    if math.isnan(ranking[0]["iqm"]):
        say("warning: no episode ended, so nothing is ranked; raise --steps")


def _run(result: Any, settings: Settings) -> tuple[Any, Progress]:
    chunks, batch = [jax.device_get(result.metrics)], build.batch_size(settings)
    streak = 0
    with Progress(0, settings["steps"], batch) as progress:
        for count in progress.chunks():
            result = result.run(count)
            chunks.append(jax.device_get(result.metrics))
            progress.advance(count * batch, chunks[-1])
            is_stuck = _is_all_skipped(chunks[-1]["skipped_updates"], settings)
            streak = streak + count if is_stuck else 0
            if streak >= PATIENCE:
                break
    metrics = jax.tree.map(lambda *parts: np.concatenate(parts, axis=-1), *chunks)
    return result.replace(metrics=metrics), progress


def _is_all_skipped(skips: np.ndarray, settings: Settings) -> bool:
    return bool(np.all(skips >= settings["num_epochs"] * settings["num_minibatches"]))


def _report_skips(metrics: Any, settings: Settings) -> None:
    skips = metrics["skipped_updates"]
    if _is_all_skipped(skips[..., -PATIENCE:], settings):
        raise FloatingPointError(
            "every run skips all its updates for a NaN or an infinity; `rljax train` with the same "
            "flags names the cause"
        )
    if runs := skips.any(axis=-1).sum():
        say(f"warning: {runs} runs skipped updates for a NaN or an infinity; see skipped_updates")


def _columns(ranking: Any, points: list[Settings], metrics: Any) -> tables.Columns:
    order = [entry["index"] for entry in ranking]
    columns = {"rank": 1 + np.arange(len(order)), "index": np.array(order)}
    columns |= {name: np.array([points[i][name] for i in order], float) for name in points[0]}
    for name in ("iqm", "low", "high"):
        columns[name] = np.array([entry[name] for entry in ranking], np.float32)
    return columns | {"skipped_updates": metrics["skipped_updates"].sum(axis=(1, 2))[order]}


def _print(columns: tables.Columns) -> None:
    shown = {name: x for name, x in columns.items() if name != "index"}
    if not shown["skipped_updates"].any():
        del shown["skipped_updates"]
    texts = [[name, *(f"{x:.5g}" for x in values[:_SHOWN])] for name, values in shown.items()]
    widths = [max(map(len, column)) for column in texts]
    for row in zip(*texts, strict=True):
        print("  ".join(text.rjust(width) for text, width in zip(row, widths, strict=True)))
    if (rest := len(columns["rank"]) - _SHOWN) > 0:
        print(f"and {rest} more in {files.RANKING}")
