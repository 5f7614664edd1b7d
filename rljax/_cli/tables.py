"""metrics.csv: one row an iteration."""

import collections
import contextlib
import csv
import io
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rljax._storage.checkpoint import write_atomically

Columns = dict[str, np.ndarray]
# A line's number, its cells, and whether it lacks its line end.
_Lines = Iterator[tuple[int, list[str], bool]]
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


def read(path: Path, metrics: Iterable[str], limit: int | None = None) -> Columns:
    """Reads the counters and `metrics`, also from a file that a spreadsheet saved.

    To resume, `limit` asks for exactly that many iterations, of a file with no other column.
    """
    names = list(dict.fromkeys((*_FIRST, *sorted({"num_steps", *metrics}))))
    try:
        header, lines = _cells(path.read_text(encoding="utf-8-sig"))
        if missing := [name for name in names if name not in header]:
            there = ", ".join(filter(None, header))
            raise ValueError(f"it has no column {missing[0]!r}; there are {there}")
        if limit is not None and (extra := [name for name in header if name not in ("", *names)]):
            raise ValueError(f"resuming would drop the column {extra[0]!r}; keep it in a copy")
        rows = _numbers(header, names, lines)
        if limit is not None:
            rows = itertools.islice((row for row in rows if not row[0] > limit), limit)
        values = np.fromiter(rows, np.dtype((float, (len(names),))))
        columns = dict(zip(names, values[np.argsort(values[:, 0])].T, strict=True))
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


def _cells(text: str) -> tuple[list[str], _Lines]:
    """The header's names, and the lines below it."""
    lines = text.split("\n")
    for start, delimiter in itertools.product(range(min(len(lines), 20)), ",;\t"):
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
        # The names after `info/` are the environment's, and their case counts.
        parts = (name.strip().partition("/") for name in next(reader))
        header = [kind.lower() + slash + rest for kind, slash, rest in parts]
        if {"iteration", "steps"} <= set(header):
            break
    else:
        raise ValueError("its first 20 lines hold no header with the columns iteration and steps")
    if twice := [name for name, uses in collections.Counter(header).items() if name and uses > 1]:
        raise ValueError(f"its header names the column {twice[0]!r} twice")
    numbered = ((start + reader.line_num, cells) for cells in reader if "".join(cells).strip())
    return header, ((line, cells, line == len(lines)) for line, cells in numbered)


def _numbers(header: list[str], names: list[str], lines: _Lines) -> Iterator[list[float]]:
    named = {i for i, name in enumerate(header) if name}
    places = {name: header.index(name) for name in names}
    for line, cells, lacks_line_end in lines:
        try:
            if len(cells) <= max(named):
                raise ValueError(f"it has {len(cells)} values for {len(header)} columns")
            if any(cell.strip() for i, cell in enumerate(cells) if i not in named):
                raise ValueError("it has a value that is in no column")
            yield [_number(name, cells[i]) for name, i in places.items()]
        except ValueError as error:
            # A crash can cut the last line short.
            if not lacks_line_end:
                raise ValueError(f"line {line}: {error}") from None


def _number(name: str, cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        raise ValueError(
            f"{cell[:40]!r} in column {name} is not a plain number, with a decimal point and no "
            "thousands separator"
        ) from None


def _check_rows(columns: Columns, count: int) -> None:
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
