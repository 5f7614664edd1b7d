"""metrics.csv, with a row for each iteration, and the folder's other tables."""

import collections
import contextlib
import csv
import io
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rljax._storage import migrations
from rljax._storage.files import write_atomically

Columns = dict[str, np.ndarray]
# A line's number, its cells, and whether it lacks its line end.
_Lines = Iterator[tuple[int, list[str], bool]]
_FIRST = ("iteration", "steps", "episode_return", "episode_length", "num_episodes")
# A simulator may begin to report one of these at any time. Until then its cells are empty.
_OF_INFO = ("info/", "info_sum/")


def to_columns(metrics: Mapping[str, Any], iteration: int, steps: int) -> Columns:
    """The rows of a chunk that began after `iteration` iterations and `steps` steps."""
    columns = {name: np.asarray(values) for name, values in metrics.items()}
    columns["steps"] = steps + np.cumsum(columns["num_steps"], dtype=np.int64)
    columns["iteration"] = iteration + 1 + np.arange(len(columns["steps"]))
    return {name: columns[name] for name in _in_order(columns)}


def is_info(name: str) -> bool:
    return name.startswith(_OF_INFO)


def write(path: Path, columns: Mapping[str, np.ndarray]) -> None:
    """A masked entry becomes an empty cell."""
    write_atomically(path, _header(columns) + _lines(columns, _rows(columns)))


def append(path: Path, columns: Columns) -> None:
    """Adds rows to what `write` wrote. A new name becomes a column, empty in the earlier rows."""
    if not path.exists():
        return write(path, columns)
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.DictReader(file)
        names = list(reader.fieldnames or ())
        if columns.keys() - set(names):
            names, rows = _in_order([*names, *columns]), [*reader, *_rows(columns)]
            return write_atomically(path, _header(names) + _lines(names, rows))
    try:
        with path.open("ab") as file:
            file.write(_lines(names, _rows(columns)))
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def sync(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        os.fsync(file.fileno())


def read(
    path: Path,
    metrics: Iterable[str],
    limit: int | None = None,
    version: int = migrations.VERSION,
    optional: Collection[str] = (),
) -> Columns:
    """Reads the counters, `metrics` and any `optional` ones, also as a spreadsheet saved them.

    The rows may begin at any iteration, and an empty cell of `info` is a masked NaN. To resume,
    `limit` asks for the rows up to exactly that iteration, with every column of `info` and no
    other. A metric that came after `version` may be absent, and is then NaN.
    """
    wanted = _in_order({"num_steps", *metrics})
    with _naming(path):
        header, lines = _cells(path, {*wanted, *optional})
        later = [x for x in wanted if x not in header and migrations.is_new_metric(x, version)]
        names = [name for name in wanted if name not in later]
        if limit is not None:
            names = [*(x for x in names if not is_info(x)), *filter(is_info, header)]
        names += [name for name in optional if name in header and name not in names]
        _check_header(header, names)
        if limit is not None and (extra := [name for name in header if name not in ("", *names)]):
            raise ValueError(f"resuming would drop the column {extra[0]!r}")
        rows = _numbers(header, names, lines, is_info)
        if limit is not None:
            rows = itertools.islice((row for row in rows if not row[0] > limit), limit)
        cells = np.array(sorted(rows, key=lambda row: row[0]), object).reshape(-1, len(names))
        columns = {name: to_column(x) for name, x in zip(names, cells.T, strict=True)}
        _check_rows(columns, limit)
    columns |= dict.fromkeys(later, np.full(len(cells), np.nan))
    return {name: columns[name] for name in _in_order(columns)}


def to_column(cells: Collection[float | None]) -> np.ndarray:
    """None stands for an empty cell."""
    values, is_empty = np.array(cells, float), [cell is None for cell in cells]
    return np.ma.masked_array(values, is_empty) if any(is_empty) else values


def read_evaluations(path: Path) -> list[dict[str, Any]]:
    """The rows of evaluations.csv, by steps, with None for an empty cell."""
    known = ("iteration", "steps", "eval_return_mean")
    usual = ("eval_episodes", "eval_return_std", "eval_length_mean")
    with _naming(path):
        header, lines = _cells(path, known + usual)
        _check_header(header, known)
        names = list(filter(None, header))
        cells = _numbers(header, names, lines, lambda name: name not in known)
        rows = [dict(zip(names, row, strict=True)) for row in cells]
        if wrong := [row["steps"] for row in rows if not row["steps"].is_integer()]:
            raise ValueError(f"{wrong[0]} in column steps is not a whole number")
    return sorted(rows, key=lambda row: row["steps"])


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None


def _check_header(header: list[str], names: Iterable[str]) -> None:
    if missing := [name for name in names if name not in header]:
        there = ", ".join(repr(name)[1:-1] for name in header if name)
        raise ValueError(f"it has no column {missing[0]!r}; there are {there}")


def _in_order(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys((*_FIRST, *sorted(names))))


def _rows(columns: Mapping[str, np.ndarray]) -> list[dict[str, str]]:
    # Through text, a float32 keeps its shortest form, and rewriting a row does not change it.
    cells = (np.ma.masked_array(x).astype(str).tolist() for x in columns.values())
    texts = ([repr(float(x)).removesuffix(".0") if x else "" for x in column] for column in cells)
    return [dict(zip(columns, row, strict=True)) for row in zip(*texts, strict=True)]


def _header(names: Iterable[str]) -> bytes:
    # Only with both characters in its line end does `csv` quote a name that holds either.
    csv.writer(text := io.StringIO(), lineterminator="\r\n").writerow(names)
    return (text.getvalue().removesuffix("\r\n") + "\n").encode()


def _lines(names: Collection[str], rows: list[dict[str, str]]) -> bytes:
    return "".join(",".join(row.get(x) or "" for x in names) + "\n" for row in rows).encode()


def _cells(path: Path, known: Collection[str]) -> tuple[list[str], _Lines]:
    """The header's names, and the lines below it."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = file.readlines()
    for start, delimiter in itertools.product(range(min(len(lines), 20)), ",;\t"):
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
        header = _names(next(reader), known)
        if {"iteration", "steps"} <= set(header):
            break
    else:
        raise ValueError("its first 20 lines hold no header with the columns iteration and steps")
    if twice := [name for name, uses in collections.Counter(header).items() if name and uses > 1]:
        raise ValueError(f"its header names the column {twice[0]!r} twice")
    unended = 0 if lines[-1].endswith(("\n", "\r")) else len(lines)
    numbered = ((start + reader.line_num, cells) for cells in reader if "".join(cells).strip())
    return header, ((line, cells, line == unended) for line, cells in numbered)


def _names(cells: list[str], known: Collection[str]) -> list[str]:
    """Each cell as it is, unless it is a known name that an editor has spaced or capitalised."""

    def tidy(name: str) -> str:
        return " ".join(name.split()).lower()

    # An environment's own names may differ in nothing else, and are then not guessed at.
    uses = collections.Counter(tidy(name) for name in known if name not in cells)
    absent = {tidy(x): x for x in known if x not in cells and uses[tidy(x)] == 1} | {"": ""}
    return [cell if cell in known else absent.get(tidy(cell), cell) for cell in cells]


def _numbers(
    header: list[str], names: list[str], lines: _Lines, may_be_empty: Callable[[str], bool]
) -> Iterator[list[Any]]:
    named = {i for i, name in enumerate(header) if name}
    places = {name: header.index(name) for name in names}
    for line, cells, lacks_line_end in lines:
        try:
            if len(cells) <= max(named):
                raise ValueError(f"it has {len(cells)} values for {len(header)} columns")
            if any(cell.strip() for i, cell in enumerate(cells) if i not in named):
                raise ValueError("it has a value that is in no column")
            yield [
                None if not cells[i].strip() and may_be_empty(name) else _number(name, cells[i])
                for name, i in places.items()
            ]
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


def _check_rows(columns: Columns, last: int | None) -> None:
    iterations, steps, num_steps = columns["iteration"], columns["steps"], columns["num_steps"]
    if not len(iterations):
        return
    if not (iterations[0] >= 1 and iterations[0].is_integer()):
        raise ValueError(f"{iterations[0]} in column iteration is not one of 1, 2, 3, ...")
    first = int(iterations[0])
    wrong = np.flatnonzero(iterations != first + np.arange(len(iterations)))
    gap = first + (wrong[0] if wrong.size else len(iterations))
    if wrong.size and iterations[wrong[0]] == gap - 1:
        raise ValueError(f"iteration {gap - 1} has two rows")
    if wrong.size or gap <= (last or 0):
        raise ValueError(f"iteration {gap} has no row")
    before = steps[0] - num_steps[0]
    if (wrong := np.flatnonzero(before + np.cumsum(num_steps) != steps)).size:
        raise ValueError(
            f"at iteration {first + wrong[0]}, steps is not the running total of num_steps; a "
            "spreadsheet may have rounded it or added a thousands separator"
        )
