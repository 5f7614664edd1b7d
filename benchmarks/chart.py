"""Draws the chart of docs/benchmarks.md from the `--json` files of gae.py and ppo.py."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("gae", "ppo", "picture"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    gae = {
        "{} × {}".format(*case["shape"]) + ", batch-major" * case["axis"]: case["speedup"]
        for case in json.loads(args.gae.read_text())["cases"]
    }
    ppo = {title: row["rljax"] for title, row in json.loads(args.ppo.read_text()).items()}
    figure, panels = plt.subplots(1, 2, figsize=(10, 2.8), layout="constrained")
    for axes, ratios, label in zip(
        panels,
        (gae, ppo),
        ("GAE, times as fast as rlax", "PPO, times as fast as Rejax"),
        strict=True,
    ):
        axes.bar_label(axes.barh(list(ratios), list(ratios.values())), fmt="%.2f×", padding=3)
        axes.axvline(1, color="black", lw=1)
        axes.set_xlabel(label)
        axes.margins(x=0.25)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.picture, dpi=100)


if __name__ == "__main__":
    main()
