"""`rljax.train` and `rljax.sweep` with a folder, in one process."""

import dataclasses
import errno
import functools
import json
import signal
import threading
import uuid
from pathlib import Path

import fsspec
import gymnasium
import jax
import numpy as np
import pytest

import rljax
from rljax._cli import main
from rljax._runs import pacing, pictures
from tests.cli.tiny import contents, read_csv, read_json
from tests.support import assert_close
from tests.training.teams import Bids
from tests.training.toys import KEY, Clock, Guess, cartpole, linear

BATCH = 64


class Mine(rljax.PPO):
    weight: float = 0.5

    def loss(self, key, params, apply, batch):
        loss, metrics = super().loss(key, params, apply, batch)
        return self.weight * loss, metrics | {"my, own": loss}


ALGORITHM = Mine(learning_rate=rljax.anneal(0.03, 0.003, 12), num_epochs=1, num_minibatches=2)
TRAINER = cartpole(normalize_obs=True, normalize_rewards=True)


@pytest.fixture(autouse=True)
def quick(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pacing, "_MAX_CHUNK", 1)
    monkeypatch.setattr(pictures, "draw_run", lambda folder: None)
    monkeypatch.setattr(pictures, "draw_sweep", lambda *arguments: None)


def train(count=6, state=None, **options):
    state = state or TRAINER.init(KEY, ALGORITHM)
    return rljax.train(TRAINER, state, count, **{"folder": "run"} | options)


def assert_is_run(result, trainer=TRAINER, first=None, count=6):
    first = first or trainer.init(KEY, ALGORITHM)
    state, metrics = trainer.run(first, count)
    steps = first.steps + np.cumsum(metrics["num_steps"])
    assert_close(result, (state, metrics | {"steps": steps}), 0)
    for name, x in metrics.items():
        assert isinstance(result[1][name], np.ndarray) and result[1][name].dtype == x.dtype


def at(iteration, action=lambda: True):
    return lambda state, metrics: state.iteration == iteration and action()


def fail():
    raise ZeroDivisionError("mine")


def saved(folder="run"):
    like = TRAINER.init(KEY, ALGORITHM)
    return int(rljax.load(f"{folder}/checkpoint.safetensors", like=like).iteration)


@pytest.fixture(params=["run", "memory://", "file://"])
def place(request, tmp_path):
    return {"run": "run", "memory://": f"memory://{uuid.uuid4()}/run"}.get(
        request.param, f"file://{tmp_path}/run"
    )


def test_without_a_folder_it_is_run_with_a_bar_and_a_callback(capsys, tmp_path):
    seen = []
    # A logger's own result, though true, is no request to stop.
    assert_is_run(train(folder=None, callback=lambda _, x: seen.append(x["steps"]) or "logged"))
    assert np.concatenate(seen).tolist() == list(range(BATCH, 7 * BATCH, BATCH))
    assert "step/s" in capsys.readouterr().err and not list(tmp_path.iterdir())
    assert_is_run(train(0, folder=None), count=0)


def test_the_same_call_goes_on_and_then_finds_the_run_complete(place, capsys):
    assert_is_run(train(folder=place, callback=at(2)), count=2)
    assert_is_run(train(4, folder=place), count=4)
    assert f"resumed {place} at iteration 2 of 4" in capsys.readouterr().err
    assert_is_run(train(folder=place, eval_every=2 * BATCH, tensorboard=True))
    assert_is_run(train(folder=place, callback=lambda *_: fail()))
    assert "is complete" in capsys.readouterr().err
    with pytest.raises(ValueError, match=f"num_iterations=5 .* {place} has already taken 6"):
        train(5, folder=place)
    with pytest.raises(ValueError, match=r"rljax\.load\(.*run/checkpoint.* like=state") as error:
        rljax.load_run(place)
    assert place in str(error.value)
    system, root = fsspec.url_to_fs(place)
    assert {Path(x).name for x in system.ls(root, detail=False)} - {".lock"} == {
        *("config.json", "history.jsonl", "metrics.csv", "checkpoint.safetensors"),
        *("evaluations.csv", "best.safetensors", "summary.json", "tensorboard"),
    }


def test_a_run_may_begin_at_a_trained_state():
    first = TRAINER.run(TRAINER.init(KEY, ALGORITHM), 3)[0]
    train(4, first, callback=at(5))
    assert_is_run(train(4, first), first=first, count=4)


def test_the_best_state_is_that_of_the_best_evaluation():
    states = {}
    train(7, eval_every=3 * BATCH, callback=lambda x, _: states.update({x.steps: x}))
    rows = read_csv(Path("run/evaluations.csv"))
    assert [row["iteration"] for row in rows] == [3, 6, 7]
    best = states[max(rows, key=lambda row: row["eval_return_mean"])["steps"]]
    assert_close(rljax.load("run/best.safetensors", like=best), best, 0)


def test_evaluation_can_be_off_and_be_asked_for_later(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(rljax.Trainer, "evaluate", None)
        train(eval_episodes=None)
    assert "eval_return_mean" not in read_json(Path("run/summary.json"))
    train(max_steps=5)
    assert read_json(Path("run/summary.json"))["eval_return_mean"] == 5


@pytest.mark.slow
def test_a_game_is_evaluated_against_a_state():
    trainer = rljax.Trainer(Bids(), rljax.mlp(Bids.action_space, hidden_sizes=()), rollout_length=4)
    first = trainer.init(KEY, rljax.VPG())
    rljax.train(trainer, first, 2, folder="run", opponent=first)
    assert read_json(Path("run/summary.json"))["eval_opponent"] == "another state"


@pytest.mark.parametrize(
    ("action", "error", "code"),
    [
        (fail, ZeroDivisionError, None),
        (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt, None),
        (lambda: signal.raise_signal(signal.SIGTERM), SystemExit, 143),
    ],
)
def test_a_stop_saves_and_puts_the_handlers_back(action, error, code):
    before = [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)]
    with pytest.raises(error) as caught:
        train(callback=at(3, action))
    assert getattr(caught.value, "code", None) == code and saved() == 3
    assert [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)] == before
    assert_is_run(train())


def test_it_runs_off_the_main_thread_and_keeps_a_second_writer_out():
    results = []

    def second():
        with pytest.raises(OSError, match="is in use"):
            train()
        results.append("refused")

    thread = threading.Thread(target=lambda: results.append(train(callback=at(1, second))))
    thread.start(), thread.join()
    assert results[0] == "refused"
    assert_is_run(results[1])


def test_an_upload_may_fail_at_any_file(monkeypatch):
    kind = type(fsspec.filesystem("memory"))
    put, options = kind.put_file, dict(checkpoint_seconds=0, eval_every=BATCH)

    def flaky(*arguments, **keywords):
        if next(left, None) is None:
            raise OSError(errno.ECONNRESET, "lost the store")
        return put(*arguments, **keywords)

    for allowed in range(12):
        place, left = f"memory://{uuid.uuid4()}", iter(range(allowed))
        with monkeypatch.context() as patch, pytest.raises(OSError, match="lost the store"):
            patch.setattr(kind, "put_file", flaky)
            train(3, folder=place, **options)
        assert_is_run(train(3, folder=place, **options), count=3)
        table = fsspec.filesystem("memory").cat(f"{place}/evaluations.csv")
        assert len(table.splitlines()) == 4


@pytest.mark.parametrize("name", ["notes.txt", "config.json", "metrics.csv", "data/x"])
def test_a_folder_of_other_files_is_left_alone(place, name):
    system, root = fsspec.url_to_fs(place)
    system.makedirs(f"{root}/data")
    system.pipe(f"{root}/{name}", b"{}")
    with pytest.raises((FileExistsError, ValueError), match=place):
        train(folder=place)
    assert len(system.find(root)) == 1


class Scaled(rljax.envs.Wrapper):
    def __init__(self, env, factor):
        super().__init__(env)
        self.by = factor


def setup(env=None, network=None, algorithm=None, key=KEY, env_params=None, edit=None, **options):
    env = env or Scaled(rljax.envs.make("CartPole-v1"), 2)
    network = rljax.gru(env.action_space, hidden_sizes=(), **{"carry_size": 2} | (network or {}))
    trainer = rljax.Trainer(env, network, **dict(num_envs=2, rollout_length=4) | options)
    state = trainer.init(key, algorithm or rljax.VPG(), env_params=env_params)
    return trainer, state.replace(params=jax.tree.map(edit or (lambda x: x), state.params))


@pytest.mark.slow
def test_another_run_is_refused_by_name_and_nothing_changes():
    options = dict(folder="run", eval_episodes=None)
    rljax.train(*setup(), 1, **options)
    before, make = contents(Path("run")), functools.partial(rljax.envs.make, "CartPole-v1")
    for change, message in [
        (dict(env=make()), "env is 'Scaled' there and 'CartPole' here"),
        (dict(env=Scaled(make(gravity=3), 2)), "env.env.gravity is 9.8 there and 3 here"),
        (dict(env=Scaled(make(), 3)), "env.by is 2"),
        (dict(network=dict(activation=jax.nn.relu)), "network.activation"),
        (dict(network=dict(carry_size=3)), "network.carry_size"),
        (dict(rollout_length=8), "rollout_length is 4 there and 8 here"),
        (dict(algorithm=rljax.VPG(gamma=0.9)), "algorithm.gamma is 0.99 there and 0.9 here"),
        (dict(algorithm=rljax.VPG(num_epochs=2)), "algorithm.num_epochs"),
        (dict(algorithm=rljax.VPG(optimizer=rljax.muon)), "algorithm.optimizer"),
        (dict(algorithm=rljax.PPO(num_minibatches=1)), "algorithm is 'VPG'"),
        (dict(env_params={"gravity": 9.8}), "env_params is None"),
        (dict(key=jax.random.key(1)), "key is"),
        (dict(edit=lambda x: 1.01 * x), "weights differ"),
        (dict(edit=lambda x: x[::-1]), "weights differ"),
    ]:
        with pytest.raises(ValueError, match=f"holds another run: .*{message}"):
            rljax.train(*setup(**change), 2, **options)
    assert contents(Path("run")) == before
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    state, _ = rljax.train(*setup(mesh=mesh, edit=lambda x: x * (1 + 1e-6)), 2, **options)
    assert state.iteration == 2


def test_a_changed_field_is_another_run():
    train(1)
    with pytest.raises(ValueError, match=r"algorithm\.weight is 0\.5 there and 0\.25 here"):
        train(state=TRAINER.init(KEY, ALGORITHM.replace(weight=0.25)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(folder=None, eval_every=64), "eval_every has no effect without a folder"),
        (dict(folder=None, tensorboard=True), "tensorboard has no effect without a folder"),
        (dict(eval_episodes=None, eval_every=64), "eval_every has no effect with eval_episodes"),
        (dict(eval_every=0), "eval_every must be at least 1"),
        (dict(checkpoint_seconds=-1), "checkpoint_seconds must be at least 0"),
        (dict(opponent="random"), "opponent needs an environment with several agents"),
        (dict(callback=3), "callback must be a function"),
        (dict(folder=""), "folder must be a path"),
        (dict(count=-1), "num_iterations"),
        (dict(state=ALGORITHM), "state must be what trainer.init gave"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(options, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        train(**options)
    assert not list(tmp_path.iterdir())


def test_it_is_host_only():
    with pytest.raises(TypeError, match="host-only"):
        jax.jit(lambda state: train(1, state))(TRAINER.init(KEY, ALGORITHM))


@pytest.mark.slow
def test_a_run_that_only_skips_stops_with_its_cause():
    trainer = rljax.Trainer(Guess(lambda coin: coin[None] * np.nan), linear(), rollout_length=4)
    with pytest.raises(RuntimeError, match="gives a NaN or infinite observation"):
        rljax.train(trainer, trainer.init(KEY, rljax.VPG()), 1000)


def test_plot_draws_seeds_as_one_curve_and_the_other_commands_say_what_to_do(monkeypatch, capsys):
    jax.devices()
    axes = []
    monkeypatch.setattr(pictures, "_save", lambda ax, title, path: axes.append((ax, title)))
    for seed in range(3):
        train(state=TRAINER.init(jax.random.key(seed), ALGORITHM), folder=str(seed))
    assert main(["plot", "0", "1", "2"]) == 0
    ((ax, title),) = axes
    assert (title, ax.get_legend().get_texts()[0].get_text()) == ("CartPole", "Mine (3 runs)")
    for words in (["evaluate", "0"], ["train", "--resume", "0"]):
        assert main(words) == 1
        assert "rljax.load('0/checkpoint.safetensors', like=state)" in capsys.readouterr().err


class Counter(gymnasium.Env):
    """Reports `late` after its 110th step, and raises at the step `fails_at`."""

    observation_space = gymnasium.spaces.Box(-9, 9, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    fails_at = None

    def __init__(self, pay=1):
        self.pay, self.total = pay, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        self.total += 1
        if self.total == self.fails_at:
            raise OSError("the simulator fell over")
        info = {"late": 1.0} if self.total > 110 else {}
        return self.reset()[0], self.pay * float(action), self.total % 3 == 0, False, info


def on_host(pay=1, **options):
    env = rljax.envs.from_gymnasium(
        lambda n: gymnasium.vector.SyncVectorEnv([lambda: Counter(pay)] * n)
    )
    trainer = rljax.Trainer(env, linear(), num_envs=2, rollout_length=64, **options)
    return trainer, trainer.init(KEY, ALGORITHM)


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [False, True])
def test_a_simulator_trains_as_under_run_and_its_error_loses_nothing(monkeypatch, overlap):
    trainer, first = on_host(overlap=overlap)
    result = rljax.train(trainer, first, 4, folder="whole", eval_episodes=2)
    assert_is_run(result, *on_host(overlap=overlap), 4)
    assert_close(rljax.train(trainer, first, 4, folder="whole", eval_episodes=2), result, 0)
    assert result[1]["info_sum/late"][0] == 0 < result[1]["info_sum/late"][-1]
    with pytest.raises(ValueError, match=r"env\.task\.pay is 1 there and 2 here"):
        rljax.train(*on_host(2, overlap=overlap), 4, folder="whole")
    trainer, first = on_host(overlap=overlap)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="fell over"):
        patch.setattr(Counter, "fails_at", 8 * 48 + 1)
        rljax.train(trainer, first, 10, folder="run")
    assert len(read_csv(Path("run/metrics.csv"))) == 8
    state, metrics = rljax.train(trainer, first, 10, folder="run", eval_episodes=None)
    assert state.iteration == len(metrics["loss"]) == 10


def test_a_sweep_stops_goes_on_and_refuses_another(place, monkeypatch):
    def sweep(algorithms=None, count=4, **options):
        algorithms = algorithms or rljax.grid(ALGORITHM, gamma=[0.9, 0.99])
        options = dict(num_seeds=2, num_iterations=count, folder=place) | options
        return rljax.sweep(KEY, TRAINER, algorithms, **options)

    advance = pacing.Pacer.advance
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        stop = functools.partial(signal.raise_signal, signal.SIGTERM)
        patch.setattr(pacing.Pacer, "advance", lambda *x: advance(*x) or stop())
        sweep()
    plain = sweep(folder=None)
    for result in sweep(), sweep():
        assert_close((result.states, result.metrics), (plain.states, plain.metrics), 0)
    with fsspec.open(f"{place}/summary.json") as file:
        assert json.load(file)["best_index"] == result.ranking()[0]["index"]
    with pytest.raises(ValueError, match=r"algorithm\.gamma is \[0\.9, 0\.99\] there"):
        sweep(rljax.grid(ALGORITHM, gamma=[0.9, 0.98]))
    with pytest.raises(ValueError, match="already taken 4"):
        sweep(count=3)
    with pytest.raises(FileExistsError, match=r"holds a run of rljax\.sweep"):
        train(folder=place)


def test_a_lone_algorithm_serves_for_each_task():
    @dataclasses.dataclass(frozen=True)
    class Any(Clock):
        def with_params(self, params):
            return self

    trainer = rljax.Trainer(Any(), linear(), rollout_length=4)
    for env_params, settings in (None, 1), ([1.0, 2.0], 2):
        options = dict(num_seeds=3, num_iterations=1, env_params=env_params)
        result = jax.eval_shape(functools.partial(rljax.sweep, KEY, trainer, ALGORITHM, **options))
        assert result.metrics["loss"].shape == (settings, 3, 1)
