"""What an algorithm's hooks are given, and the checks of what they return."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from rljax._algorithms.algorithm import Algorithm, Apply, Metrics
from rljax._algorithms.trajectory import Trajectory
from rljax._core.records import PyTree, Record, replace_unchecked
from rljax._core.trees import is_float, name_of, same_structure, select, with_fixed_dtypes
from rljax._learning.batching import Batcher
from rljax._learning.placement import Role, roles_of_steps
from rljax._learning.state import LearnerState
from rljax._networks.contract import Output
from rljax._networks.model import Entropies, Scores, storable

State = TypeVar("State", bound=LearnerState)


def hook_key(key: jax.Array, index: int) -> jax.Array:
    """The same on every device. It counts down from the top, since `split` counts up from 0."""
    return jax.random.fold_in(key, jnp.uint32(2**32 - 1 - index))


def call_hook(
    algorithm: Algorithm,
    name: str,
    key: jax.Array,
    state: State,
    batcher: Batcher,
    steps: Trajectory,
    *others: Metrics,
) -> tuple[State, Any, jax.Array | int]:
    """Calls `prepare` or `finish`. Returns its two results, and 1 if its state was undone."""
    # In new containers, since a hook may write into a dict.
    given, steps, others = jax.tree.map(lambda x: x, (state, steps, others))
    apply = with_normalize(_apply(batcher, steps), state)
    result = getattr(algorithm, name)(key, given, apply, steps, *others)
    source, second = f"{type(algorithm).__name__}.{name}", (*others, steps)[0]
    kinds = [type(x) for x in result] if isinstance(result, tuple) else type(result)
    if kinds != [type(state), type(second)]:
        wanted = "metrics" if others else "trajectory"
        raise TypeError(f"{source} must return (state, {wanted}), got {kinds}")
    state, undone = _accept(source, state, result[0])
    return state, result[1], undone


def _accept(source: str, before: State, after: State) -> tuple[State, jax.Array | int]:
    """`after`, unless it has a new NaN or infinity. A leaf that did not change costs nothing."""
    if not same_structure(before, after):
        old, new = ({name_of(p) for p, _ in jax.tree.leaves_with_path(x)} for x in (before, after))
        raise ValueError(
            f"{source} changed the state's structure, at {sorted(old ^ new)}; make each entry of "
            "learned in init_state, and keep the others: learned=state.learned | {...}"
        )
    spoilt = []

    def convert(path: tuple[Any, ...], old: jax.Array, new: Any) -> jax.Array:
        if new is old:
            return old
        new = jnp.asarray(new)
        if new.shape != old.shape or (is_float(new) and not is_float(old)):
            raise ValueError(
                f"{source} made state.{name_of(path)} {jax.typeof(new).str_short()}, but it must "
                f"stay {jax.typeof(old).str_short()}, as init made it"
            )
        if is_float(old):
            new = new.astype(old.dtype)
            is_new = (jnp.isnan(new) & ~jnp.isnan(old)) | (jnp.isinf(new) & (new != old))
            spoilt.append(is_new.any())
        return new

    after = jax.tree.map_with_path(convert, before, after)
    undone = jnp.array(spoilt, bool).any()
    state = jax.tree.map(lambda a, b: a if b is a else select(~undone, b, a), before, after)
    return state, undone.astype(jnp.int32) if spoilt else 0


def added_metrics(algorithm: Algorithm, given: Metrics, returned: Metrics) -> Metrics:
    """What `finish` added to the metrics that it was `given`."""
    added = with_fixed_dtypes({k: x for k, x in returned.items() if x is not given.get(k)})
    check_metric_names(algorithm, added, lambda name: name in given)
    for name, x in added.items():
        if jnp.shape(x) != ():
            raise ValueError(
                f"{type(algorithm).__name__}.finish's metric {name!r} must be a scalar, got shape "
                f"{jnp.shape(x)}"
            )
    return added


def check_metric_names(
    algorithm: Algorithm, metrics: Metrics, is_taken: Callable[[str], bool]
) -> None:
    for name in filter(is_taken, metrics):
        raise ValueError(
            f"{type(algorithm).__name__} reports a metric {name!r}, which would replace rljax's "
            "own; give it another name, and pass rljax's on untouched, not through jit or cond"
        )


def with_normalize(apply: Any, state: LearnerState) -> Apply:
    # In its `__dict__`, from where `functools.wraps` copies it to a subclass's own `apply`.
    apply.normalize = state._normalize
    return apply


def is_next_obs(obs: PyTree, steps: Trajectory) -> bool:
    return same_arrays(obs, steps.next_obs) and not same_arrays(obs, steps.obs)


def same_arrays(a: PyTree, b: PyTree) -> bool:
    """Whether two pytrees hold the very same arrays."""
    return list(map(id, jax.tree.leaves(a))) == list(map(id, jax.tree.leaves(b)))


def _apply(batcher: Batcher, steps: Trajectory) -> Apply:
    """A hook's `apply`: as a loss's, but over `[T, B]`, a microbatch at a time on each device."""

    def apply(params: PyTree, obs: PyTree, *, successors: bool = False) -> Output:
        successors = successors or is_next_obs(obs, steps)
        for x in jax.tree.leaves(obs):
            if jnp.shape(x)[:2] != steps.reward.shape:
                raise ValueError(
                    f"apply takes an observation for each step, so {steps.reward.shape} must lead "
                    f"its shape, got {jnp.shape(x)}"
                )

        def run(read: Callable[[Output, Trajectory], PyTree], action: PyTree) -> PyTree:
            # A hook may take a gradient, which would otherwise keep every part's activations.
            @jax.checkpoint
            def of_part(params: PyTree, part: Trajectory) -> PyTree:
                return read(batcher.apply(params, part.extras, part, successors), part)

            def local(params: PyTree, steps: Trajectory) -> PyTree:
                return batcher.map(lambda part: of_part(params, part), steps)

            roles = [Role.WHOLE, roles_of_steps(type(steps))], Role.COLUMNS
            # `obs` must be cut into the same parts as the steps, so it rides along as their extras.
            inputs = params, steps.replace(extras=obs, action=action)
            return batcher.placement.per_device(local, *roles)(*inputs)

        def read(out: Output, part: Trajectory) -> PyTree:
            scores = out.distribution.log_prob(part.action), out.distribution.entropy()
            return out.replace(distribution=storable(out.distribution)), *scores

        def log_prob(action: PyTree) -> jax.Array:
            if same_arrays(action, steps.action):
                return of_chosen
            if isinstance(out.distribution, Entropies):
                return run(read, action)[1]
            return out.distribution.log_prob(action)

        # XLA drops what no one reads, so these two need no logits of the whole batch.
        out, of_chosen, entropy = run(read, steps.action)
        scores = Scores(log_prob, lambda: entropy)
        if isinstance(out.distribution, Entropies):
            return out.replace(distribution=scores)
        if isinstance(out.distribution, Record):
            return out.replace(distribution=replace_unchecked(out.distribution, **vars(scores)))
        return out

    return apply
