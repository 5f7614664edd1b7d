"""The contract between a network and the library, which maps, scans and resets it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from rljax._core.records import PyTree, Record
from rljax._core.trees import merge_axes, repeat, select, split_axis, strong

ACTION_MASK = "action_mask"


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """A policy, with or without a critic, as two pure functions of one observation.

    Attributes:
        init: `init(key, obs) -> params`, a pytree of float arrays.
        apply: `apply(params, obs) -> (distribution, value)`, where `value` has shape `[]` or is
            `None`. A third item, any pytree, reaches a loss as `out.extras`.

    Example:
        >>> import jax, jax.numpy as jnp, rljax
        >>> network = rljax.Network(
        ...     init=lambda key, obs: jnp.zeros((obs.size, 2)),
        ...     apply=lambda params, obs: (rljax.Categorical(obs @ params), None),
        ... )
        >>> params = network.init(jax.random.key(0), jnp.ones(3))
        >>> network.apply(params, jnp.ones(3))[0].logits.shape
        (2,)
    """

    init: Callable[..., PyTree]
    apply: Callable[..., tuple[Any, ...]]


@dataclasses.dataclass(frozen=True, eq=False)
class RecurrentNetwork:
    """A `Network` with a memory, which the library resets when an episode starts.

    Attributes:
        init: `init(key, obs) -> params`, a pytree of float arrays.
        apply: `apply(params, obs, carry) -> (distribution, value, carry)` for one observation. A
            fourth item reaches a loss as `out.extras`.
        initial_carry: The carry at an episode's start, a pytree of arrays with no batch axis, or
            a function without arguments that returns it.

    Example:
        >>> import jax.numpy as jnp, rljax
        >>> def apply(params, obs, carry):
        ...     carry = 0.5 * carry + obs
        ...     return rljax.Categorical(params * carry), carry.sum(), carry
        >>> network = rljax.RecurrentNetwork(lambda key, obs: jnp.ones(2), apply, jnp.zeros(2))
        >>> network.apply(jnp.ones(2), jnp.ones(2), network.initial_carry)[2].tolist()
        [1.0, 1.0]
    """

    init: Callable[..., PyTree]
    apply: Callable[..., tuple[Any, ...]]
    initial_carry: PyTree


AnyNetwork = Network | RecurrentNetwork


class Output(Record):
    """What a network says about each step: `.distribution`, `.value` and `.extras`."""

    distribution: Any
    value: Any
    extras: PyTree


def check_network(network: Any) -> None:
    if not isinstance(network, Network | RecurrentNetwork):
        raise TypeError(
            "network must be an rljax.Network or rljax.RecurrentNetwork, such as "
            f"rljax.mlp(env.action_space), got {network!r}"
        )


def split_action_mask(obs: PyTree) -> tuple[PyTree, PyTree]:
    """Returns an observation without its `"action_mask"` entry, and that entry or `None`."""
    entries = obs._asdict() if hasattr(obs, "_asdict") else obs
    if not isinstance(entries, Mapping) or ACTION_MASK not in entries:
        return obs, None
    return {name: x for name, x in entries.items() if name != ACTION_MASK}, entries[ACTION_MASK]


def first_carry(network: AnyNetwork) -> PyTree:
    """The carry of one episode's first step; `None` for a network without memory."""
    if isinstance(network, Network):
        return None
    carry = network.initial_carry
    return strong(carry() if callable(carry) else carry)


def reset_carry(network: AnyNetwork, carry: PyTree, ended: Any) -> PyTree:
    """Starts the rows of `carry` (leaves `[B, ...]`) afresh where `ended`."""
    return select(ended, repeat(first_carry(network), len(ended)), carry)


def apply_one(
    network: AnyNetwork, params: PyTree, obs: PyTree, carry: PyTree = None
) -> tuple[Output, PyTree]:
    """Applies either kind of network to one observation."""
    carries = (carry,) if isinstance(network, RecurrentNetwork) else ()
    result = network.apply(params, obs, *carries)
    size = 2 + len(carries)
    if not (
        isinstance(result, tuple | list)
        and len(result) in (size, size + 1)
        and hasattr(result[0], "to_action")
    ):
        raise TypeError(
            f"network.apply must return (distribution, value{', carry' * len(carries)}), and may "
            f"add extras, where distribution is such as rljax.Categorical; got {result!r}"
        )
    value = result[1]
    if value is not None:
        if jnp.shape(value) != ():
            raise ValueError(
                "network.apply must return a scalar value for one observation, "
                f"got shape {jnp.shape(value)}"
            )
        value = jnp.asarray(value, jnp.promote_types(jnp.result_type(value), jnp.float32))
    extras = result[size] if len(result) > size else None
    return Output(distribution=result[0], value=value, extras=extras), result[
        2
    ] if carries else None


def apply_batch(
    network: AnyNetwork, params: PyTree, obs: PyTree, carry: PyTree = None
) -> tuple[Output, PyTree]:
    """Applies a network to observations and carries with leaves `[B, ...]`."""
    return jax.vmap(lambda obs, carry: apply_one(network, params, obs, carry))(obs, carry)


def apply_steps(network: AnyNetwork, params: PyTree, obs: PyTree, carry: PyTree = None) -> Output:
    """Applies a network to leaves `[T, B, ...]`, each step with its own carry."""
    shape = jax.tree.leaves(obs)[0].shape[:2]
    return split_axis(apply_batch(network, params, *merge_axes((obs, carry)))[0], shape)


def replay(network: AnyNetwork, params: PyTree, obs: PyTree, steps: Any) -> tuple[Output, PyTree]:
    """Runs a network along `obs` (leaves `[T, B, ...]`) as it ran when `steps` were collected.

    Returns the outputs, and the carry after each step but before any reset.
    """
    if isinstance(network, Network):
        return apply_steps(network, params, obs), None

    def step(carry: PyTree, inputs: Any) -> tuple[PyTree, Any]:
        obs, ended, live = inputs
        out, after = apply_batch(network, params, obs, carry)
        return select(live, reset_carry(network, after, ended), carry), (out, after)

    ended = steps.terminated | steps.truncated
    live = jnp.ones_like(ended) if steps.mask is None else steps.mask
    return jax.lax.scan(step, steps.initial_carry, (obs, ended, live))[1]
