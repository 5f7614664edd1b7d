"""Writes api.md from the docstrings: `python docs/make_api.py`."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import rljax
from rljax._training.sweep import SweepResult

MODULES = [rljax, rljax.envs, rljax.plot, *(getattr(rljax.compat, n) for n in rljax.compat.__all__)]
HEADER = """# API reference

Built from the docstrings by `python docs/make_api.py`. The array functions share
[one set of conventions](functions.md#arguments), and every record has `.replace(**changes)`.
A method that several classes inherit is listed under the first.
"""


def members(module: ModuleType) -> Iterator[tuple[str, Any]]:
    """A module's public functions and classes, each class followed by its methods."""
    names = {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    if module is rljax:
        names["SweepResult"] = SweepResult
    for name, value in sorted(names.items(), key=lambda item: item[0].lower()):
        if inspect.ismodule(value) or (module is not rljax and value in vars(rljax).values()):
            continue
        yield name, value
        for method, function in inspect.getmembers(value) if inspect.isclass(value) else ():
            is_method = inspect.isfunction(function) and function.__name__ == method
            if is_method and not method.startswith("_"):
                yield f"{name}.{method}", function


def parameters(value: Any) -> list[inspect.Parameter]:
    """Without annotations, and with defaults that print alike in every version of JAX."""

    class Named(str):
        __repr__ = str.__str__

    def plain(p: inspect.Parameter) -> inspect.Parameter:
        named = callable(p.default) and p.default is not p.empty
        default = Named(p.default.__name__) if named else p.default
        return p.replace(annotation=p.empty, default=default)

    if getattr(value, "_is_protocol", False):
        return []
    listed = inspect.signature(value).parameters.values()
    return [plain(p) for p in listed if p.name != "self" and not p.name.startswith("_")]


def markdown(doc: str) -> str:
    """Turns the sections of a docstring into lists and code blocks."""

    def section(match: re.Match[str]) -> str:
        title, body = match[1], inspect.cleandoc("\n" + match[2])
        if title == "Example":
            return f"```pycon\n{body}\n```\n"
        items = re.sub(r"^(\w+(?:, \w+)*): ", r"- `\1`: ", body, flags=re.MULTILINE)
        return f"{title}:\n\n{items}\n"

    return re.sub(r"^(\w+):\n((?:    .*\n|\n(?=    ))+)", section, doc + "\n", flags=re.MULTILINE)


def page() -> str:
    parts, shown = [HEADER], {SweepResult.replace}
    for module in MODULES:
        parts.append(f"## {module.__name__}\n")
        for name, value in members(module):
            is_method = "." in getattr(value, "__qualname__", "")
            if value in shown or (is_method and not value.__doc__):
                continue
            shown.add(value)
            call = f"`{name.rpartition('.')[2]}{inspect.Signature(parameters(value))}`\n"
            parts += [f"###{'#' * is_method} {name}\n", call, markdown(inspect.getdoc(value))]
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
