"""Real processes: signals, kills, a full disk, two writers and the compilation cache."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.cli.tiny import BATCH, STEPS, TRAIN, outcome, read_csv, read_json, tensors
from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("no_pictures")
MODULE = ("-m", "rljax")
ENDLESS = ("--steps", 10**12)
# Past the limit a write fails as on a full disk. Python itself must not write half a .pyc.
LIMITED = """
import resource, sys
sys.dont_write_bytecode = True
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
from rljax._cli import main
sys.exit(main(sys.argv[2:]))
"""
# A shell starts its background jobs with SIGINT ignored, and their children inherit that.
INTERRUPTIBLE = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
from rljax._cli import main
sys.exit(main())
"""


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def start(cache):
    env = {name: x for name, x in os.environ.items() if not name.startswith(("JAX_", "RLJAX_"))}
    env |= {"XDG_CACHE_HOME": str(cache), "JAX_PLATFORMS": "cpu"}
    # Where the packages were installed without bytecode, each process would compile all of JAX.
    env |= {"PYTHONPYCACHEPREFIX": str(cache / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    with contextlib.ExitStack() as stack:

        def start(*argv, **more):
            process = subprocess.Popen([sys.executable, *map(str, argv)], env=env | more, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def wait(process, status=0):
    out, err = process.communicate(timeout=200)
    assert process.returncode == status, err
    assert "Traceback" not in err
    return out, err


def wait_for(process, path, size=0):
    """Returns once the running process has made the file larger than `size`."""
    while not (path.exists() and path.stat().st_size > size):
        assert process.poll() is None, process.communicate()
        time.sleep(0.005)


@pytest.fixture
def assert_resumes(cli):
    def check(folder):
        has_saved = (folder / "checkpoint.safetensors").exists()
        steps = (int(tensors(folder)["iteration"]) if has_saved else 0) * BATCH + STEPS
        cli("train", "--resume", folder, "--steps", steps)
        cli(*TRAIN, "--steps", steps, "--out", "uninterrupted")
        assert outcome(folder) == outcome(Path("uninterrupted"))

    return check


@pytest.mark.slow
def test_a_second_run_starts_from_the_persistent_cache(start, cache):
    wait(start(*MODULE, *TRAIN))
    largest = max((cache / "rljax").iterdir(), key=lambda entry: entry.stat().st_size)
    changes = "--seed", 1, "--learning-rate", 0.02, "--steps", 2 * STEPS
    _, log = wait(start(*MODULE, *TRAIN, *changes, JAX_LOG_COMPILES="1"))
    key = largest.name.removesuffix("-cache")
    assert any("cache hit" in line and key in line for line in log.splitlines())


@pytest.mark.slow
def test_a_torn_or_unwritable_cache_does_no_harm(start, tmp_path):
    script = (
        "import jax; from rljax._cli import persistent_cache\n"
        "with persistent_cache(): print(jax.jit(lambda x: 2 * x)(3))"
    )

    def compute(home):
        options = dict(XDG_CACHE_HOME=str(home), JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
        out, err = wait(start("-c", script, **options))
        assert out == "6\n"
        assert "cache" not in err

    compute(tmp_path)
    (entry,) = (tmp_path / "rljax").iterdir()
    entry.write_bytes(entry.read_bytes()[:20])
    compute(tmp_path)
    assert entry.stat().st_size > 20
    compute(entry)


@pytest.mark.parametrize(
    "number", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGTERM]
)
def test_a_signal_saves_and_frees_the_folder(start, refused, assert_resumes, number):
    folder = Path("run")
    process = start(*MODULE, *TRAIN, *ENDLESS, "--checkpoint-seconds", 1e6, "--out", folder)
    wait_for(process, folder / "metrics.csv", 1000)
    refused("run is in use: another rljax process", "train", "--resume", folder)
    refused("never overwritten", *TRAIN, "--out", folder)
    process.send_signal(number)
    _, err = wait(process, 128 + number)
    rows = read_csv(folder / "metrics.csv")
    assert (
        f"saved at {rows[-1]['steps']:.0f} steps; continue with `rljax train --resume run`" in err
    )
    assert tensors(folder)["iteration"] == len(rows)
    assert_resumes(folder)


@pytest.mark.slow
def test_ctrl_c_during_compilation_exits_cleanly(start):
    argv = *TRAIN, "--hidden-sizes", 7, "--out", "run"
    process = start("-c", INTERRUPTIBLE, *argv, JAX_LOG_COMPILES="1")
    assert any("MLIR module conversion jit(block)" in line for line in process.stderr)
    time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    assert "rljax: interrupted" in wait(process, 130)[1]
    assert not Path("run").exists()


@pytest.mark.parametrize("how", ["module", "script"])
def test_ctrl_c_while_jax_is_imported_exits_cleanly(start, tmp_path, how):
    # Found before the real JAX, this one is interrupted for certain.
    Path("jax.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    Path("bin").mkdir()
    for name in ("rljax", "mine"):
        Path("bin", name).write_text("import sys; from rljax._cli import main; sys.exit(main())")
    path = os.pathsep.join([str(tmp_path), str(ROOT)])
    # Starts Python again with SIGINT at its default, whatever the suite inherited.
    reset = "import os, signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL)"
    again = "-c", f"{reset}; os.execv(sys.executable, sys.argv[1:])", sys.executable
    ours, theirs = (
        (MODULE, ("-m", "rljax.plot")) if how == "module" else (["bin/rljax"], ["bin/mine"])
    )
    assert wait(start(*again, *ours, *TRAIN, PYTHONPATH=path), 130)[1] == "rljax: interrupted\n"
    assert "KeyboardInterrupt" in start(*again, *theirs, PYTHONPATH=path).communicate()[1]


@pytest.mark.parametrize(
    ("command", "result"),
    [("train", "metrics.csv"), pytest.param("sweep", "ranking.csv", marks=pytest.mark.slow)],
)
def test_ctrl_c_in_a_pipeline_loses_nothing(start, command, result):
    argv = command, *TRAIN[1:], "--steps", 10**8, "--checkpoint-seconds", 0, "--out", "run"
    process = start(*MODULE, *argv)
    wait_for(process, Path("run/checkpoint.safetensors"))
    while not tensors(Path("run"))["iteration" if command == "train" else "states/iteration"].any():
        time.sleep(0.01)
    process.stdout.close(), process.stderr.close()
    process.send_signal(signal.SIGINT)
    assert process.wait(200) == 130
    assert read_csv(Path("run", result)) and Path("run/curve.png").exists()


@pytest.mark.slow
def test_a_run_needs_no_standard_streams_but_evaluate_does(start):
    def without(streams):
        return "-c", f"import os, sys; {streams}; os.execv(sys.executable, sys.argv[1:])"

    wait(start(*without("os.closerange(0, 3)"), sys.executable, *MODULE, *TRAIN, "--out", "run"))
    assert read_json(Path("run/summary.json"))["steps"] == STEPS
    process = start(*MODULE, "evaluate", "run")
    process.stdout.close()
    assert "could not be printed" in process.stderr.read()
    assert process.wait(200) == 1


@pytest.mark.slow
def test_a_killed_sweep_resumes_bit_for_bit(start):
    argv = "sweep", *TRAIN[1:], "--gamma", 0.9, 0.99, "--num-seeds", 2, "--steps", 3000 * BATCH
    process = start(*MODULE, *argv, "--checkpoint-seconds", 0, "--out", "killed")
    wait_for(process, Path("killed/checkpoint.safetensors"), 30_000)
    process.kill()
    wait(process, -signal.SIGKILL)
    assert 0 < tensors(Path("killed"))["states/iteration"].max() < 3000
    wait(start(*MODULE, "sweep", "--resume", "killed"))
    wait(start(*MODULE, *argv, "--out", "unbroken"))
    for name in ("checkpoint.safetensors", "ranking.csv"):
        assert Path("killed", name).read_bytes() == Path("unbroken", name).read_bytes()


@pytest.mark.slow
def test_a_run_survives_being_killed_again_and_again(start, assert_resumes):
    folder = Path("run")
    argv = *TRAIN, *ENDLESS, "--checkpoint-seconds", 0, "--out", folder
    for name, size in [("config.json", 0), ("metrics.csv", 5_000), ("metrics.csv", 200_000)]:
        process = start(*MODULE, *argv)
        wait_for(process, folder / name, size)
        process.kill()
        wait(process, -signal.SIGKILL)
        argv = "train", "--resume", folder
    assert tensors(folder)["iteration"] > 0
    assert_resumes(folder)


@pytest.mark.parametrize(
    ("limit", "name"), [(2_000, "checkpoint.safetensors"), (30_000, "metrics.csv")]
)
@pytest.mark.slow
def test_a_full_disk_is_named_and_the_run_resumes(start, assert_resumes, limit, name):
    argv = *TRAIN, *ENDLESS, "--checkpoint-seconds", 0, "--out", "run"
    _, err = wait(start("-c", LIMITED, limit, *argv), 1)
    assert f"run/{name}'; once that is mended, continue with `rljax train --resume run`" in err
    assert not list(Path("run").glob("*.partial"))
    assert_resumes(Path("run"))


def test_evaluate_prints_json_and_nothing_else(start, finished):
    out, _ = wait(start(*MODULE, "evaluate", finished, "--json"))
    assert json.loads(out).items() <= read_json(finished / "summary.json").items()
