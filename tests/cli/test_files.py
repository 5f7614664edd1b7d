"""Run folders that were damaged, edited, saved again by other programs, or written long ago."""

import json
import pickle
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import rljax
from rljax._runs import folders, tables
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
VERSION_1 = Path(__file__).parent / "version-1"


@pytest.fixture
def unusable(refused, run):
    """Asserts that neither resuming nor evaluating takes the folder, or changes it."""

    def check(message):
        before = contents(run)
        refused(message, "train", "--resume", run, "--steps", 2 * STEPS)
        refused(message, "evaluate", run, "--json")
        assert contents(run) == before

    return check


def test_a_version_1_folder_evaluates_and_resumes(cli, tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "old")
    before, steps = read_csv(folder / "metrics.csv"), read_json(folder / "summary.json")["steps"]
    result = json.loads(cli("evaluate", folder, "--json").out)
    assert result["steps"] == steps
    # An untrained network keeps the pole up for 10 to 50 steps.
    assert result["eval_return_mean"] > 150
    cli("train", "--resume", folder, "--steps", steps + 2 * BATCH)
    rows = read_csv(folder / "metrics.csv")
    assert [{name: row[name] for name in before[0]} for row in rows[:-2]] == before
    assert read_json(folder / "config.json")["reward_clip"] == 10
    assert [row["steps"] for row in rows[-2:]] == [steps + BATCH, steps + 2 * BATCH]
    assert read_json(folder / "summary.json")["eval_return_mean"] > 150


def test_a_damaged_checkpoint_is_refused(unusable, run):
    path, state = run / "checkpoint.safetensors", tensors(run)
    intact = path.read_bytes()
    path.write_bytes(intact[:-1])
    unusable("checkpoint.safetensors is truncated")
    data = bytearray(intact)
    data[-1] ^= 1
    path.write_bytes(data)
    unusable("checkpoint.safetensors is damaged: leaf .* checksum")
    safetensors.numpy.save_file(state, path, {"format": "pt"})
    unusable("checkpoint.safetensors.*did not write")
    safetensors.numpy.save_file(state, path, {"format": "rljax", "version": "99"})
    unusable("checkpoint.safetensors.*newer rljax")
    path.unlink()
    unusable("No such file.*checkpoint.safetensors")


def test_the_checkpoint_of_another_network_is_refused(unusable, run):
    path = run / "checkpoint.safetensors"
    _, state = rljax.load_run(run)
    wider = jax.tree.map(
        lambda x: np.zeros((4, 9), x.dtype) if x.shape == (4, 8) else x, state.params
    )
    rljax.save(path, state.replace(params=wider))
    unusable(r"checkpoint.safetensors.*params/actor.*\(4, 9\) in the file and \(4, 8\)")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: "", "not valid JSON"),
        (lambda text: text[:100], "not valid JSON.*line"),
        (lambda text: "[" * 10**5, "not valid JSON"),
        (lambda text: text + " " * 2**20, "larger than"),
        (lambda text: "[1]", "no format version"),
        (lambda text: '{"model_type": "gpt2"}', "no format version"),
        (lambda text: text.replace('"version": 4', '"version": 99'), "newer rljax"),
        (lambda text: text.replace('"seed": 0,', ""), "lacks seed"),
        (lambda text: text.replace('"target_kl": null,', ""), "lacks target_kl"),
        (lambda text: text.replace('"reward_clip": 10.0,', ""), "lacks reward_clip"),
        (lambda text: text.replace('"env_option": {}', '"env_option": []'), "must be an object"),
        (lambda text: text.replace('"seed": 0,', '"seed": 0, "seed": 1,'), "'seed' is given twice"),
        (lambda text: text.replace('"gamma"', '"gama"'), "'gama'.*Did you mean 'gamma'"),
        (lambda text: text.replace('"gamma": 0.99', '"gamma": 99'), "gamma.*99"),
        (lambda text: text.replace('"gamma": 0.99', '"gamma": NaN'), "gamma must be a finite"),
        (lambda text: text.replace('"gamma": 0.99', '"gamma": [0.9]'), "gamma must be a finite"),
        (
            lambda text: text.replace('"num_envs": 4', '"num_envs": true'),
            "num_envs must be a whole",
        ),
        (lambda text: text.replace('"shared": false', '"shared": "no"'), "shared must be true or"),
        (lambda text: text.replace('"CartPole-v1"', "null"), "env must be text"),
    ],
)
def test_a_broken_config_is_refused(unusable, run, edit, message):
    path = run / "config.json"
    path.write_text(edit(path.read_text()))
    unusable(f"config.json.*{message}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_saved_by_an_editor_reads_the_same(finished, run, encoding):
    values = read_json(run / "config.json") | {"steps": float(STEPS), "entropy_coef": "1E-2"}
    text = json.dumps(values, indent="\t", sort_keys=True)
    (run / "config.json").write_text(text, encoding, newline="\r\n")
    assert repr(folders.read_config(run)) == repr(folders.read_config(finished))


def by_cell(text, edit):
    return "".join(",".join(edit(line.split(","))) + "\n" for line in text.splitlines())


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r").rstrip(),
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t").upper(),
        lambda text: "My run,,\n\n" + text + ",,,\n\n",
        lambda text: by_cell(text, lambda cells: [f'"{cell}"' for cell in cells]),
        lambda text: by_cell(text, lambda cells: ["", *cells[::-1], ""]),
        lambda text: "\n".join([text.splitlines()[0], *text.splitlines()[:0:-1]]),
    ],
)
def test_metrics_saved_by_a_spreadsheet_resume_the_same(cli, finished, tmp_path, edit):
    cli(*TRAIN, "--steps", STEPS // 2, "--out", tmp_path)
    path = tmp_path / "metrics.csv"
    path.write_bytes(edit(path.read_text()).encode())
    cli("train", "--resume", tmp_path, "--steps", STEPS)
    assert outcome(tmp_path) == outcome(finished)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: "", "no header"),
        (lambda text: text.replace(",", ";").replace(".", ","), "line 2.*decimal point"),
        (lambda text: text.replace("\n8,1024,", '\n8,"1,024",'), "line 9: '1,024'.*separator"),
        (lambda text: text.replace("\n8,1024,", "\n8,1.024,"), "iteration 8.*separator"),
        (lambda text: text.replace("\n8,1024,", "\n8,,"), "line 9: '' in column steps"),
        (lambda text: text.replace("\n8,1024,", "\n8,"), r"line 9: it has \d+ values"),
        (lambda text: text.replace("\n8,1024,", "\n8,1,024,"), "line 9.*in no column"),
        (lambda text: text.replace("\n", ",note\n"), "would drop the column 'note'"),
        (lambda text: text.replace("\n8,", "\n7,"), "iteration 7 has two rows"),
        (lambda text: text[: text.index("\n8,") + 1], "iteration 8 has no row"),
        (lambda text: text.replace("entropy", "mine"), "no column 'entropy'"),
        (lambda text: text.replace("entropy", "steps"), "'steps' twice"),
        (lambda text: text.encode("utf-16").decode("latin-1"), "not UTF-8"),
    ],
)
def test_metrics_that_lost_something_are_refused(refused, run, edit, message):
    path = run / "metrics.csv"
    path.write_text(edit(path.read_text()), "latin-1")
    before = contents(run)
    refused(f"metrics.csv.*{message}", "train", "--resume", run, "--steps", 2 * STEPS)
    assert contents(run) == before


def test_any_metric_name_and_number_passes_through_the_file(tmp_path):
    endings = ['=Höhe, "max"', "a", "a ", "a\n", "a\rb", "a\r\n\nb", " a", "A", "a;b\t"]
    values = np.float32([np.nan, -np.inf, 1e-45, 1 / 3])
    infos = {f"info/{name}": values * (i + 1) for i, name in enumerate(endings)}
    counts = dict.fromkeys(("episode_return", "episode_length", "num_episodes"), np.ones(4))
    columns = tables.to_columns(counts | infos | {"num_steps": np.int32([2**30] * 4)}, 0, 0)
    tables.write(path := tmp_path / "metrics.csv", columns)
    read = tables.read(path, infos, limit=4)
    for name, x in infos.items():
        np.testing.assert_array_equal(np.float32(read[name]), x)
        np.testing.assert_array_equal(tables.read(path, [name])[name], read[name])
    assert read["steps"][-1] == 2**32


def test_a_metric_may_come_and_go(tmp_path):
    def rows(iteration, **infos):
        counts = ("episode_return", "episode_length", "num_episodes", "num_steps")
        metrics = dict.fromkeys(counts, 1) | {f"info/{name}": x for name, x in infos.items()}
        return tables.to_columns({k: [x] for k, x in metrics.items()}, iteration, iteration)

    tables.write(path := tmp_path / "metrics.csv", rows(0, b=np.nan))
    tables.append(path, rows(1, a=2, b=3))
    tables.append(path, rows(2, b=4))
    written = path.read_text()
    cells = [line.split(",")[5:7] for line in written.splitlines()]
    assert cells == [["info/a", "info/b"], ["", "nan"], ["2", "3"], ["", "4"]]
    tables.write(path, tables.read(path, ["info/b", "info/c"], limit=3))
    assert path.read_text() == written


@pytest.mark.parametrize(
    "changes",
    [
        {"env": "gymnasium:planted:CartPole-v1"},
        {"env": "planted:Env"},
        {"algorithm": "planted.PPO"},
        {"network": "planted.mlp"},
        {"activation": "__import__('planted')"},
        {"learning_rate": "__import__('planted')"},
        {"optimizer": "planted.adam"},
    ],
)
def test_a_config_cannot_import_code(unusable, run, monkeypatch, changes):
    (run / "planted.py").write_text("")
    monkeypatch.syspath_prepend(run)
    edit_config(run, **changes)
    unusable("config.json")
    assert "planted" not in sys.modules


def test_a_checkpoint_cannot_run_code(unusable, run):
    class Planted:
        def __reduce__(self):
            return open, ("ran", "w")

    (run / "checkpoint.safetensors").write_bytes(pickle.dumps(Planted()))
    unusable("no checkpoint")
    assert not Path("ran").exists()


def test_resuming_a_folder_of_links_leaves_their_targets_alone(cli, run, tmp_path):
    before, linked = contents(run), tmp_path / "linked"
    linked.mkdir()
    for path in run.iterdir():
        (linked / path.name).symlink_to(path)
    cli("train", "--resume", linked, "--steps", 2 * STEPS)
    assert contents(run) == before
