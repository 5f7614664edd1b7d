"""The one linear recurrence: backwards in time for every return, and forwards for `mingru`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from rljax._core.checks import check_choice, check_time_axis
from rljax._core.scan_cpu import scan_in_place


class Span(NamedTuple):
    """Consecutive steps, as the map from the sum after them to the sum at their first."""

    total: jax.Array
    decay: jax.Array
    cut: jax.Array

    def apply(self, later: jax.Array) -> jax.Array:
        # A select, so that a NaN beyond the cut stays there.
        return self.total + self.decay * jnp.where(self.cut, 0, later)

    def join(self, later: "Span") -> "Span":
        decay = self.decay * jnp.where(self.cut, 0, later.decay)
        return Span(self.apply(later.total), decay, self.cut | later.cut)


def reverse_scan(
    x: jax.Array,
    decay: jax.Array | float,
    cut: jax.Array | None = None,
    *,
    mask: jax.Array | None = None,
    axis: int = 0,
    method: str = "auto",
    stop_gradient: bool = False,
) -> jax.Array:
    """`y[t] = x[t] + decay[t] * y[t + 1]`, or `x[t]` alone at a cut and at the last step.

    `x` is a float array, and the rest have its shape; `decay` may be a scalar, and may pass 1.
    Where `mask` is false, `x` and `cut` must be 0, and `y[t]` is `y[t + 1]`. With
    `stop_gradient` the result is a constant, which "auto" computes faster on a CPU.
    """
    check_choice("method", method, ("auto", "scan", "parallel"))
    axis = check_time_axis(axis, x.shape)
    decay = jnp.asarray(decay, x.dtype)
    cut = jnp.zeros_like(x, bool) if cut is None else cut
    if mask is not None:
        decay = jnp.where(mask, decay, 1)
    if decay.ndim:
        decay = jnp.where(cut, 0, decay)
    # Inside shard_map, the running sum varies over every mesh axis that any input varies over.
    x = x + jnp.zeros_like(decay) + jnp.zeros_like(cut, x.dtype)
    steps = lax.stop_gradient(Span(x, decay, cut)) if stop_gradient else Span(x, decay, cut)
    if method == "auto":
        on_cpu = _in_place if stop_gradient else _sequential
        return lax.platform_dependent(
            steps, cpu=lambda s: on_cpu(s, axis), default=lambda s: _parallel(s, axis)
        )
    return _sequential(steps, axis) if method == "scan" else _parallel(steps, axis)


@jax.custom_jvp
def forward_scan(first: jax.Array, x: jax.Array, decay: jax.Array, cut: jax.Array) -> jax.Array:
    """`y[t] = x[t] + decay[t] * y[t - 1]`, from `y[-1] = first`; or `x[t]` alone at a cut.

    Time is axis 0, and `x`, `decay` and `cut` have one shape.
    """
    return _forwards(first, Span(x, decay, cut))


@forward_scan.defjvp
def _forward_scan_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The same recurrence once more, so that a gradient stores nothing in the loop."""
    (first, _, decay, cut), (d_first, dx, d_decay, _) = primals, tangents
    y = forward_scan(*primals)
    before = jnp.where(cut, 0, jnp.concatenate([first[None], y[:-1]]))
    return y, _forwards(d_first, Span(dx + d_decay * before, decay, cut))


def _forwards(first: jax.Array, steps: Span) -> jax.Array:
    total = steps.total.at[0].set(Span(*(a[0] for a in steps)).apply(first))
    return lax.platform_dependent(
        steps._replace(total=total),
        cpu=lambda s: _sequential(s, 0, reverse=False),
        default=lambda s: _parallel(s, 0, reverse=False),
    )


def _sequential(steps: Span, axis: int, reverse: bool = True) -> jax.Array:
    def step(later: jax.Array, row: Span) -> tuple[jax.Array, jax.Array]:
        y = row.apply(later)
        return y, y

    length = steps.total.shape[axis]
    rows = Span(*(jnp.moveaxis(a, axis, 0) if a.ndim else jnp.full(length, a) for a in steps))
    _, y = lax.scan(step, jnp.zeros_like(rows.total[0]), rows, reverse=reverse)
    return jnp.moveaxis(y, 0, axis)


def _parallel(steps: Span, axis: int, reverse: bool = True) -> jax.Array:
    steps = steps._replace(decay=jnp.where(steps.cut, 0, steps.decay))
    spans = lax.associative_scan(lambda later, span: span.join(later), steps, reverse, axis)
    # Fused into a reduction that reads them, the sums compile for minutes on a GPU and run slowly.
    return lax.optimization_barrier(spans.total)


def _in_place(steps: Span, axis: int) -> jax.Array:
    mesh = jax.typeof(steps.total).sharding.mesh
    # The tiles reshape the batch, which an array that is spread over a mesh may not allow.
    if steps.total.size and (mesh.empty or mesh.are_all_axes_manual):
        return scan_in_place(*steps, axis)
    return _sequential(steps, axis)
