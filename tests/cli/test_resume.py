"""`--resume`, with changed flags and after a crash at any point."""

import json
import os
import shutil

import jax
import numpy as np
import pytest

import rljax
from rljax._runs import pacing, tables
from tests.cli.tiny import (
    BATCH,
    STEPS,
    TRAIN,
    contents,
    edit_config,
    outcome,
    read_csv,
    read_json,
    tensors,
)

pytestmark = pytest.mark.usefixtures("no_pictures")


def test_a_resumed_run_is_the_uninterrupted_one(cli, finished, tmp_path):
    cli(*TRAIN, "--steps", BATCH + 5, "--out", tmp_path)
    cli("train", "--resume", tmp_path, "--steps", 7 * BATCH)
    cli(*TRAIN, "--resume", tmp_path, "--out", tmp_path)
    assert outcome(tmp_path) == outcome(finished)
    assert read_json(tmp_path / "config.json") == read_json(finished / "config.json")
    summaries = [read_json(folder / "summary.json") for folder in (tmp_path, finished)]
    assert summaries[0]["eval_return_mean"] == summaries[1]["eval_return_mean"]


def test_the_folder_resumes_from_every_moment_of_a_run(cli, finished, tmp_path, monkeypatch):
    folder, copies = tmp_path / "run", []

    def copying(function):
        def wrapped(*args):
            result = function(*args)
            if (folder / "config.json").exists():
                copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))
            return result

        return wrapped

    with monkeypatch.context() as patch:
        patch.setattr(pacing, "_MAX_CHUNK", 1)
        for owner, name in [(os, "fsync"), (os, "replace"), (tables, "append")]:
            patch.setattr(owner, name, copying(getattr(owner, name)))
        cli(*TRAIN, "--steps", 2 * BATCH, "--checkpoint-seconds", 0, "--out", folder)
        cli("train", "--resume", folder, "--steps", 3 * BATCH)
    saved = {int(tensors(x)["iteration"]) for x in copies if "metrics.csv" in contents(x)}
    assert saved == {0, 1, 2, 3}
    for copy in copies:
        cli("train", "--resume", copy, "--steps", STEPS)
        assert outcome(copy) == outcome(finished)
        assert not list(copy.glob("*.partial"))


@pytest.mark.parametrize("tail", [b"13,16", b"13,1664,1.5e-", b"\0" * 200])
def test_a_torn_last_row_is_dropped(cli, run, tmp_path, tail):
    with (run / "metrics.csv").open("ab") as file:
        file.write(tail)
    assert len(tables.read(run / "metrics.csv", ["loss"])["steps"]) == STEPS // BATCH
    cli("train", "--resume", run, "--steps", 2 * STEPS)
    cli(*TRAIN, "--steps", 2 * STEPS, "--out", "whole")
    assert outcome(run) == outcome(tmp_path / "whole")


def test_training_past_the_end_of_the_schedule_is_announced(cli, run):
    def said(iterations, *flags):
        err = cli("train", "--resume", run, "--steps", iterations * BATCH, *flags).err
        return [line for line in err.splitlines() if "schedule ends" in line]

    assert not said(13, "--anneal-steps", 13 * BATCH + 5)
    (line,) = said(14)
    assert "stays at 0.1 of its start" in line and f"--anneal-steps {14 * BATCH} " in line
    (run / "summary.json").unlink()
    assert not said(14)


def test_a_complete_run_is_left_alone(cli, run):
    before = contents(run)
    assert "is complete" in cli("train", "--resume", run).err
    assert contents(run) == before


def test_a_run_stopped_in_its_evaluation_gets_its_summary(cli, finished, run):
    (run / "summary.json").unlink()
    cli("train", "--resume", run)
    summary, expected = read_json(run / "summary.json"), read_json(finished / "summary.json")
    assert summary["eval_return_mean"] == expected["eval_return_mean"]
    assert summary["steps_per_second"] is None


def test_a_new_learning_rate_is_honoured_and_kept(cli, finished, run):
    result = cli("train", "--resume", run, "--steps", 2 * STEPS, "--learning-rate", 0)
    assert f"--learning-rate changes from 0.01 to 0.0 at step {STEPS}" in result.err
    cli("train", "--resume", run, "--steps", 3 * STEPS)
    history = [json.loads(line) for line in (run / "history.jsonl").read_text().splitlines()]
    assert [(line["steps"], line["changes"]) for line in history] == [
        (0, {}),
        (STEPS, {"steps": [STEPS, 2 * STEPS], "learning_rate": [0.01, 0]}),
        (2 * STEPS, {"steps": [2 * STEPS, 3 * STEPS]}),
    ]
    assert history[-1]["versions"]["jax"] == jax.__version__
    before, after = tensors(finished), tensors(run)
    assert after["iteration"] == 3 * before["iteration"]
    weights = [name for name in before if name.startswith("params/")]
    assert weights
    for name in weights:
        np.testing.assert_array_equal(after[name], before[name])


def test_an_edit_of_the_config_counts_as_its_flag(cli, finished, run, tmp_path):
    flagged = shutil.copytree(finished, tmp_path / "flagged")
    cli("train", "--resume", flagged, "--steps", 2 * STEPS, "--gamma", 0.5)
    edit_config(run, steps=2 * STEPS, gamma=0.5)
    assert "--gamma changes from 0.99 to 0.5" in cli("train", "--resume", run).err
    assert outcome(run) == outcome(flagged)


@pytest.mark.parametrize(
    "edit",
    [{"seed": 1}, {"activation": "relu"}, {"rollout_length": 8}, {"env_option": {"gravity": 1}}],
)
def test_an_edit_that_cannot_be_honoured_is_refused(refused, run, edit):
    edit_config(run, **edit)
    before, message = contents(run), f"config.json has {min(edit)} .*was trained with"
    refused(message, "train", "--resume", run, "--steps", 2 * STEPS)
    if "activation" in edit:
        refused(message, "evaluate", run)
    assert contents(run) == before


@pytest.mark.parametrize("name", ["history.jsonl", "summary.json", ".lock"])
@pytest.mark.parametrize("keep", [None, 0, 0.5])
def test_a_run_needs_none_of_its_records(cli, finished, tmp_path, name, keep):
    cli(*TRAIN, "--steps", BATCH, "--out", tmp_path)
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).unlink()
    if keep is not None:
        (tmp_path / name).write_bytes(data[: int(keep * len(data))])
    cli("train", "--resume", tmp_path, "--steps", STEPS)
    assert outcome(tmp_path) == outcome(finished)


def test_a_run_that_lost_its_metrics_goes_on(cli, finished, tmp_path, drawn):
    cli(*TRAIN, "--steps", 4 * BATCH, "--tensorboard", "--out", tmp_path)
    (log,) = (tmp_path / "tensorboard").iterdir()
    logged = log.read_bytes()
    (tmp_path / "metrics.csv").unlink()
    assert "begin at iteration 5" in cli("train", "--resume", tmp_path, "--steps", 8 * BATCH).err
    cli("train", "--resume", tmp_path, "--steps", STEPS)
    assert outcome(tmp_path)[0] == outcome(finished)[0]
    assert read_csv(tmp_path / "metrics.csv") == read_csv(finished / "metrics.csv")[4:]
    assert log.read_bytes() == logged
    cli("plot", tmp_path, "--metric", "entropy")
    assert list(drawn[0].lines[0].get_xdata()) == list(range(5 * BATCH, STEPS + 1, BATCH))


def test_an_info_name_may_appear_late_and_be_gone_after_a_resume(cli, tmp_path, monkeypatch, drawn):
    run, evaluate = rljax.Trainer.run, rljax.Trainer.evaluate

    def late(state, metrics):
        ones = np.ones_like(metrics["episode_return"])
        return metrics | ({"info/won": ones} if state.iteration > 4 else {})

    def late_run(self, state, count):
        state, metrics = run(self, state, count)
        return state, late(state, metrics)

    def late_evaluate(self, key, state, *args, **options):
        return late(state, evaluate(self, key, state, *args, **options))

    with monkeypatch.context() as patch:
        patch.setattr(rljax.Trainer, "run", late_run)
        patch.setattr(rljax.Trainer, "evaluate", late_evaluate)
        cli(*TRAIN, "--steps", 8 * BATCH, "--eval-every", 4 * BATCH, "--tensorboard", "--out", ".")
    cli("train", "--resume", ".", "--steps", STEPS)
    rows = read_csv(tmp_path / "metrics.csv")
    assert [row["info/won"] for row in rows] == [None] * 4 + [1] * 4 + [None] * 4
    assert [x["eval_info/won"] for x in read_csv(tmp_path / "evaluations.csv")] == [None, 1, None]
    measured = [row["steps"] for row in rows[4:8] if row["num_episodes"]]
    (log,) = (tmp_path / "tensorboard").iterdir()
    assert log.read_bytes().count(b"info/won") == len(measured) > 0
    cli("plot", ".", "--metric", "info/won")
    assert list(drawn[0].lines[0].get_xdata()) == measured


def test_the_files_of_two_runs_are_not_mixed(cli, refused, run):
    cli(*TRAIN, "--seed", 1, "--out", "other")
    shutil.copy("other/checkpoint.safetensors", run)
    refused("metrics.csv and checkpoint.safetensors disagree", "train", "--resume", run)
    for name in ("checkpoint.safetensors", "metrics.csv"):
        (run / name).unlink()
    refused("No such file.*checkpoint.safetensors", "train", "--resume", run)


@pytest.mark.slow
def test_a_new_number_of_epochs_is_honoured(cli, run):
    cli("train", "--resume", run, "--steps", STEPS + BATCH, "--num-epochs", 1)
    (count,) = (x for name, x in tensors(run).items() if name.endswith("0/count"))
    assert count == 4 * STEPS // BATCH + 2
    assert len(read_csv(run / "metrics.csv")) == STEPS // BATCH + 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Pendulum-v1", "cannot change the environment"),
        ("--seed 1", "cannot change --seed from 0 to 1"),
        ("--num-envs 8", "cannot change --num-envs"),
        ("--hidden-sizes 4", "cannot change --hidden-sizes"),
        ("--algorithm vpg", "cannot change --algorithm"),
        ("--no-normalize-obs", "cannot change --normalize-obs"),
        ("--target-kl 0.1", "between None and a number"),
        ("--anneal-steps None", "between None and a number"),
        ("--kl-coef 3", "the run adapts it"),
        ("--baseline linear", "no setting of --algorithm ppo"),
        ("--gamma 2", "gamma.*2"),
        ("--steps 256", f"already taken {STEPS}"),
        (f"--steps {STEPS} --gamma 0.5", "--gamma would have no effect"),
        ("--anneal-to 0 --steps 1e5", "raise --anneal-steps"),
        ("--out elsewhere", "in place"),
    ],
)
def test_a_change_that_cannot_be_honoured_is_refused(refused, run, line, message):
    before = contents(run)
    refused(message, "train", "--resume", run, "--steps", 2 * STEPS, *line.split())
    assert contents(run) == before
