"""Two real processes, each with a disk of its own, and a process that is killed."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import pytest

import rljax
from rljax._cli import main
from rljax._runs import pacing
from tests.cli.tiny import STEPS, TRAIN, outcome, read_csv, read_json, tensors
from tests.runs.test_train import ALGORITHM, Counter, at, fail, on_host
from tests.support import ROOT, assert_close
from tests.training.toys import KEY, cartpole

pytestmark = pytest.mark.slow
# The processes join before they import this module, which makes arrays.
SCRIPT = """
import jax, sys
name, number, *address = sys.argv[1:]
if address:
    jax.distributed.initialize(
        address[0], num_processes=2, process_id=int(number), local_device_ids=[0],
        coordinator_bind_address=address[0], cluster_detection_method="deactivate",
    )
from tests.runs import test_pod
test_pod.pacing._MAX_CHUNK = 1 if address else 16
getattr(test_pod, name)(int(number))
"""


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def own(tree):
    """This process's shards."""
    return jax.tree.map(lambda x: x.addressable_data(0) if isinstance(x, jax.Array) else x, tree)


def from_python(index):
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    trainer = cartpole(mesh=mesh, normalize_obs=True)
    first = trainer.init(KEY, ALGORITHM)
    state, metrics = trainer.run(first, 8)
    for folder in "run", "memory://run", f"file://{Path.cwd()}/remote":

        def train(iteration=None, action=None, count=8, folder=folder):
            callback = at(iteration, action) if index == 1 else None
            options = dict(folder=folder, eval_every=192, callback=callback, tensorboard=True)
            return rljax.train(trainer, first, count, **options)

        assert train(1, lambda: True)[0].iteration == 1
        with pytest.raises(SystemExit, match="143"):
            train(3, terminate)
        with pytest.raises((ValueError, ZeroDivisionError)[index], match="mine"):
            train(5, fail)
        with pytest.raises(ValueError, match="already taken 5"):
            train(count=4)
        with pytest.raises(ValueError, match="num_iterations differs between the processes"):
            train(count=8 + index)
        for result, rows in train(), train():
            del rows["steps"]
            assert_close(own((result, rows)), own((state, metrics)), 0)

    options = dict(num_seeds=2, mesh=mesh)
    trainer, settings = cartpole(), rljax.grid(ALGORITHM, gamma=[0.9, 0.99])
    rljax.sweep(KEY, trainer, settings, num_iterations=2, folder="sweep", **options)
    result = rljax.sweep(KEY, trainer, settings, num_iterations=4, folder="sweep", **options)
    plain = rljax.sweep(KEY, trainer, settings, num_iterations=4, **options)
    assert_close(own((result.states, result.metrics)), own((plain.states, plain.metrics)), 0)

    for overlap in False, True:
        Counter.fails_at = None
        trainer, first = on_host(mesh=mesh, overlap=overlap)
        Counter.fails_at = (None, 9 * 48 + 1)[index]
        options = dict(folder=f"host-{overlap}", eval_episodes=2, eval_every=512)
        with pytest.raises(OSError, match="fell over"):
            rljax.train(trainer, first, 12, **options)
        Counter.fails_at = None
        assert rljax.train(trainer, first, 12, **options)[0].iteration == 12


def from_the_command(index):
    train = [*TRAIN, "--out"]
    assert main([*train, "none", "--devices", "1"]) == 1
    assert main([*train, "whole", "--devices", "all", "--hosts"]) == 0
    advance = pacing.Pacer.advance
    pacing.Pacer.advance = lambda *x: advance(*x) or (index and terminate())
    assert main([*train, "run"]) == 143
    pacing.Pacer.advance = advance
    assert main(["train", "--resume", "run"]) == 0
    sweep = ["sweep", *TRAIN[1:], "--num-seeds", "2", "--out", "sweep"]
    assert main(sweep) == main(["sweep", "--resume", "sweep", "--steps", str(2 * STEPS)]) == 0


@contextlib.contextmanager
def started(folder, *words):
    folder.mkdir(exist_ok=True)
    variables = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
    variables |= {"XDG_CACHE_HOME": str(folder.parent), "JAX_NUM_CPU_DEVICES": "1"}
    command = [sys.executable, "-c", SCRIPT, *map(str, words)]
    with (folder.parent / f"{folder.name}.log").open("w") as log:
        options = dict(env=os.environ | variables, cwd=folder, stdout=log, stderr=log)
        process = subprocess.Popen(command, **options)
    try:
        yield process
    finally:
        process.kill(), process.wait()


def on_two_hosts(tmp_path, script):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    with (
        started(tmp_path / "0", script, 0, address) as first,
        started(tmp_path / "1", script, 1, address) as second,
    ):
        while None in (codes := [first.poll(), second.poll()]) and not any(codes):
            time.sleep(0.1)
    logs = [(tmp_path / f"{i}.log").read_text() for i in range(2)]
    assert codes == [0, 0], "\n".join(log[-3000:] for log in logs)
    assert not list((tmp_path / "1").iterdir())
    assert "step/s" in logs[0] and "step/s" not in logs[1] and "return" not in logs[1]
    return tmp_path / "0"


def test_a_stop_on_one_host_stops_all_and_the_script_goes_on(tmp_path):
    disk = on_two_hosts(tmp_path, "from_python")
    assert outcome(disk / "run") == outcome(disk / "remote")
    assert [row["iteration"] for row in read_csv(disk / "run/evaluations.csv")] == [3, 6, 8]


def test_the_command_trains_over_all_hosts(tmp_path):
    disk = on_two_hosts(tmp_path, "from_the_command")
    assert outcome(disk / "run") == outcome(disk / "whole")
    assert read_json(disk / "run/config.json")["devices"] == 2
    assert read_json(disk / "sweep/summary.json")["steps"] == 2 * STEPS


def test_hosts_joins_the_others_before_anything_else(monkeypatch, capsys):
    monkeypatch.setattr(jax.distributed, "initialize", fail)
    assert main(["train", "nowhere", "--hosts"]) == 1
    assert "ZeroDivisionError: mine" in capsys.readouterr().err


def alone(count):
    trainer = cartpole()
    first = trainer.init(KEY, ALGORITHM)
    rljax.train(trainer, first, count, folder="run", checkpoint_seconds=0, eval_every=6400)


def test_a_script_that_is_killed_again_and_again_goes_on(tmp_path):
    run = tmp_path / "killed/run"
    for name, size in ("config.json", 0), ("metrics.csv", 3000), ("evaluations.csv", 200):
        with started(run.parent, "alone", 10**6) as process:
            while not ((run / name).exists() and (run / name).stat().st_size > size):
                assert process.poll() is None
                time.sleep(0.002)
    count = tensors(run)["iteration"] + 10
    with (
        started(run.parent, "alone", count) as again,
        started(tmp_path / "whole", "alone", count) as whole,
    ):
        assert again.wait() == whole.wait() == 0
    assert outcome(run) == outcome(tmp_path / "whole/run")
