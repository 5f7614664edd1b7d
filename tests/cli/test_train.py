"""New runs, and their evaluation."""

import errno
import fcntl
import gc
import json
import shlex
import struct
import sys
import tracemalloc

import jax
import numpy as np
import pytest
from matplotlib.image import imread
from tensorboardX.proto.event_pb2 import Event

import rljax
from rljax._runs import pacing, tables
from rljax._runs.folders import lock as folder_lock
from tests.cli.tiny import BATCH, STEPS, TRAIN, contents, outcome, read_csv, read_json, tensors
from tests.support import assert_close


def test_a_run_folder(finished):
    assert contents(finished).keys() == {
        *(".lock", "config.json", "metrics.csv", "checkpoint.safetensors"),
        *("summary.json", "history.jsonl", "curve.png"),
    }
    config, summary = (read_json(finished / f"{name}.json") for name in ("config", "summary"))
    assert (config["version"], config["env"], config["learning_rate"]) == (4, "CartPole-v1", 0.01)
    assert config.keys() >= vars(rljax.PPO()).keys() - {"optimizer"}
    assert (summary["steps"], summary["eval_episodes"]) == (STEPS, 100)
    assert summary["steps_per_second"] == pytest.approx(STEPS / summary["train_seconds"])
    assert summary["compile_seconds"] > 0
    assert imread(finished / "curve.png").std() > 0


def test_the_command_is_the_library_run(cli, tmp_path):
    rate = rljax.anneal(0.01, 0.001, 100)
    ppo = rljax.PPO(
        **dict(learning_rate=rate, gamma=0.99, gae_lambda=0.95, entropy_coef=0.01, value_coef=0.5),
        **dict(clip_epsilon=0.2, value_clip_epsilon=0.2, kl_coef=0.1, kl_coef_target=0.01),
        **dict(num_epochs=2, num_minibatches=2, normalize_advantages="minibatch"),
        max_grad_norm=0.5,
    )
    cli(*TRAIN, "--seed", 7, "--out", "run")
    trainer = cli.last_trainer
    state, metrics = trainer.run(trainer.init(jax.random.key(7), ppo), STEPS // BATCH)
    saved = rljax.load("run/checkpoint.safetensors", like=state)
    jax.tree.map(np.testing.assert_array_equal, saved.params, state.params)
    rows = read_csv(tmp_path / "run/metrics.csv")
    assert [row["steps"] for row in rows] == list(range(BATCH, STEPS + 1, BATCH))
    for name, values in metrics.items():
        np.testing.assert_array_equal(np.float32([row[name] for row in rows]), values)


@pytest.mark.parametrize(("steps", "taken"), [(128, 128), (255, 128), (1000, 896)])
def test_steps_are_never_exceeded(cli, no_pictures, tmp_path, steps, taken):
    cli(*TRAIN, "--steps", steps, "--out", tmp_path)
    assert read_json(tmp_path / "summary.json")["steps"] == taken
    assert len(read_csv(tmp_path / "metrics.csv")) == taken // BATCH


def test_progress_goes_to_stderr_and_each_run_to_a_new_folder(cli, no_pictures, tmp_path):
    results = [cli(*TRAIN) for _ in range(2)]
    for number, result in enumerate(results, 1):
        assert result.out.startswith(f"runs/CartPole-v1-ppo-{number}: return ")
        assert "step/s, return " in result.err
    first, second = sorted((tmp_path / "runs").iterdir())
    assert outcome(first) == outcome(second)


@pytest.mark.parametrize("command", ["train", "sweep"])
def test_a_run_is_never_overwritten(refused, run, command):
    before = contents(run)
    refused("never overwritten", command, *TRAIN[1:], "--out", run)
    refused("is a file", command, *TRAIN[1:], "--out", run / "config.json")
    assert contents(run) == before
    (run / "config.json").unlink()
    refused("already holds metrics.csv.*another --out$", command, *TRAIN[1:], "--out", run)


def test_a_file_system_without_locks_trains_and_keeps_a_second_writer_out(
    cli, no_pictures, finished, monkeypatch, tmp_path
):
    def missing(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    for name in ("lockf", "flock"):
        monkeypatch.setattr(fcntl, name, missing)
    cli(*TRAIN, "--steps", BATCH, "--out", tmp_path)
    # A file system with locks leaves it empty, which filelock takes for an unknown holder.
    (tmp_path / ".lock").write_bytes(b"")
    assert f"delete {tmp_path / '.lock'}" in cli("train", "--resume", tmp_path, status=1).err
    (tmp_path / ".lock").unlink()
    with pytest.warns(UserWarning, match="flock"), folder_lock(tmp_path):
        assert "is in use" in cli("train", "--resume", tmp_path, status=1).err
    cli("train", "--resume", tmp_path, "--steps", STEPS)
    assert outcome(tmp_path) == outcome(finished)


def test_a_suggested_command_keeps_the_folder_one_word(cli, run):
    folder = run.rename("my run; $(date)")
    suggestion = cli(*TRAIN, "--out", folder, status=1).err.split("`")[1]
    assert shlex.split(suggestion) == ["rljax", "train", "--resume", str(folder)]


def test_without_matplotlib_only_the_picture_is_missing(cli, refused, monkeypatch, tmp_path):
    for name in ("matplotlib", "matplotlib.figure"):
        monkeypatch.setitem(sys.modules, name, None)
    assert "pip install matplotlib" in cli(*TRAIN, "--out", tmp_path).err
    assert (tmp_path / "summary.json").exists()
    assert not (tmp_path / "curve.png").exists()
    refused("pip install matplotlib", "plot", tmp_path)


@pytest.mark.slow
def test_a_long_run_holds_constant_memory(cli, finished, no_pictures, monkeypatch):
    chunks, sizes, append = iter(range(1, 1000)), [], tables.append

    def measure(*args):
        append(*args)
        if next(chunks) in (50, 250):
            gc.collect()
            sizes.append((len(jax.live_arrays()), tracemalloc.get_traced_memory()[0]))

    monkeypatch.setattr(pacing, "_MAX_CHUNK", 1)
    monkeypatch.setattr(tables, "append", measure)
    tracemalloc.start()
    try:
        cli(*TRAIN, "--steps", 250 * BATCH)
    finally:
        tracemalloc.stop()
    (arrays, early), (later_arrays, late) = sizes
    assert later_arrays <= arrays
    # Keeping each chunk's metrics would take over 2,000 bytes.
    assert late - early < 200 * 500


def scalars(folder, tag):
    """Reads TensorBoard's records: a length, a checksum, an event, a checksum."""
    (path,) = (folder / "tensorboard").iterdir()
    data, found = path.read_bytes(), []
    while data:
        (size,) = struct.unpack("<Q", data[:8])
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        found += [(event.step, x.simple_value) for x in event.summary.value if x.tag == tag]
    return found


def test_tensorboard_has_each_row_once_by_environment_step(cli, no_pictures, run):
    cli("train", "--resume", run, "--steps", 2 * STEPS, "--tensorboard")
    cli("train", "--resume", run, "--steps", 10 * STEPS)
    rows = read_csv(run / "metrics.csv")
    assert scalars(run, "entropy") == [(x["steps"], np.float32(x["entropy"])) for x in rows]
    ended = [(x["steps"], np.float32(x["episode_return"])) for x in rows if x["num_episodes"]]
    assert scalars(run, "episode_return") == ended


def test_diverging_warns_then_stops_with_finite_weights(cli, tmp_path):
    result = cli(
        *TRAIN,
        "--learning-rate",
        1e30,
        "--steps",
        1e9,
        "--out",
        tmp_path,
        "--tensorboard",
        status=1,
    )
    skipped = [
        row["steps"] for row in read_csv(tmp_path / "metrics.csv") if row["skipped_updates"] == 4
    ]
    assert skipped and not set(skipped) & set(dict(scalars(tmp_path, "loss")))
    assert set(skipped) <= set(dict(scalars(tmp_path, "skipped_updates")))
    assert result.err.count("warning: iteration 1 skipped") == 1
    assert "try a lower --learning-rate" in result.err.splitlines()[-1]
    assert all(np.isfinite(x).all() for k, x in tensors(tmp_path).items() if "params" in k)
    assert not (tmp_path / "summary.json").exists()


def test_evaluate_repeats_the_summary_and_changes_nothing(cli, run):
    before, summary = contents(run), read_json(run / "summary.json")
    result = json.loads(cli("evaluate", run, "--json").out)
    assert "eval_return_mean" in result
    assert result.items() <= summary.items()
    assert f"return {summary['eval_return_mean']:.5g} " in cli("evaluate", run).out
    assert json.loads(cli("evaluate", run, "--json", "--seed", 1).out) != result
    assert contents(run) == before


def test_evaluate_honours_its_flags(cli, finished):
    argv = "evaluate", finished, "--json", "--num-episodes", 3, "--no-greedy", "--max-steps", 5
    printed = cli(*argv)
    result = json.loads(printed.out)
    assert "3 of 3 episodes ran to the limit of 5 steps" in printed.err
    assert (result["eval_episodes"], result["eval_greedy"]) == (3, False)
    assert result["eval_cut_episodes"] == 3
    # No pole falls within five steps.
    assert (result["eval_return_mean"], result["eval_return_std"]) == (5, 0)


def test_an_evaluation_too_large_for_memory_is_refused(refused, finished, monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda name: 2**15)
    refused("GiB of memory", "evaluate", finished, "--num-episodes", 1e8)


@pytest.mark.slow
def test_the_command_runs_the_recipe_and_resumes_it(cli, tmp_path, no_pictures):
    sizes = "--num-envs", 4, "--rollout-length", 32, "--eval-episodes", 1
    cli("train", "Pendulum-v1", *sizes, "--steps", 640, "--anneal-steps", 1280, "--out", "run")
    cli("train", "--resume", "run", "--steps", 1280)
    env = rljax.envs.make("Pendulum-v1")
    trainer, ppo, num_iterations = rljax.recipe(env, 1280, num_envs=4, rollout_length=32)
    state, _ = trainer.run(trainer.init(jax.random.key(0), ppo), num_iterations)
    assert_close(rljax.load_run("run")[1].params, state.params, 1e-4)
