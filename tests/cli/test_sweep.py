"""`rljax sweep`."""

import itertools
import shutil
import signal

import numpy as np
import pytest
import safetensors.numpy
from matplotlib.image import imread
from scipy import stats

import rljax
from rljax._runs import pacing, pictures
from rljax._training import memory
from rljax._training.sweep import SweepResult
from tests.cli.tiny import (
    BATCH,
    FLAGS,
    STEPS,
    contents,
    edit_config,
    read_csv,
    read_json,
    tensors,
    without,
)

SWEEP = ("sweep", "CartPole-v1", *without("--learning-rate", FLAGS), "--num-seeds", 4)
GRID = ("--learning-rate", 0, 0.01, "--gae-lambda", 0.9, 0.95)


@pytest.fixture(autouse=True)
def single_iterations(monkeypatch):
    """Each length of chunk would compile a small program."""
    monkeypatch.setattr(pacing, "_MAX_CHUNK", 1)


@pytest.fixture
def undrawn(monkeypatch):
    monkeypatch.setattr(pictures, "draw_sweep", lambda *args: None)


def test_a_sweep_ranks_writes_and_draws(cli, refused, tmp_path, drawn):
    result = cli(*SWEEP, *GRID, "--steps", 60 * BATCH + 1, "--out", tmp_path)
    assert "step/s" in result.err
    assert contents(tmp_path).keys() == {
        *(".lock", "config.json", "summary.json", "ranking.csv", "metrics.safetensors"),
        *(
            "curve.png",
            "heatmap.png",
            "checkpoint.safetensors",
            "best.safetensors",
            "history.jsonl",
        ),
    }
    assert read_json(tmp_path / "config.json")["learning_rate"] == [0, 0.01]
    assert read_json(tmp_path / "summary.json")["steps"] == 60 * BATCH

    rows = read_csv(tmp_path / "ranking.csv")
    assert [row["learning_rate"] for row in rows] == [0.01, 0.01, 0, 0]
    metrics = safetensors.numpy.load_file(tmp_path / "metrics.safetensors")
    assert metrics["episode_return"].shape == (4, 4, 60)
    header, *lines = map(str.split, result.out.splitlines())
    for row, line in zip(rows, lines, strict=True):
        assert [float(x) for x in line] == pytest.approx([row[x] for x in header], rel=1e-4)
        assert row["low"] <= row["iqm"] <= row["high"]
    # Only without learning is an episode sure to end in the last tenth of every run.
    late = [metrics[x][int(rows[-1]["index"]), :, -6:] for x in ("episode_return", "num_episodes")]
    scores = np.average(late[0], weights=late[1], axis=-1)
    assert rows[-1]["iqm"] == pytest.approx(stats.trim_mean(scores, 0.25))

    curves, heatmap = drawn
    labels = [text.get_text() for text in curves.get_legend().get_texts()]
    assert labels == [
        f"learning_rate={x['learning_rate']}, gae_lambda={x['gae_lambda']}" for x in rows
    ]
    assert curves.lines[0].get_ydata()[-1] > curves.lines[-1].get_ydata()[-1]
    for row in rows:
        cell = int(row["learning_rate"] == 0.01), int(row["gae_lambda"] == 0.95)
        assert heatmap.images[0].get_array()[cell] == pytest.approx(row["iqm"])
    assert all(imread(tmp_path / name).std() > 0 for name in ("curve.png", "heatmap.png"))
    for argv in (["evaluate"], ["plot"], ["train", "--resume"]):
        refused("holds a sweep", *argv, tmp_path)

    _, best = rljax.load_run(tmp_path)
    summary = read_json(tmp_path / "summary.json")
    assert summary["best_index"] == rows[0]["index"]
    assert best.algorithm.gae_lambda == np.float32(rows[0]["gae_lambda"])
    saved = tensors(tmp_path)["states/obs_stats/mean"]
    np.testing.assert_array_equal(
        best.obs_stats.mean, saved[summary["best_index"], summary["best_seed"]]
    )
    assert f"after {60 * BATCH:,} steps" in cli("evaluate", tmp_path, "--best").out


@pytest.mark.slow
def test_a_run_whose_episodes_outlast_the_window_is_ranked_by_play(cli, undrawn, tmp_path):
    cli(*SWEEP, "--learning-rate", 0, 0.01, "--steps", 60 * BATCH, "--out", tmp_path)
    _, state = rljax.load_run(tmp_path)
    like = rljax.sweep(
        state.key, cli.last_trainer, [state.algorithm] * 2, num_seeds=4, num_iterations=0
    )
    saved = rljax.load(tmp_path / "checkpoint.safetensors", like=like)
    metrics = {name: np.array(x) for name, x in saved.metrics.items()}
    # As if the setting that learns had failed once at the start, and never since.
    metrics["num_episodes"][1, :, 1:], metrics["episode_return"][1] = 0, 1
    rljax.save(tmp_path / "checkpoint.safetensors", saved.replace(metrics=metrics))
    cli("sweep", "--resume", tmp_path)
    best, worst = read_csv(tmp_path / "ranking.csv")
    assert best["learning_rate"] == 0.01 and best["iqm"] > 2 * worst["iqm"]
    assert read_json(tmp_path / "summary.json")["best_index"] == 1
    assert rljax.load_run(tmp_path)[1].algorithm.learning_rate.start == np.float32(0.01)


def test_a_diverging_setting_is_reported(cli, tmp_path):
    result = cli(*SWEEP, "--learning-rate", 1e-3, 2e-3, 1e30, 3e-3, "--out", tmp_path)
    assert "warning: 4 runs skipped updates" in result.err
    rows = read_csv(tmp_path / "ranking.csv")
    assert [row["learning_rate"] for row in rows if row["skipped_updates"]] == [1e30]
    assert not (tmp_path / "heatmap.png").exists()


def test_a_sweep_stops_when_every_run_diverges(cli, undrawn):
    result = cli(*SWEEP, "--learning-rate", 1e30, 2e30, 3e30, 4e30, "--steps", 1e7, status=1)
    assert "every run skips all its updates" in result.err


@pytest.mark.slow
def test_an_option_given_twice_is_swept(cli, tmp_path, drawn):
    options = "--env-option", "force=0", "max_episode_steps=100", "force=100", "--gamma", 0.9, 0.99
    cli(*SWEEP, *options, "--steps", BATCH, "--out", tmp_path)
    cli("sweep", "--resume", tmp_path, "--steps", STEPS)
    rows = read_csv(tmp_path / "ranking.csv")
    first = tensors(tmp_path)["metrics/episode_return"][..., 0].max(axis=1)
    # Left alone, the pole falls slowly. Pushed this hard at random, it falls at once.
    assert {(row["force"], first[int(row["index"])] > 20) for row in rows} == {
        (0, True),
        (100, False),
    }
    assert (drawn[-1].get_ylabel(), drawn[-1].get_xlabel()) == ("gamma", "force")
    assert rljax.load_run(tmp_path)[1].env_params == {"force": rows[0]["force"]}


def results(folder):
    names = "checkpoint.safetensors", "metrics.safetensors", "best.safetensors", "ranking.csv"
    return {name: contents(folder)[name] for name in names}


@pytest.fixture(scope="module")
def swept(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pacing, "_MAX_CHUNK", 1)
        patch.setattr(pictures, "draw_sweep", lambda *args: None)
        cli(*SWEEP, *GRID, "--out", folder)
    return folder


@pytest.fixture
def grid(swept, undrawn, tmp_path):
    return shutil.copytree(swept, tmp_path / "grid")


@pytest.mark.parametrize(
    ("edit", "has_history"),
    [
        *itertools.product(
            [{"learning_rate": [0, 0.5]}, {"gamma": 0.5}, {"rollout_length": 16}], [True, False]
        ),
        ({"seed": 1}, True),
        ({"kl_coef": 3}, True),
        ({"env_option": {"gravity": 1}}, True),
        ({"swept_fields": ["gae_lambda", "learning_rate"]}, True),
    ],
)
def test_an_edit_that_would_mislabel_the_runs_is_refused(refused, grid, edit, has_history):
    if not has_history:
        (grid / "history.jsonl").unlink()
    edit_config(grid, **edit, steps=2 * STEPS)
    before = contents(grid)
    refused(f"config.json has {min(edit)} .*was trained with", "sweep", "--resume", grid)
    assert contents(grid) == before


def test_the_advice_to_extend_the_schedule_can_be_followed(cli, refused, grid):
    resume = "sweep", "--resume", grid, "--steps", STEPS + BATCH, "--anneal-to", 0
    refused("raise --anneal-steps", *resume, "--anneal-steps", STEPS)
    assert "schedule ends" not in cli(*resume, "--anneal-steps", 50 * BATCH).err
    after = tensors(grid)
    assert (after["states/algorithm/learning_rate/num_iterations"] == 50).all()
    assert (after["states/algorithm/learning_rate/end"] == 0).all()


@pytest.mark.slow
def test_only_a_new_chunk_size_ends_the_promise_of_the_same_bits(cli, swept, undrawn, tmp_path):
    cli(*SWEEP, *GRID, "--steps", STEPS - BATCH, "--out", "same")
    resume = "sweep", "--steps", STEPS, "--resume"
    other = shutil.copytree("same", tmp_path / "other")
    assert "bit for bit" not in cli(*resume, "same").err
    assert results(tmp_path / "same") == results(swept)
    assert "not bit for bit" in cli(*resume, other, "--chunk-size", 1).err
    for name, x in tensors(swept).items():
        if name.startswith("states/params"):
            np.testing.assert_allclose(tensors(other)[name], x, atol=1e-3)


@pytest.mark.slow
def test_each_discount_rises_from_its_own_start_and_takes_a_new_schedule(cli, undrawn, tmp_path):
    gammas = "--gamma", 0.5, 0.9, "--horizon-growth", 2
    cli(*SWEEP, *gammas, "--steps", STEPS - BATCH, "--out", "run")
    new = "--horizon-growth", 10, "--anneal-steps", 50 * BATCH
    cli("sweep", "--resume", "run", "--steps", STEPS, *new)
    stored = tensors(tmp_path / "run")
    for name, values in dict(start=[0.5, 0.9], end=[0.95, 0.99], num_iterations=[50, 50]).items():
        np.testing.assert_allclose(stored[f"states/algorithm/gamma/{name}"][:, 0], values, 1e-6)


def test_a_short_sweep_is_played_up_to_max_steps_and_told_of_its_schedules_end(cli, grid):
    flags = "--steps", STEPS + BATCH, "--anneal-steps", STEPS, "--max-steps", 3
    assert "schedule ends" in cli("sweep", "--resume", grid, *flags).err
    # The last iteration's 32 steps are less than two episodes, and no pole falls within three.
    assert {row["iqm"] for row in read_csv(grid / "ranking.csv")} == {3}


def test_lost_or_edited_results_come_back(cli, grid):
    before = contents(grid)
    (grid / "best.safetensors").unlink()
    (grid / "metrics.safetensors").write_bytes(b"")
    (grid / "ranking.csv").write_text("rank\n")
    assert "is complete" in cli("sweep", "--resume", grid).err
    assert contents(grid) == before


def test_a_sweep_that_raises_is_saved(cli, swept, undrawn, tmp_path, monkeypatch):
    run = SweepResult.run

    def failing(self, count):
        if count and self.states.iteration.max() == 5:
            raise RuntimeError("lost")
        return run(self, count)

    with monkeypatch.context() as patch:
        patch.setattr(SweepResult, "run", failing)
        message = cli(*SWEEP, *GRID, "--out", tmp_path, status=1).err.splitlines()[-1]
    assert "lost" in message and "continue with `rljax sweep --resume" in message
    assert (tensors(tmp_path)["states/iteration"] == 5).all()
    cli("sweep", "--resume", tmp_path, "--checkpoint-seconds", 0)
    assert results(tmp_path) == results(swept)


@pytest.mark.slow
def test_an_interrupted_sweep_keeps_its_ranking_and_resumes(
    cli, refused, undrawn, tmp_path, monkeypatch
):
    advance, folder, killed = pacing.Pacer.advance, tmp_path / "sweep", tmp_path / "killed"

    def interrupt(*args):
        advance(*args)
        shutil.copytree(folder, killed)
        signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(pacing.Pacer, "advance", interrupt)
        result = cli(*SWEEP, *GRID, "--checkpoint-seconds", 0, "--out", folder, status=130)
    assert f"the ranking is that after {BATCH} steps; continue with `rljax sweep" in result.err
    assert len(read_csv(folder / "ranking.csv")) == 4
    with pytest.raises(FileNotFoundError, match="rljax sweep --resume"):
        rljax.load_run(killed)
    refused("cannot change --gamma", "sweep", "--resume", folder, "--gamma", 0.5)
    cli("sweep", "--resume", folder, "--steps", 3 * BATCH)
    cli(*SWEEP, *GRID, "--resume", folder)
    cli("sweep", "--resume", killed)
    cli(*SWEEP, *GRID, "--out", "unbroken")
    assert results(folder) == results(killed) == results(tmp_path / "unbroken")
    assert "is complete" in cli("sweep", "--resume", killed).err


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--num-epochs", 1, 2], "--num-epochs takes one value.*a sweep for each value"),
        (["--target-kl", "None", 0.1], "target_kl is None in one setting"),
        (["--gamma", 0.9, 1.1], "gamma.*1.1"),
        (["--value-coef", *range(101), "--entropy-coef", *range(100)], "10100 settings"),
        (["--num-seeds", 1e9], "GiB of memory"),
        (["--steps", 1e15], "GiB of memory"),
        (["--max-grad-norm", 0, 1], "pass --max-grad-norm None"),
        (["--env-option", "gravity=low", "gravity=high"], "gravity, which is swept, must be a"),
        (["--env-option", "dt=0.02", "dt=0"], "dt must be"),
        (["--eval-episodes", 5], "no effect without --opponent, in a sweep"),
        (["--tensorboard"], "sweep has no flag --tensorboard"),
    ],
)
def test_a_bad_sweep_is_refused(refused, tmp_path, argv, message):
    refused(message, *SWEEP, *argv)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_memory_plan_counts_each_agents_return(refused, monkeypatch):
    pytest.importorskip("pgx")
    needs = []

    def refuse(needed, *args):
        needs.append(needed)
        raise ValueError("planned")

    monkeypatch.setattr(memory, "check_memory", refuse)
    for env in ("CartPole-v1", "pgx:tic_tac_toe"):
        refused("planned", "sweep", env, "--num-envs", 4, "--steps", 4 * 128, "--num-seeds", 1)
    assert needs[1] >= needs[0] + 2 * 4


def test_a_host_environment_is_refused(refused):
    refused("needs a pure JAX environment", "sweep", "gymnasium:CartPole-v1", *FLAGS)
