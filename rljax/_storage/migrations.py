"""What each format version changed, and so how an older file is brought up to date."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

Settings = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Setting:
    """A key of config.json. `before` gives, from an older file's other keys, what its run did."""

    version: int
    name: str
    before: Callable[[Settings], Any]


MIGRATIONS = (
    Setting(2, "reward_clip", lambda run: 10.0 if run.get("normalize_rewards") is True else None),
)
VERSION = max(entry.version for entry in MIGRATIONS)


def upgrade_settings(stored: Settings, version: int, wanted: Collection[str]) -> dict[str, Any]:
    """A config.json of `version`, with those of the `wanted` keys that came later."""
    later = [entry for entry in MIGRATIONS if entry.version > version and entry.name in wanted]
    return {entry.name: entry.before(stored) for entry in later} | dict(stored)
