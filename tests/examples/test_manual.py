"""docs/examples.md quotes the examples as they are, and its commands run."""

import re
import textwrap

import pytest

from tests.support import ROOT, run_python

PAGE = (ROOT / "docs" / "examples.md").read_text()
NAMES = ["rnd", "lagrangian", "popart", "pqn", "self_play", "team"]
NAMES += ["distillation", "symmetry", "curriculum", "ppg"]


def test_each_excerpt_is_a_part_of_its_sections_file():
    quoted = set()
    for section in PAGE.split("\n## "):
        for excerpt in re.findall("^```python\n(.*?)^```", section, re.M | re.S):
            (name,) = re.findall(r"\]\(\.\./examples/(\w+)\.py\)", section)
            source = (ROOT / "examples" / f"{name}.py").read_text()
            assert any(f"\n{textwrap.indent(excerpt, ' ' * n)}" in source for n in (0, 4, 8, 12)), (
                name
            )
            quoted.add(name)
    assert quoted == set(NAMES)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_it_runs_as_a_script_and_prints_a_result(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PJRT_NPROC", "1")
    output = run_python((ROOT / "examples" / f"{name}.py").read_text(), cwd=tmp_path)
    print(output)
    assert re.search(r"\d", output) and not re.search(r"\b(nan|inf)\b", output)
