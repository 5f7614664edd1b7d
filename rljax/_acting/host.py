"""Rollouts and episodes of a host environment, with the compiled policy."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from rljax._acting import stagger
from rljax._acting.agents import Agents
from rljax._acting.episodes import Position, Rollout, or_zero
from rljax._acting.joined import Shapes, join, separate, shapes_to_join
from rljax._acting.play import Match, add_step, no_scores
from rljax._acting.policy import Policy, Weights
from rljax._algorithms.algorithm import Metrics
from rljax._algorithms.trajectory import Trajectory
from rljax._core.distributions.base import Distribution, draw_noise, sample_from_noise
from rljax._core.progress import progress_bar
from rljax._core.records import PyTree
from rljax._core.trees import repeat
from rljax._learning.glitches import is_broken, lost_among
from rljax.envs._protocol import HostEnv, Simulator, TimeStep

# Evaluation opens no more copies than this; each may be a process of its own.
MAX_EVALUATION_ENVS = 16

# (randomness, step, distribution) -> sample
Pick = Callable[[PyTree, jax.Array, Distribution], PyTree]


class Simulation:
    """Drives a `HostEnv`. The simulator lives here, since no state can hold it."""

    def __init__(self, env: HostEnv, policy: Policy) -> None:
        self._env, self.policy = env, policy
        self._simulator: Simulator | None = None
        # Evaluation reports every name in `info` that has been met.
        self.info_names = set(env.example.info or ())
        # The key and observations of the one state that the simulator agrees with.
        self._fingerprint: list[bytes] | None = None
        self._draw = jax.jit(partial(_draw_noise, policy), static_argnums=4)
        self._values = jax.jit(lambda *arguments: policy.outputs(*arguments)[0].value)
        # An argument that is already on the device is far cheaper to pass than an int.
        self._times = cache(lambda length, where: jax.device_put(list(range(length)), where))
        self._programs: dict[Any, Callable[..., Any]] = {}

    def rollout(
        self,
        keys: tuple[jax.Array, jax.Array, jax.Array],
        weights: Weights,
        start: Position,
        length: int,
        keep_next_obs: bool,
    ) -> Rollout:
        """Takes `length` steps, of which those spent on a reset are masked.

        `keys` are the state's, the next state's and the rollout's own. Without `keep_next_obs`,
        the critic looks at each final observation at once, so that none need be stored.
        """
        state_key, next_key, key = keys
        start, restarted = self._resume(state_key, start)
        assert self._simulator is not None
        obs, carry, rows, infos = start.obs, start.carry, [], []
        ended: Any = None if carry is None else np.zeros_like(restarted)
        noise = self._draw(key, weights, obs, carry, length)
        act, step = self._actor(_with_noise, weights, noise), self._simulator.step
        end_value = None if keep_next_obs else np.zeros((length, len(restarted)), np.float32)
        lost, is_blind = np.zeros((length, len(restarted)), bool), not _is_finite(obs)
        until_cut, cut = start.until_cut, None if start.until_cut is None else np.zeros_like(lost)
        if until_cut is not None:
            shares = np.random.default_rng(_seed(key)).random(len(restarted))
        for i, t in enumerate(self._times(length, key.sharding if key.committed else None)):
            # An action that is not finite could keep the simulator from recovering.
            sample, action, carry = act(t, _zeroed(obs) if is_blind else obs, carry, ended)
            result, next_obs, live = step(action)
            if is_suspect := is_blind or not _is_finite((result.reward, result.obs)):
                result, next_obs, lost[i] = self._recover(obs, sample, result, next_obs, live)
            if cut is not None and until_cut.any():
                is_over = result.terminated | result.truncated
                after, due = stagger.advance(until_cut, is_over, shares, np)
                until_cut, cut[i] = np.where(live, after, until_cut), due & live
                if cut[i].any():
                    result = result.replace(truncated=result.truncated | cut[i])
                    next_obs = self._simulator.restart(cut[i], next_obs)
            is_blind = (is_suspect or next_obs is not result.obs) and not _is_finite(next_obs)
            fields = vars(result)
            if end_value is not None:
                fields = fields | {"obs": None}
                if i == length - 1 or (result.terminated | result.truncated).any():
                    value = self._values(weights, result.obs, carry)
                    end_value[i] = 0 if value is None else value
            rows.append((obs, sample, fields | {"info": None}, live))
            infos.append(result.info or {})
            obs = next_obs
            if carry is not None:
                ended = result.terminated | result.truncated | ~live | lost[i]
        self._fingerprint = _fingerprint(next_key, obs)
        if carry is not None:
            carry = jax.device_get(self.policy.model.reset_carry(carry, ended))
        seen, samples, results, live = jax.tree.map(lambda *x: np.array(x), *rows)
        steps = Agents().transition(seen, samples, TimeStep(**results))
        steps = steps.replace(info=stack_by_name(infos, np.nan) or None, _lost=lost)
        return Rollout(
            steps=steps.replace(mask=live, initial_carry=start.carry),
            end=Position(env_state=None, obs=obs, carry=carry, until_cut=until_cut),
            end_value=end_value,
            restarted=restarted,
            cut=cut,
        )

    def evaluate(self, key: jax.Array, match: Match) -> Metrics:
        """Plays rounds of one episode a copy: taking the first to end would favour short ones."""
        num_rounds = math.ceil(match.num_episodes / MAX_EVALUATION_ENVS)
        size, rounds = math.ceil(match.num_episodes / num_rounds), []
        simulator = self._env.open_for_evaluation(size)
        # Only a long wait is shown, as for a policy that never ends its episodes.
        bar = progress_bar(desc="rljax: playing", unit=" steps", delay=5, leave=False)
        with contextlib.closing(simulator), bar:
            for i, round_key in enumerate(jax.random.split(key, num_rounds)):
                scores = no_scores(np, size, self._env.example.replace(info=self.info_names))
                for obs, _, result, running in self._play(simulator, size, round_key, match):
                    scores = add_step(np, scores, running, obs, result)
                    self.info_names.update(result.info or ())
                    done = (i + 1) * size - (playing := np.count_nonzero(running))
                    bar.set_postfix_str(f"{done} of {match.num_episodes} episodes", refresh=False)
                    bar.update(playing)
                rounds.append(scores)
        scores = {name: x.ravel() for name, x in stack_by_name(rounds, np.nan).items()}
        scores |= {k: or_zero(x, np) for k, x in scores.items() if k.startswith("info_sum/")}
        return jax.device_put({name: x[: match.num_episodes] for name, x in scores.items()})

    def record(self, key: jax.Array, match: Match, max_steps: int) -> Trajectory:
        with contextlib.closing(self._env.open_for_evaluation(1)) as simulator:
            rows = list(self._play(simulator, 1, key, match))

        def stack(*steps: np.ndarray) -> np.ndarray:
            return np.concatenate([*steps, *[np.zeros_like(steps[0])] * (max_steps - len(steps))])

        infos = with_names([result.info or {} for _, _, result, _ in rows], 0)
        infos = jax.tree.map(partial(or_zero, xp=np), infos)
        rows = [
            (*row[:2], row[2].replace(info=x), row[3]) for row, x in zip(rows, infos, strict=True)
        ]
        obs, action, result, running = jax.tree.map(stack, *rows)
        return jax.device_put(Agents().transition(obs, action, result).replace(mask=running))

    def _recover(
        self, obs: PyTree, sample: PyTree, result: TimeStep, next_obs: PyTree, live: np.ndarray
    ) -> tuple[TimeStep, PyTree, np.ndarray]:
        """Restarts the copies that broke, if it can. Also returns which of the steps are lost."""
        assert self._simulator is not None
        step = Agents().transition(obs, sample, result)
        broken = is_broken(step, np) & live
        rows = broken & ~(result.terminated | result.truncated)
        if rows.any() and (fresh := self._simulator.restart(rows, next_obs)) is not None:
            result, next_obs = result.replace(truncated=result.truncated | rows), fresh
        return result, next_obs, lost_among(step, broken, np)

    def _resume(self, key: jax.Array, start: Position) -> tuple[Position, np.ndarray]:
        """Starts new episodes unless this state is the one that the last rollout left."""
        size = len(jax.tree.leaves(start.obs)[0])
        if self._simulator is None:
            self._simulator = self._env.open(size)
            weakref.finalize(self, self._simulator.close)
        restarts = self._fingerprint != _fingerprint(key, start.obs)
        # An interrupted rollout leaves the simulator ahead of every state.
        self._fingerprint = None
        if restarts:
            carry = jax.device_get(repeat(self.policy.model.first_carry(), size))
            start = start.replace(obs=self._simulator.reset(_seed(key)), carry=carry)
            if start.until_cut is not None:
                start = start.replace(until_cut=np.full(size, stagger.FIRST_STEP, np.int32))
        return jax.device_get(start), np.full(size, restarts)

    def _play(
        self, simulator: Simulator, size: int, key: jax.Array, match: Match
    ) -> Iterator[tuple[PyTree, PyTree, TimeStep, np.ndarray]]:
        """Yields observations, actions, results and which copies are in their first episode."""
        obs, carry = simulator.reset(_seed(key)), repeat(self.policy.model.first_carry(), size)
        running = np.ones(size, bool)
        act = self._actor(_mode if match.greedy else _fresh, match.weights, key)
        for t in range(match.max_steps):
            _, action, carry = act(t, obs, carry, None)
            result, next_obs, _ = simulator.step(action)
            yield obs, action, result, running
            obs, running = next_obs, running & ~(result.terminated | result.truncated)
            if not running.any():
                return

    def _actor(self, pick: Pick, weights: Weights, randomness: PyTree) -> Callable[..., Any]:
        """Returns `act(t, obs, carry, ended) -> (sample, action, carry)`.

        Each array that goes in or out costs more than a small layer does. So the small constants
        go in as one, and an action that is the sample itself comes out once.
        """
        leaves, structure = jax.tree.flatten((weights, randomness))
        shapes = shapes_to_join(leaves)
        if (name := (pick, structure, shapes)) not in self._programs:
            self._programs[name] = jax.jit(partial(_act, self.policy, *name))
        program = partial(self._programs[name], join(leaves, shapes))

        def act(*args: Any) -> tuple[PyTree, PyTree, PyTree]:
            sample, action, carry = program(*args)
            if isinstance(sample, jax.Array):
                sample = np.asarray(sample)
            return sample, sample if action is None else action, carry

        return act


def with_names(rows: Sequence[dict[str, Any]], absent: float) -> list[dict[str, Any]]:
    """Gives every row the names that any has, with the value `absent` where it lacks one."""
    examples = {name: x for row in rows for name, x in row.items()}
    late = {name: x for name, x in examples.items() if not all(name in row for row in rows)}
    blank = {name: np.full_like(x, absent) for name, x in late.items()}
    return [blank | row for row in rows]


def stack_by_name(rows: Sequence[dict[str, Any]], absent: float = 0) -> dict[str, Any]:
    """Each name's values along a new first axis, with `absent` where a row lacks it."""
    return jax.tree.map(lambda *x: np.array(x), *with_names(rows, absent))


def _is_finite(tree: PyTree) -> bool:
    """Quick enough for every step. A number that overflows when it is squared fails too."""
    return all(math.isfinite(np.vdot(x, x)) for x in jax.tree.leaves(tree) if x.dtype.kind == "f")


def _zeroed(tree: PyTree) -> PyTree:
    return jax.tree.map(partial(np.nan_to_num, posinf=0, neginf=0), tree)


def _act(
    policy: Policy,
    pick: Pick,
    structure: Any,
    shapes: Shapes,
    joined: list[jax.Array],
    t: jax.Array,
    obs: PyTree,
    carry: PyTree,
    ended: jax.Array | None,
) -> tuple[PyTree, PyTree, PyTree]:
    weights, randomness = structure.unflatten(separate(joined, shapes))
    if ended is not None:
        carry = policy.model.reset_carry(carry, ended)
    sample, action, carry = policy.act(weights, obs, carry, partial(pick, randomness, t))
    return sample, None if action is sample else action, carry


def _draw_noise(
    policy: Policy, key: jax.Array, weights: Weights, obs: PyTree, carry: PyTree, length: int
) -> PyTree:
    """The randomness of `length` steps. Of the other arguments, only shapes count."""
    first, _ = policy.outputs(weights, obs, carry)
    return jax.vmap(partial(draw_noise, first.distribution))(jax.random.split(key, length))


def _with_noise(noise: PyTree, t: jax.Array, distribution: Distribution) -> PyTree:
    return sample_from_noise(distribution, jax.tree.map(lambda x: x[t], noise))


def _fresh(key: jax.Array, t: jax.Array, distribution: Distribution) -> PyTree:
    return distribution.sample(jax.random.fold_in(key, t))


def _mode(key: jax.Array, t: jax.Array, distribution: Distribution) -> PyTree:
    return distribution.mode()


_key_data = jax.jit(jax.random.key_data)


def _fingerprint(key: jax.Array, obs: PyTree) -> list[bytes]:
    # The key alone would not do: runs from one seed with different settings share their keys.
    return [np.asarray(x).tobytes() for x in jax.tree.leaves((_key_data(key), obs))]


def _seed(key: jax.Array) -> int:
    return int(jax.random.bits(key, dtype=np.uint32)) >> 2
