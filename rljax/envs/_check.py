"""Tells the author of an environment what is wrong with it."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from rljax._core.records import PyTree
from rljax._core.spaces import Box, check_space
from rljax._core.trees import is_key, named_entries, same_structure
from rljax.envs._probing import (
    Shape,
    agent_axis,
    check_rows,
    check_step,
    random_action,
    zero_action,
)
from rljax.envs._protocol import HostEnv, TimeStep
from rljax.envs._wrapper import has

_NUM_STEPS = 200
_NUM_COPIES = 2
_FIRST_OF_RESET = ". Does reset return (env_state, obs), in that order?"


def check(env: Any) -> None:
    """Raises a `ValueError` that says what is wrong with an environment, if anything. Host-only.

    It plays 200 random legal actions, twice, and looks at shapes, dtypes, flags, masks, finite
    values and reproducibility; a pure environment must also work under `jit` and `vmap`. If its
    reward has shape `[A]`, every leaf of the observation must start with that axis of agents.

    Example:
        >>> import rljax
        >>> rljax.envs.check(rljax.envs.make("Pendulum-v1"))
    """
    host = isinstance(env, HostEnv)
    for name in ("action_space", *(("example",) if host else ("reset", "step"))):
        _expect(has(env, name), f"The environment has no `{name}`.")
    try:
        check_space("action_space", env.action_space)
    except TypeError as error:
        raise ValueError(str(error)) from None

    play = _play_host if host else _play_pure
    _expect(
        _equal(play(env), play(env)),
        "Two runs from one seed differ: all randomness must come from the seed."
        if host
        else "Two runs from one key differ: all randomness must come from the key, not from NumPy "
        "or Python, and all that changes must be in env_state, not in attributes.",
    )


def _play_pure(env: Any) -> list[TimeStep]:
    reset = _compile(env.reset, "reset", "(env_state, obs)")
    step = _compile(env.step, "step", "(env_state, rljax.TimeStep(...))", _FIRST_OF_RESET)
    rng, keys = np.random.default_rng(0), iter(jax.random.split(jax.random.key(0), 2 * _NUM_STEPS))
    first = reset(jax.random.key(0))
    _check_features(first[1], "reset's obs")

    def first_step(axis: Shape) -> TimeStep:
        action = zero_action(env.action_space, axis)
        timestep = jax.eval_shape(step, jax.random.key(0), first[0], action)[1]
        _check_form(timestep)
        return timestep

    history, ended, agents = [], True, agent_axis(first_step, first[1])
    for _ in range(_NUM_STEPS):
        if ended:
            start = env_state, obs = reset(next(keys))
            _check_agents(env.action_space, obs, "reset's obs", agents, acts=True)
        action = random_action(rng, env.action_space, obs, agents)
        arguments = next(keys), env_state, action
        env_state, timestep = step(*arguments)
        ended = _check_timestep(timestep, agents)
        obs = timestep.obs
        _check_types("env_state", env_state, start[0], "reset")
        _check_types("obs", obs, start[1], "reset")
        _check_agents(env.action_space, obs, "step's obs", agents, acts=not ended)
        history.append(timestep)
    with _blame("reset or step fails under jax.vmap"):
        batch = jax.tree.map(lambda x: x[None], arguments)
        jax.eval_shape(jax.vmap(env.reset), batch[0])
        jax.eval_shape(jax.vmap(env.step), *batch)
    return history


def _check_agents(space: PyTree, obs: PyTree, name: str, agents: Shape, *, acts: bool) -> None:
    if not agents:
        return _check_obs(space, obs, name, acts=acts)
    check_rows(obs, agents)
    active = named_entries(obs).get("active")
    active = np.ones(agents, bool) if active is None else np.asarray(active)
    _expect(np.isin(active, (0, 1)).all(), f"{name}['active'] must be true or false, got {active}.")
    for i, view in enumerate(_rows(obs, *agents)):
        _check_obs(space, view, f"agent {i}'s row of {name}", acts=acts and bool(active[i]))


def _play_host(env: HostEnv) -> list[TimeStep]:
    rng, history, copies = np.random.default_rng(0), [], []
    with _blame("open fails"):
        simulator = env.open(_NUM_COPIES)
    with contextlib.closing(simulator):
        with _blame("reset fails"):
            obs = simulator.reset(0)
        ended = [False] * _NUM_COPIES
        for _ in range(_NUM_STEPS):
            for row, over in zip(_copies("obs", obs), ended, strict=True):
                _check_types("obs", row, env.example.obs, "the example")
                _check_obs(env.action_space, row, "obs", acts=not over)
            action = random_action(rng, env.action_space, obs, (_NUM_COPIES,))
            with _blame("step fails"):
                timestep, obs, _ = simulator.step(action)
            rows = _copies("step", timestep)
            ended = [_check_timestep(row) for row in rows]
            for row in rows:
                # `info` may gain names.
                like = env.example.replace(info=None)
                _check_types("the TimeStep", row.replace(info=None), like, "the example")
                _check_obs(env.action_space, row.obs, "step's obs", acts=False)
            history.append(timestep)
            copies.append(jax.tree.map(np.copy, timestep))
    _expect(_equal(history, copies), "A later step overwrote the arrays of an earlier one.")
    return history


def _compile(
    function: Callable[..., Any], name: str, form: str, hint: str = ""
) -> Callable[..., Any]:
    # A new lambda is traced anew, which shows what depends on hidden Python state.
    jitted = jax.jit(lambda *arguments: function(*arguments))

    def call(*arguments: Any) -> Any:
        with _blame(f"{name} fails under jax.jit", hint):
            result = jitted(*arguments)
        pair = isinstance(result, tuple | list) and len(result) == 2
        _expect(pair, f"{name} must return {form}, got {jax.tree.structure(result)}.")
        return result

    return call


def _check_form(timestep: Any) -> None:
    _expect(
        isinstance(timestep, TimeStep),
        f"step must return (env_state, rljax.TimeStep(...)), got a {type(timestep).__name__} last.",
    )
    _expect(
        hasattr(timestep.reward, "shape"),
        f"reward must be a scalar, or [A] for A agents, got {type(timestep.reward).__name__}.",
    )


def _check_timestep(timestep: Any, agents: Shape = ()) -> bool:
    """Returns whether the episode ended."""
    _check_form(timestep)
    info = {} if timestep.info is None else timestep.info
    named = isinstance(info, dict) and all(isinstance(name, str) for name in info)
    _expect(named, "info must be None or a flat dict from names to scalars.")
    flags = {"terminated": timestep.terminated, "truncated": timestep.truncated}
    check_step(timestep, agents)
    for name, x in flags.items():
        _expect(float(x) in (0, 1), f"{name} must be true or false, got {x}.")
    _expect(np.isfinite(timestep.reward).all(), f"reward is {timestep.reward}.")
    ended = any(flags.values())
    for name, x in info.items() if ended else ():
        _expect(np.isfinite(x), f"info[{name!r}] is {x} at an episode's last step.")
    return ended


def _check_features(obs: PyTree, name: str) -> None:
    _expect(jax.tree.leaves(obs), f"{name} holds no array; is the order (env_state, obs)?")
    for path, x in jax.tree.leaves_with_path(obs):
        where = f"{name}{jax.tree_util.keystr(path)}"
        _expect(not is_key(x), f"{where} is a key.")
        _expect(np.isfinite(x).all(), f"{where} is not finite.")


def _check_obs(space: PyTree, obs: PyTree, name: str, *, acts: bool) -> None:
    _check_features(obs, name)
    obs = named_entries(obs)
    if obs.get("action_mask") is None:
        for entry in map(str, obs.keys() - {"action_mask"}):
            _expect(
                not re.fullmatch(r"actions?[\W_]?masks?", entry, re.IGNORECASE),
                f"{name}[{entry!r}] would mask nothing; name it 'action_mask'.",
            )
        return
    structure: Any = jax.tree.structure(space)
    with _blame("action_mask must have the action space's structure, with None for no mask"):
        masks = structure.flatten_up_to(obs["action_mask"])
    for (path, part), mask in zip(jax.tree.leaves_with_path(space), masks, strict=True):
        if mask is None:
            continue
        where = f"action_mask{jax.tree_util.keystr(path)}"
        _expect(not isinstance(part, Box), f"{where} must be None, since a Box has no mask.")
        shape = getattr(mask, "shape", type(mask).__name__)
        _expect(shape == (part.n,), f"{where} must have shape ({part.n},), got {shape}.")
        _expect(np.isin(mask, (0, 1)).all(), f"{where} must be true or false, got {mask}.")
        _expect(not acts or mask.any(), f"{where} allows no action, though the episode goes on.")


def _check_types(name: str, tree: PyTree, like: PyTree, source: str) -> None:
    ours, theirs = map(jax.tree.structure, (tree, like))
    _expect(same_structure(tree, like), f"{name} is {theirs} in {source} but later {ours}.")
    for (path, x), y in zip(jax.tree.leaves_with_path(tree), jax.tree.leaves(like), strict=True):
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} is {y.dtype}{list(y.shape)} in {source} but "
                f"later {x.dtype}{list(x.shape)}; shapes and dtypes must not change."
            )


def _copies(name: str, batch: PyTree) -> list[PyTree]:
    for path, x in jax.tree.leaves_with_path(batch):
        batched = isinstance(x, np.ndarray) and x.shape[:1] == (_NUM_COPIES,)
        _expect(
            batched, f"{name}{jax.tree_util.keystr(path)} must be a NumPy array [num_envs, ...]."
        )
    return _rows(batch, _NUM_COPIES)


def _rows(batch: PyTree, count: int) -> list[PyTree]:
    return [jax.tree.map(lambda x, i=i: np.asarray(x)[i, ...], batch) for i in range(count)]


def _equal(first: list[TimeStep], second: list[TimeStep]) -> bool:
    # `info` may hold wall-clock times.
    a, b = (jax.tree.leaves([step.replace(info=None) for step in run]) for run in (first, second))
    return len(a) == len(b) and all(map(np.array_equal, a, b))


def _expect(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)


@contextlib.contextmanager
def _blame(what: str, if_not_found: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        hint = if_not_found * isinstance(error, LookupError | AttributeError)
        raise ValueError(f"{what}. {type(error).__name__}: {error}{hint}") from error
