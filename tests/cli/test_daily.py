"""Options of the task, old weights, several devices and the best checkpoint."""

import json
import os
import shutil

import jax
import numpy as np
import pytest
from PIL import Image, ImageSequence

import rljax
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
    without,
)

pytestmark = pytest.mark.usefixtures("no_pictures")
EVERY = ("--eval-every", 300)


def test_load_run_gives_what_resume_goes_on_from(cli, finished, run):
    trainer, state = rljax.load_run(str(finished))
    cli("train", "--resume", run, "--steps", STEPS + BATCH)
    state, _ = trainer.run(state, 1)
    jax.tree.map(np.testing.assert_array_equal, state.params, rljax.load_run(run)[1].params)


def test_evaluating_and_resuming_draw_no_weights(cli, run, monkeypatch):
    init, kinds = rljax.Trainer.init, []

    def watched(*args, **options):
        kinds.append(type((state := init(*args, **options)).iteration))
        return state

    monkeypatch.setattr(rljax.Trainer, "init", watched)
    cli("evaluate", run), cli("train", "--resume", run, "--steps", STEPS + BATCH)
    assert [issubclass(kind, jax.core.Tracer) for kind in kinds] == [True, True]


def test_init_from_takes_weights_and_statistics_and_nothing_else(cli, refused, finished, tmp_path):
    argv = "--seed", 1, "--steps", BATCH, "--learning-rate", 0, "--out", "frozen"
    cli(*TRAIN, "--init-from", finished, *argv)
    before, after = tensors(finished), tensors(tmp_path / "frozen")
    for name in before:
        if name.startswith("params/"):
            np.testing.assert_array_equal(after[name], before[name])
    assert (after["iteration"], after["opt_state/0/count"]) == (1, 4)
    assert after["obs_stats/count/low"] == STEPS + BATCH
    # A run that was killed before its first save fetches the weights again.
    (tmp_path / "killed").mkdir()
    shutil.copy("frozen/config.json", "killed")
    cli("train", "--resume", "killed")
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "frozen")
    start = *without("--hidden-sizes", TRAIN), "--init-from", finished
    refused(
        r"--init-from.*'params/actor/.*\(8,\) in the file and \(9,\)", *start, "--hidden-sizes", 9
    )
    refused(
        "trained with --activation tanh", *TRAIN, "--init-from", finished, "--activation", "relu"
    )


def test_eval_every_keeps_the_best_and_leaves_training_alone(cli, refused, finished, tmp_path):
    cli(*TRAIN, *EVERY, "--out", tmp_path)
    assert outcome(tmp_path) == outcome(finished)
    rows = read_csv(tmp_path / "evaluations.csv")
    assert [row["steps"] for row in rows] == [384, 640, 1024, 1280, 1536]
    best = max(rows, key=lambda row: row["eval_return_mean"])
    result = json.loads(cli("evaluate", tmp_path, "--best", "--json").out)
    assert all(result[name] == best[name] for name in ("steps", "eval_return_mean"))
    refused("no best.safetensors.*--eval-every", "evaluate", finished, "--best")


@pytest.mark.parametrize(("every", "steps"), [(1000, [1024, STEPS]), (768, [768, STEPS])])
def test_the_final_state_is_played_once_and_may_be_the_best(
    cli, tmp_path, monkeypatch, every, steps
):
    played = []

    def improving(self, key, state, count, **options):
        played.append(state.steps)
        return dict.fromkeys(("episode_return", "episode_length"), np.full(count, state.steps))

    def evaluated():
        return [row["steps"] for row in read_csv(tmp_path / "evaluations.csv")]

    monkeypatch.setattr(rljax.Trainer, "evaluate", improving)
    cli(*TRAIN, "--eval-every", every, "--out", tmp_path)
    assert played == evaluated() == steps
    assert contents(tmp_path)["best.safetensors"] == contents(tmp_path)["checkpoint.safetensors"]
    (tmp_path / "summary.json").unlink()
    cli("train", "--resume", tmp_path)
    assert read_json(tmp_path / "summary.json")["eval_return_mean"] == STEPS
    cli("train", "--resume", tmp_path, "--steps", 20 * BATCH)
    assert evaluated() == [*steps, {1000: 2048, 768: 2304}[every], 20 * BATCH]


def test_max_steps_holds_for_every_evaluation_and_may_change(cli, tmp_path):
    def length(*flags):
        return json.loads(cli("evaluate", tmp_path, "--json", *flags).out)["eval_length_mean"]

    # No pole falls within five steps.
    cli(*TRAIN, *EVERY, "--max-steps", 5, "--out", tmp_path)
    assert {row["eval_length_mean"] for row in read_csv(tmp_path / "evaluations.csv")} == {5}
    assert (length(), length("--max-steps", 2)) == (5, 2)
    (tmp_path / "summary.json").unlink()
    cli("train", "--resume", tmp_path, "--max-steps", 3)
    assert read_json(tmp_path / "summary.json")["eval_length_mean"] == length() == 3


def test_a_run_without_an_info_name_is_not_drawn_as_the_worst(cli, finished, run, drawn):
    header, *rows = (run / "metrics.csv").read_text().splitlines()
    (run / "metrics.csv").write_text("\n".join([f"{header},info/won", *(f"{x},1" for x in rows)]))
    edit_config(run, max_steps=7)
    cli("plot", finished, run, "--metric", "info/won")
    (line,) = drawn[0].lines
    assert set(line.get_ydata()) == {1}


def test_evaluations_resume_from_every_moment(cli, tmp_path, monkeypatch):
    folder, copies, replace = tmp_path / "run", [], os.replace

    def copying(*args):
        replace(*args)
        copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copying)
        cli(*TRAIN, *EVERY, "--steps", 6 * BATCH, "--out", folder)
    for copy in copies:
        cli("train", "--resume", copy)
        for name in ("evaluations.csv", "best.safetensors", "checkpoint.safetensors"):
            assert contents(copy)[name] == contents(folder)[name]


@pytest.mark.parametrize(
    "edit",
    [
        lambda path: path.unlink(),
        lambda path: path.write_text("iteration,steps,eval_return_mean\n"),
        lambda path: path.write_text("iteration,steps,eval_return_mean\n3,384,-1\n"),
    ],
)
def test_the_best_state_is_kept_until_one_beats_it(cli, tmp_path, edit):
    cli(*TRAIN, *EVERY, "--steps", 3 * BATCH, "--learning-rate", 0, "--out", "poor")
    cli(*TRAIN, "--steps", 60 * BATCH, "--out", "good")
    shutil.copy("good/checkpoint.safetensors", "poor/best.safetensors")
    edit(tmp_path / "poor/evaluations.csv")
    cli("train", "--resume", "poor", "--steps", STEPS)
    best = contents(tmp_path / "poor")["best.safetensors"]
    assert best == contents(tmp_path / "good")["checkpoint.safetensors"]


def test_a_score_that_no_state_has_keeps_no_state_out(cli, refused, tmp_path):
    cli(*TRAIN, *EVERY, "--steps", 3 * BATCH, "--out", tmp_path)
    (tmp_path / "evaluations.csv").write_text("iteration,steps,eval_return_mean\n3,384,9999\n")
    (tmp_path / "best.safetensors").write_bytes(b"")
    resume = "train", "--resume", tmp_path, "--steps", STEPS
    refused("best.safetensors is truncated.*move it away", *resume)
    (tmp_path / "best.safetensors").unlink()
    assert "best.safetensors is missing" in cli(*resume).err
    later = [row["eval_return_mean"] for row in read_csv(tmp_path / "evaluations.csv")[1:]]
    result = json.loads(cli("evaluate", tmp_path, "--best", "--json").out)
    assert result["eval_return_mean"] == max(later)


def test_eval_episodes_hold_for_the_summary_and_for_evaluate(cli, tmp_path):
    cli(*TRAIN, "--eval-episodes", 3, "--out", tmp_path)
    result = json.loads(cli("evaluate", tmp_path, "--json").out)
    assert result["eval_episodes"] == 3
    assert result.items() <= read_json(tmp_path / "summary.json").items()


@pytest.mark.slow
def test_an_option_is_stored_and_several_devices_resume_bit_for_bit(cli, refused, tmp_path):
    argv = *TRAIN, "--env-option", "max_episode_steps=5", "--devices", "all"
    cli(*argv, "--out", "whole")
    cli(*argv, "--steps", BATCH, "--out", "parts")
    cli("train", "--resume", "parts", "--steps", STEPS)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    state = cli.last_trainer.init(jax.random.key(0), rljax.PPO())
    assert len(state.actors.obs.devices()) == 4
    assert json.loads(cli("evaluate", "parts", "--json").out)["eval_return_mean"] == 5
    refused("cannot change --env-option", "train", "--resume", "parts", "--env-option", "gravity=1")


def test_a_video_shows_each_step_of_an_episode(cli, refused, run):
    cli("evaluate", run, "--video", "play.gif", "--max-steps", 5)
    with Image.open("play.gif") as video:
        frames = [np.asarray(x.convert("RGB")).tobytes() for x in ImageSequence.Iterator(video)]
        assert (len(set(frames)), video.info["duration"]) == (5, 20)
    refused("must end in .gif", "evaluate", run, "--video", "play.mp4")
    refused("no folder missing", "evaluate", run, "--video", "missing/play.gif")
    edit_config(run, env="gymnax:Acrobot-v1")
    refused("cannot be drawn", "evaluate", run, "--video", "other.gif")


@pytest.mark.slow
def test_desired_kl_takes_the_place_of_annealing_and_resumes(cli, refused, tmp_path):
    argv = "train", "CartPole-v1", "--hidden-sizes", 8, "--rollout-length", 16, "--desired-kl", 0.01
    argv = *argv, "--num-microbatches", 2, "--vtrace"
    refused("takes no --anneal-steps", *argv, "--anneal-steps", 1e6)
    cli(*argv, "--steps", STEPS, "--out", "whole")
    cli(*argv, "--steps", 2 * BATCH, "--out", "parts")
    assert tensors(tmp_path / "parts")["algorithm/learning_rate"] > 2e-3
    resume = "train", "--resume", "parts", "--steps", STEPS
    refused("the run adapts it", *resume, "--learning-rate", 0.1)
    cli(*resume)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
