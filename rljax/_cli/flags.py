"""The command's arguments."""

import argparse
import contextlib
import json
import re
from collections.abc import Iterable, Sequence
from importlib import metadata
from typing import Any, NoReturn

from rljax._core.checks import nearest
from rljax._runs import folders, schema
from rljax._runs.schema import Setting, Settings, count, flag

_Groups = dict[str, dict[str, Setting]]
_PLACEHOLDERS = {int: "N", float: "X", str: "NAME", dict: "NAME=VALUE"}
_OWN_PLACEHOLDERS = dict.fromkeys(("out", "resume", "init_from"), "DIR") | {
    "devices": "N|all",
    "opponent": "random|DIR",
    "eval_every": "STEPS",
    "video": "FILE.gif",
}
# As a bare word, Python's False would be text, and so true.
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}


def _training_groups(command: str) -> _Groups:
    ppo, vpg = schema.FIELDS["ppo"], schema.FIELDS["vpg"]
    out = {"out": Setting(str, "A folder or a URL to write to; by default a new one under runs/.")}
    out["resume"] = Setting(str, "Continue what this folder holds.")
    out["hosts"] = Setting(bool, "Join a pod's other hosts, with jax.distributed.initialize().")
    return {
        "run": out | schema.RUN | schema.BY_COMMAND[command],
        "both algorithms": {name: setting for name, setting in ppo.items() if name in vpg},
        "ppo": {name: setting for name, setting in ppo.items() if name not in vpg},
        "vpg": {name: setting for name, setting in vpg.items() if name not in ppo},
        "network": schema.NETWORK,
    }


_EVALUATION = {
    "num_episodes": count("By default the run's --eval-episodes."),
    "best": Setting(bool, "Play the best state of --eval-every, or of a sweep."),
    "opponent": Setting(str, "By default the run's own.", optional=True),
    "video": Setting(str, "Also draw one episode; needs Pillow."),
    "greedy": Setting(bool, "Take the likeliest action (the default), or sample."),
    "max_steps": count("Cut episodes off here; by default at the run's --max-steps."),
    "seed": count("By default the run's own.", low=0, high=2**32 - 1),
    "json": Setting(bool, "Print one JSON object and nothing else."),
}
_PICTURE = {
    "metric": Setting(str, "A column of metrics.csv; episode_return by default."),
    "out": Setting(str, "The picture's file: .png, .svg or .pdf."),
}
COMMANDS: dict[str, tuple[str, _Groups]] = {
    "train": ("Train one agent, or continue a run.", _training_groups("train")),
    "sweep": ("Train a grid of settings on several seeds, and rank.", _training_groups("sweep")),
    "evaluate": ("Play episodes with a run's last checkpoint.", {"evaluation": _EVALUATION}),
    "plot": (
        "Draw learning curves; runs that differ only in seed share a band.",
        {"picture": _PICTURE},
    ),
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation would break when a later release adds a flag.
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)
        # Before Python 3.14, argparse takes -1e-3 for a flag.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="rljax", description="On-policy reinforcement learning in JAX.")
    # `python -m rljax` also runs from a checkout that is not installed.
    with contextlib.suppress(metadata.PackageNotFoundError):
        parser.add_argument("--version", action="version", version=metadata.version("rljax"))
    commands = parser.add_subparsers(dest="command", required=True)
    for command, (summary, groups) in COMMANDS.items():
        target = {"evaluate": "DIR", "plot": "DIR [DIR ...]"}.get(command, "ENV")
        usage = f"rljax {command} {target} [flags]"
        sub = commands.add_parser(
            command, prog=f"rljax {command}", usage=usage, help=summary, description=summary
        )
        if target == "ENV":
            sub.add_argument("env", metavar="ENV", nargs="?", help=schema.ENV.help)
            sub.epilog = (
                "Defaults follow from the environment; a run's config.json lists them all. The "
                "value None turns an optional number off, as in --max-grad-norm None."
            )
        else:
            nargs = "+" if command == "plot" else 1
            sub.add_argument("folders", metavar="DIR", nargs=nargs, help="A run's folder.")
        for title, settings in groups.items():
            group = sub.add_argument_group(title)
            for name, setting in settings.items():
                group.add_argument(flag(name), **_options(command, name, setting))
    return parser


def parse(argv: Sequence[str]) -> tuple[str, Settings]:
    """Returns the command and the flags that were given, as their types."""
    namespace, unknown = make_parser().parse_known_args(argv)
    flags = vars(namespace)
    command = flags.pop("command")
    known = {name: x for group in COMMANDS[command][1].values() for name, x in group.items()}
    if unknown:
        raise ValueError(_explain(unknown[0], list(argv), command, known))
    for name in flags.keys() & known.keys():
        if name == "env_option":
            flags |= _env_options(command, flags[name])
        elif name == "devices" and flags[name].lower() == "all":
            flags[name] = None
        elif command == "sweep" and known[name].traced:
            values = [known[name].read(flag(name), text) for text in flags[name]]
            flags[name] = values if len(values) > 1 else values[0]
        else:
            flags[name] = known[name].read(flag(name), flags[name])
    # These are stored, and must hold wherever the run is resumed from.
    for name in ("opponent", "init_from"):
        if flags.get(name) is not None and (name, flags[name]) != ("opponent", "random"):
            flags[name] = str(folders.local(flags[name]).resolve())
    return command, flags


def _options(command: str, name: str, setting: Setting) -> dict[str, Any]:
    options: dict[str, Any] = {"help": setting.help.replace("%", "%%")}
    if setting.kind is bool:
        action = (
            "store_true" if name in ("json", "best", "hosts") else argparse.BooleanOptionalAction
        )
        return options | {"action": action}
    usual = _PLACEHOLDERS[setting.item if setting.kind is list else setting.kind]
    own = "FILE" if (command, name) == ("plot", "out") else _OWN_PLACEHOLDERS.get(name)
    options["metavar"] = own or "|".join(setting.choices) or usual
    if setting.kind is list:
        options |= {"nargs": "*", "action": "extend"}
    if setting.kind is dict or (command == "sweep" and setting.traced):
        options |= {"nargs": "+", "action": "extend"}
    return options


def _explain(word: str, argv: list[str], command: str, known: dict[str, Setting]) -> str:
    """Why `word` was left over."""
    flags = {flag(name): setting for name, setting in known.items()}
    if word.startswith("--"):
        return f"{command} has no flag {word}.{nearest(word.partition('=')[0], flags)}"
    for before in (argv[i - 2] for i in range(2, len(argv)) if argv[i] == word):
        if before in flags and flags[before].traced:
            return f"{before} takes one value; `rljax sweep` takes several"
        if before in flags and command == "sweep":
            return (
                f"{before} takes one value: only the algorithm's real numbers can vary within one "
                "compiled program. Run a sweep for each value"
            )
    return f"unexpected argument {word!r} (see rljax {command} --help)"


def _env_options(command: str, words: Iterable[str]) -> Settings:
    """The setting `env_option` and, if a sweep has a name twice, `swept_options`."""
    values: dict[str, list[Any]] = {}
    for word in words:
        name, equals, text = (part.strip() for part in word.partition("="))
        if not (name and equals and text):
            raise ValueError(f"--env-option takes NAME=VALUE, got {word!r}")
        values.setdefault(name, []).append(_option_value(name, text))
    fixed = {name: x[0] for name, x in values.items() if len(x) == 1}
    settings = {"env_option": schema.RUN["env_option"].read("--env-option", fixed)}
    if swept := {name: x for name, x in values.items() if len(x) > 1}:
        if command != "sweep":
            raise ValueError(f"--env-option gives {min(swept)} twice; `rljax sweep` takes several")
        settings["swept_options"] = schema.SWEPT["swept_options"].read("--env-option", swept)
    return settings


def _option_value(name: str, text: str) -> Any:
    """JSON or a bare word, and never code."""
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    # People also write numbers as JSON does not: +1, .5 and 1_000.
    for read in (json.loads, int, float):
        with contextlib.suppress(ValueError, RecursionError):
            return read(text)
    if not re.fullmatch(r"[\w.:/~+-]+", text):
        raise ValueError(
            f"--env-option {name} must be JSON or a bare word, got {text[:60]!r}. In a shell, put "
            """single quotes round JSON, as in 'size=[4, 4]' or 'title="two words"'"""
        )
    return text
