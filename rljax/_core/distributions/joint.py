"""The distribution of an action that has several parts."""

import functools
import json
from collections.abc import Hashable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from rljax._core import checks
from rljax._core.distributions.base import (
    Distribution,
    batch_of,
    draw_noise,
    is_distribution,
    sample_from_noise,
)
from rljax._core.distributions.categorical import Categorical
from rljax._core.distributions.continuous import Beta, Normal, TanhNormal
from rljax._core.records import PyTree, static
from rljax._core.stacks import Group, group_equal, stack, unstack


class Joint(Distribution):
    """Independent distributions taken together, for multi-discrete and hybrid actions.

    A sample has the structure of `parts`. `log_prob`, `entropy` and `kl` are sums over the parts.

    Args:
        parts: any pytree of distributions that have one batch shape.

    Example:
        >>> import rljax
        >>> gear, steer = rljax.Categorical([0.0, 0.0]), rljax.Normal([0.0, 0.0], 0.0)
        >>> dist = rljax.Joint({"gear": gear, "steer": steer})
        >>> print(f"{dist.log_prob(dist.mode()):.4f} {dist.entropy():.4f}")
        -2.5310 3.5310
    """

    parts: PyTree

    def __init__(self, parts: PyTree) -> None:
        named = jax.tree.leaves_with_path(parts, is_leaf=is_distribution)
        if not named or not all(is_distribution(part) for _, part in named):
            kinds = [type(part).__name__ for _, part in named]
            raise TypeError(f"parts must be a pytree of one or more distributions, got {kinds}")
        checks.check_same_shape(
            **{
                f"batch of parts{jax.tree_util.keystr(path)}": batch_of(part)
                for path, part in named
            }
        )
        flat = [part for _, part in named]
        groups = [(g, stack([flat[i] for i in g], -2)) for g in group_equal(map(_kind, flat))]
        self._set(parts=_hold(jax.tree.structure(parts, is_leaf=is_distribution), groups))

    @property  # type: ignore[no-redef]
    def parts(self) -> PyTree:
        """The distributions, as they were given."""
        return self._spread([part for _, part in self._groups()], -2)

    def mode(self) -> PyTree:
        """Each part's mode."""
        return self._spread([part.mode() for _, part in self._groups()])

    def log_prob(self, x: PyTree) -> jax.Array:
        """The sum of the parts' log-probabilities of `x`, which has the structure of `parts`."""
        return self._total([part.log_prob(piece) for part, piece in self._with_pieces(x)])

    def entropy(self) -> jax.Array:
        """The sum of the parts' entropies."""
        return self._total([part.entropy() for _, part in self._groups()])

    def to_action(self, x: PyTree) -> PyTree:
        """Each part's action."""
        return self._spread([part.to_action(piece) for part, piece in self._with_pieces(x)])

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        group, part = self._groups()[0]
        return batch_of(part).shape[: -1 if len(group) > 1 else None]

    def _kl(self, other: Self) -> jax.Array:
        self._pieces("other", vars(other)["parts"])
        (groups, ps), (other_groups, qs) = (zip(*d._groups(), strict=True) for d in (self, other))
        if groups == other_groups:
            return self._total([p.kl(q) for p, q in zip(ps, qs, strict=True)])
        pairs = zip(*(self._pieces("other", d.parts) for d in (self, other)), strict=True)
        return functools.reduce(jnp.add, [p.kl(q) for p, q in pairs])

    def _barrier(self) -> jax.Array | None:
        pairs = [(batch_of(part).shape, part._barrier()) for _, part in self._groups()]
        if all(x is None for _, x in pairs):
            return None
        return self._total([jnp.zeros(shape) if x is None else x for shape, x in pairs])

    def _noise(self, key: jax.Array) -> PyTree:
        keys = jax.random.split(key, self._structure().num_leaves)

        def draw(group: Group, part: Distribution) -> PyTree:
            if len(group) == 1:
                return draw_noise(part, keys[group[0]])
            one = jax.eval_shape(
                lambda stacked: jax.tree.map(lambda x: x[..., 0, :], stacked), part
            )
            return jax.vmap(functools.partial(draw_noise, one))(keys[np.array(group)])

        return [draw(group, part) for group, part in self._groups()]

    def _sample(self, noise: PyTree) -> PyTree:
        each = jax.vmap(sample_from_noise, (-2, 0), len(self._batch_shape))
        return self._spread(
            [
                sample_from_noise(part, own) if len(group) == 1 else each(part, own)
                for (group, part), own in zip(self._groups(), noise, strict=True)
            ]
        )

    def _flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        """Stacks stay stacks under every transformation."""
        return [vars(self)[name] for name in self._traced], self._statics()

    def _structure(self) -> Any:
        return jax.tree.structure(vars(self)["parts"], is_leaf=is_distribution)

    def _groups(self) -> list[tuple[Group, Distribution]]:
        """Each lone part or stack of parts, after its places among the parts."""
        held = jax.tree.leaves(vars(self)["parts"], is_leaf=is_distribution)
        groups = [
            (x.group, x.stacked) if isinstance(x, _Stack) else ((i,), x) for i, x in enumerate(held)
        ]
        return [(group, part) for group, part in groups if part is not None]

    def _pieces(self, name: str, tree: PyTree) -> list[PyTree]:
        try:
            return list(self._structure().flatten_up_to(tree))
        except ValueError as error:
            message = f"{name} must have the structure of parts, {self._structure()}"
            raise ValueError(message) from error

    def _with_pieces(self, x: PyTree) -> list[tuple[Distribution, PyTree]]:
        """Pairs each of `_groups` with its share of `x`, stacked likewise."""
        pieces = self._pieces("x", x)

        def share(group: Group) -> PyTree:
            if len(group) == 1:
                return pieces[group[0]]
            named = {f"part {i} of x": checks.as_array("x", pieces[i]) for i in group}
            checks.check_same_shape(**named)
            arrays = list(named.values())
            return stack(arrays, min(len(self._batch_shape), arrays[0].ndim))

        return [(part, share(group)) for group, part in self._groups()]

    def _spread(self, results: list[PyTree], axis: int | None = None) -> PyTree:
        """From a result for each of `_groups` to one for each part."""
        by_place: dict[int, PyTree] = {}
        axis = len(self._batch_shape) if axis is None else axis
        for (group, _), result in zip(self._groups(), results, strict=True):
            by_place |= zip(group, unstack(result, len(group), axis), strict=True)
        return self._structure().unflatten(by_place[i] for i in sorted(by_place))

    def _total(self, results: list[jax.Array]) -> jax.Array:
        pairs = zip(self._groups(), results, strict=True)
        return functools.reduce(
            jnp.add, [x.sum(-1) if len(group) > 1 else x for (group, _), x in pairs]
        )


class _Stack(Distribution):
    """Stands in a `Joint` for each of many equal parts, so that a program does not grow with them.

    Attributes:
        stacked: At the group's first place, all its parts along a last batch axis. Else `None`.
        group: The places of those parts.
    """

    stacked: Distribution | None
    group: Group = static(())

    def __init__(self, stacked: Distribution | None, group: Group) -> None:
        self._set(stacked=stacked, group=group)


jax.export.register_pytree_node_serialization(
    _Stack,
    serialized_name="rljax.Joint.Stack",
    serialize_auxdata=lambda statics: json.dumps(statics).encode(),
    deserialize_auxdata=lambda text: tuple(map(tuple, json.loads(text))),
)


def joint_of_groups(structure: Any, groups: list[tuple[Group, Distribution]]) -> Joint:
    """A `Joint` of parts that are stacked already, each group along a last batch axis."""
    return Joint._unflatten((), [_hold(structure, groups)])


def _hold(structure: Any, groups: list[tuple[Group, Distribution]]) -> PyTree:
    """What a `Joint` keeps in place of its parts."""
    held: dict[int, Distribution] = {}
    for group, part in groups:
        for i in group:
            held[i] = part if len(group) == 1 else _Stack(part if i == group[0] else None, group)
    return structure.unflatten(held[i] for i in range(len(held)))


def _kind(part: Distribution) -> Hashable:
    """Equal for parts that can be stacked. A user's subclass is like no other part."""
    if type(part) not in (Categorical, Normal, TanhNormal, Beta):
        return object()
    leaves, structure = jax.tree.flatten(part)
    return structure, tuple((x.shape, x.dtype) for x in leaves)
