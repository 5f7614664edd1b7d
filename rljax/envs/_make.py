"""Environments by name."""

import dataclasses
from typing import Any

from rljax.envs._classic import CartPole, Pendulum
from rljax.envs._hybrid import Hybrid
from rljax.envs._lookup import check_options, nearest

_BUILT_IN = {"CartPole-v1": CartPole, "Pendulum-v1": Pendulum, "Hybrid-v0": Hybrid}


def make(name: str, /, **options: Any) -> Any:
    """Builds an environment by name.

    Example:
        >>> import rljax
        >>> rljax.envs.make("CartPole-v1", max_episode_steps=200).action_space
        Discrete(n=2)
    """
    if name not in _BUILT_IN:
        raise ValueError(f"Unknown environment {name!r}.{nearest(name, _BUILT_IN)}")
    task = _BUILT_IN[name]
    check_options(name, options, [field.name for field in dataclasses.fields(task)])
    return task(**options)
