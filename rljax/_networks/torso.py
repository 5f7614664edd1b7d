"""From an observation to features: convolutions, dense layers, then a memory, each optional."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from rljax._core.records import PyTree
from rljax._networks.layers import convolve, dense, layer, layer_norm
from rljax._networks.recurrent import Unit
from rljax._networks.units import as_features, first_entry_units

Convolutions = tuple[tuple[int, int, int], ...]


def default_convolutions(side: int) -> Convolutions:
    """The stack of Mnih et al. (2015) from 36 pixels, the least it takes; else one small layer."""
    return ((32, 8, 4), (64, 4, 2), (64, 3, 1)) if side >= 36 else ((16, min(3, side), 1),)


@dataclasses.dataclass(frozen=True)
class Torso:
    """`convolutions` is `()` for none, and `None` to choose them by each image's size."""

    hidden_sizes: tuple[int, ...]
    activation: Callable[[jax.Array], jax.Array]
    layer_norm: bool
    dtype: Any
    convolutions: Convolutions | None = ()
    unit: Unit | None = None

    def plan(self, obs: PyTree) -> tuple[PyTree, int]:
        """Returns the layers for one observation, and the number of features that they give."""
        units = first_entry_units(obs)
        images, vectors = self._split(obs, units)
        stacks, width = [], sum(x.size for x in vectors)
        for image in images:
            (rows, columns, depth), stack = image.shape, []
            for channels, size, stride in self._convolutions(image):
                if size > min(rows, columns):
                    raise ValueError(
                        f"convolutions {self.convolutions} do not fit an image of shape "
                        f"{image.shape}, read as [height, width, channels]"
                    )
                stack.append(layer(size, size, depth, channels))
                rows, columns = (rows - size) // stride + 1, (columns - size) // stride + 1
                depth = channels
            _warn_if_channels_first(image.shape)
            stacks.append(stack)
            width += rows * columns * depth
        if width == 0:
            raise ValueError("obs has no entry that the network may read")
        widths = (width, *self.hidden_sizes)
        plan: PyTree = {"dense": [layer(a, b) for a, b in itertools.pairwise(widths)]}
        if any(units):
            plan["obs_units"] = units
        if stacks:
            plan["convolutions"] = stacks
        if self.unit is None:
            return plan, widths[-1]
        return plan | {self.unit.name: self.unit.plan(widths[-1])}, self.unit.size

    def apply(self, params: PyTree, obs: PyTree) -> jax.Array:
        """All that needs no carry: the features, or what the recurrent unit takes."""
        images, vectors = self._split(obs, params.get("obs_units") or first_entry_units(obs))
        for image, stack in zip(images, params.get("convolutions", ()), strict=True):
            for weights, (_, _, stride) in zip(stack, self._convolutions(image), strict=True):
                image = self._activate(convolve(weights, image, stride))
            vectors.append(image.ravel())
        x = jnp.concatenate(vectors)
        for weights in params["dense"]:
            x = self._activate(dense(weights, x))
        return x if self.unit is None else dense(params[self.unit.name]["input"], x)

    def _activate(self, x: jax.Array) -> jax.Array:
        return self.activation(layer_norm(x) if self.layer_norm else x)

    def _split(self, obs: PyTree, units: PyTree) -> tuple[list[jax.Array], list[jax.Array]]:
        pairs = zip(jax.tree.leaves(obs), units, strict=True)
        entries = [as_features(x, own, self.dtype) for x, own in pairs]
        ranks = () if self.convolutions == () else (2, 3)
        images = [jnp.atleast_3d(x) for x in entries if x.ndim in ranks]
        if ranks and not images:
            raise ValueError(
                "cnn needs an image, [height, width] or [height, width, channels], in obs; "
                f"got shapes {[x.shape for x in entries]}. A stack of frames must be joined along "
                "the channels"
            )
        return images, [x.ravel() for x in entries if x.ndim not in ranks]

    def _convolutions(self, image: jax.Array) -> Convolutions:
        return self.convolutions or default_convolutions(min(image.shape[:2]))


def _warn_if_channels_first(shape: tuple[int, ...]) -> None:
    """A short first axis beside a square, or beside two far longer axes, is seldom a height."""
    first, *rest = shape
    if 3 * first <= min(rest) or first < rest[0] == rest[1]:
        warnings.warn(
            f"cnn reads an image of shape {shape} as {first} rows of {shape[2]} channels. If its "
            "channels or stacked frames come first, move them last: jnp.moveaxis(image, 0, -1)",
            stacklevel=2,
        )
