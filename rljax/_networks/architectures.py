"""The built-in networks: `mlp`, `cnn`, `gru` and `mingru`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax._core.checks import check_choice, check_int
from rljax._core.records import PyTree
from rljax._core.trees import named_entries
from rljax._networks.contract import (
    AnyNetwork,
    Network,
    RecurrentNetwork,
    split_action_mask,
)
from rljax._networks.heads import PolicyHead
from rljax._networks.layers import dense, initialize, layer
from rljax._networks.model import Stages, model_of
from rljax._networks.recurrent import Gru, MinGru, Sequences
from rljax._networks.torso import Torso

Activation = Callable[[jax.Array], jax.Array]


def mlp(
    action_space: PyTree,
    *,
    hidden_sizes: Sequence[int] = (64, 64),
    activation: Activation = jnp.tanh,
    layer_norm: bool = False,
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
        layer_norm: Give each hidden layer mean 0 and variance 1 before its activation; a
            convolution's, over its channels. This adds no parameter.
        continuous: For a `Box`: `"normal"` (clipped on the way to the environment), `"tanh"`
            (a squashed Gaussian) or `"beta"`. The last two need finite bounds. The first measures
            its mean and σ in a finite `Box`'s half-widths, from its middle.
        state_dependent_scale: Make a Gaussian's log σ an output, within [-20, 2], and no free
            parameter.
        initial_log_scale: Where a Gaussian's log σ starts.
        shared: Let the actor and the critic share all but their last layer.
        critic: `False` gives a policy alone, whose value is `None`.
        critic_only: Names of the observation's entries that the actor does not see.
        dtype: What the layers compute in, such as `jnp.bfloat16`. Parameters stay float32.

    Example:
        >>> import jax, jax.numpy as jnp, rljax
        >>> network = rljax.mlp({"gear": rljax.Discrete(3), "push": rljax.Box(-1, 1, (2,))})
        >>> params = network.init(jax.random.key(0), jnp.ones(4))
        >>> distribution, value = network.apply(params, jnp.ones(4))
        >>> jax.tree.map(jnp.shape, distribution.mode()), value.shape
        ({'gear': (), 'push': (2,)}, ())
    """
    torso = Torso(_sizes("hidden_sizes", hidden_sizes), activation, layer_norm, dtype)
    head = PolicyHead(action_space, continuous, state_dependent_scale, initial_log_scale)
    return _actor_critic(torso, head, shared, critic, critic_only)


def cnn(
    action_space: PyTree,
    *,
    convolutions: Sequence[tuple[int, int, int]] | None = None,
    hidden_sizes: Sequence[int] = (128,),
    activation: Activation = jax.nn.relu,
    layer_norm: bool = False,
    continuous: str = "normal",
    state_dependent_scale: bool = False,
    initial_log_scale: float = 0.0,
    shared: bool = False,
    critic: bool = True,
    critic_only: Sequence[str] = (),
    dtype: Any = jnp.float32,
) -> Network:
    """As `mlp`, with convolutions first on each entry of shape `[H, W]` or `[H, W, C]`.

    Channels come last, and an image that looks channels-first gets a warning. The other entries
    join the images' features before the dense layers.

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
    torso = Torso(
        _sizes("hidden_sizes", hidden_sizes), activation, layer_norm, dtype, convolutions=stack
    )
    head = PolicyHead(action_space, continuous, state_dependent_scale, initial_log_scale)
    return _actor_critic(torso, head, shared, critic, critic_only)


def gru(
    action_space: PyTree,
    *,
    carry_size: int = 64,
    hidden_sizes: Sequence[int] = (64,),
    activation: Activation = jnp.tanh,
    layer_norm: bool = False,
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
    torso = Torso(
        _sizes("hidden_sizes", hidden_sizes), activation, layer_norm, dtype, unit=Gru(carry_size)
    )
    head = PolicyHead(action_space, continuous, state_dependent_scale, initial_log_scale)
    return _actor_critic(torso, head, shared, critic, critic_only)


def mingru(
    action_space: PyTree,
    *,
    carry_size: int = 64,
    hidden_sizes: Sequence[int] = (64,),
    activation: Activation = jnp.tanh,
    layer_norm: bool = False,
    continuous: str = "normal",
    state_dependent_scale: bool = False,
    initial_log_scale: float = 0.0,
    shared: bool = False,
    critic: bool = True,
    critic_only: Sequence[str] = (),
    dtype: Any = jnp.float32,
) -> RecurrentNetwork:
    """As `gru`, with a unit whose gate reads only its input `x` (Feng et al., 2024).

        keep = sigmoid(dense(x))
        carry ← keep · carry + (1 − keep) · dense′(x)

    So a sequence takes a few large products and one linear recurrence, which an accelerator
    computes for all steps at once. The carry has `gru`'s shapes.

    Example:
        >>> import jax, jax.numpy as jnp, rljax
        >>> network, obs = rljax.mingru(rljax.Discrete(3), carry_size=8), jnp.ones(4)
        >>> params = network.init(jax.random.key(0), obs)
        >>> distribution, value, carry = network.apply(params, obs, network.initial_carry)
        >>> carry["actor"].shape
        (8,)
    """
    check_int("carry_size", carry_size)
    torso = Torso(
        _sizes("hidden_sizes", hidden_sizes), activation, layer_norm, dtype, unit=MinGru(carry_size)
    )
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
    hidden = frozenset([critic_only] if isinstance(critic_only, str) else critic_only)
    if not callable(torso.activation):
        raise TypeError(
            f"activation must be a function, such as jax.nn.relu, got {torso.activation!r}"
        )
    check_choice("layer_norm", torso.layer_norm, (False, True))
    if torso.layer_norm and not torso.hidden_sizes and torso.convolutions == ():
        raise ValueError("layer_norm needs a hidden layer, but hidden_sizes is empty")
    if not critic and (shared or hidden):
        raise ValueError("shared and critic_only need a critic, but critic=False")
    if shared and hidden:
        raise ValueError("critic_only needs shared=False: shared layers would show the actor all")
    return _ActorCritic(torso, head, shared, critic, hidden).network()


def actor_of(
    network: AnyNetwork, params: PyTree
) -> tuple[AnyNetwork, PyTree, frozenset[str]] | None:
    """A built-in network's policy alone, or `None` for any other network.

    Returns a network whose value is `None`, its share of `params`, and the names of the
    `critic_only` entries, which its observations may hold or lack.
    """
    if not isinstance(network.apply, _ActorCritic):
        return None
    actor = dataclasses.replace(network.apply, critic=False)
    own = {name: x for name, x in params.items() if name != "critic"}
    return actor.network(model_of(network).first_carry()), own, actor.critic_only


def arguments_of_built_in(network: AnyNetwork) -> dict[str, Any] | None:
    """A built-in network's arguments, or `None` for any other network."""
    if not isinstance(own := network.apply, _ActorCritic):
        return None
    options = vars(own.torso) | vars(own.head) | vars(own)
    options["carry_size"] = own.torso.unit and own.torso.unit.size
    options["unit"] = own.torso.unit and own.torso.unit.name
    return {name: x for name, x in options.items() if name not in ("torso", "head", "space")}


@dataclasses.dataclass(frozen=True, eq=False)
class _ActorCritic(Stages):
    """A built-in network's `apply`. A side is one torso: the actor's, the critic's or shared."""

    torso: Torso
    head: PolicyHead
    shared: bool
    critic: bool
    critic_only: frozenset[str]

    def network(self, carry: PyTree = None) -> AnyNetwork:
        """With a memory, each side starts from its entry of `carry`, or else from zeros."""
        if self.torso.unit is None:
            return Network(self.init, self)
        zeros = np.zeros(self.torso.unit.size, self.torso.dtype)
        first = {side: zeros if carry is None else carry[side] for side in self._sides()}
        return RecurrentNetwork(self.init, self, first)

    def init(self, key: jax.Array, obs: PyTree) -> PyTree:
        plan, widths, sides = {}, {}, self._sides()
        for side in sides:
            plan[side], widths[side] = self.torso.plan(self._seen_by(side, obs))
        plan.setdefault("actor", {}).update(self.head.plan(widths[sides[0]]))
        if self.critic:
            plan.setdefault("critic", {})["head"] = layer(widths[sides[-1]], 1, gain=1.0)
        return initialize(key, plan)

    def __call__(self, params: PyTree, obs: PyTree, carry: PyTree = None) -> tuple[Any, ...]:
        x = self.encode(params, obs)
        if (unit := self.torso.unit) is None:
            return self.decode(params, obs, x)
        x = {s: unit.step(params[s][unit.name], x[s], carry[s].astype(x[s].dtype)) for s in x}
        return *self.decode(params, obs, x), x

    def encode(self, params: PyTree, obs: PyTree) -> PyTree:
        sides = self._sides()
        return {side: self.torso.apply(params[side], self._seen_by(side, obs)) for side in sides}

    def remember(self, params: PyTree, x: PyTree, along: Sequences) -> PyTree:
        unit = self.torso.unit
        assert unit is not None

        def of(side: str) -> jax.Array:
            first, fresh = (carry[side].astype(x[side].dtype) for carry in along[:2])
            own = along._replace(first=first, fresh=fresh)
            return unit.unroll(params[side][unit.name], x[side], own)

        return {side: of(side) for side in x}

    def decode(self, params: PyTree, obs: PyTree, x: PyTree) -> tuple[Any, ...]:
        sides = self._sides()
        policy = self.head.apply(params["actor"], x[sides[0]], split_action_mask(obs)[1])
        value = dense(params["critic"]["head"], x[sides[-1]])[0] if self.critic else None
        return policy, value

    def _sides(self) -> tuple[str, ...]:
        """The first feeds the policy, and the last the value."""
        if self.shared:
            return ("shared",)
        return ("actor", "critic") if self.critic else ("actor",)

    def _seen_by(self, side: str, obs: PyTree) -> PyTree:
        obs, hidden = split_action_mask(obs)[0], self.critic_only
        if side != "actor" or not hidden:
            return obs
        entries = named_entries(obs)
        if not entries or (self.critic and not hidden <= set(entries)):
            raise ValueError(
                f"critic_only names {sorted(hidden)}, but obs has the entries {list(entries)}"
            )
        return {name: x for name, x in entries.items() if name not in hidden}
