"""Takes one observation in either form, a host simulator's own or ours, to ours."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax._core.checks import as_array, is_traced
from rljax._core.records import PyTree
from rljax.envs._images import Layout
from rljax.envs._spaces import kind, observation_encoder, split_mask


def convert_features(space: Any, layout: Layout, like: PyTree, obs: Any, name: str) -> PyTree:
    """`obs`, from Gymnasium's `space` or converted already, with `like`'s shapes and dtypes."""
    if kind(space) == "Dict":
        if not isinstance(obs, Mapping) or obs.keys() != like.keys():
            raise ValueError(f"{name} must be a dict of {sorted(like)}, got {_describe(obs)}")
        return {
            key: convert_features(space[key], layout, x, obs[key], f"{name}[{key!r}]")
            for key, x in like.items()
        }
    if kind(space) == "Tuple":
        if np.isscalar(obs) or isinstance(obs, Mapping) or len(obs) != len(like):
            raise ValueError(f"{name} must be a tuple of {len(like)}, got {_describe(obs)}")
        return tuple(
            convert_features(space[i], layout, x, obs[i], f"{name}[{i}]")
            for i, x in enumerate(like)
        )

    x, traced = as_array(name, obs), is_traced(obs)
    discrete = kind(space) in ("Discrete", "MultiDiscrete")
    if like.dtype == np.uint8 and x.dtype != np.uint8 and not traced and np.any(x != np.uint8(x)):
        raise ValueError(f"{name} is an image, and must hold whole numbers from 0 to 255")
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


def _describe(obs: Any) -> str:
    return f"one of {sorted(obs)}" if isinstance(obs, Mapping) else f"a {type(obs).__name__}"
