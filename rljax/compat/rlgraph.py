"""RLgraph's sequence helper and advantage estimation, as at commit 8e5e6a4 on TensorFlow.

Arrays are flat, `[T]`. `sequence_indices` is true at each sequence's last step, and the final step
always ends one. A terminal that ends no sequence is ignored. No gradient flows through these.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax._core import returns, segments
from rljax.compat import _arrays

__all__ = [
    "bootstrap_values",
    "calc_gae_values",
    "calc_sequence_decays",
    "calc_sequence_lengths",
    "calc_td_errors",
    "reverse_apply_decays_to_sequence",
]


def calc_sequence_lengths(sequence_indices: Any) -> np.ndarray:
    """Host-only: one length for each sequence.

    Move to `rljax.segment_lengths`, which fills up to `[T]` with zeros and so runs under `jit`.

    Example:
        >>> from rljax.compat import rlgraph
        >>> print(rlgraph.calc_sequence_lengths([0, 1, 0, 0, 0]))
        [2 3]
    """
    lengths = np.asarray(segments.segment_lengths(_ends(sequence_indices)))
    return lengths[lengths > 0]


def calc_sequence_decays(sequence_indices: Any, decay: Any = 0.9) -> tuple[np.ndarray, jax.Array]:
    """Host-only: the sequences' lengths, and `decay ** position` `[T]`.

    Move to `rljax.segment_lengths` and `rljax.segment_decays`, which run under `jit`.

    Example:
        >>> from rljax.compat import rlgraph
        >>> print(*rlgraph.calc_sequence_decays([0, 1, 0], decay=0.5))
        [2 1] [1.  0.5 1. ]
    """
    _arrays.check_scalar("decay", decay)
    positions = segments.segment_positions(_ends(sequence_indices))
    decays = _arrays.floats("decay", decay) ** positions
    return calc_sequence_lengths(sequence_indices), jax.lax.stop_gradient(decays)


def reverse_apply_decays_to_sequence(
    values: Any, sequence_indices: Any, decay: Any = 0.9
) -> jax.Array:
    """y[t] = values[t] + decay · y[t+1] within each sequence, `[T]`.

    Move to `rljax.discounted_cumsum`, which is differentiable.

    Example:
        >>> from rljax.compat import rlgraph
        >>> print(rlgraph.reverse_apply_decays_to_sequence([1, 2, 4], [0, 1, 0], decay=0.5))
        [2. 2. 4.]
    """
    _arrays.check_scalar("decay", decay)
    ends = _ends(sequence_indices)
    values = _arrays.floats("values", values, ends.shape)
    return jax.lax.stop_gradient(_arrays.decayed_sum(values, decay, ends))


def bootstrap_values(
    rewards: Any, values: Any, terminals: Any, sequence_indices: Any, discount: Any = 0.99
) -> jax.Array:
    """The residuals δ[t] = r[t] + γ V[t+1] − V[t], `[T]`.

    At a sequence's end V[t+1] is 0 if the step is terminal, and otherwise the step's own V[t].
    Move to `rljax.td_errors`, which takes the value of the true successor.

    Example:
        >>> from rljax.compat import rlgraph
        >>> print(rlgraph.bootstrap_values([0, 0, 0], [1, 4, 8], [0, 1, 0], [0, 1, 0], 0.5))
        [ 1. -4. -4.]
    """
    _arrays.check_scalar("discount", discount, high=1)
    ends = _ends(sequence_indices)
    values = _arrays.floats("values", values, ends.shape)
    errors = returns.td_errors(
        _arrays.floats("rewards", rewards, ends.shape),
        values,
        jnp.where(ends, values, returns.shift_values(values, 0.0)),
        gamma=discount,
        terminated=_arrays.flags("terminals", terminals, ends.shape) & ends,
    )
    return jax.lax.stop_gradient(errors)


def calc_td_errors(
    baseline_values: Any,
    rewards: Any,
    terminals: Any,
    sequence_indices: Any,
    discount: Any = 1.0,
    clip_rewards: Any = 0.0,
) -> jax.Array:
    """As `bootstrap_values`, with the rewards held within ±`clip_rewards` unless that is 0.

    Move to `rljax.td_errors` on `jnp.clip(rewards, ...)`.

    Example:
        >>> from rljax.compat import rlgraph
        >>> print(rlgraph.calc_td_errors([1, 4], [9, -9], [0, 1], [0, 1], clip_rewards=1.0))
        [ 4. -5.]
    """
    _arrays.check_scalar("clip_rewards", clip_rewards)
    values = _arrays.floats("baseline_values", baseline_values, _ends(sequence_indices).shape)
    rewards = _arrays.floats("rewards", rewards, values.shape)
    rewards = jnp.where(clip_rewards == 0, rewards, jnp.clip(rewards, -clip_rewards, clip_rewards))
    return bootstrap_values(rewards, values, terminals, sequence_indices, discount)


def calc_gae_values(
    baseline_values: Any,
    rewards: Any,
    terminals: Any,
    sequence_indices: Any,
    discount: Any = 1.0,
    gae_lambda: Any = 1.0,
    clip_rewards: Any = 0.0,
) -> jax.Array:
    """A[t] = δ[t] + γ λ A[t+1] within each sequence, `[T]`, for the δ of `calc_td_errors`.

    Move to `rljax.gae`, with the ends that are not terminal as `truncated`.

    Example:
        >>> from rljax.compat import rlgraph
        >>> print(rlgraph.calc_gae_values([1, 4], [1, 1], [0, 1], [0, 1], gae_lambda=0.5))
        [ 2.5 -3. ]
    """
    _arrays.check_scalar("gae_lambda", gae_lambda)
    errors = calc_td_errors(
        baseline_values, rewards, terminals, sequence_indices, discount, clip_rewards
    )
    return reverse_apply_decays_to_sequence(errors, sequence_indices, discount * gae_lambda)


def _ends(sequence_indices: Any) -> jax.Array:
    return _arrays.with_final_end(_arrays.flags("sequence_indices", sequence_indices, (None,)))
