"""Run folders that format version 3 wrote open whole, act as they did, and train on."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import rljax
from tests.cli.tiny import read_csv, read_json
from tests.storage.released_3 import COMMANDS, FOLDER, OBSERVATIONS
from tests.storage.test_version_2 import KEY, assert_acts_as, assert_trained_on, assert_whole, cases
from tests.storage.test_version_3 import EXPECTED

pytestmark = pytest.mark.usefixtures("no_pictures")


@pytest.mark.parametrize("name", COMMANDS)
def test_a_folder_opens_whole_and_acts_as_it_did(name):
    trainer, state = rljax.load_run(FOLDER / name)
    best = FOLDER / name / "best.safetensors"
    assert_whole(state, best if name == "sweep" else best.with_stem("checkpoint"))
    assert_whole(rljax.load(best, like=state), best)
    assert_acts_as(name, *trainer.policy(state), OBSERVATIONS[name], EXPECTED)


@pytest.mark.parametrize("name", cases(["recipe", "host"], quick=["recipe"]))
def test_a_run_evaluates_as_it_did_and_trains_on(cli, tmp_path, name):
    old, folder = FOLDER / name, shutil.copytree(FOLDER / name, tmp_path / name)
    summary, result = read_json(old / "summary.json"), cli("evaluate", folder, "--json").out
    for key in ("steps", "eval_return_mean", "eval_length_mean"):
        assert json.loads(result)[key] == pytest.approx(summary[key], rel=1e-4)

    _, before = rljax.load_run(folder)
    cli("train", "--resume", folder, "--steps", summary["steps"] + 64)
    assert_trained_on(before, rljax.load_run(folder)[1])
    rows, (*kept, new) = read_csv(old / "metrics.csv"), read_csv(folder / "metrics.csv")
    np.testing.assert_equal([{key: row[key] for key in rows[0]} for row in kept], rows)
    assert np.isfinite(list(new.values())).all()
    if name == "host":
        # On the slippery lake, each of a move's three outcomes is as likely as another.
        assert new["info/prob"] == pytest.approx(1 / 3)


@pytest.mark.slow
def test_a_sweep_opens_whole_and_trains_on(cli, tmp_path):
    old, folder = FOLDER / "sweep", shutil.copytree(FOLDER / "sweep", tmp_path / "sweep")
    trainer, state = rljax.load_run(folder)
    like = jax.eval_shape(
        lambda: rljax.sweep(KEY, trainer, [state.algorithm] * 2, num_seeds=2, num_iterations=0)
    )
    before = rljax.load(folder / "checkpoint.safetensors", like=like)
    assert_whole(before, old / "checkpoint.safetensors", run_axes=2)

    cli("sweep", "--resume", folder, "--steps", 576)
    after = rljax.load(folder / "checkpoint.safetensors", like=like)
    for member in np.ndindex(2, 2):
        assert_trained_on(before.member(*member), after.member(*member))
    metrics = safetensors.numpy.load_file(folder / "metrics.safetensors")
    for name, x in safetensors.numpy.load_file(old / "metrics.safetensors").items():
        np.testing.assert_array_equal(metrics[name][..., :-1], x, err_msg=name)
    assert len(read_csv(folder / "ranking.csv")) == 2
