"""Reads the scalars of a vector environment's step: its reward, its flags and its `info`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Info = dict[Any, Any]
Columns = dict[str, np.ndarray]
_NUMBER = (float, int, np.floating, np.integer, np.bool_)
_FLAG = (bool, np.bool_)


def reward_and_flags(reward: Any, terminated: Any, truncated: Any, dtype: type) -> list[Any]:
    """New arrays `[B]`, from `[B]` or `[B, 1]`. `dtype` is the reward's."""
    arrays: tuple[np.ndarray, ...]
    arrays = np.array(reward, dtype), np.array(terminated, bool), np.array(truncated, bool)
    for name, x in zip(("reward", "terminated", "truncated"), arrays, strict=True):
        if x.size != len(x):
            raise ValueError(f"step's {name} must be one number, got shape {x.shape[1:]}")
    return [x.ravel() for x in arrays]


def columns(info: Info, rows: np.ndarray, ignored: tuple[str, ...] = ()) -> Columns:
    """The scalars that the copies `rows` report: float32 `[B]`, and NaN where absent.

    In `info`, `_name` marks the copies that have `name`. A nested name becomes `outer/inner`.
    """
    found: Columns = {}
    for key, values in info.items():
        name = str(key)
        if name in ignored or name.startswith("_"):
            continue
        if isinstance(values, dict):
            found |= {f"{name}/{inner}": x for inner, x in columns(values, rows).items()}
        elif isinstance(values, np.ndarray) and values.shape in (rows.shape, (*rows.shape, 1)):
            values, marks = values.ravel(), info.get(f"_{name}")
            present = rows if marks is None else rows & marks
            if values.dtype.kind not in "biuf":
                # NumPy's own booleans arrive in an array of objects.
                present = present & [isinstance(x, _NUMBER) for x in values]
            if count := np.count_nonzero(present):
                values = values if count == len(rows) else np.where(present, values, np.nan)
                found[name] = values.astype(np.float32)
    return found


def join_scalars(infos: Sequence[Info]) -> Info:
    """The scalars of each copy's own `info` as one vector `info`, faster than Gymnasium does it."""
    joined: Info = {}
    for i, info in enumerate(infos):
        for name, x in info.items():
            if isinstance(x, _NUMBER) or (
                isinstance(x, np.ndarray) and x.shape in ((), (1,)) and x.dtype.kind in "biuf"
            ):
                if name not in joined:
                    joined[name] = np.full(len(infos), np.nan, np.float32)
                joined[name][i] = x.item() if isinstance(x, np.ndarray) else x
            elif isinstance(x, dict) and name not in joined:
                joined[name] = join_scalars([other.get(name) or {} for other in infos])
    return joined


def keep_fractions(envs: Any) -> None:
    """Gymnasium gives an entry the first copy's type, so a 0 there turns another's 0.75 into 0."""
    # A class that only imitates Gymnasium's joins its copies' info in its own way.
    if not hasattr(envs, "_add_info"):
        return
    add_info = envs._add_info

    def widen_then_add(joined: Info, info: Info, i: int) -> Info:
        for name, x in info.items():
            if isinstance(joined.get(name), np.ndarray) and isinstance(x, (*_NUMBER, np.ndarray)):
                dtype = np.asarray(x).dtype
                if dtype != joined[name].dtype and dtype.kind in "iuf":
                    joined[name] = joined[name].astype(np.promote_types(joined[name].dtype, dtype))
        return add_info(joined, info, i)

    envs._add_info = widen_then_add


def unbox_steps(envs: Any) -> None:
    """Gymnasium's own vector environments fail on a reward or flag of shape `[1]`."""
    if not hasattr(envs, "env_fns"):
        return

    def receive(recv: Callable[[], Any]) -> tuple[Any, bool]:
        result, success = recv()
        return _unboxed(result) if success and envs._state.value == "step" else result, success

    for env in getattr(envs, "envs", ()):
        env.step = lambda action, step=env.step: _unboxed(step(action))
    for pipe in getattr(envs, "parent_pipes", ()):
        pipe.recv = functools.partial(receive, pipe.recv)


def _unboxed(step: tuple[Any, ...]) -> tuple[Any, ...]:
    obs, reward, terminated, truncated, info = step
    if isinstance(reward, _NUMBER) and type(terminated) in _FLAG and type(truncated) in _FLAG:
        return step
    return obs, *(x[0] for x in reward_and_flags([reward], [terminated], [truncated], float)), info
