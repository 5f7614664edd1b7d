"""Follows every install line that rljax's errors and manual give, each in a bare environment.

`python -m tests.hints [WORD ...]` tries those whose name holds a word, under this Python. It needs
`uv`. The test extras would hide a missing package, so only rljax's own requirements are there.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
HINT = re.compile(r"pip install ([^`\n&;]+)")


def command(words):
    return f"import sys, rljax._cli; sys.exit(rljax._cli.main({words.split()}))"


def task(name):
    # Traces a reset and a step, where a library may import more.
    return f"import rljax; rljax.recipe(rljax.envs.make({name!r}))"


TRAIN = "train CartPole-v1 --steps 2048 --out"
# Programs that fail in a bare environment, and must run once their errors' advice is followed.
ERRORS = {
    "fsspec": "import rljax; rljax.save('memory://state.safetensors', [1.0])",
    "rljax.plot": "import rljax; rljax.plot.curves(dict(episode_return=[1], num_episodes=[1]))",
    "plot": command("plot run"),
    "--video": command("evaluate run --num-episodes 1 --video episode.gif"),
    "camera": "from rljax.envs._make import camera; camera('gymnasium:CartPole-v1', {})",
    "--tensorboard": command(f"{TRAIN} logged --tensorboard"),
}
# A page, a word of its install line, and what the page then does.
LINES = {
    ("README.md", "[plot]"): ERRORS["plot"],
    ("docs/networks.md", "flax"): "import equinox, flax.linen, flax.nnx, rljax; rljax.PPO()",
    ("docs/export.md", "jax2onnx"): "import jax2onnx; jax2onnx.to_onnx(lambda x: 2 * x, [(3,)])",
    ("docs/export.md", "onnxruntime"): "from onnxruntime import InferenceSession",
    ("docs/export.md", "flatbuffers"): "import jax; jax.export.export(jax.jit(abs))(1).serialize()",
    ("docs/examples.md", "tokenizers"): "import huggingface_hub, tokenizers",
    ("notebooks/7_the_last_figure.ipynb", "gymnax"): "import gymnax, matplotlib.pyplot, scipy",
}


def line_of(page, word):
    lines = HINT.findall((ROOT / page).read_text().replace('\\"', '"'))
    return next(line for line in lines if word in line)


def table():
    """The tasks of `docs/adapters.md`, each with the arguments of `pip install`."""
    rows = re.findall(
        r'^\| `"(\w+:.+?)"` \| `(.+?)` \|', (ROOT / "docs/adapters.md").read_text(), re.M
    )
    return dict(rows)


class Bare:
    """An environment that holds only rljax."""

    def __init__(self, folder):
        self.folder, self.python = folder, folder / "venv/bin/python"
        # Bytecode is kept outside the environment, so that JAX is compiled once.
        kept = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
        caches = dict.fromkeys(["PYTHONPYCACHEPREFIX", "XDG_CACHE_HOME"], str(folder / "cache"))
        self.variables = kept | caches
        self.uv("build", "--wheel", "--out-dir", folder)
        self.clear()
        assert not self.error(command(f"{TRAIN} run"))

    def uv(self, *words):
        subprocess.run(["uv", "--quiet", *words], cwd=ROOT, check=True)

    def clear(self):
        self.uv("venv", "--clear", "--python", sys.executable, self.folder / "venv")
        self.install(shlex.quote(str(next(self.folder.glob("rljax-*.whl")))))

    def install(self, line):
        self.uv("pip", "install", "--python", self.python, *shlex.split(line))

    def error(self, program):
        """The last line that a failing program printed; `None` if it ran."""
        options = dict(cwd=self.folder, env=self.variables, capture_output=True, text=True)
        done = subprocess.run([self.python, "-c", program], timeout=600, **options)
        return (
            f"exit {done.returncode}\n{done.stderr}".splitlines()[-1] if done.returncode else None
        )

    def follow(self, program):
        """Installs what the errors advise until the program runs, and returns those arguments."""
        followed = []
        while error := self.error(program):
            hint = HINT.search(error)
            assert hint and hint[1] not in followed, f"after {followed}: {error}"
            self.install(hint[1])
            followed.append(hint[1])
        assert followed, "it needed nothing"
        return followed


def main(words):
    rows, failures = table(), 0
    programs = {name: task(name) for name in rows} | ERRORS | LINES
    with tempfile.TemporaryDirectory() as folder:
        bare = Bare(Path(folder))
        for name, program in programs.items():
            if words and not any(word in str(name) for word in words):
                continue
            bare.clear()
            try:
                if name in LINES:
                    bare.install(line_of(*name))
                    assert not (error := bare.error(program)), error
                else:
                    followed = bare.follow(program)
                    # An extra brings its own package, which the table then leaves out.
                    said = followed[-1], " ".join(followed)
                    assert rows.get(name, said[0]) in said, f"the manual differs from {followed}"
                print("works", name, flush=True)
            except (AssertionError, subprocess.SubprocessError) as error:
                failures += 1
                print("FAILS", name, error, flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
