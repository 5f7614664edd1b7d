"""What the recipe knows of a task: its spaces, shapes and behaviour, never its name."""

import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rljax._acting.agents import Agents
from rljax._acting.task import Task, trace_env
from rljax._core.records import PyTree
from rljax._core.spaces import Box
from rljax._core.trees import named_entries, size_in_bytes
from rljax._networks.contract import split_action_mask
from rljax.envs._probing import random_action
from rljax.envs._protocol import Env, HostEnv, can_stagger

# A picture has at least this many pixels a side; a board or a table has fewer cells.
PIXELS = 32
# Entries of an observation that, by their libraries' custom, only a critic may see.
PRIVILEGED = ("privileged_state", "world_state")
# The most random moves for which a task of several agents is watched.
MAX_MOVES = 1000
# For a simulator on the host that steps its copies natively, and one that does it in Python.
MAX_NATIVE_COPIES, MAX_PYTHON_COPIES = 4096, 64


class Traits(NamedTuple):
    """What the settings follow from.

    Attributes:
        features: The shapes of one agent's observation, without its action mask.
        num_reals: The real numbers in an action.
        is_game: Whether there are several agents, whose rewards sum to 0.
        time_limit: With several agents, the length of episodes that only a time limit ends.
        obs_bytes, state_bytes: The size of one copy's observation and of its state.
        max_copies: The most copies that are worth opening.
        can_stagger: Whether one copy can be reset alone.
    """

    features: PyTree
    num_reals: int
    is_game: bool
    time_limit: int | None
    obs_bytes: int
    state_bytes: int
    max_copies: int
    can_stagger: bool

    def numbers(self, unit_free: bool) -> list[jax.ShapeDtypeStruct]:
        """The entries that `normalize_obs` would standardise."""
        entries = jax.tree.leaves(self.features)
        kinds = [jnp.floating, jnp.integer] if unit_free else [jnp.floating]
        return [x for x in entries if any(jnp.issubdtype(x.dtype, kind) for kind in kinds)]

    @property
    def pictures(self) -> list[jax.ShapeDtypeStruct]:
        entries = jax.tree.leaves(self.features)
        return [x for x in entries if sum(n >= PIXELS for n in x.shape) >= 2]

    @property
    def privileged(self) -> list[str]:
        return [name for name in PRIVILEGED if name in named_entries(self.features)]


def traits_of(env: Env | HostEnv) -> Traits:
    boxes = [part for part in jax.tree.leaves(env.action_space) if isinstance(part, Box)]
    num_reals, agents = sum(box.low.size for box in boxes), Agents()
    if isinstance(env, HostEnv):
        state, obs = None, jax.eval_shape(lambda: env.example.obs)
        max_copies = MAX_NATIVE_COPIES if env.is_batched else MAX_PYTHON_COPIES
    else:
        state, obs = jax.eval_shape(lambda: Task(env, agents).reset(jax.random.key(0)))
        max_copies = sys.maxsize
        # Tracing a simulator's step takes seconds, and a lone vector has no axis of agents.
        entries = jax.tree.leaves(obs)
        if len({x.shape[:1] for x in entries}) == 1 and (len(entries) > 1 or entries[0].ndim > 1):
            agents = Agents(trace_env(env).shapes[1].reward.shape)
    rank = len(agents.shape)
    own = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[rank:], x.dtype), obs)
    is_game, limit = _watch(Task(env, agents)) if agents.count > 1 else (False, None)  # type: ignore[arg-type]
    limits = size_in_bytes(obs), size_in_bytes(state), max_copies, can_stagger(env)
    return Traits(split_action_mask(own)[0], num_reals, is_game, limit, *limits)


def _watch(task: Task) -> tuple[bool, int | None]:
    """`Traits.is_game` and `Traits.time_limit`, from some episodes of random moves."""

    def move(now: PyTree) -> PyTree:
        key, env_state, obs, _, count, _, net, size = now
        key, for_action, for_step = jax.random.split(key, 3)
        action = random_action(for_action, task.env.action_space, obs, task.agents.shape)
        env_state, step = task.step(for_step, env_state, action)
        is_over = step.terminated | step.truncated | (count == MAX_MOVES)
        net, size = net + abs(step.reward.sum()), size + abs(step.reward).sum()
        is_cut = step.truncated & ~step.terminated
        return key, env_state, step.obs, is_over, count + 1, is_cut, net, size

    def play(key: jax.Array) -> PyTree:
        start = key, *task.reset(key), False, 0, False, 0.0, 0.0
        return jax.lax.while_loop(lambda now: ~now[3], move, start)[4:]

    keys = jax.random.split(jax.random.key(0), 16)
    lengths, are_cut, net, size = jax.jit(lambda keys: jax.lax.map(play, keys))(keys)
    return bool(net.sum() < 1e-4 * size.sum()), int(lengths.max()) if are_cut.all() else None
