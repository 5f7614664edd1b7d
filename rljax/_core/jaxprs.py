"""What a traced function shows about its own work."""

import math
from collections.abc import Iterable
from typing import Any

from jax.extend.core import Jaxpr, Var, jaxprs_in_params

# The turns that a loop of unknown length is taken to make.
GUESSED_TURNS = 100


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
