"""One interface to every kind of network, through which the library maps, scans and resets it."""

import abc
import dataclasses
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp

from rljax._core.distributions.base import Distribution, fill_rows, is_distribution
from rljax._core.records import PyTree, Record
from rljax._core.trees import (
    AxisName,
    is_half,
    merge_axes,
    name_of,
    overlay,
    repeat,
    select,
    split_axis,
    varying,
    widen,
    with_fixed_dtypes,
)
from rljax._networks.contract import AnyNetwork, Network, Output, RecurrentNetwork
from rljax._networks.recurrent import Sequences
from rljax._networks.units import without_units


class Rows(NamedTuple):
    """A batch as a network reads it. `None` is true everywhere.

    Attributes:
        ended: Where the memory is reset afterwards.
        live: The rows that are read.
        active: The rows on which the policy chose the action.
    """

    obs: PyTree
    action: PyTree
    ended: jax.Array
    live: jax.Array | None
    active: jax.Array | None
    initial_carry: PyTree


class Model(abc.ABC):
    """A network, whatever its kind.

    A *sample* is the least part of a batch that it can run on: one step, or with a memory one
    whole sequence. A batch of `N` samples has leaves `[N, ...]` or `[T, N, ...]`.

    `batch_axes` are the mesh's axes that split those samples, if one program sees them all. A
    `shard_map` inside the network would otherwise gather them.
    """

    # The axis of a batch that runs over its samples.
    sample_axis: int
    # Whether the update goes through `step`, and so holds what that holds.
    steps_in_update = True

    def __init__(self, network: AnyNetwork, batch_axes: AxisName = None) -> None:
        if not (network.frozen is None or callable(network.frozen)):
            raise TypeError(
                f"frozen must be a function of a parameter's path, got {network.frozen!r}"
            )
        self.network, self._over_samples = network, partial(jax.vmap, spmd_axis_name=batch_axes)
        self._is_split = batch_axes is not None
        self._halves: dict[Any, Any] | None = None

    def init(self, key: jax.Array, obs: PyTree) -> PyTree:
        """The first parameters, with trained half-precision ones held in float32."""
        params = with_fixed_dtypes(self.network.init(key, obs))
        leaves = jax.tree.leaves_with_path(params)
        self._halves = {path: x.dtype for path, x in leaves if is_half(x)}
        paths = [name_of(path) for path, _ in leaves]
        if self.network.frozen is not None and not any(map(self.is_frozen, paths)):
            warnings.warn(f"frozen is true of no path, such as {paths[:3]}", stacklevel=1)
        return self.widen(params)

    def is_frozen(self, path: str) -> bool:
        return self.network.frozen is not None and bool(self.network.frozen(path))

    def trained(self, params: PyTree) -> PyTree:
        """The one filter: `None` in the place of each frozen leaf, and of each leaf of units."""
        return self.unfrozen(without_units(params))

    def unfrozen(self, params: PyTree) -> PyTree:
        return jax.tree.map_with_path(
            lambda p, x: None if self.is_frozen(name_of(p)) else x, params
        )

    def widen(self, params: PyTree) -> PyTree:
        return overlay(params, widen(self.trained(params)))

    def as_given(self, params: PyTree, obs: PyTree) -> PyTree:
        """`params` in the dtypes that the network's `init` gives for `obs`, one observation."""
        if self._halves is None:
            jax.eval_shape(self.init, jax.eval_shape(jax.random.key, 0), obs)
        if not (halves := self._halves):
            return params
        return jax.tree.map_with_path(
            lambda p, x: x.astype(halves[p]) if p in halves else x, params
        )

    @abc.abstractmethod
    def first_carry(self) -> PyTree:
        """The carry of one episode's first step; `None` without a memory."""

    @abc.abstractmethod
    def step(self, params: PyTree, obs: PyTree, carry: PyTree) -> tuple[Output, PyTree]:
        """The output for one observation, and the next carry."""

    @abc.abstractmethod
    def outputs(self, params: PyTree, obs: PyTree, steps: Rows) -> Output:
        """Runs along `obs`, a batch of samples, as the network ran when `steps` were collected.

        Where the policy did not choose the action, the distribution is a finite constant.
        """

    @abc.abstractmethod
    def successors(self, params: PyTree, obs: PyTree, steps: Rows) -> Output:
        """As `outputs`, but each row of `obs` is seen with the carry after that step."""

    def first_carries(self, count: int) -> PyTree:
        """The `initial_carry` of `count` sequences that each start an episode."""
        return repeat(self.first_carry(), count)

    def step_rows(self, params: PyTree, obs: PyTree, carry: PyTree) -> tuple[Output, PyTree]:
        """`step` for leaves `[B, ...]`."""
        return jax.vmap(partial(self.step, params))(obs, carry)

    def _step_samples(self, params: PyTree, obs: PyTree, carry: PyTree) -> tuple[Output, PyTree]:
        return self._over_samples(partial(self.step, params))(obs, carry)

    def reset_carry(self, carry: PyTree, ended: jax.Array) -> PyTree:
        """Starts the rows of `carry`, whose leaves are `[B, ...]`, afresh where `ended`."""
        return select(ended, repeat(self.first_carry(), len(ended)), carry)


def model_of(network: AnyNetwork, batch_axes: AxisName = None) -> Model:
    if isinstance(network, Network):
        return FeedForward(network, batch_axes)
    if isinstance(network, RecurrentNetwork):
        if network.unroll is not None:
            return Unrolled(network, batch_axes)
        return (Staged if isinstance(network.apply, Stages) else Scanned)(network, batch_axes)
    raise TypeError(
        "network must be an rljax.Network or rljax.RecurrentNetwork, such as "
        f"rljax.mlp(env.action_space), got {network!r}"
    )


class FeedForward(Model):
    sample_axis = 0

    def first_carry(self) -> None:
        return None

    def step(self, params: PyTree, obs: PyTree, carry: PyTree) -> tuple[Output, None]:
        result = self.network.apply(self.as_given(params, obs), obs)
        distribution, value, extras = _unpack(result, "value")
        return Output(distribution=distribution, value=_scalar(value), extras=extras), None

    def outputs(self, params: PyTree, obs: PyTree, steps: Rows) -> Output:
        return _constant_unless(self._step_samples(params, obs, None)[0], steps.active)

    def successors(self, params: PyTree, obs: PyTree, steps: Rows) -> Output:
        return self._step_samples(params, obs, None)[0]


class Scanned(Model):
    """A recurrent network that goes through a sequence step by step."""

    sample_axis = 1
    network: RecurrentNetwork

    def first_carry(self) -> PyTree:
        carry = self.network.initial_carry
        return with_fixed_dtypes(carry() if callable(carry) else carry)

    def step(self, params: PyTree, obs: PyTree, carry: PyTree) -> tuple[Output, PyTree]:
        result = self.network.apply(self.as_given(params, obs), obs, carry)
        distribution, value, carry, extras = _unpack(result, "value", "carry")
        return Output(distribution=distribution, value=_scalar(value), extras=extras), carry

    def outputs(self, params: PyTree, obs: PyTree, steps: Rows) -> Output:
        return _constant_unless(self._scan(params, obs, None, steps), steps.active)

    def successors(self, params: PyTree, obs: PyTree, steps: Rows) -> Output:
        return self._scan(params, steps.obs, obs, steps)

    def _scan(self, params: PyTree, obs: PyTree, next_obs: PyTree, steps: Rows) -> Output:
        """The outputs along `obs`; or for `next_obs`, if given, with the carry before any reset."""

        def step(carry: PyTree, inputs: PyTree) -> tuple[PyTree, Output]:
            obs, next_obs, ended, live = inputs
            out, after = self._step_samples(params, obs, carry)
            out = out if next_obs is None else self._step_samples(params, next_obs, after)[0]
            return select(live, self.reset_carry(after, ended), carry), out

        inputs = obs, next_obs, *_ends_and_live(steps)
        return jax.lax.scan(step, self._start(steps), inputs)[1]

    def _start(self, steps: Rows) -> PyTree:
        if steps.initial_carry is not None:
            return steps.initial_carry
        return repeat(self._fresh_carry(steps.ended), steps.ended.shape[1])

    def _fresh_carry(self, like: jax.Array) -> PyTree:
        """`first_carry`, from which a scan over `like` can start inside a `shard_map` too."""
        return varying(self.first_carry(), tuple(jax.typeof(like).manual_axis_type.varying))


class Stages(abc.ABC):
    """A recurrent `apply` in three parts. The first and the last are for one observation."""

    @abc.abstractmethod
    def encode(self, params: PyTree, obs: PyTree) -> PyTree:
        """All that needs no carry."""

    @abc.abstractmethod
    def remember(self, params: PyTree, x: PyTree, along: Sequences) -> PyTree:
        """The carry after each of `[T, B]` steps, from what `encode` gave."""

    @abc.abstractmethod
    def decode(self, params: PyTree, obs: PyTree, x: PyTree) -> tuple[Any, ...]:
        """The distribution and the value, from the next carry."""


class Staged(Scanned):
    """Scans only the memory. The other stages take all steps at once, in far fewer kernels."""

    def outputs(self, params: PyTree, obs: PyTree, steps: Rows) -> Output:
        stages, shape = cast(Stages, self.network.apply), steps.ended.shape

        def swap(tree: PyTree) -> PyTree:
            # With `B` before `T`, a batch that is split over devices stays where it is.
            return jax.tree.map(lambda x: x.swapaxes(0, 1), tree) if self._is_split else tree

        def at_once(stage: Callable[..., PyTree], *inputs: PyTree) -> PyTree:
            results = jax.vmap(partial(stage, params))(*merge_axes(swap(inputs)))
            return swap(split_axis(results, shape[::-1] if self._is_split else shape))

        fresh = repeat(self._fresh_carry(steps.ended), shape[1])
        starts = jax.vmap(_starts, (None, 1, 1), 1)(False, steps.ended, steps.live)
        along = Sequences(self._start(steps), fresh, starts, steps.live)
        carries = stages.remember(params, at_once(stages.encode, obs), along)
        distribution, value = at_once(stages.decode, obs, carries)
        value = _as_value("apply", value, shape)
        return _constant_unless(
            Output(distribution=distribution, value=value, extras=None), steps.active
        )


class Unrolled(Scanned):
    """A recurrent network with its own `unroll`. Only successors still take the scan."""

    steps_in_update = False

    def first_carries(self, count: int) -> None:
        """Left out, since a transformer's cache for each sequence would dwarf the batch."""
        return None

    def outputs(self, params: PyTree, obs: PyTree, steps: Rows) -> Output:
        ended, live = _ends_and_live(steps)

        def sequence(carry: PyTree, obs: PyTree, action: PyTree, ended: Any, live: Any) -> Output:
            starts = _starts(self._is_fresh(carry), ended, live)
            carry = self._fresh_carry(ended) if carry is None else carry
            out = self._unroll(params, obs, carry, starts, live)
            if is_distribution(out.distribution):
                return out
            # Any other may hold an unembedding, which must not be copied for each sequence.
            scores = out.distribution.log_prob(action), out.distribution.entropy()
            return out.replace(distribution=scores)

        def run(action: PyTree) -> Any:
            mapped = self._over_samples(sequence, (0, 1, 1, 1, 1), 1)
            return _constant_unless(
                mapped(steps.initial_carry, obs, action, ended, live), steps.active
            )

        out = run(steps.action)
        if is_distribution(out.distribution):
            return out

        def log_prob(action: PyTree) -> jax.Array:
            return (out if action is steps.action else run(action)).distribution[0]

        return out.replace(distribution=Scores(log_prob, lambda: out.distribution[1]))

    def _is_fresh(self, carry: PyTree) -> jax.Array | bool:
        if carry is None:
            return True
        same = jax.tree.map(lambda a, b: (a == b).all(), carry, self.first_carry())
        return jnp.array(jax.tree.leaves(same), bool).all()

    def _unroll(
        self, params: PyTree, obs: PyTree, carry: PyTree, starts: jax.Array, live: jax.Array
    ) -> Output:
        assert self.network.unroll is not None
        params = self.as_given(params, jax.tree.map(lambda x: x[0], obs))
        match self.network.unroll(params, obs, carry, starts, live):
            case [[distribution, value, *extras], _] if hasattr(distribution, "log_prob"):
                value = _as_value("unroll", value, live.shape)
                return Output(distribution=distribution, value=value, extras=(*extras, None)[0])
            case result:
                raise TypeError(
                    f"network.unroll must return ((distribution, value), carry), got {result!r}"
                )


@dataclasses.dataclass(frozen=True)
class Scores:
    """Stands for a user's distribution from `unroll`, over a whole batch. It is no pytree."""

    log_prob: Callable[[PyTree], jax.Array]
    entropy: Callable[[], jax.Array]


class Entropies(Record):
    """As much of `Scores` as a trajectory can hold."""

    entropies: jax.Array

    def entropy(self) -> jax.Array:
        return self.entropies


def storable(distribution: Distribution | Scores) -> Distribution | Entropies:
    is_scores = isinstance(distribution, Scores)
    return Entropies(entropies=distribution.entropy()) if is_scores else distribution  # type: ignore[return-value]


def _ends_and_live(steps: Rows) -> tuple[jax.Array, jax.Array]:
    return steps.ended, jnp.ones_like(steps.ended) if steps.live is None else steps.live


def _starts(is_fresh: jax.Array | bool, ended: jax.Array, live: jax.Array | None) -> jax.Array:
    """The live steps that follow an end, and the first one if its carry is a fresh one."""
    steps = jnp.arange(len(ended))
    if live is None:
        return jnp.where(steps > 0, jnp.roll(ended, 1), is_fresh)
    previous = jnp.where(steps > 0, jnp.roll(jax.lax.cummax(jnp.where(live, steps, -1)), 1), -1)
    return live & jnp.where(previous < 0, is_fresh, ended[previous])


def _constant_unless(out: Output, active: jax.Array | None) -> Output:
    return out if active is None else out.replace(distribution=fill_rows(out.distribution, active))


def _unpack(result: Any, *names: str) -> tuple[Any, ...]:
    """What `apply` returned: a distribution, an item for each name, and the extras or `None`."""
    size = 1 + len(names)
    is_sequence = isinstance(result, tuple | list) and len(result) in (size, size + 1)
    if not (is_sequence and hasattr(result[0], "to_action")):
        raise TypeError(
            f"network.apply must return (distribution, {', '.join(names)}), and may add extras, "
            f"where distribution is such as rljax.Categorical; got {result!r}"
        )
    return (*result, None)[: size + 1]


def _scalar(value: Any) -> jax.Array | None:
    return _as_value("apply", value, ())


def _as_value(source: str, value: Any, shape: tuple[int, ...]) -> jax.Array | None:
    if value is None:
        return None
    if jnp.shape(value) != shape:
        raise ValueError(
            f"network.{source} must return a scalar value for one observation, so shape {shape}, "
            f"got shape {jnp.shape(value)}"
        )
    return jnp.asarray(value, jnp.promote_types(jnp.result_type(value), jnp.float32))
