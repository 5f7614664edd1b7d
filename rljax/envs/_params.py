"""What every `with_params` refuses."""

from collections.abc import Collection, Mapping
from typing import Any

from rljax.envs._lookup import nearest


def check_params(
    task: str, params: Any, known: Collection[str], bounds: Collection[str] = ()
) -> None:
    """Refuses a name that is not `known`, or is one of the `bounds` of the action space."""
    if not isinstance(params, Mapping):
        raise TypeError(f"{task}'s parameters must be a dict from names to numbers, got {params!r}")
    allowed = sorted(set(known) - set(bounds))
    for name in params:
        if name in bounds:
            raise ValueError(
                f"{task}'s {name!r} sets its action space, so it cannot be a parameter. Give it "
                "as an option when you build the environment."
            )
        if name not in known:
            raise ValueError(
                f"{task} has no parameter {name!r}.{nearest(str(name), allowed)}"
                f" Its parameters: {', '.join(allowed) or 'none'}."
            )
