import contextlib
import io
import re
import shutil
import types

import jax
import pytest

from rljax import _cli
from rljax._runs import objects, pictures
from rljax._runs.schema import NETWORK
from tests.cli.tiny import TRAIN

OF_TRAINER = (
    *("env", "env_option", "num_envs", "rollout_length", "baseline"),
    *("normalize_obs", "normalize_rewards", "reward_clip", "unit_free"),
)


@pytest.fixture(scope="session")
def cli():
    """Runs the command in this process. Equal set-ups share a trainer, and so its programs."""
    jax.devices()  # Started, JAX keeps the suite's devices.
    trainers, make_trainer = {}, objects.make_trainer

    def shared_trainer(env, settings, num_devices=1):
        key = num_devices, repr([settings.get(name) for name in (*OF_TRAINER, *NETWORK)])
        call.last_trainer = trainers.setdefault(key, make_trainer(env, settings, num_devices))
        return call.last_trainer

    def call(*argv, status=0):
        with (
            pytest.MonkeyPatch.context() as patch,
            contextlib.redirect_stdout(io.StringIO()) as out,
            contextlib.redirect_stderr(io.StringIO()) as err,
        ):
            patch.setattr(objects, "make_trainer", shared_trainer)
            patch.setattr(_cli, "persistent_cache", contextlib.nullcontext)
            assert _cli.main([str(word) for word in argv]) == status, err.getvalue()
        return types.SimpleNamespace(out=out.getvalue(), err=err.getvalue())

    return call


@pytest.fixture
def refused(cli):
    """Asserts that a command fails with one line on stderr, which matches `message`."""

    def check(message, *argv):
        result = cli(*argv, status=1)
        assert result.out == ""
        assert re.fullmatch(f"rljax: error: .*{message}.*\n", result.err), result.err

    return check


@pytest.fixture(scope="session")
def finished(cli, tmp_path_factory):
    """A finished run that no test may change."""
    folder = tmp_path_factory.mktemp("finished")
    cli(*TRAIN, "--out", folder)
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture
def no_pictures(monkeypatch):
    """Drawing takes longer than a tiny run does."""
    monkeypatch.setattr(pictures, "draw_run", lambda folder: None)


@pytest.fixture
def drawn(monkeypatch):
    """The axes of each picture that the command saves."""
    axes, save = [], pictures._save
    monkeypatch.setattr(pictures, "_save", lambda ax, *args: axes.append(ax) or save(ax, *args))
    return axes


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RLJAX_TRACEBACK", raising=False)
