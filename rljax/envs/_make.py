"""Environments, and their cameras, by name."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any

from rljax._core.checks import nearest
from rljax.envs._adapters.host import envpool, gymnasium
from rljax.envs._adapters.pure import brax, craftax, gymnax, jaxmarl, jumanji, pgx
from rljax.envs._adapters.pure.base import foreign_code
from rljax.envs._tasks import drawing
from rljax.envs._tasks.classic import CartPole, Pendulum
from rljax.envs._tasks.hybrid import Hybrid
from rljax.envs._validation import check_numbers, check_options

_BUILT_IN = {"CartPole-v1": CartPole, "Pendulum-v1": Pendulum, "Hybrid-v0": Hybrid}
_LIBRARIES: dict[str, Callable[..., Any]] = {
    "brax": brax.make,
    "craftax": craftax.make,
    "envpool": envpool.make,
    "gymnasium": gymnasium.make,
    "gymnax": gymnax.make,
    "jaxmarl": jaxmarl.make,
    "jumanji": jumanji.make,
    "pgx": pgx.make,
    "playground": brax.make_playground,
}


def make(name: str, /, **options: Any) -> Any:
    """Builds a built-in task, or with a name of the form `"library:task"` another library's.

    The built-in tasks are `"CartPole-v1"`, `"Pendulum-v1"` and `"Hybrid-v0"`. `gymnax:`, `brax:`,
    `playground:`, `jumanji:` and `craftax:` also give a pure `Env`, and `jaxmarl:` and `pgx:` one
    of several agents. `gymnasium:` and `envpool:` give a host environment, which only `Trainer`
    takes. The options are the task's own. A name is only ever looked up among registered tasks, so
    it is safe to read one from a file.

    Example:
        >>> import jax, rljax
        >>> env = rljax.envs.make("CartPole-v1", max_episode_steps=200)
        >>> env_state, obs = env.reset(jax.random.key(0))
        >>> env.action_space, obs.shape
        (Discrete(n=2), (4,))
    """
    env = make_stored(name, options, format_1=False)
    if name not in _BUILT_IN:
        own = vars(env).get("_built_with") or {}
        env._built_with = own | {"name": name, "options": options}
    # Only here, so that a stored run with such an option still resumes.
    if name.startswith("gymnax:"):
        gymnax.refuse_unread_options(env, options)
    return env


def make_stored(name: str, options: Mapping[str, Any], *, format_1: bool) -> Any:
    """A stored run's task. One begun under `format_1` keeps the spaces that it was trained with."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string such as 'CartPole-v1', got {name!r}")
    # Gymnasium's tasks compute with Python's own numbers.
    if not name.startswith("gymnasium:"):
        check_numbers(options)
    if name in _BUILT_IN:
        task = _BUILT_IN[name]
        check_options(name, options, [field.name for field in dataclasses.fields(task)])
        return task(**options)

    library, colon, rest = name.partition(":")
    if not colon or library not in _LIBRARIES:
        hint = nearest(library, _LIBRARIES) if colon else nearest(name, _BUILT_IN)
        raise ValueError(
            f"Unknown environment {name!r}.{hint} Built in are {', '.join(_BUILT_IN)}; any other "
            f"name starts with one of {', '.join(f'{prefix}:' for prefix in _LIBRARIES)}"
        )
    # Only the host adapters have changed their spaces since.
    arguments = (rest, format_1) if library in ("envpool", "gymnasium") else (rest,)
    try:
        # Several libraries print as they build a task, and stdout may be carrying JSON.
        with foreign_code(), contextlib.redirect_stdout(sys.stderr):
            return _LIBRARIES[library](*arguments, **options)
    except TypeError as error:
        # Constructors pass `**kwargs` along, so only the call itself shows what they take.
        for option in options:
            if f"unexpected keyword argument {option!r}" in str(error):
                raise ValueError(f"{name} has no option {option!r}.") from error
        raise


def camera(name: str, options: Mapping[str, Any]) -> drawing.Camera | gymnasium.Camera:
    """The camera for `make(name, **options)`, or at once a `ValueError` if there is none."""
    library, _, task = name.partition(":")
    try:
        if name in _BUILT_IN:
            return drawing.Camera(make(name, **options))
        if library == "gymnasium":
            return gymnasium.Camera(task, options)
    except ImportError as error:
        raise ValueError(f"{name} cannot be drawn. {error}") from error
    raise ValueError(
        f"{name} cannot be drawn. Only {', '.join(_BUILT_IN)} and gymnasium: tasks can."
    )
