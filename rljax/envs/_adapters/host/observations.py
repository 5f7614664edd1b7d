"""Takes a host simulator's observations to our form: images' channels last, and masks split."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax._core.checks import as_array, is_traced
from rljax._core.records import PyTree
from rljax._core.spaces import Box, Discrete
from rljax._core.trees import is_float
from rljax.envs._adapters.spaces import Layout, kind, observation_encoder
from rljax.envs._probing import Shape


def channels_last(shape: Shape, stacked: bool) -> Shape | None:
    """A `Layout`. `stacked` says that the first axis is known to run over frames or colours."""
    if len(shape) == 3 and (stacked or _looks_channels_first(*shape)):
        return 1, 2, 0
    if len(shape) == 4 and _looks_channels_first(*shape[1:]):
        return 2, 3, 0, 1
    if len(shape) == 4 and (stacked or (_looks_channels_first(*shape[:3]) and shape[3] <= 4)):
        return 1, 2, 0, 3
    return None


def _looks_channels_first(first: int, second: int, third: int) -> bool:
    """Whether the last two axes are an image's sides: long, and more alike than the first two."""
    short, long = sorted((second, third))
    return short >= 8 and long / short < short / max(first, 1)


def convert_features(space: Any, layout: Layout, like: PyTree, obs: Any, name: str) -> PyTree:
    """`obs`, from Gymnasium's `space` or converted already, with `like`'s shapes and dtypes."""
    got = f"one of {sorted(obs)}" if isinstance(obs, Mapping) else f"a {type(obs).__name__}"
    if kind(space) == "Dict":
        if not isinstance(obs, Mapping) or obs.keys() != like.keys():
            raise ValueError(f"{name} must be a dict of {sorted(like)}, got {got}")
        return {
            key: convert_features(space[key], layout, x, obs[key], f"{name}[{key!r}]")
            for key, x in like.items()
        }
    if kind(space) == "Tuple":
        if np.isscalar(obs) or isinstance(obs, Mapping) or len(obs) != len(like):
            raise ValueError(f"{name} must be a tuple of {len(like)}, got {got}")
        return tuple(
            convert_features(space[i], layout, x, obs[i], f"{name}[{i}]")
            for i, x in enumerate(like)
        )

    x, traced = as_array(name, obs), is_traced(obs)
    discrete = kind(space) in ("Discrete", "MultiDiscrete")
    # Traced floats cannot be looked at, and if they ran from 0 to 1 the image would turn black.
    is_cast = like.dtype == np.uint8 and x.dtype != np.uint8
    if is_cast and (is_float(x) if traced else np.any(x != np.uint8(x))):
        raise ValueError(f"{name} is an image, and must hold whole numbers from 0 to 255, as uint8")
    if x.shape == like.shape and not (discrete and x.shape == space.shape and x.dtype.kind != "f"):
        return x.astype(like.dtype)
    if x.shape != space.shape:
        shapes = " or ".join(map(str, dict.fromkeys([space.shape, like.shape])))
        raise ValueError(f"{name} must be one observation, of shape {shapes}, got {x.shape}")
    features = observation_encoder(space, jnp if traced else np, layout)(x)
    if discrete and not traced and features.sum() != x.size:
        raise ValueError(f"{name} must lie in {space}, got {x}")
    return features


def convert_mask(action_space: PyTree, like: PyTree, mask: Any) -> PyTree:
    """One action mask, in any form that a simulator may give or in ours, like `like`."""
    if is_traced(mask):
        flags = jnp.concatenate([jnp.ravel(x) != 0 for x in jax.tree.leaves(mask)])
        sizes = [x.size for x in jax.tree.leaves(like)]
        if flags.size != sum(sizes):
            raise ValueError(f"An action_mask of {flags.size} does not fit {action_space}")
        return jax.tree.unflatten(jax.tree.structure(like), jax.lax.split(flags, sizes))
    batch = np.empty(1, object)
    batch[0] = mask
    return jax.tree.map(lambda _, x: x[0], like, split_mask(action_space, batch))


def split_mask(space: PyTree, mask: Any) -> PyTree:
    """Gives a batch of host masks `[B, ...]` the structure of our action space.

    The branches of a tuple may come as a tuple, as the rows of an array, or end to end.
    """
    if mask is None:
        return jax.tree.map(lambda _: None, space)
    if isinstance(mask, np.ndarray) and mask.dtype == object:
        return _split_objects(space, mask)
    if isinstance(space, Box):
        raise ValueError(f"An action_mask cannot be obeyed by the real-valued actions {space}")
    if isinstance(space, dict) and isinstance(mask, dict):
        # Gymnasium adds a `_name` beside each name in `info`.
        for name in mask.keys() - space.keys() - {f"_{name}" for name in mask}:
            raise ValueError(f"action_mask has {name!r}, but the actions are {sorted(space)}")
        return {name: split_mask(part, mask.get(name)) for name, part in space.items()}
    if isinstance(space, tuple) and isinstance(mask, tuple) and len(mask) == len(space):
        return tuple(map(split_mask, space, mask))
    sizes = [part.n for part in jax.tree.leaves(space) if isinstance(part, Discrete)]
    if isinstance(space, dict) or not isinstance(mask, np.ndarray) or mask[0].size != sum(sizes):
        shapes = jax.tree.map(lambda x: np.shape(x)[1:], mask)
        raise ValueError(f"An action_mask of shape {shapes} does not fit the actions {space}")
    pieces = iter(np.split(mask.reshape(len(mask), -1) != 0, np.cumsum(sizes[:-1], dtype=int), 1))
    return jax.tree.map(lambda part: next(pieces) if isinstance(part, Discrete) else None, space)


def _split_objects(space: PyTree, masks: np.ndarray) -> PyTree:
    """Gymnasium leaves tuples and lists in `info` unbatched, with None for a silent copy."""

    def is_flags(x: Any) -> bool:
        return isinstance(x, list | tuple) and all(map(np.isscalar, x))

    filler = next((mask for mask in masks if mask is not None), None)
    rows = [filler if mask is None else mask for mask in masks]
    batch = jax.tree.map(lambda *xs: np.array(xs), *rows, is_leaf=is_flags)
    return split_mask(space, tuple(batch) if isinstance(batch, list) else batch)
