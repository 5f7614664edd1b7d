"""The manual and the notebooks, run as a reader would run them."""

import doctest
import re
import shlex
import subprocess
import sys

import pytest

import rljax
from rljax._cli import flags
from tests.support import ROOT, run_python

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PAGES["CHANGELOG.md"] = ROOT / "CHANGELOG.md"
NEEDS = {"networks.md": ["flax.nnx", "equinox"], "sweeps.md": ["optuna"]}
NEEDS["own-task.md"] = ["flax.nnx", "jax2onnx", "onnxruntime"]
NEEDS["export.md"] = ["flatbuffers", "flax.nnx", "jax2onnx", "onnxruntime"]


def blocks(page, language):
    return re.findall(f"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.M | re.S)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page != "README.md"))
        for page in PAGES
        # These two have tests of their own: one needs its commands' files, and one quotes excerpts.
        if blocks(page, "python") and page not in ("command-line.md", "examples.md")
    ],
)
def test_the_snippets_run_in_order(page, tmp_path, monkeypatch):
    for package in NEEDS.get(page, []):
        # Flax can install beside a JAX that is too new for it to import.
        pytest.importorskip(package, exc_type=ImportError)
    monkeypatch.setenv("PJRT_NPROC", "1")
    script = "\n".join([*blocks(page, "python"), "print('the end')"])
    assert run_python(script, cwd=tmp_path).endswith("the end\n")


@pytest.mark.slow
@pytest.mark.parametrize("library", ["brax", "envpool", "gymnax", "jumanji"])
@pytest.mark.filterwarnings("ignore")
def test_an_adapters_example_runs(library):
    pytest.importorskip(library)
    text = getattr(rljax.envs, f"from_{library}").__doc__.replace("# doctest: +SKIP", "")
    example = doctest.DocTestParser().get_doctest(text, {}, library, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_commands_run_in_order_on_a_small_budget(tmp_path, monkeypatch):
    pytest.importorskip("mujoco"), pytest.importorskip("gymnax")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for i, line in enumerate("".join(blocks("command-line.md", "sh")).splitlines()):
        words = shlex.split(line)
        budget = ["--steps", str(20_480 + 4096 * i)] * (words[1] in ("train", "sweep"))
        done = subprocess.run([sys.executable, "-m", *words, *budget], capture_output=True)
        assert done.returncode == 0, (line, done.stderr)
    run_python("\n".join(blocks("command-line.md", "python")), cwd=tmp_path)


def test_the_commands_parse():
    text = "".join(block for page in PAGES for block in blocks(page, "sh"))
    commands = [shlex.split(line) for line in re.findall(r"(?:^|&& )rljax (.*)", text, re.M)]
    assert {flags.parse(words)[0] for words in commands} == set(flags.COMMANDS)


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`.*?`", "", PAGES[page].read_text(), flags=re.S)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists(), name
        if anchor:
            titles = re.findall("^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], name


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", PAGES["README.md"].read_text()))
    assert linked == {path.name for path in ROOT.glob("docs/*.md")}


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)  # Importing EnvPool sets it.
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # One imports from examples/.
    if "gymnax:" in path.read_text():
        pytest.importorskip("gymnax")
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
