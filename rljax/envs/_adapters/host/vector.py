"""Runs anything with Gymnasium's vector interface as a host environment, in any reset mode."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

import jax
import numpy as np

from rljax._core.checks import check_int
from rljax._core.options import describe
from rljax._core.records import PyTree
from rljax.envs._adapters.host import scalars
from rljax.envs._adapters.host.observations import (
    channels_last,
    convert_features,
    convert_mask,
    split_mask,
)
from rljax.envs._adapters.host.scalars import Columns, Info, columns, reward_and_flags
from rljax.envs._adapters.spaces import action_decoder, kind, non_pixels, observation_encoder
from rljax.envs._probing import Shape, random_action
from rljax.envs._protocol import HasSpace, HostEnv, TimeStep
from rljax.envs._wrapper import layers

# The trial run stops at the first episode end after the first number of steps, or at the second.
_MIN_TRIAL_STEPS, _MAX_TRIAL_STEPS = 100, 2000


class VectorSimulator:
    """The `Simulator` protocol over one vector environment. `reset` finds its `action_space`.

    With `format_1`, it has the image layout and the actions that a run begun under that storage
    format was trained with.
    """

    # Entries of `info` that say nothing about the task.
    ignored: tuple[str, ...] = ("action_mask", "final_obs", "final_info")
    # Whether to play a game as one episode, where training cuts it into several.
    whole_games = False
    is_batched = False

    def __init__(self, envs: Any, format_1: bool = False) -> None:
        self.envs, self._format_1, self.mode = envs, format_1, _reset_mode(envs)
        _refuse_normalizers(envs)
        scalars.keep_fractions(envs.unwrapped)
        scalars.unbox_steps(envs.unwrapped)
        space = envs.single_observation_space
        self._mask_in_obs = kind(space) == "Dict" and "action_mask" in space.spaces
        if self._mask_in_obs:
            space = type(space)({name: x for name, x in space.items() if name != "action_mask"})
        self.feature_space = space
        # Cached, so that it can still be asked once the copies are closed.
        self.known_layout = functools.cache(self.layout)
        self._encode = observation_encoder(space, np, self.known_layout)
        self._all = np.ones(envs.num_envs, bool)
        self._absent = np.full(envs.num_envs, np.nan, np.float32)
        # The scalars to report, as NaNs; `None` reports whatever comes.
        self._blank: Columns | None = None
        self._grows = False

    def report(self, names: Sequence[str], *, grow: bool) -> None:
        """Sets the names in `info`; with `grow`, any other that turns up joins them."""
        self._blank = dict.fromkeys(names, self._absent)
        self._grows = grow

    def options(self) -> dict[str, Any]:
        """What tells this task from another. Ask before it has run."""
        task = getattr(self.envs.unwrapped, "envs", [self.envs])[0]
        spec: Any = getattr(task.unwrapped, "spec", None)
        named = {"name": spec.id, "options": spec.kwargs} if hasattr(spec, "kwargs") else {}
        return named | describe("task", task, is_pure=False)

    def layout(self, shape: Shape) -> Shape | None:
        """The `Layout` of this simulator's observations."""
        if self._format_1 or len(shape) < 3:
            return None
        stacked = _of_copies(self.envs, "stack_size")[:1] == shape[:1]
        return channels_last(shape, stacked)

    def reset(self, seed: int) -> PyTree:
        raw, info = self._start(int(seed))
        info = self._joined(info)
        self._live = self._all
        self._reset_names = set(info)
        self._mask_in_info = "action_mask" in info and not self._mask_in_obs
        mask = jax.tree.map(lambda x: x[0], self._raw_mask(raw, info))
        self.action_space, self._decode = action_decoder(self.envs.single_action_space, np, mask)
        self._mask = split_mask(self.action_space, None)
        return self._observe(raw, info)

    def step(self, action: PyTree) -> tuple[TimeStep, PyTree, np.ndarray]:
        raw, reward, terminated, truncated, info = self._advance(self._decode(action))
        reward, terminated, truncated = reward_and_flags(reward, terminated, truncated, np.float32)
        successor = obs = self._observe(raw, info)
        live, self._live = self._live, self._all
        ended = terminated | truncated
        reported = self._scalars(info, live, ended) if info else self._blank or {}

        if np.count_nonzero(ended):
            if self.mode == "NextStep":
                self._live = ~ended
            elif self.mode == "SameStep":
                successor = _where(ended, self._final_observations(info, ended), obs)
            else:
                obs = self.restart(ended, obs)
        timestep = TimeStep(
            obs=successor, reward=reward, terminated=terminated, truncated=truncated, info=reported
        )
        return timestep, obs, live

    def restart(self, rows: np.ndarray, obs: PyTree) -> PyTree | None:
        if not self.can_restart():
            return None
        raw, info = self._start_rows(rows)
        return _where(rows, self._observe(raw, self._joined(info)), obs)

    def can_restart(self) -> bool:
        # Any other class, or a wrapper, may take the request for a reset of all copies.
        is_gymnasiums = self.envs is self.envs.unwrapped and hasattr(self.envs, "env_fns")
        return self.mode == "Disabled" or is_gymnasiums

    def close(self) -> None:
        self.envs.close()

    def _scalars(self, info: Info, live: np.ndarray, ended: np.ndarray) -> Columns:
        """The numbers that this step reported, as `[B]` with NaN where absent."""
        if self._blank == {} and not self._grows and not np.count_nonzero(ended):
            return {}
        if "action_mask" in info and not (self._mask_in_info or self._mask_in_obs):
            raise ValueError(
                "step gives info['action_mask'] but reset does not, so an episode's first action "
                "could be illegal. Give the mask in both."
            )
        if "final_info" in info:
            # Where an episode ended, the top level mixes the reset with what vector wrappers added.
            added = {name: x for name, x in info.items() if name not in self._reset_names}
            found = columns(info, ~ended, self.ignored)
            for name, x in columns(added | info["final_info"], ended, self.ignored).items():
                found[name] = np.where(ended, x, found.get(name, x))
        else:
            found = columns(info, live, self.ignored)
        if self._blank is None or found.keys() == self._blank.keys():
            return found
        if self._grows:
            self._blank = dict.fromkeys(found, self._absent) | self._blank
        return {name: found.get(name, self._absent) for name in self._blank}

    def _start(self, seed: int) -> tuple[Any, Info]:
        return self.envs.reset(seed=seed)

    def _start_rows(self, rows: np.ndarray) -> tuple[Any, Info]:
        return self.envs.reset(options={"reset_mask": rows.copy()})

    def _advance(self, action: Any) -> tuple[Any, ...]:
        *result, info = self.envs.step(action)
        return *result, self._joined(info)

    def _joined(self, info: Info | list[Info]) -> Info:
        """Undoes `DictInfoToList`."""
        if not isinstance(info, list):
            return info
        joined: Info = {}
        for i, own in enumerate(info):
            joined = self.envs.unwrapped._add_info(joined, own, i)
        return joined

    def _raw_mask(self, raw: Any, info: Info) -> Any:
        # In format 1 an integer Box was a rounded Gaussian, with no mask.
        if self._format_1 and kind(self.envs.single_action_space) == "Box":
            return None
        return (raw if self._mask_in_obs else info).get("action_mask")

    def _observe(self, raw: Any, info: Info) -> PyTree:
        obs = self._encode(raw)
        if not (self._mask_in_obs or self._mask_in_info):
            return obs
        # A last step may come without a mask; nothing acts on it, so any mask will do.
        if (mask := self._raw_mask(raw, info)) is not None:
            self._mask = split_mask(self.action_space, mask)
        features = obs if isinstance(obs, dict) else {"observation": obs}
        return {"action_mask": self._mask, **features}

    def _final_observations(self, info: Info, ended: np.ndarray) -> PyTree:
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


class VectorEnv(HostEnv, HasSpace):
    """A host environment from a factory. It learns its shapes and `info` from a trial episode."""

    def __init__(
        self,
        factory: Callable[[int], Any],
        info_names: Sequence[str] | None,
        simulator: Callable[[Any], VectorSimulator] = VectorSimulator,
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
            self._built_with = trial.options()
            self.can_restart, self.is_batched = trial.can_restart(), trial.is_batched
            obs = trial.reset(0)
            names, self._samples = _try_out(trial, obs) if info_names is None else (info_names, obs)
        self.action_space = trial.action_space
        self._feature_space, self._layout = trial.feature_space, trial.known_layout
        is_wrapped = isinstance(obs, dict) and kind(trial.feature_space) != "Dict"
        self.non_pixels = non_pixels(trial.feature_space, "['observation']" if is_wrapped else "")
        zero, no = np.zeros((), np.float32), np.zeros((), bool)
        self.example = TimeStep(
            obs=jax.tree.map(lambda x: x[0, ...], obs),
            reward=zero,
            terminated=no,
            truncated=no,
            info=dict.fromkeys(sorted(names), zero),
        )

    @property
    def samples(self) -> PyTree:
        return self._samples

    def open(self, num_envs: int) -> VectorSimulator:
        check_int("num_envs", num_envs)
        simulator = self._launch(int(num_envs))
        simulator.report(list(self.example.info or ()), grow=self._discover)
        return simulator

    def open_for_evaluation(self, num_envs: int) -> VectorSimulator:
        simulator = self.open(num_envs)
        simulator.whole_games = True
        return simulator

    def convert(self, obs: PyTree) -> PyTree:
        like, space = self.example.obs, self._feature_space
        if not (isinstance(like, dict) and "action_mask" in like):
            return convert_features(space, self._layout, like, obs, "obs")
        if not isinstance(obs, Mapping) or obs.keys() != like.keys():
            raise ValueError(
                f"obs must be a dict of {sorted(like)}, since this environment masks its actions. "
                "If the simulator gives the mask in info, add info['action_mask'] to it."
            )
        parts = space.spaces if kind(space) == "Dict" else {"observation": space}
        features = {
            name: convert_features(part, self._layout, like[name], obs[name], f"obs[{name!r}]")
            for name, part in parts.items()
        }
        mask = convert_mask(self.action_space, like["action_mask"], obs["action_mask"])
        return {"action_mask": mask, **features}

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


def _of_copies(envs: Any, name: str) -> tuple[Any, ...]:
    """Each copy's attribute, in any of its wrappers, or nothing if they lack it."""
    # Only Gymnasium's own vector environments can be asked about their copies.
    bare = envs.unwrapped
    if hasattr(bare, "env_fns") and all(bare.call("has_wrapper_attr", name)):
        return tuple(bare.get_attr(name))
    return ()


def _refuse_normalizers(envs: Any) -> None:
    # With this switch off, it is a fixed function.
    switch = "update_running_mean"
    in_copies = _of_copies(envs, "obs_rms") and any(_of_copies(envs, switch))
    if in_copies or any(
        hasattr(x, "obs_rms") and getattr(x, switch, 0) for x in layers(envs, "step")
    ):
        raise ValueError(
            "The environment has a NormalizeObservation, whose statistics would reach neither a "
            "checkpoint nor evaluation. Leave it out, and give the trainer normalize_obs=True."
        )


def _reset_mode(envs: Any) -> str:
    # Gymnasium 1.3 shares `metadata` among all vector environments of a task, so it may be stale.
    mode = getattr(envs.unwrapped, "autoreset_mode", None)
    mode = mode or envs.metadata.get("autoreset_mode", "NextStep")
    name = getattr(mode, "value", mode)
    if name not in ("NextStep", "SameStep", "Disabled"):
        raise ValueError(f"autoreset_mode must be a gymnasium.vector.AutoresetMode, got {mode!r}")
    return name


def _try_out(trial: VectorSimulator, obs: PyTree) -> tuple[set[str], PyTree]:
    """The scalars that one copy reports under random legal actions, and its first observations."""
    rng, names, seen = np.random.default_rng(0), set[str](), [obs]
    for count in range(1, _MAX_TRIAL_STEPS + 1):
        timestep, obs, _ = trial.step(random_action(rng, trial.action_space, obs, (1,)))
        names.update(timestep.info or ())
        seen += [obs] * (count < _MIN_TRIAL_STEPS and count % 4 == 0)
        if count >= _MIN_TRIAL_STEPS and (timestep.terminated | timestep.truncated).any():
            break
    return names, jax.tree.map(lambda *rows: np.concatenate(rows), *seen)


def _where(rows: np.ndarray, chosen: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(
        lambda x, y: np.where(rows.reshape(-1, *[1] * (x.ndim - 1)), x, y), chosen, other
    )
