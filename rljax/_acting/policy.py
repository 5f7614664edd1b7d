"""From raw observations to the actions that an environment takes."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from rljax._core.distributions import Categorical, Joint
from rljax._core.records import PyTree, Record, static
from rljax._core.spaces import Box, Discrete, fit_to_space
from rljax._core.trees import same_structure
from rljax._networks.contract import AnyNetwork, apply_batch
from rljax._training.normalizers import initial_obs_stats, normalize_obs


@dataclasses.dataclass(frozen=True)
class Policy:
    """A network in an action space. Its `weights` are the pair `(params, obs_stats)`."""

    network: AnyNetwork
    action_space: PyTree

    def distribution(self, weights: PyTree, obs: PyTree, carry: PyTree) -> tuple[Any, PyTree]:
        """For raw observations and carries with leaves `[B, ...]`."""
        params, obs_stats = weights
        out, carry = apply_batch(self.network, params, normalize_obs(obs_stats, obs), carry)
        return out.distribution, carry

    def act(
        self, weights: PyTree, obs: PyTree, carry: PyTree, pick: Callable[[Any], PyTree]
    ) -> tuple[PyTree, PyTree, PyTree]:
        """Returns what `pick` drew from the distribution, the action made of it, and the carry."""
        distribution, carry = self.distribution(weights, obs, carry)
        sample = pick(distribution)
        return sample, self.to_action(distribution, sample), carry

    def to_action(self, distribution: Any, sample: PyTree) -> PyTree:
        _check_fit(self.action_space, distribution)
        return jax.vmap(partial(fit_to_space, self.action_space))(distribution.to_action(sample))

    def noise(self, keys: jax.Array, weights: PyTree, obs: PyTree, carry: PyTree) -> PyTree:
        """The randomness of one step for each key. Of the other arguments, only shapes count."""
        first, _ = self.distribution(weights, obs, carry)
        return jax.vmap(getattr(first, "_noise", lambda key: key))(keys)

    def standalone(self, normalize: bool) -> AnyNetwork:
        """A network of raw observations. If `normalize`, its parameters include the statistics."""
        network, (parts, structure) = self.network, jax.tree.flatten(self.action_space)

        def init(key: jax.Array, obs: PyTree) -> PyTree:
            params = network.init(key, obs)
            return {"params": params, "obs_stats": initial_obs_stats(obs)} if normalize else params

        def apply(params: PyTree, obs: PyTree, *carry: PyTree) -> tuple[Any, ...]:
            if normalize:
                params, obs = params["params"], normalize_obs(params["obs_stats"], obs)
            distribution, *rest = network.apply(params, obs, *carry)
            if any(isinstance(part, Box) for part in parts):
                distribution = _InSpace(inner=distribution, space=(tuple(parts), structure))
            return distribution, *rest

        return dataclasses.replace(network, init=init, apply=apply)


def with_noise(distribution: Any, noise: PyTree) -> PyTree:
    """A sample, from one step of `Policy.noise`. A user's own distribution gets a key."""
    return getattr(distribution, "_sample", distribution.sample)(noise)


def picker(key: jax.Array, greedy: bool) -> Callable[[Any], PyTree]:
    return lambda distribution: distribution.mode() if greedy else distribution.sample(key)


class _InSpace(Record):
    """A distribution whose `to_action` also gives each `Box` its shape and bounds."""

    inner: Any
    space: Any = static(None)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)

    def kl(self, other: Any) -> jax.Array:
        return self.inner.kl(other.inner if isinstance(other, _InSpace) else other)

    def to_action(self, x: PyTree) -> PyTree:
        parts, structure = self.space
        fit: Any = partial(fit_to_space, structure.unflatten(parts))
        for _ in jax.eval_shape(self.inner.entropy).shape:
            fit = jax.vmap(fit)
        return fit(self.inner.to_action(x))


def _check_fit(space: PyTree, distribution: Any) -> None:
    """Refuses a batch of distributions whose actions are not those of `space`."""
    action = jax.eval_shape(lambda d: d.to_action(d.mode()), distribution)
    fits = same_structure(action, space)
    for part, x in zip(jax.tree.leaves(space), jax.tree.leaves(action), strict=False):
        fits &= x.ndim == 1 if isinstance(part, Discrete) else x.size == len(x) * part.low.size
    heads = jax.tree.leaves(
        distribution, is_leaf=lambda d: hasattr(d, "to_action") and not isinstance(d, Joint)
    )
    for part, head in zip(jax.tree.leaves(space), heads, strict=False):
        if isinstance(head, Categorical):
            fits &= part == Discrete(head.logits.shape[-1])
    if not fits:
        shapes = jax.tree.map(lambda x: x.shape[1:], distribution)
        raise ValueError(f"the network's {shapes} does not fit the action_space {space}")
