"""Wrappers: our own, which `env_params` do not undo, and how to look through anyone's."""

import collections
import functools
import inspect
from typing import Any, Self, TypeVar

import jax

from rljax._core.records import PyTree
from rljax.envs._protocol import Env, HasSpace, HostEnv, TimeStep

T = TypeVar("T")


class Wrapper:
    """A pure environment around another, `self.env`. Override what you change.

    `action_space`, `reset` and `step` are those of `env`. `with_params` gives a copy of the
    wrapper around `env.with_params(params)`, so the wrapper stays on under `env_params`. Keep
    whatever changes during an episode in `env_state`, which the trainer resets.

    Example:
        >>> import jax, rljax
        >>> class Doubled(rljax.envs.Wrapper):
        ...     def step(self, key, env_state, action):
        ...         env_state, step = self.env.step(key, env_state, action)
        ...         return env_state, step.replace(reward=2 * step.reward)
        >>> env = Doubled(rljax.envs.make("CartPole-v1")).with_params({"gravity": 3.7})
        >>> key = jax.random.key(0)
        >>> float(env.step(key, env.reset(key)[0], 1)[1].reward)
        2.0
    """

    def __init__(self, env: Env) -> None:
        if isinstance(env, HostEnv):
            raise TypeError(
                "Wrapper takes a pure JAX environment, but env runs on the host. Put Gymnasium's "
                "wrappers in the factory that you give from_gymnasium or from_envpool."
            )
        if not all(has(env, name) for name in ("action_space", "reset", "step")):
            raise TypeError(f"env must be an rljax.Env, such as rljax.envs.make gives, got {env!r}")
        self.env = env

    # Unlike a property, this lets a subclass assign its own.
    @functools.cached_property
    def action_space(self) -> PyTree:
        return self.env.action_space

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        """Returns `(env_state, obs)` at the start of an episode."""
        return self.env.reset(key)

    def step(self, key: jax.Array, env_state: PyTree, action: PyTree) -> tuple[PyTree, TimeStep]:
        """Returns the next `env_state` and what followed `action`."""
        return self.env.step(key, env_state, action)

    def with_params(self, params: PyTree) -> Self:
        """A shallow copy of this wrapper, around `env.with_params(params)`."""
        for name, x in vars(self).items():
            method = inspect.unwrap(x) if callable(x) else x
            if inspect.ismethod(method) and id(method.__self__) in (id(self), id(self.env)):
                raise ValueError(
                    f"{type(self).__name__} keeps a bound method in self.{name}, which would go on "
                    "using the old parameters. Look the method up where you call it."
                )
        same = [name for name, x in vars(self).items() if x is self.env]
        return copy_with(self, **dict.fromkeys(["env", *same], with_params(self.env, params)))


def non_pixels_of(env: Any) -> frozenset[str]:
    """Those of the adapter inside any wrappers, which are assumed not to rename entries."""
    while isinstance(env, Wrapper):
        env = env.env
    return env.non_pixels if isinstance(env, HasSpace) else frozenset()


def with_params(env: Any, params: PyTree) -> Env:
    """`env.with_params(params)`, unless that would lose a wrapper or a subclass."""
    if not has(env, "with_params"):
        name = type(env).__name__
        raise ValueError(f"env_params needs an environment with with_params, which {name} lacks")
    if not defines(env, "with_params"):
        raise _dropped(type(env))
    other = env.with_params(params)
    if not has(other, "step"):
        raise TypeError(
            f"{type(env).__name__}.with_params must return an environment, got {other!r}"
        )
    before, after = (collections.Counter(map(type, layers(x, "step"))) for x in (env, other))
    if after < before:
        raise _dropped(next(iter(before - after)))
    if isinstance(env, type(other)) and any(
        owner(env, method) is not owner(other, method) for method in ("reset", "step")
    ):
        raise _dropped(type(env))
    return other


def _dropped(cls: type) -> ValueError:
    return ValueError(
        f"with_params returns the task without {cls.__name__}, so env_params would undo what that "
        f"does. Make {cls.__name__} a subclass of rljax.envs.Wrapper, or give it a with_params "
        "that keeps it."
    )


def defines(env: Any, name: str) -> bool:
    """Whether `env` has the attribute itself, and not through `__getattr__`."""
    return inspect.getattr_static(env, name, None) is not None


def has(env: Any, name: str) -> bool:
    """As `hasattr`, which would take a property that fails for one that is missing."""
    return defines(env, name) or hasattr(env, name)


def owner(env: Any, method: str) -> type | None:
    """The class that gives `env` its method, if one does."""
    return next((cls for cls in type(env).__mro__ if method in vars(cls)), None)


def layers(env: Any, marker: str) -> list[Any]:
    """The wrappers and the environment, outermost first. Each has the attribute `marker`."""
    chain = [env]
    while defines(chain[-1], "__dict__"):
        held = [x for x in vars(chain[-1]).values() if not isinstance(x, type) and has(x, marker)]
        if not (inner := [x for x in held if id(x) not in map(id, chain)]):
            break
        chain.append(inner[0])
    return chain


def copy_with(env: T, /, **attributes: Any) -> T:
    """A shallow copy. `copy.copy` would recurse in a `__getattr__` that forwards."""
    other = object.__new__(type(env))
    # With `__slots__`, the state is a pair of dicts.
    state: Any = object.__getstate__(env)
    for part in (*(state if isinstance(state, tuple) else [state]), attributes):
        for name, x in (part or {}).items():
            object.__setattr__(other, name, x)
    return other
