"""From a network's last layer to a distribution over any action space."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from rljax._core.checks import as_array, check_choice, check_range, is_traced
from rljax._core.distributions import Beta, Categorical, Distribution, Normal, TanhNormal
from rljax._core.distributions.continuous import are_usable_bounds
from rljax._core.distributions.joint import joint_of_groups
from rljax._core.records import PyTree
from rljax._core.spaces import Box, Discrete, check_space
from rljax._core.stacks import group_equal, stack
from rljax._networks.layers import Layer, dense, layer
from rljax._networks.units import ActionUnits

# A state-dependent log σ is held here, so that the policy neither collapses nor overflows.
LOG_SCALE_RANGE = (-20.0, 2.0)


@dataclasses.dataclass(frozen=True)
class PolicyHead:
    """One linear layer for each part of `space`. The options are those of `mlp`."""

    space: PyTree
    continuous: str
    state_dependent_scale: bool
    initial_log_scale: float

    def __post_init__(self) -> None:
        check_space("action_space", self.space)
        check_choice("continuous", self.continuous, ("normal", "tanh", "beta"))
        check_range("initial_log_scale", self.initial_log_scale, *LOG_SCALE_RANGE)
        boxes = [part for part in jax.tree.leaves(self.space) if isinstance(part, Box)]
        sets_scale = self.state_dependent_scale or self.initial_log_scale != 0
        if not boxes and (sets_scale or self.continuous != "normal"):
            raise ValueError(
                "continuous, state_dependent_scale and initial_log_scale describe continuous "
                "actions, but action_space has no Box"
            )
        if sets_scale and self.continuous == "beta":
            raise ValueError(
                "state_dependent_scale and initial_log_scale describe a Gaussian; "
                "continuous='beta' has no scale"
            )
        for box in boxes if self.continuous != "normal" else ():
            if not is_traced(box.low) and not are_usable_bounds(box.low, box.high):
                raise ValueError(
                    f"continuous={self.continuous!r} needs finite bounds with low < high, none so "
                    f"large that its square overflows, got {box}; use continuous='normal'"
                )

    def plan(self, width: int) -> dict[str, PyTree]:
        parts = jax.tree.leaves(self.space)
        plan: PyTree = {"heads": [self._plan(part, width) for part in parts]}
        boxes = [part for part in parts if isinstance(part, Box)]
        if boxes and self.continuous == "normal" and (units := ActionUnits.of(boxes)):
            plan["action_units"] = units
        return plan

    def apply(self, params: dict[str, PyTree], x: jax.Array, action_mask: PyTree) -> Distribution:
        structure: Any
        parts, structure = jax.tree.flatten(self.space)
        try:
            masks = (
                [None] * len(parts) if action_mask is None else structure.flatten_up_to(action_mask)
            )
        except (ValueError, TypeError):
            raise ValueError(
                f'obs["action_mask"] must have the structure of the action space, {structure}, '
                f"with None for parts without a mask; got {jax.tree.structure(action_mask)}"
            ) from None
        groups, units = [], jax.lax.stop_gradient(params.get("action_units"))
        ends = np.cumsum([part.low.size if isinstance(part, Box) else 0 for part in parts])
        for group in group_equal(map(_kind, parts, masks)):
            own = ([column[i] for i in group] for column in (parts, params["heads"], masks))
            policy = self._apply(x, *own)
            if units is not None and isinstance(policy, Normal):
                places = ends[group, None] - np.arange(policy.loc.shape[-1], 0, -1)
                policy = _in_units(policy, units, places.reshape(policy.loc.shape))
            groups.append((group, policy))
        is_single = isinstance(self.space, Discrete | Box)
        return groups[0][1] if is_single else joint_of_groups(structure, groups)

    def _plan(self, part: Discrete | Box, width: int) -> PyTree:
        # The small gain makes the first policy nearly the same for every observation.
        if isinstance(part, Discrete):
            return layer(width, part.n, gain=0.01)
        size = math.prod(part.shape)
        if self.continuous == "beta" or self.state_dependent_scale:
            return layer(width, 2 * size, gain=0.01)
        log_scale = jnp.full(size, self.initial_log_scale, jnp.float32)
        return layer(width, size, gain=0.01) | {"log_scale": log_scale}

    def _apply(
        self, x: jax.Array, parts: list[Any], layers: list[PyTree], masks: list[PyTree]
    ) -> Distribution:
        """The distribution of equal parts, by one product. Several give it a batch axis."""
        params = layers[0] if len(parts) == 1 else _stacked(layers)
        out = dense(params, x) if len(parts) == 1 else _dense_together(params, x)
        if isinstance(parts[0], Discrete):
            masks = [None if mask is None else as_array("action_mask", mask) for mask in masks]
            return Categorical(out, action_mask=stack(masks))
        if masks[0] is not None:
            raise ValueError(f'obs["action_mask"] must be None for the continuous part {parts[0]}')
        low, high = stack([(part.low.ravel(), part.high.ravel()) for part in parts])
        if self.continuous == "beta":
            # Above 1, the density has a single mode and is finite at the bounds.
            return Beta(*jnp.split(1 + jax.nn.softplus(out), 2, -1), low=low, high=high)
        if self.state_dependent_scale:
            loc, log_scale = jnp.split(out, 2, -1)
            log_scale = jnp.clip(log_scale + self.initial_log_scale, *LOG_SCALE_RANGE)
        else:
            loc, log_scale = out, params["log_scale"]
        if self.continuous == "tanh":
            return TanhNormal(loc, log_scale, low=low, high=high)
        return Normal(loc, log_scale)


def _in_units(policy: Normal, units: ActionUnits, places: np.ndarray) -> Normal:
    middle, half_width = units.middle[places], units.half_width[places]
    return Normal(middle + half_width * policy.loc, policy.log_scale + jnp.log(half_width))


def _stacked(layers: list[Layer]) -> Layer:
    """By way of one vector, whose cutting and joining XLA cancels against a flat optimiser's."""
    unravel = ravel_pytree(layers[0])[1]
    return jax.vmap(unravel)(ravel_pytree(layers)[0].reshape(len(layers), -1))


def _dense_together(params: Layer, x: jax.Array) -> jax.Array:
    """`[inputs] -> [layers, outputs]` for stacked layers, as one wide layer."""
    kernel = params["kernel"].swapaxes(0, 1).reshape(len(x), -1)
    out = dense({"kernel": kernel, "bias": params["bias"].ravel()}, x)
    return out.reshape(params["bias"].shape)


def _kind(part: Discrete | Box, mask: PyTree) -> Hashable:
    """Parts of one kind differ only in their numbers."""
    size = part.n if isinstance(part, Discrete) else part.low.size
    return (
        isinstance(part, Discrete),
        size,
        None if mask is None else as_array("action_mask", mask).shape,
    )
