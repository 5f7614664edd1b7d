"""The package as users get it: built, installed without extras and run outside the checkout."""

import json
import subprocess
import sys

import pytest

from rljax.envs._make import _LIBRARIES
from tests import hints
from tests.support import ROOT


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_wheel_and_a_git_url_both_train(tmp_path):
    def run(*words):
        subprocess.run(words, cwd=tmp_path, check=True, timeout=400)

    run(sys.executable, "-m", "venv", "venv")
    pip, rljax = (tmp_path / "venv" / "bin" / name for name in ("pip", "rljax"))
    run(pip, "wheel", "--quiet", "--no-deps", ROOT)
    sources = {"wheel": next(tmp_path.glob("rljax-*.whl")), "git": f"git+{ROOT.as_uri()}"}
    for name, source in sources.items():
        run(pip, "install", "--quiet", source)
        run(rljax, "train", "CartPole-v1", "--steps", "1e5", "--out", name)
        assert json.loads((tmp_path / name / "summary.json").read_text())["eval_return_mean"] > 100
        run(pip, "uninstall", "--quiet", "--yes", "rljax")


def test_the_manual_has_the_lines_that_the_hints_stage_tries():
    libraries = {name.partition(":")[0] for name in hints.table()}
    assert libraries == set(_LIBRARIES)
    assert all(hints.line_of(page, word) for page, word in hints.LINES)
