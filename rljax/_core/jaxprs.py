"""What a traced function shows about its work and its inputs."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, Var, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

# The turns that a loop of unknown length is taken to make.
GUESSED_TURNS = 100
# Among the origins of an array whose numbers are not just those of an input.
COMPUTED = "computed"
_KEEP_NUMBERS = {"reshape", "squeeze", "broadcast_in_dim", "copy", "stop_gradient", "pvary"}


def is_read(function: Callable[..., Any], *args: Any) -> Any:
    """`args`, with each leaf replaced by whether `function`'s result depends on it."""
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    flags = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
    return jax.tree.unflatten(jax.tree.structure(args), flags)


def arguments_of(name: str, jaxpr: Jaxpr, origins: list[set[Any]]) -> Iterator[list[set[Any]]]:
    """For each call of the jitted function `name`, its arguments' origins, given the inputs'."""
    # From the end, since a `cond`'s first operand is no input of its branches.
    known = dict(zip(jaxpr.invars[::-1], origins[::-1], strict=False))
    for eqn in jaxpr.eqns:
        given = [known.get(v, set()) if isinstance(v, Var) else set() for v in eqn.invars]
        if eqn.params.get("name") == name:
            yield given
        for inner in jaxprs_in_params(eqn.params):
            yield from arguments_of(name, inner, given)
        own = set() if eqn.primitive.name in _KEEP_NUMBERS else {COMPUTED}
        known |= dict.fromkeys(eqn.outvars, own.union(*given))


def dependents(jaxpr: Jaxpr, inputs: Iterable[Var]) -> set[Var]:
    """`inputs`, and every variable that may depend on one of them."""
    reached = set(inputs)
    for eqn in jaxpr.eqns:
        if any(isinstance(v, Var) and v in reached for v in eqn.invars):
            reached.update(eqn.outvars)
    return reached


def work(jaxpr: Jaxpr) -> float:
    """The numbers that its operations read and write, all told. A callback's are infinite."""
    total: float = _size(jaxpr.outvars)
    for eqn in jaxpr.eqns:
        if "callback" in eqn.primitive.name:
            return math.inf
        turns = GUESSED_TURNS if eqn.primitive.name == "while" else eqn.params.get("length", 1)
        total += _size([*eqn.invars, *eqn.outvars])
        total += turns * sum(map(work, jaxprs_in_params(eqn.params)))
    return total


def _size(variables: Iterable[Any]) -> int:
    # An effect's token has no shape.
    return sum(math.prod(getattr(v.aval, "shape", ())) for v in variables)
