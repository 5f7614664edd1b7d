"""Run folders that format version 1 wrote."""

import json
import shutil

import numpy as np
import pytest

import rljax
from rljax._storage import runs
from tests.cli.tiny import BATCH, edit_config, read_csv, read_json, tensors
from tests.storage.released import FOLDER, RUNS
from tests.storage.test_migrations import assert_whole

pytestmark = pytest.mark.usefixtures("no_pictures")


@pytest.mark.parametrize("name", RUNS)
def test_it_opens_whole(name):
    assert_whole(rljax.load_run(FOLDER / name)[1], FOLDER / name / "checkpoint.safetensors")


@pytest.mark.parametrize("name", ["host", pytest.param("recurrent", marks=pytest.mark.slow)])
def test_it_evaluates_as_it_did_and_trains_on(cli, tmp_path, monkeypatch, name):
    versions, make = [], runs.make_as_of
    monkeypatch.setattr(runs, "make_as_of", lambda *args: versions.append(args[0]) or make(*args))
    old, folder = FOLDER / name, shutil.copytree(FOLDER / name, tmp_path / name)
    summary, result = (
        read_json(old / "summary.json"),
        json.loads(cli("evaluate", old, "--json").out),
    )
    for key in ("steps", "eval_return_mean", "eval_return_std", "eval_length_mean"):
        assert result[key] == pytest.approx(summary[key], rel=1e-4)

    cli("train", "--resume", folder, "--steps", summary["steps"] + BATCH)
    before, after = tensors(old), tensors(folder)
    updates = before["opt_state/0/count"] // before["iteration"]
    assert after["opt_state/0/count"] == before["opt_state/0/count"] + updates
    assert (after["opt_state/0/nu"] >= 0.998**updates * before["opt_state/0/nu"]).all()
    rows, (*kept, new) = read_csv(old / "metrics.csv"), read_csv(folder / "metrics.csv")
    assert [{key: row[key] for key in rows[0]} for row in kept] == rows
    assert np.isfinite(list(new.values())).all()
    # Rewritten in today's format, it keeps its task and its clip.
    assert read_json(folder / "config.json")["reward_clip"] == 10
    cli("evaluate", folder)
    assert versions == [1] * 3


def test_a_gradient_limit_of_0_goes_on_as_no_limit(cli, tmp_path):
    folder = shutil.copytree(FOLDER / "host", tmp_path / "old")
    edit_config(folder, max_grad_norm=0.0)
    cli("train", "--resume", folder, "--steps", 2560 + BATCH, "--eval-episodes", 2)
    assert tensors(folder)["algorithm/max_grad_norm"] == np.float32(1e30)
