"""The built-in networks: `mlp`, `cnn` and `gru`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax._core.checks import check_int
from rljax._core.records import PyTree
from rljax._networks.contract import Network, RecurrentNetwork, split_action_mask
from rljax._networks.heads import PolicyHead
from rljax._networks.layers import dense, initialize, layer
from rljax._networks.torso import Torso

Activation = Callable[[jax.Array], jax.Array]


def mlp(
    action_space: PyTree,
    *,
    hidden_sizes: Sequence[int] = (64, 64),
    activation: Activation = jnp.tanh,
    continuous: str = "normal",
    state_dependent_scale: bool = False,
    initial_log_scale: float = 0.0,
    shared: bool = False,
    critic: bool = True,
    critic_only: Sequence[str] = (),
    dtype: Any = jnp.float32,
) -> Network:
    """An actor and a critic of dense layers, orthogonally initialised.

    An observation is any pytree of arrays. Its entries are flattened and joined, `uint8` ones
    divided by 255. An entry named `"action_mask"` is no feature: it holds the legal actions, in the
    structure of `action_space`, with `None` for parts without a mask. The parameters are a dict
    with the keys `"actor"`, `"critic"` and, if `shared`, `"shared"`.

    Args:
        action_space: A `Discrete` (giving a `Categorical`), a `Box` (whose actions the
            distribution holds flat, `[size]`), or any pytree of them (giving a `Joint`).
        hidden_sizes: The width of each hidden layer; `()` for a linear policy and critic.
        activation: Applied after each hidden layer.
        continuous: For a `Box`: `"normal"` (clipped on the way to the environment), `"tanh"`
            (a squashed Gaussian) or `"beta"`. The last two need finite bounds.
        state_dependent_scale: Make a Gaussian's log σ an output, within [-20, 2], and no free
            parameter.
        initial_log_scale: Where a Gaussian's log σ starts.
        shared: Let the actor and the critic share all but their last layer.
        critic: `False` gives a policy alone, whose value is `None`.
        critic_only: Names of entries in a dict observation that the actor does not see.
        dtype: What the layers compute in, such as `jnp.bfloat16`. Parameters stay float32.

    Example:
        >>> import jax, jax.numpy as jnp, rljax
        >>> network = rljax.mlp({"gear": rljax.Discrete(3), "push": rljax.Box(-1, 1, (2,))})
        >>> params = network.init(jax.random.key(0), jnp.ones(4))
        >>> distribution, value = network.apply(params, jnp.ones(4))
        >>> jax.tree.map(jnp.shape, distribution.mode()), value.shape
        ({'gear': (), 'push': (2,)}, ())
    """
    torso = Torso(_sizes("hidden_sizes", hidden_sizes), activation, dtype)
    head = PolicyHead(action_space, continuous, state_dependent_scale, initial_log_scale)
    return _actor_critic(torso, head, shared, critic, critic_only)


def cnn(
    action_space: PyTree,
    *,
    convolutions: Sequence[tuple[int, int, int]] | None = None,
    hidden_sizes: Sequence[int] = (128,),
    activation: Activation = jax.nn.relu,
    continuous: str = "normal",
    state_dependent_scale: bool = False,
    initial_log_scale: float = 0.0,
    shared: bool = False,
    critic: bool = True,
    critic_only: Sequence[str] = (),
    dtype: Any = jnp.float32,
) -> Network:
    """As `mlp`, with convolutions first on each entry of shape `[H, W]` or `[H, W, C]`.

    The other entries join the images' features before the dense layers.

    Args:
        convolutions: `(channels, kernel size, stride)` for each layer; there is no padding. By
            default `(32, 8, 4), (64, 4, 2), (64, 3, 1)` for images of 36 pixels a side or more,
            and `(16, 3, 1)` for smaller ones.

    Example:
        >>> import jax, jax.numpy as jnp, rljax
        >>> network, image = rljax.cnn(rljax.Discrete(3)), jnp.zeros((8, 8, 3), jnp.uint8)
        >>> network.apply(network.init(jax.random.key(0), image), image)[0].logits.shape
        (3,)
    """
    stack: Any = convolutions
    if convolutions is not None:
        stack = tuple(_sizes("convolutions", entry) for entry in convolutions)
        if {len(entry) for entry in stack} != {3}:
            raise ValueError(
                f"convolutions must hold (channels, kernel size, stride) triples, got {stack}"
            )
    torso = Torso(_sizes("hidden_sizes", hidden_sizes), activation, dtype, convolutions=stack)
    head = PolicyHead(action_space, continuous, state_dependent_scale, initial_log_scale)
    return _actor_critic(torso, head, shared, critic, critic_only)


def gru(
    action_space: PyTree,
    *,
    carry_size: int = 64,
    hidden_sizes: Sequence[int] = (64,),
    activation: Activation = jnp.tanh,
    continuous: str = "normal",
    state_dependent_scale: bool = False,
    initial_log_scale: float = 0.0,
    shared: bool = False,
    critic: bool = True,
    critic_only: Sequence[str] = (),
    dtype: Any = jnp.float32,
) -> RecurrentNetwork:
    """As `mlp`, with a gated recurrent unit after the dense layers.

    Args:
        carry_size: The width of the unit. The carry is a dict with one `[carry_size]` array for
            the actor and one for the critic, or a single one if they are `shared`.

    Example:
        >>> import jax, jax.numpy as jnp, rljax
        >>> network, obs = rljax.gru(rljax.Discrete(3), carry_size=8), jnp.ones(4)
        >>> params = network.init(jax.random.key(0), obs)
        >>> distribution, value, carry = network.apply(params, obs, network.initial_carry)
        >>> carry["actor"].shape
        (8,)
    """
    check_int("carry_size", carry_size)
    torso = Torso(_sizes("hidden_sizes", hidden_sizes), activation, dtype, carry_size=carry_size)
    head = PolicyHead(action_space, continuous, state_dependent_scale, initial_log_scale)
    return _actor_critic(torso, head, shared, critic, critic_only)


def _sizes(name: str, sizes: Any) -> tuple[int, ...]:
    if np.ndim(sizes) != 1:
        raise TypeError(f"{name} must be a sequence of integers, got {sizes!r}")
    for size in sizes:
        check_int(f"each number in {name}", size)
    return tuple(sizes)


def _actor_critic(
    torso: Torso, head: PolicyHead, shared: bool, critic: bool, critic_only: Sequence[str]
) -> Any:
    hidden = {critic_only} if isinstance(critic_only, str) else set(critic_only)
    if not callable(torso.activation):
        raise TypeError(
            f"activation must be a function, such as jax.nn.relu, got {torso.activation!r}"
        )
    if not critic and (shared or hidden):
        raise ValueError("shared and critic_only need a critic, but critic=False")
    if shared and hidden:
        raise ValueError("critic_only needs shared=False: shared layers would show the actor all")
    actor_side, critic_side = ("shared", "shared") if shared else ("actor", "critic")
    sides = sorted({actor_side, critic_side} if critic else {actor_side})

    def seen_by(side: str, obs: PyTree) -> PyTree:
        obs = split_action_mask(obs)[0]
        if side != "actor" or not hidden:
            return obs
        names = list(obs) if isinstance(obs, Mapping) else []
        if not hidden <= set(names):
            raise ValueError(f"critic_only names {sorted(hidden)}, but obs has the entries {names}")
        return {name: obs[name] for name in names if name not in hidden}

    def init(key: jax.Array, obs: PyTree) -> PyTree:
        plan, widths = {}, {}
        for side in sides:
            plan[side], widths[side] = torso.plan(seen_by(side, obs))
        plan.setdefault("actor", {})["heads"] = head.plan(widths[actor_side])
        if critic:
            plan.setdefault("critic", {})["head"] = layer(widths[critic_side], 1, gain=1.0)
        return initialize(key, plan)

    def apply(params: PyTree, obs: PyTree, carry: PyTree) -> tuple[Any, Any, PyTree]:
        x = {side: torso.apply(params[side], seen_by(side, obs), carry[side]) for side in sides}
        policy = head.apply(params["actor"]["heads"], x[actor_side], split_action_mask(obs)[1])
        if not critic:
            return policy, None, x
        value = dense(params["critic"]["head"], x[critic_side])[0]
        # A tanh would give an infinite final observation a finite value, to be trained towards.
        for entry in jax.tree.leaves(seen_by(critic_side, obs)):
            value = jnp.where(jnp.isfinite(entry).all(), value, jnp.nan)
        return policy, value, x

    if torso.carry_size:
        zeros = np.zeros(torso.carry_size, torso.dtype)
        return RecurrentNetwork(init, apply, dict.fromkeys(sides, zeros))
    return Network(init, lambda params, obs: apply(params, obs, dict.fromkeys(sides))[:2])
