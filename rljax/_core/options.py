"""What an object was built with, as flat JSON, so that another process can compare it."""

import contextlib
import dataclasses
import enum
import functools
import inspect
import json
import os
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from rljax._core.trees import is_key

# Beyond these a checksum stands in: entries of one object, and numbers or letters of one entry.
_MAX_ENTRIES, _MAX_NUMBERS, _MAX_LETTERS = 200, 8, 200
_NUMBERS: Any = (int, float, np.generic, np.ndarray, jax.Array)


def describe(name: str, x: Any, *, is_pure: bool = True) -> dict[str, Any]:
    """`x` under `name`, and each of its options under `name.option`. Code is known by name alone.

    An object's options are its `_built_with`, or else the attributes that its constructors'
    parameters name, and any `env` that it wraps. Only if it `is_pure` can its other numbers be
    trusted not to change.
    """
    seen: dict[int, Any] = {}

    def entries(name: str, x: Any) -> dict[str, Any]:
        if (plain := _plain(x)) is not NotImplemented:
            return {name: plain}
        # Not every library's configuration is a `Mapping`.
        if hasattr(type(x), "keys") and hasattr(type(x), "items"):
            parts: Mapping[Any, Any] = dict(x.items())
            own = _plain(", ".join(sorted(map(str, parts))))
        elif isinstance(x, list | tuple):
            own, parts = f"{len(x)} items", dict(enumerate(x))
        else:
            own, parts = type(x).__name__, {} if id(x) in seen else _options(x, is_pure)
            seen[id(x)] = x
        inner = {k: y for key in parts for k, y in entries(f"{name}.{key}", parts[key]).items()}
        if len(inner) > _MAX_ENTRIES:
            inner = {f"{name}.*": checksum(json.dumps(inner, sort_keys=True).encode())}
        return {name: own} | inner

    return entries(name, x)


def checksum(data: bytes) -> str:
    return f"checksum {zlib.crc32(data):08x}"


def _plain(x: Any) -> Any:
    """One JSON value, or `NotImplemented` for what has parts."""
    if isinstance(x, set | frozenset):
        x = sorted(map(str, x))
    if isinstance(x, enum.Enum | np.dtype | os.PathLike):
        x = str(x)
    if x is None or isinstance(x, str):
        return checksum(x.encode(errors="replace")) if x and len(x) > _MAX_LETTERS else x
    if isinstance(x, list | tuple) and all(isinstance(y, int | float | str) for y in x):
        x = np.array(x)
    if isinstance(x, _NUMBERS):
        array = np.asarray(jax.random.key_data(x) if is_key(x) else x)
        if array.size > _MAX_NUMBERS or array.dtype.kind not in "biufU":
            data = array.tobytes() if array.dtype != object else b""
            return f"shape {array.shape}, {checksum(data)}"
        if array.dtype.kind != "f":
            return array.tolist()
        # Through text, a float32 of 0.001 becomes 0.001. JSON has no infinity.
        array = array.astype(str).astype(float)
        return array.tolist() if np.isfinite(array).all() else str(array.tolist())
    return x.__name__ if callable(x) and hasattr(x, "__name__") else NotImplemented


def _options(x: Any, is_pure: bool) -> Mapping[str, Any]:
    if isinstance(x, functools.partial):
        return {"function": x.func, "args": x.args, **x.keywords}
    if isinstance(own := inspect.getattr_static(x, "_built_with", None), Mapping):
        return own
    if dataclasses.is_dataclass(x):
        return {f.name: getattr(x, f.name, None) for f in dataclasses.fields(x) if f.init}
    names = []
    for cls in type(x).__mro__:
        with contextlib.suppress(KeyError, ValueError, TypeError):
            _, *parameters = inspect.signature(vars(cls)["__init__"]).parameters.values()
            names += [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    held = {k.removeprefix("_"): y for k, y in getattr(x, "__dict__", {}).items()}
    options = {name: held[name] for name in (*names, "env") if name in held}
    if is_pure and not options.keys() >= set(names):
        # An argument is kept under another name, or only in what was computed from it.
        options |= {name: y for name, y in held.items() if isinstance(y, _NUMBERS)}
    return options
