"""Runs anything with Gymnasium's vector interface as a host environment, in any reset mode."""

import numbers
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

import jax
import numpy as np

from rljax._core.checks import check_int
from rljax._core.records import PyTree
from rljax.envs._protocol import HostEnv, TimeStep
from rljax.envs._spaces import action_decoder, kind, observation_encoder, random_action, split_mask

# The trial run stops at the first episode end after this many steps, or at the second number.
_TRIAL_STEPS = (100, 2000)


class VectorSimulator:
    """The `Simulator` protocol over one vector environment."""

    # Entries of `info` that say nothing about the task.
    ignored: tuple[str, ...] = ("action_mask", "final_obs", "final_info")

    def __init__(self, envs: Any) -> None:
        self.envs = envs
        self.mode = _reset_mode(envs)
        self.action_space, self._decode = action_decoder(envs.single_action_space, np)
        self._encode = self._encoder(envs.single_observation_space)
        self._all = np.ones(envs.num_envs, bool)
        self._live = self._all
        self._mask: PyTree = None
        # The scalars to report, as zeros; `None` reports whatever comes.
        self._blank: dict[str, np.ndarray] | None = None
        self._warn = False

    def report(self, names: Sequence[str], *, warn: bool) -> None:
        """Fixes the names in `info`; with `warn`, any other that turns up is pointed out."""
        self._blank = {name: np.zeros(len(self._all), np.float32) for name in names}
        self._warn = warn

    def reset(self, seed: int) -> PyTree:
        raw, info = self._start(int(seed))
        self._live = self._all
        self._reset_names = set(info)
        self._mask_in_info = "action_mask" in info
        return self._observe(raw, info)

    def step(self, action: PyTree) -> tuple[TimeStep, PyTree, np.ndarray]:
        raw, reward, terminated, truncated, info = self._advance(self._decode(action))
        reward = np.array(reward, np.float32)
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        successor = obs = self._observe(raw, info)
        self.last_info, live, self._live = info, self._live, self._all
        scalars = self._blank or {}

        ended = terminated | truncated
        if np.count_nonzero(ended):
            scalars = self.scalars(info, ended)
            if self.mode == "NextStep":
                self._live = ~ended
            elif self.mode == "SameStep":
                successor = _where(ended, self._final_observations(info, ended), obs)
            else:
                fresh = self.envs.reset(options={"reset_mask": ended.copy()})
                obs = _where(ended, self._observe(*fresh), obs)
        timestep = TimeStep(
            obs=successor, reward=reward, terminated=terminated, truncated=truncated, info=scalars
        )
        return timestep, obs, live

    def close(self) -> None:
        self.envs.close()

    def scalars(self, info: dict[str, Any], rows: np.ndarray) -> dict[str, np.ndarray]:
        """The numbers that these rows' step reported, as `[B]` with 0 where absent."""
        if "final_info" in info:
            # The top level now mixes the next episode's reset with what vector wrappers added.
            added = {name: x for name, x in info.items() if name not in self._reset_names}
            info = added | info["final_info"]
        found = dict(_numbers({k: x for k, x in info.items() if k not in self.ignored}, rows))
        if "action_mask" in info and not self._mask_in_info:
            raise ValueError(
                "step gives info['action_mask'] but reset does not, so an episode's first action "
                "could be illegal. Give the mask in both."
            )
        if self._blank is None:
            return found
        if self._warn and (missed := sorted(found.keys() - self._blank.keys())):
            self._warn = False
            warnings.warn(
                f"info has {missed}, which a trial episode did not show. To log them, pass "
                f"info_names={[*self._blank, *missed]} when you build the environment.",
                stacklevel=1,
            )
        return {name: found.get(name, zeros) for name, zeros in self._blank.items()}

    def _start(self, seed: int) -> tuple[Any, dict[str, Any]]:
        return self.envs.reset(seed=seed)

    def _advance(self, action: Any) -> tuple[Any, ...]:
        return self.envs.step(action)

    def _encoder(self, space: Any) -> Callable[[Any], PyTree]:
        if kind(space) != "Dict" or "action_mask" not in space.spaces:
            return observation_encoder(space, np)
        features = {name: part for name, part in space.items() if name != "action_mask"}
        encode = observation_encoder(type(space)(features), np)
        return lambda raw: {
            **encode(raw),
            "action_mask": split_mask(self.action_space, raw["action_mask"]),
        }

    def _observe(self, raw: Any, info: dict[str, Any]) -> PyTree:
        obs = self._encode(raw)
        if not self._mask_in_info:
            return obs
        # A last step may come without a mask; nothing acts on it, so any mask will do.
        if "action_mask" in info:
            self._mask = split_mask(self.action_space, info["action_mask"])
        features = obs if isinstance(obs, dict) else {"observation": obs}
        return {"action_mask": self._mask, **features}

    def _final_observations(self, info: dict[str, Any], ended: np.ndarray) -> PyTree:
        from gymnasium.vector.utils import concatenate, create_empty_array

        if "final_obs" not in info:
            raise ValueError(
                "The vector environment resets in the same step but gives no info['final_obs'], "
                "so a time limit could not be bootstrapped."
            )
        space = self.envs.single_observation_space
        rows = np.where(ended, np.arange(len(ended)), ended.argmax())
        finals = [info["final_obs"][row] for row in rows]
        empty: Any = create_empty_array(space, len(rows))
        raw = concatenate(space, finals, empty)
        return self._observe(raw, info.get("final_info", {}))


class VectorEnv(HostEnv):
    """A host environment from a factory. It learns its shapes and `info` from a trial episode."""

    def __init__(
        self,
        factory: Callable[[int], Any],
        info_names: Sequence[str] | None,
        simulator: type[VectorSimulator] = VectorSimulator,
    ) -> None:
        if not callable(factory):
            raise TypeError(
                "factory must be a function from num_envs to a vector environment, so that "
                f"training and evaluation can each have their own, got {factory!r}"
            )
        if isinstance(info_names, str):
            raise TypeError(f"info_names must be a list of names, got {info_names!r}")
        self._factory, self._simulator, self._discover = factory, simulator, info_names is None
        with closing(self._launch(1)) as trial:
            self.action_space = trial.action_space
            obs = trial.reset(0)
            names = _trial_names(trial, obs) if info_names is None else info_names
        zero, no = np.zeros((), np.float32), np.zeros((), bool)
        self.example = TimeStep(
            obs=_first(obs),
            reward=zero,
            terminated=no,
            truncated=no,
            info=dict.fromkeys(sorted(names), zero),
        )

    def open(self, num_envs: int) -> VectorSimulator:
        check_int("num_envs", num_envs)
        simulator = self._launch(int(num_envs))
        simulator.report(list(self.example.info or ()), warn=self._discover)
        return simulator

    def _launch(self, num_envs: int) -> VectorSimulator:
        envs = self._factory(num_envs)
        try:
            if getattr(envs, "num_envs", None) != num_envs:
                raise ValueError(
                    f"factory({num_envs}) must return a vector environment with "
                    f"num_envs={num_envs}, got {envs!r}"
                )
            return self._simulator(envs)
        except ValueError:
            if hasattr(envs, "close"):
                envs.close()
            raise


def _reset_mode(envs: Any) -> str:
    # Gymnasium 1.3 shares `metadata` among all vector environments of a task, so it may be stale.
    mode = getattr(envs.unwrapped, "autoreset_mode", None)
    mode = mode or envs.metadata.get("autoreset_mode", "NextStep")
    name = getattr(mode, "value", mode)
    if name not in ("NextStep", "SameStep", "Disabled"):
        raise ValueError(f"autoreset_mode must be a gymnasium.vector.AutoresetMode, got {mode!r}")
    return name


def _trial_names(trial: VectorSimulator, obs: PyTree) -> set[str]:
    """The scalars that one copy reports at its episodes' ends, under random legal actions."""
    rng, names = np.random.default_rng(0), set[str]()
    for steps in range(1, _TRIAL_STEPS[1] + 1):
        action = random_action(rng, trial.action_space, _first(obs))
        timestep, obs, _ = trial.step(jax.tree.map(lambda x: x[None], action))
        names.update(timestep.info or ())
        if steps >= _TRIAL_STEPS[0] and (timestep.terminated | timestep.truncated).any():
            return names
    return names.union(trial.scalars(trial.last_info, np.ones(1, bool)))


def _numbers(info: dict[Any, Any], rows: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Flattens a vector `info`, in which `_name` marks the copies that have `name`."""
    for name, values in info.items():
        if isinstance(values, dict) and not str(name).startswith("_"):
            yield from ((f"{name}/{inner}", x) for inner, x in _numbers(values, rows))
        elif not str(name).startswith("_") and getattr(values, "shape", None) == rows.shape:
            present = rows & info.get(f"_{name}", True)
            # NumPy's own booleans arrive in an array of objects.
            picked = values[present]
            if len(picked) and all(isinstance(x, numbers.Real | np.bool_) for x in picked):
                column = np.zeros(len(rows), np.float32)
                column[present] = picked
                yield str(name), column


def _first(batch: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[0, ...], batch)


def _where(rows: np.ndarray, chosen: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(
        lambda x, y: np.where(rows.reshape(-1, *[1] * (x.ndim - 1)), x, y), chosen, other
    )
