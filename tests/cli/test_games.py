"""Tasks with several agents, and `--opponent`."""

import json
import shutil
from pathlib import Path

import jax
import pytest

import rljax
from tests.cli.tiny import contents, read_csv, read_json

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_pictures")]
GAME = ("pgx:tic_tac_toe", "--hidden-sizes", 32, "--steps", 4096)


@pytest.fixture(autouse=True)
def installed():
    pytest.importorskip("pgx")


def test_a_game_is_scored_against_an_opponent(cli, refused, tmp_path):
    def score(*argv):
        return json.loads(cli("evaluate", *argv, "--json").out)["eval_return_mean"]

    cli("train", *GAME, "--steps", 1e5, "--eval-every", 4e4, "--out", "strong")
    config, summary = (read_json(tmp_path / f"strong/{x}.json") for x in ("config", "summary"))
    assert (config["network"], summary["eval_opponent"]) == ("mlp", "random")
    assert score("strong") == summary["eval_return_mean"] > 0.3
    assert all(row["eval_return_mean"] > 0 for row in read_csv(tmp_path / "strong/evaluations.csv"))
    assert score("strong", "--opponent", "None") == 0

    cli("train", *GAME, "--opponent", "strong", "--out", "weak")
    (trainer, weak), (_, strong) = rljax.load_run("weak"), rljax.load_run("strong")
    key = jax.random.fold_in(jax.random.key(0), 2**31 - 1)
    expected = float(trainer.evaluate(key, weak, opponent=strong)["episode_return"].mean())
    assert score("weak") == pytest.approx(expected, abs=1e-6)
    refused("strong has hidden_sizes", "train", *GAME, "--hidden-sizes", 8, "--opponent", "strong")
    refused("strong has env", "train", "pgx:connect_four", *GAME[1:], "--opponent", "strong")


def test_a_folder_keeps_its_opponent(cli, refused, tmp_path):
    def resume(folder, *flags):
        result = cli("train", "--resume", folder, "--steps", 8192, *flags)
        return contents(Path(folder))["evaluations.csv"], result.err

    cli("train", *GAME, "--seed", 1, "--out", "rival")
    cli("train", *GAME, "--opponent", "rival", "--eval-every", 2048, "--out", "run")
    for name in ("undisturbed", "without_copy"):
        shutil.copytree("run", name)
    expected, _ = resume("undisturbed")
    shutil.copytree("rival", "moved")
    cli("train", "--resume", "rival", "--steps", 1e5)
    summary = read_json(tmp_path / "run/summary.json")
    assert json.loads(cli("evaluate", "run", "--json").out).items() <= summary.items()
    shutil.rmtree("rival")
    assert resume(Path("run").rename("elsewhere"))[0] == expected
    refused("would not compare", "train", "--resume", "elsewhere", "--opponent", "moved")

    shutil.rmtree("without_copy/opponent-copy")
    refused("rival is gone; give --opponent", "train", "--resume", "without_copy")
    table, err = resume("without_copy", "--opponent", "moved")
    assert table == expected and "takes one now" in err
    shutil.rmtree("moved")
    cli("evaluate", "without_copy")


def test_a_sweep_of_a_game_is_ranked_by_play(cli, tmp_path):
    grid = "--learning-rate", 0, 3e-3, "--num-seeds", 2, "--steps", 1e5, "--eval-episodes", 400
    result = cli("sweep", *GAME, *grid, "--out", tmp_path)
    assert "against the opponent" in result.err
    assert "no interval" in result.err and "nan" not in result.out
    first, second = read_csv(tmp_path / "ranking.csv")
    assert (first["learning_rate"], second["learning_rate"]) == (3e-3, 0)
    best = json.loads(cli("evaluate", tmp_path, "--best", "--json").out)
    assert best["eval_return_mean"] > first["iqm"]
    # No game is won in one move.
    cli("sweep", "--resume", tmp_path, "--steps", 1.1e5, "--max-steps", 1)
    assert {row["iqm"] for row in read_csv(tmp_path / "ranking.csv")} == {0}
