"""MuJoCo Playground's tasks, by name. They have Brax's interface."""

from collections.abc import Iterator, Mapping
from typing import Any

from rljax.envs._brax import Randomize, from_brax
from rljax.envs._lookup import check_name, check_options, require
from rljax.envs._protocol import Env


def make(name: str, /, randomize: Randomize | bool | None = None, **options: Any) -> Env:
    """A registered task. The other options override its configuration, nested or with dots.

    `randomize=True` takes the task's own randomiser.
    """
    registry = require("mujoco_playground", "playground").registry
    suites = registry.dm_control_suite, registry.locomotion, registry.manipulation
    check_name("playground", name, [task for suite in suites for task in suite.ALL_ENVS])
    if randomize is True and (randomize := registry.get_domain_randomizer(name)) is None:
        raise ValueError(
            f"playground:{name} has no randomiser of its own. In Python, pass a function of "
            "(model, keys) as randomize."
        )

    config = registry.get_default_config(name).lock()
    known = dict(_dotted(config.to_dict()))
    # Warp, Playground's default, needs an NVIDIA GPU and keeps state that all copies share.
    overrides = ({"impl": "jax"} if "impl" in known else {}) | dict(_dotted(options))
    check_options(f"playground:{name}", overrides, known)
    for option, value in overrides.items():
        try:
            config.update_from_flattened_dict({option: value})
        except TypeError:
            raise ValueError(
                f"playground:{name}'s option {option!r} must be like its default, "
                f"{known[option]!r}, got {value!r}"
            ) from None
    return from_brax(registry.load(name, config), randomize=randomize or None)


def _dotted(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if hasattr(value, "items"):
            yield from ((f"{name}.{inner}", x) for inner, x in _dotted(value))
        else:
            yield name, value
