"""Prints one of the tables of docs/benchmarks.md: `python -m benchmarks [NAME]`, in a clone."""

import argparse
import pkgutil
from pathlib import Path

SUITES = {
    "recipe": "the recipe's scores on the tasks that it was chosen on",
    "long": "its scores on budgets of 5M and 10M steps, where it is wide",
    "textbook": "how many times fewer steps it takes than --preset cleanrl",
    "ablation": "what each of its parts is worth",
    "defaults": "its scores on other tasks",
    "options": "scores with other networks, distributions and algorithms",
    "recall": "scores of gru and mingru on tasks that need a memory",
    "agents": "scores of teams and in games",
    "published": "textbook PPO's scores beside published ones",
}
TABLES = {
    "speed": ("speed:training", "training speed beside peers, on the CPU or an accelerator"),
    "gae": ("speed:gae", "gae beside rlax"),
    "start": ("speed:start", "seconds from the README's first command to its end"),
    "folder": ("speed:folder", "what rljax.train and its folder cost, beside trainer.run"),
    "clock": ("clock:main", "seconds to the score at which a peer ends"),
    "kernels": ("kernels:main", "what an iteration would do on an H100, without one"),
    "memory": ("memory:main", "temporary memory of large models on a CPU"),
    "memory-h100": ("memory:main", "the same for an H100, without one"),
    **{name: ("learning:main", text) for name, text in SUITES.items()},
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    tables = parser.add_subparsers(dest="name", metavar="NAME")
    for name, (function, text) in TABLES.items():
        table = tables.add_parser(name, help=text, description=text)
        if name not in ("start", "folder") and not function.startswith("memory"):
            table.add_argument("--only", default="", help="a regular expression that picks rows")
        if function.startswith("speed"):
            table.add_argument("--turns", type=int, default=5, help="timings of each contender")
            table.add_argument("--beside", type=Path, help="another clone, to race as the peer")
        if function.startswith(("learning", "clock")):
            out = Path("runs", "clock" if name == "clock" else "learning")
            table.add_argument("--out", type=Path, default=out, help="where runs are kept")
        if name == "clock":
            table.add_argument("--tiny", action="store_true", help="only see that the races run")
        if name in SUITES:
            table.add_argument("--seeds", type=int, help="at most this many for a row")
    given = parser.parse_args()
    for args in [given] if given.name else [parser.parse_args([x]) for x in ("speed", "gae")]:
        pkgutil.resolve_name(f"benchmarks.{TABLES[args.name][0]}")(args)


if __name__ == "__main__":
    main()
