"""The `ActionModel` of Unity ML-Agents, as in release 0.28, with its parameters passed in.

B is the batch size and C the number of continuous actions. Where a model has no continuous part, or
no discrete one, that part is `None` in every record. The original's 1e-7 guards are not reproduced.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rljax._core import checks, distributions
from rljax._core.distributions.base import broadcast_parameter
from rljax.compat import _arrays

__all__ = [
    "ActionLogProbs",
    "ActionModel",
    "ActionSpec",
    "AgentAction",
    "CategoricalDistInstance",
    "DistInstances",
    "GaussianDistInstance",
]


class ActionSpec(NamedTuple):
    """C, and the size of each discrete branch. Move to a pytree of `Box` and `Discrete`."""

    continuous_size: int
    discrete_branches: Sequence[int]


class GaussianDistInstance(NamedTuple):
    """A diagonal Gaussian, `[B, C]`, before any squash. Move to `Normal` or `TanhNormal`."""

    mean: Any
    std: Any


class CategoricalDistInstance(NamedTuple):
    """A branch's logits `[B, n]`, −1e8 where forbidden. Move to `Categorical` and its mask."""

    logits: Any


class DistInstances(NamedTuple):
    """The Gaussian, and a list with one distribution a branch. Move to `Joint`."""

    continuous: GaussianDistInstance | None
    discrete: list[CategoricalDistInstance] | None


class AgentAction(NamedTuple):
    """Continuous actions `[B, C]`, and a list with each branch's, `[B, 1]` or `[B]`."""

    continuous_tensor: Any
    discrete_list: list[Any] | None


class ActionLogProbs(NamedTuple):
    """Log-probabilities by dimension `[B, C]`, by branch `[B]`, and of every choice `[B, n]`."""

    continuous_tensor: jax.Array | None
    discrete_list: list[jax.Array] | None
    all_discrete_list: list[jax.Array] | None


@dataclasses.dataclass(frozen=True)
class ActionModel:
    """Linear heads from an encoding to a Gaussian and to masked discrete branches.

    Move to `rljax.mlp` on a pytree of spaces. Its masks are exact, its log-probability and entropy
    are sums over all parts and dimensions, and under tanh it keeps the sample before the squash.

    Args:
        hidden_size: the width of the encoding.
        action_spec: an `ActionSpec`.
        conditional_sigma: log σ is a head held within [−20, 2], and not a free parameter.
        tanh_squash: continuous actions are the tanh of the Gaussian's samples.
        deterministic: acts with each branch's likeliest action and the Gaussian's mean, which is
            not squashed even under `tanh_squash`.

    Example:
        >>> import jax, numpy as np
        >>> from rljax.compat.mlagents import ActionModel, ActionSpec
        >>> model, key = ActionModel(4, ActionSpec(2, (3,))), jax.random.key(0)
        >>> params, inputs, masks = model.init(key), np.ones((1, 4)), [[0, 1, 0]]
        >>> action = model.sample_action(key, model.get_dists(params, inputs, masks))
        >>> log_probs, entropy_sum = model.evaluate(params, inputs, masks, action)
        >>> print(action.discrete_list[0], log_probs.discrete_list[0], entropy_sum.round(3))
        [[1]] [0.] [1.419]
    """

    hidden_size: int
    action_spec: ActionSpec
    conditional_sigma: bool = False
    tanh_squash: bool = False
    deterministic: bool = False

    def __post_init__(self) -> None:
        size, branches = self.action_spec
        checks.check_int("hidden_size", self.hidden_size)
        checks.check_int("continuous_size", size, 0)
        for branch in branches:
            checks.check_int("each of discrete_branches", branch)
        if not size and not len(branches):
            raise ValueError("action_spec has neither continuous actions nor a discrete branch")
        # A tuple, so that the model can be a static argument.
        object.__setattr__(self, "action_spec", ActionSpec(size, tuple(branches)))

    def init(self, key: jax.Array) -> dict[str, Any]:
        """Draws the parameters `"mu"`, `"log_sigma"` and the list `"branches"`.

        A head is `{"kernel": [hidden_size, n], "bias": [n]}`, and a free log σ is `[C]`.
        """
        size, branches = self.action_spec
        keys = iter(jax.random.split(key, 2 + len(branches)))

        def head(width: int, gain: float) -> dict[str, jax.Array]:
            kernel = jax.random.normal(next(keys), (self.hidden_size, width))
            return {"kernel": gain / math.sqrt(self.hidden_size) * kernel, "bias": jnp.zeros(width)}

        params: dict[str, Any] = {"branches": [head(width, 0.1) for width in branches]}
        if size:
            params["mu"] = head(size, 0.2)
            params["log_sigma"] = head(size, 0.2) if self.conditional_sigma else jnp.zeros(size)
        return params

    def get_dists(self, params: dict[str, Any], inputs: Any, masks: Any) -> DistInstances:
        """The distributions for `inputs` `[B, hidden_size]`.

        `masks` is `[B, sum of the branch sizes]`, 1 for allowed, or `None` to allow everything.
        A branch with nothing allowed is uniform. A model with no branch does not read it.
        """
        size, branches = self.action_spec
        inputs = _arrays.floats("inputs", inputs, (None, self.hidden_size))

        def linear(head: dict[str, jax.Array]) -> jax.Array:
            return inputs @ head["kernel"] + head["bias"][None]

        continuous = None
        if size:
            mean, log_sigma = linear(params["mu"]), params["log_sigma"]
            if self.conditional_sigma:
                log_sigma = jnp.clip(linear(log_sigma), -20, 2)
            std = jnp.broadcast_to(jnp.exp(log_sigma), mean.shape)
            continuous = GaussianDistInstance(mean, std)
        logits = [linear(head) for head in params["branches"]]
        if branches and masks is not None:
            masks = _arrays.flags("masks", masks, (len(inputs), sum(branches)))
            allowed = jax.lax.split(masks, branches, axis=1)
            logits = [jnp.where(m, x, -1e8) for m, x in zip(allowed, logits, strict=True)]
        return DistInstances(continuous, [CategoricalDistInstance(x) for x in logits] or None)

    def sample_action(self, key: jax.Array, dists: DistInstances) -> AgentAction:
        """Continuous actions `[B, C]`, and each branch's as int32 `[B, 1]`."""
        normal, branches = _core_distributions(dists)
        joint = distributions.Joint((normal, branches))
        continuous, discrete = joint.mode() if self.deterministic else joint.sample(key)
        if normal is not None and self.tanh_squash and not self.deterministic:
            continuous = jnp.tanh(continuous)
        return AgentAction(continuous, [x[:, None] for x in discrete] or None)

    def get_probs_and_entropy(
        self, action: AgentAction, dists: DistInstances
    ) -> tuple[ActionLogProbs, jax.Array]:
        """The action's log-probabilities, and the entropies `[B, parts]`.

        The Gaussian's column comes first, and is its entropy averaged over dimensions, with no
        correction for tanh. The log-probabilities do have that correction.
        """
        normal, branches = _core_distributions(dists)
        actions = [] if action.discrete_list is None else action.discrete_list
        if len(actions) != len(branches) or (action.continuous_tensor is None) != (normal is None):
            raise ValueError("action and dists must have the same parts and number of branches")
        continuous, entropies = None, [branch.entropy() for branch in branches]
        if normal is not None:
            continuous = self._continuous_log_probs(normal, action.continuous_tensor)
            entropies.insert(0, normal.entropy() / normal.loc.shape[1])
        chosen = [_branch_log_prob(b, x) for b, x in zip(branches, actions, strict=True)]
        every = [jax.nn.log_softmax(branch.logits) for branch in branches]
        return ActionLogProbs(continuous, chosen or None, every or None), jnp.stack(entropies, 1)

    def evaluate(
        self, params: dict[str, Any], inputs: Any, masks: Any, action: AgentAction
    ) -> tuple[ActionLogProbs, jax.Array]:
        """The action's log-probabilities, and the sum `[B]` of the entropy columns."""
        dists = self.get_dists(params, inputs, masks)
        log_probs, entropies = self.get_probs_and_entropy(action, dists)
        return log_probs, entropies.sum(1)

    def _continuous_log_probs(self, normal: distributions.Normal, x: Any) -> jax.Array:
        x = _arrays.floats("continuous_tensor", x, normal.loc.shape)[..., None]
        loc, log_scale = normal.loc[..., None], normal.log_scale[..., None]
        if not self.tanh_squash:
            return distributions.Normal(loc, log_scale).log_prob(x)
        # A saturated sample is exactly ±1, whose inverse is infinite.
        edge = 1 - jnp.finfo(x.dtype).epsneg
        unsquashed = jnp.arctanh(jnp.clip(x, -edge, edge))
        return distributions.TanhNormal(loc, log_scale).log_prob(unsquashed)


def _core_distributions(
    dists: DistInstances,
) -> tuple[distributions.Normal | None, list[distributions.Categorical]]:
    normal, branches, size = None, [], None
    if dists.continuous is not None:
        mean = _arrays.floats("mean", dists.continuous.mean, (None, None))
        checks.check_range("std", dists.continuous.std, 0)
        std = broadcast_parameter("std", _arrays.floats("std", dists.continuous.std), mean=mean)
        normal, size = distributions.Normal(mean, jnp.log(std)), len(mean)
    for i, branch in enumerate(dists.discrete or []):
        logits = _arrays.floats(f"discrete[{i}].logits", branch.logits, (size, None))
        branches.append(distributions.Categorical(logits))
        size = len(logits)
    if size is None:
        raise ValueError("dists has neither a continuous part nor a discrete one")
    return normal, branches


def _branch_log_prob(branch: distributions.Categorical, actions: Any) -> jax.Array:
    name, (size, n) = "each of discrete_list", branch.logits.shape
    actions = checks.as_array(name, actions)
    actions = _arrays.shaped(name, actions, (size, 1) if actions.ndim > 1 else (size,))
    _arrays.check_indices(name, checks.known_values(actions), n - 1)
    return branch.log_prob(actions.reshape(size))
