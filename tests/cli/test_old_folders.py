"""Run folders that earlier releases wrote."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from gymnasium.envs.classic_control import CartPoleEnv
from jax.flatten_util import ravel_pytree

import rljax
from rljax._runs import objects
from tests.cli.tiny import BATCH, edit_config, read_csv, read_json, tensors
from tests.storage import released_2, test_version_2
from tests.storage.released import FOLDER, RUNS
from tests.storage.test_migrations import assert_whole

pytestmark = pytest.mark.usefixtures("no_pictures")


@pytest.mark.parametrize("name", RUNS)
def test_it_opens_whole(name):
    assert_whole(rljax.load_run(FOLDER / name)[1], FOLDER / name / "checkpoint.safetensors")


@pytest.mark.parametrize("name", ["host", pytest.param("recurrent", marks=pytest.mark.slow)])
def test_it_evaluates_as_it_did_and_trains_on(cli, tmp_path, monkeypatch, name):
    formats, make = [], objects.make_stored

    def spy(*arguments, format_1):
        formats.append(format_1)
        return make(*arguments, format_1=format_1)

    monkeypatch.setattr(objects, "make_stored", spy)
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
    moments = [rljax.load_run(x)[1].opt_state[0].nu for x in (old, folder)]
    first, second = (ravel_pytree(x)[0] for x in moments)
    assert (first == before["opt_state/0/nu"]).all() and (second >= 0.998**updates * first).all()
    rows, (*kept, new) = read_csv(old / "metrics.csv"), read_csv(folder / "metrics.csv")
    assert [{key: row[key] for key in rows[0]} for row in kept] == rows
    assert np.isfinite(list(new.values())).all()
    # Rewritten in today's format, it keeps its task and its clip.
    assert read_json(folder / "config.json")["reward_clip"] == 10
    cli("evaluate", folder)
    assert formats == [True] * 5


@pytest.mark.slow
def test_it_gains_an_info_name_that_it_never_logged(cli, tmp_path, monkeypatch):
    step = CartPoleEnv.step
    monkeypatch.setattr(CartPoleEnv, "step", lambda *args: (*step(*args)[:4], {"cost": 2.0}))
    folder = shutil.copytree(FOLDER / "host", tmp_path / "old")
    # Past the time limit, so that an episode ends.
    cli("train", "--resume", folder, "--steps", 2560 + 16 * BATCH, "--eval-episodes", 2)
    last = read_csv(folder / "metrics.csv")[-1]
    assert last["info/cost"] == pytest.approx(2)


def test_a_gradient_limit_of_0_goes_on_as_no_limit(cli, tmp_path):
    folder = shutil.copytree(FOLDER / "host", tmp_path / "old")
    edit_config(folder, max_grad_norm=0.0)
    cli("train", "--resume", folder, "--steps", 2560 + BATCH, "--eval-episodes", 2)
    assert tensors(folder)["algorithm/max_grad_norm"] == np.float32(1e30)


def copy_of_version_2(name, tmp_path):
    if "pgx" in released_2.COMMANDS[name][1]:
        pytest.importorskip("pgx")
    folder = shutil.copytree(released_2.FOLDER / name, tmp_path / name)
    if name == "game":
        opponent = shutil.copytree(released_2.FOLDER / "opponent", tmp_path / "opponent")
        edit_config(folder, opponent=str(opponent))
    return folder


@pytest.mark.parametrize("name", ["watched", "sweep", pytest.param("game", marks=pytest.mark.slow)])
def test_a_folder_of_version_2_opens_whole_and_acts_as_it_did(tmp_path, name):
    folder = copy_of_version_2(name, tmp_path)
    trainer, state = rljax.load_run(folder)
    best = folder / "best.safetensors"
    test_version_2.assert_whole(state, best if name == "sweep" else best.with_stem("checkpoint"))
    test_version_2.assert_whole(rljax.load(best, like=state), best)
    test_version_2.assert_acts_as(name, *trainer.policy(state), released_2.observations(name))


@pytest.mark.parametrize("name", ["watched", pytest.param("game", marks=pytest.mark.slow)])
def test_a_run_of_version_2_evaluates_as_it_did_and_trains_on(cli, tmp_path, name):
    old, folder = released_2.FOLDER / name, copy_of_version_2(name, tmp_path)

    def score(*flags):
        return json.loads(cli("evaluate", folder, "--json", *flags).out)["eval_return_mean"]

    best = max(row["eval_return_mean"] for row in read_csv(old / "evaluations.csv"))
    assert score() == pytest.approx(read_json(old / "summary.json")["eval_return_mean"], rel=1e-4)
    assert score("--best") == pytest.approx(best, rel=1e-4)

    _, before = rljax.load_run(folder)
    cli("train", "--resume", folder, "--steps", 576, "--eval-every", 64)
    test_version_2.assert_trained_on(before, rljax.load_run(folder)[1])
    for table in "metrics.csv", "evaluations.csv":
        rows, (*kept, new) = read_csv(old / table), read_csv(folder / table)
        assert [{key: row[key] for key in rows[0]} for row in kept] == rows
        assert new["steps"] == 576
    assert score("--best") == pytest.approx(max(best, new["eval_return_mean"]), rel=1e-4)


@pytest.mark.slow
def test_a_sweep_of_version_2_opens_whole_and_trains_on(cli, tmp_path):
    old, folder = released_2.FOLDER / "sweep", copy_of_version_2("sweep", tmp_path)
    env = rljax.envs.make("Pendulum-v1", max_episode_steps=16)
    config = read_json(old / "config.json")
    options = ("num_envs", "rollout_length", "normalize_obs", "normalize_rewards")
    network = rljax.mlp(env.action_space, hidden_sizes=(4,))
    trainer = rljax.Trainer(env, network, **{name: config[name] for name in options})
    algorithms = [rljax.load_run(folder)[1].algorithm] * 4
    settings = dict(num_seeds=2, num_iterations=0, env_params=[{"gravity": 9.8}] * 4)
    like = jax.eval_shape(lambda: rljax.sweep(jax.random.key(0), trainer, algorithms, **settings))
    before = rljax.load(folder / "checkpoint.safetensors", like=like)
    test_version_2.assert_whole(before, old / "checkpoint.safetensors", run_axes=2)

    cli("sweep", "--resume", folder, "--steps", 576)
    after = rljax.load(folder / "checkpoint.safetensors", like=like)
    for member in np.ndindex(4, 2):
        test_version_2.assert_trained_on(before.member(*member), after.member(*member))
    metrics = safetensors.numpy.load_file(folder / "metrics.safetensors")
    for name, x in safetensors.numpy.load_file(old / "metrics.safetensors").items():
        np.testing.assert_array_equal(metrics[name][..., :-1], x, err_msg=name)
    assert len(read_csv(folder / "ranking.csv")) == 4


def test_a_new_run_starts_from_its_weights_with_its_network(cli, tmp_path):
    old = released_2.FOLDER / "watched"
    sizes = "--num-envs", 4, "--rollout-length", 16, "--steps", 64, "--eval-episodes", 1
    cli("train", "Pendulum-v1", *sizes, "--init-from", old, "--learning-rate", 0, "--out", "new")
    trainer, state = rljax.load_run("new")
    state = state.replace(obs_stats=rljax.load_run(old)[1].obs_stats)
    observations = released_2.observations("watched")
    test_version_2.assert_acts_as("watched", *trainer.policy(state), observations)
