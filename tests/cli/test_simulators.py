"""The command on other libraries' environments, and on one that misbehaves."""

import itertools
import json

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

import rljax
from tests.cli.tiny import BATCH, FLAGS, STEPS, read_csv, read_json, tensors

pytestmark = pytest.mark.usefixtures("no_pictures")
TRAIN = ("train", "gymnasium:Faulty-v0", *FLAGS, "--out", ".")


class Faulty(CartPoleEnv):
    """Prints as it starts. `faults` holds what is added to the next observations and rewards."""

    faults = iter(())

    def __init__(self):
        print("Welcome to the simulator")
        super().__init__()

    def step(self, action):
        obs, reward, *rest = super().step(action)
        if isinstance(fault := next(Faulty.faults, (0, 0)), BaseException):
            raise fault
        to_obs, to_reward = fault
        return obs + to_obs, reward + to_reward, *rest


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Faulty-v0", Faulty, max_episode_steps=20)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    yield
    Faulty.faults = iter(())


def test_a_host_run_resumes_and_evaluates(cli, tmp_path):
    cli(*TRAIN, "--steps", 2 * BATCH)
    cli("train", "--resume", ".", "--steps", 4 * BATCH)
    steps = [row["steps"] for row in read_csv(tmp_path / "metrics.csv")]
    assert steps == [BATCH, 2 * BATCH, 3 * BATCH, 4 * BATCH]
    result = cli("evaluate", ".", "--json")
    assert json.loads(result.out).items() <= read_json(tmp_path / "summary.json").items()
    assert "Welcome" in result.err


@pytest.mark.parametrize("error", [RuntimeError("lost"), ValueError("lost"), SystemExit("lost")])
def test_a_simulator_that_raises_loses_no_whole_iteration(cli, tmp_path, error):
    Faulty.faults = iter([(0, 0)] * 6 * BATCH + [error])
    message = cli(*TRAIN, status=1).err.splitlines()[-1]
    assert "lost" in message and "continue with `rljax train --resume .`" in message
    assert tensors(tmp_path)["iteration"] == len(read_csv(tmp_path / "metrics.csv")) >= 3
    cli("train", "--resume", ".")
    assert read_json(tmp_path / "summary.json")["steps"] == STEPS


@pytest.mark.parametrize(("flags", "saved"), [((), 12), (("--eval-every", 2 * BATCH), 2)])
def test_an_evaluation_that_raises_says_how_to_go_on(cli, tmp_path, monkeypatch, flags, saved):
    monkeypatch.setattr(rljax.Trainer, "evaluate", lambda *args, **options: {}["lost"])
    message = cli(*TRAIN, *flags, status=1).err.splitlines()[-1]
    assert "KeyError: 'lost'" in message and "`rljax train --resume .`" in message
    assert tensors(tmp_path)["iteration"] == saved


@pytest.mark.slow
def test_a_late_info_name_becomes_a_column_and_the_run_resumes(cli, tmp_path, monkeypatch):
    step, calls = Faulty.step, itertools.count()

    def late(self, action):
        *rest, _ = step(self, action)
        return *rest, {"won": 1.0} if next(calls) > 6 * BATCH else {}

    with monkeypatch.context() as patch:
        patch.setattr(Faulty, "step", late)
        cli(*TRAIN, "--hidden-sizes", 3)
    cli("train", "--resume", ".", "--steps", STEPS + BATCH)
    won = [row["info/won"] for row in read_csv(tmp_path / "metrics.csv")]
    assert (len(won), won[0], won[-2]) == (13, None, 1)
    cli("evaluate", ".")


def test_bad_rewards_are_one_warning_and_training_goes_on(cli, tmp_path):
    Faulty.faults = iter(([(0, 0)] * 3 * BATCH + [(0, np.nan)]) * 2)
    result = cli(*TRAIN)
    rows = read_csv(tmp_path / "metrics.csv")
    lost = [row["lost_steps"] for row in rows]
    assert (sum(lost), len(lost)) == (2, STEPS // BATCH)
    assert not any(row["skipped_updates"] for row in rows)
    assert f"warning: in iteration {np.argmax(lost) + 1} the environment gave" in result.err
    assert result.err.count("lost_steps") == 1
    assert np.isfinite(read_json(tmp_path / "summary.json")["eval_return_mean"])


@pytest.mark.parametrize(
    ("fault", "cause", "steps"), [((0, np.inf), "reward", 1e9), ((np.nan, 0), "observation", STEPS)]
)
def test_nothing_but_skips_stops_with_the_cause(cli, tmp_path, fault, cause, steps):
    Faulty.faults = iter([(0, 0)] * 2 * BATCH + [fault] * 10**6)
    result = cli(*TRAIN, "--steps", steps, status=1)
    assert f"the environment gives a NaN or infinite {cause}" in result.err.splitlines()[-1]
    for name, x in tensors(tmp_path).items():
        if name.startswith(("params", "opt_state", "obs_stats", "reward_stats")):
            assert np.isfinite(x).all(), name


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gymnax:Acrobot-v1", "envpool:CartPole-v1"])
def test_other_libraries(cli, tmp_path, name):
    pytest.importorskip(name.partition(":")[0])
    cli("train", name, *FLAGS, "--out", ".")
    cli("train", "--resume", ".", "--steps", 2 * STEPS)
    # EnvPool spends steps on resets, and those do not count.
    steps = json.loads(cli("evaluate", ".", "--json").out)["steps"]
    assert 2 * STEPS - BATCH < steps == read_csv(tmp_path / "metrics.csv")[-1]["steps"] <= 2 * STEPS


@pytest.mark.slow
def test_the_schedules_follow_the_live_steps(cli, tmp_path, monkeypatch):
    pytest.importorskip("envpool")
    rates, gammas, run = [], [], rljax.Trainer.run

    def watched(self, state, count):
        rates.extend(state.algorithm.learning_rate(state.iteration + i) for i in range(count))
        gammas.extend(state.algorithm.gamma(state.iteration + i) for i in range(count))
        return run(self, state, count)

    monkeypatch.setattr(rljax.Trainer, "run", watched)
    # About two steps in five are resets.
    flags = "--anneal-to", 0, "--anneal-steps", STEPS, "--steps", STEPS // 2, "--out", "."
    cli("train", "envpool:Blackjack-v1", *FLAGS, *flags, "--gamma", 0.5, "--horizon-growth", 2)
    cli("train", "--resume", ".", "--steps", STEPS)
    before = np.array([0, *[row["steps"] for row in read_csv(tmp_path / "metrics.csv")][:-1]])
    assert len(before) > 1.3 * STEPS / BATCH
    np.testing.assert_allclose(rates[-len(before) :], 0.01 * (1 - before / STEPS), rtol=1e-4)
    np.testing.assert_allclose(gammas[-len(before) :], 0.5 + 0.25 * before / STEPS, rtol=1e-4)
