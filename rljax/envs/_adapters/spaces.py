"""Translates Gymnasium's spaces, and gymnax's of the same names, to and from ours.

Each function does its looking once and returns a closure, since host steps are the hot loop.
`xp` is `numpy` for a host environment and `jax.numpy` for a pure one.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from rljax._core.checks import is_traced
from rljax._core.records import PyTree
from rljax._core.spaces import Box, Discrete
from rljax._core.trees import named_entries
from rljax.envs._probing import Shape

Convert = Callable[[Any], Any]
# From an observation's shape to the order of its axes, of which all after the second become the
# channels. `None` leaves it as it is.
Layout = Callable[[Shape], Shape | None]
_KINDS = ("Discrete", "MultiDiscrete", "MultiBinary", "Box", "Dict", "Tuple")


def kind(space: Any) -> str:
    """The name of the space's class, or of the supported class that it derives from."""
    for cls in type(space).__mro__:
        if cls.__name__ in _KINDS:
            return cls.__name__
    raise ValueError(f"The space {space!r} is not supported; these are: {', '.join(_KINDS)}")


def feature_dtype(dtype: Any, ndim: int) -> type:
    """Images stay uint8, a quarter of the memory; everything else is float32."""
    return np.uint8 if dtype == np.uint8 and ndim >= 2 else np.float32


def non_pixels(space: Any, path: str = "") -> frozenset[str]:
    """The `keystr` paths of the uint8 images that are declared to stay below 255."""
    if kind(space) in ("Dict", "Tuple"):
        parts = space.spaces.items() if kind(space) == "Dict" else enumerate(space.spaces)
        return frozenset().union(*(non_pixels(part, f"{path}[{name!r}]") for name, part in parts))
    is_image = kind(space) == "Box" and feature_dtype(space.dtype, len(space.shape)) == np.uint8
    is_small = is_image and not is_traced(space.high) and np.max(np.asarray(space.high)) < 255
    return frozenset([path] if is_small else [])


def observation_encoder(space: Any, xp: Any, layout: Layout = lambda _: None) -> Convert:
    """A function from raw observations, batched or not, to new arrays of features."""
    match kind(space):
        case "Dict":
            named = {name: observation_encoder(x, xp, layout) for name, x in space.spaces.items()}

            def by_name(obs: Any) -> Any:
                parts = named_entries(obs)
                return {name: encode(parts[name]) for name, encode in named.items()}

            return by_name
        case "Tuple":
            parts = [observation_encoder(part, xp, layout) for part in space.spaces]
            return lambda obs: tuple(encode(x) for encode, x in zip(parts, obs, strict=True))
        case "Discrete" | "MultiDiscrete":
            sizes, starts = _branches(space)
            branch = np.repeat(np.arange(len(sizes)), sizes)
            values = np.concatenate([np.arange(n) for n in sizes]) + starts[branch]

            def one_hot(obs: Any) -> Any:
                obs = xp.asarray(obs)
                flat = obs.reshape(*obs.shape[: obs.ndim - len(space.shape)], -1)
                return (flat[..., branch] == values).astype(np.float32)

            return one_hot
    dtype = feature_dtype(space.dtype, len(space.shape))
    order = layout(tuple(space.shape))
    if order is None:
        return lambda obs: xp.array(obs, dtype)
    source, target = [axis - len(order) for axis in order], range(-len(order), 0)

    def image(obs: Any) -> Any:
        moved = xp.moveaxis(xp.asarray(obs, dtype), source, target).copy()
        return moved.reshape(*moved.shape[: 2 - len(order)], -1)

    return image


def action_decoder(space: Any, xp: Any, mask: Any = None) -> tuple[PyTree, Convert]:
    """Our action space, and a function from our actions, batched or not, to the library's.

    `mask` is one action mask, as the library gives it. Under it an integer `Box` is discrete.
    """
    match kind(space):
        case "Dict":
            masks = mask if isinstance(mask, dict) else {}
            named = {k: action_decoder(part, xp, masks.get(k)) for k, part in space.spaces.items()}
            return {name: ours for name, (ours, _) in named.items()}, lambda action: {
                name: decode(action[name]) for name, (_, decode) in named.items()
            }
        case "Tuple":
            masks = dict(enumerate(mask)) if isinstance(mask, tuple | list) else {}
            pairs = [action_decoder(part, xp, masks.get(i)) for i, part in enumerate(space.spaces)]
            parts, decoders = zip(*pairs, strict=True)
            return parts, lambda action: tuple(d(x) for d, x in zip(decoders, action, strict=True))
        case "Discrete":
            start = int(getattr(space, "start", 0))
            return Discrete(space.n), lambda action: xp.asarray(action, space.dtype) + start
        case "Box" if mask is None or np.issubdtype(space.dtype, np.floating):
            return _box_decoder(space, xp)
    sizes, starts = _branches(space)

    def stack(action: PyTree) -> Any:
        flat = xp.stack([xp.asarray(x) for x in action], axis=-1) + starts
        return flat.astype(space.dtype).reshape((*flat.shape[:-1], *space.shape))

    # A [2, 2] mask for two branches of two could be either; it is read as a row for each.
    joint = len(sizes) > 1 and getattr(mask, "shape", None) == tuple(sizes) != (2, 2)
    if joint or not space.shape:
        return Discrete(sizes.prod()), lambda action: stack(xp.unravel_index(action, sizes))
    return tuple(map(Discrete, sizes)), stack


def _box_decoder(space: Any, xp: Any) -> tuple[Box, Convert]:
    # Bounds such as float64's largest number become infinite.
    with np.errstate(over="ignore"):
        box = Box(space.low, space.high, space.shape)
    if not np.issubdtype(space.dtype, np.floating):
        return box, lambda action: xp.rint(xp.asarray(action)).astype(space.dtype)
    if space.dtype == np.float32:
        return box, lambda action: xp.array(action, np.float32)
    # A bound rounded to float32 may lie just outside the true one.
    return box, lambda action: xp.asarray(action, space.dtype).clip(space.low, space.high)


def _branches(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The size and the first value of each discrete branch."""
    if kind(space) == "Box":
        low, high = np.ravel(space.low).astype(int), np.ravel(space.high).astype(int)
        return high - low + 1, low
    if kind(space) == "MultiBinary":
        sizes = np.full(space.shape, 2).ravel()
    else:
        # JaxMARL has a name of its own for a MultiDiscrete's sizes.
        name = next(name for name in ("n", "nvec", "num_categories") if hasattr(space, name))
        sizes = np.ravel(getattr(space, name)).astype(int)
    return sizes, np.zeros_like(sizes) + np.ravel(getattr(space, "start", 0))
