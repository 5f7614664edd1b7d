"""`rljax plot`."""

import shutil
from pathlib import Path

import pytest
from matplotlib.image import imread

from tests.cli.tiny import edit_config, read_csv


def copy(finished, name, **changes):
    folder = shutil.copytree(finished, Path(name))
    edit_config(folder, **changes)
    return name


def labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_one_run_redraws_its_own_curve_whatever_columns_were_added(cli, run, drawn):
    rows = [row for row in read_csv(run / "metrics.csv") if row["num_episodes"]]
    (run / "metrics.csv").write_text((run / "metrics.csv").read_text().replace("\n", ",note\n"))
    (run / "curve.png").unlink()
    assert cli("plot", run).out == f"{run / 'curve.png'}\n"
    assert imread(run / "curve.png").std() > 0
    (ax,) = drawn
    assert ax.lines[0].get_xdata() == pytest.approx([row["steps"] for row in rows])
    assert ax.lines[0].get_ydata() == pytest.approx([row["episode_return"] for row in rows])
    assert (ax.get_title(), ax.get_xlabel()) == ("CartPole-v1", "environment steps")


def test_seeds_share_a_band_and_labels_name_the_difference(cli, finished, tmp_path, drawn):
    names = [copy(finished, f"seed{seed}", seed=seed) for seed in range(3)]
    cli("plot", *names, "./seed0", copy(finished, "other", gamma=0.5), "--metric", "entropy")
    (ax,) = drawn
    assert labels(ax) == ["gamma=0.99 (3 runs)", "gamma=0.5"]
    assert (len(ax.lines), len(ax.collections)) == (2, 1)
    assert ax.get_ylabel().startswith("entropy")
    assert (tmp_path / "curves.png").exists()


def test_runs_that_differ_widely_go_by_their_folders(cli, finished, tmp_path, drawn):
    changes = dict(env=r"$\broken{$", gamma=0.5, num_epochs=9, num_envs=1)
    names = [copy(finished, "_first"), copy(finished, r"$\second{$", **changes)]
    cli("plot", *names, "--out", "both.svg")
    assert labels(drawn[0]) == names
    assert "<svg" in (tmp_path / "both.svg").read_text()


def test_a_bad_request_is_named(refused, run):
    refused("no column 'reward'.*episode_return", "plot", run, "--metric", "reward")
    refused("--out must end in", "plot", run, "--out", run / "metrics.csv")
    refused("No such file.*missing/a.png", "plot", run, "--out", "missing/a.png")
