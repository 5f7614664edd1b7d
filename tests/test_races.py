"""The races that need an accelerator, at a size that only shows that they run."""

import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("task", "peer"), [("brax:ant", "Brax"), ("gymnax:Breakout", "Rejax")])
def test_a_race_gives_its_row(task, peer, tmp_path):
    pytest.importorskip(task.partition(":")[0])
    words = [sys.executable, "-m", "benchmarks", "clock", "--tiny", "--only", task]
    done = subprocess.run([*words, "--out", tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    name, theirs, score, seconds, *_ = done.stdout.splitlines()[-1].strip("| ").split(" | ")
    assert name.startswith(task) and theirs == peer
    assert float(score) != 0 and float(seconds.split(",")[0]) > 0
