"""metrics.csv: one row an iteration."""

import contextlib
import csv
import io
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rljax._training.checkpoint import write_atomically

Columns = dict[str, np.ndarray]
_FIRST = ("iteration", "steps", "episode_return", "episode_length", "num_episodes")


def to_columns(metrics: Mapping[str, Any], iteration: int, steps: int) -> Columns:
    """The rows of a chunk that began after `iteration` iterations and `steps` steps."""
    columns = {name: np.asarray(values) for name, values in metrics.items()}
    columns["steps"] = steps + np.cumsum(columns["num_steps"], dtype=np.int64)
    columns["iteration"] = iteration + 1 + np.arange(len(columns["steps"]))
    return {name: columns[name] for name in (*_FIRST, *sorted(columns))}


def write(path: Path, columns: Mapping[str, np.ndarray]) -> None:
    write_atomically(path, _encode([list(columns), *_rows(columns)]))


def append(path: Path, columns: Columns) -> None:
    try:
        with path.open("ab") as file:
            file.write(_encode(_rows(columns)))
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def sync(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        os.fsync(file.fileno())


def read(path: Path, limit: int | None = None) -> Columns:
    """Reads the file, or exactly its first `limit` iterations, also as a spreadsheet saves it."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        names, rows = _cells(text)
        first, numbers = names.index("iteration"), _numbers(names, rows)
        if limit is not None:
            numbers = itertools.islice((row for row in numbers if not row[first] > limit), limit)
        values = np.fromiter(numbers, np.dtype((float, (len(names),))))
        values = values[np.argsort(values[:, first], kind="stable")]
        columns = dict(zip(names, values.T, strict=True))
        _check_rows(columns, len(values) if limit is None else limit)
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None
    return columns


def _rows(columns: Mapping[str, np.ndarray]) -> Iterator[tuple[str, ...]]:
    # Through text, a float32 keeps its shortest form, and rewriting a row does not change it.
    texts = ([repr(float(x)).removesuffix(".0") for x in xs.astype(str)] for xs in columns.values())
    return zip(*texts, strict=True)


def _encode(rows: Iterable[Iterable[str]]) -> bytes:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def _cells(text: str) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """The header's names, and the numbered lines below it that hold anything."""
    lines = text.split("\n")
    for start, delimiter in itertools.product(range(min(len(lines), 20)), ",;\t"):
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
        header = [name.strip() for name in next(reader)]
        if {"iteration", "steps"} <= {name.lower() for name in header}:
            break
    else:
        raise ValueError("its first 20 lines hold no header with the columns iteration and steps")
    kept = [i for i, name in enumerate(header) if name]
    # The names after `info/` are the environment's, and their case counts.
    parts = (header[i].partition("/") for i in kept)
    names = [kind.lower() + slash + rest for kind, slash, rest in parts]
    if len(set(names)) < len(names):
        raise ValueError("its header names a column twice")

    def rows() -> Iterator[tuple[int, list[str]]]:
        for row in reader:
            line, cells = start + reader.line_num, [row[i] for i in kept if i < len(row)]
            filled = sum(bool(cell.strip()) for cell in row)
            # A crash can cut the last line short, which then lacks its line end.
            if not filled or (line == len(lines) and _is_torn(cells, len(names))):
                continue
            if not filled == len(cells) == len(names):
                raise ValueError(f"line {line} has {filled} values for {len(names)} columns")
            yield line, cells

    return names, rows()


def _is_torn(cells: list[str], width: int) -> bool:
    return len(cells) < width or not _is_number(cells[-1])


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _numbers(names: list[str], rows: Iterator[tuple[int, list[str]]]) -> Iterator[list[float]]:
    for line, cells in rows:
        try:
            yield [float(cell) for cell in cells]
        except ValueError:
            name, cell = next(x for x in zip(names, cells, strict=True) if not _is_number(x[1]))
            raise ValueError(
                f"line {line}: {cell[:40]!r} in column {name} is not a plain number; save numbers "
                "with a decimal point and no thousands separator"
            ) from None


def _check_rows(columns: Columns, count: int) -> None:
    if missing := [name for name in (*_FIRST, "num_steps") if name not in columns]:
        raise ValueError(f"it has no column {', '.join(missing)}")
    iterations = columns["iteration"]
    wrong = np.flatnonzero(iterations != np.arange(1, len(iterations) + 1))
    if wrong.size and iterations[wrong[0]] == wrong[0]:
        raise ValueError(f"iteration {wrong[0]} has two rows")
    if wrong.size or len(iterations) < count:
        raise ValueError(
            f"iteration {(wrong[0] if wrong.size else len(iterations)) + 1} has no row"
        )
    if (wrong := np.flatnonzero(np.cumsum(columns["num_steps"]) != columns["steps"])).size:
        raise ValueError(
            f"at iteration {wrong[0] + 1}, steps is not the running total of num_steps; a "
            "spreadsheet may have rounded it or added a thousands separator"
        )
