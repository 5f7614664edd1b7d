"""Breaks a copy of the core in one way at a time, and fails if the tests miss a break.

python -m tests.mutate [TEXT]    # only the breaks whose name holds TEXT
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import ROOT

# The file to break and the tests that must notice, then each break's name, old text and new text.
# XLA turns a product with a bool into a select, so the breaks that multiply take a root first.
BREAKS = {
    ("returns/steps.py", "test_returns.py"): [
        ("time limit leaks", "None else terminated | truncated", "None else terminated"),
        ("terminal bootstraps", "jnp.where(terminated, 0, next_values)", "next_values"),
        ("λ without γ", "_off_at(ends, gamma) * _off_at(ends, l", "_off_at(ends, l"),
        ("last row for last live step", "jnp.where(mask, index, -1).max(", "index.max("),
        ("gradient flows into targets", "lax.stop_gradient(result) if", "result if"),
    ],
    ("returns/on_policy.py", "test_returns.py"): [
        (
            "time limit is terminal",
            "gamma, terminated) - v",
            "gamma, any_end(terminated, truncated)) - v",
        ),
        ("advantages under the mask", "advantages = live_only(sums, mask)", "advantages = sums"),
        ("targets from the successor", "advantages + values)", "advantages + next_values)"),
        ("no bootstrap at the batch's end", "ends |= last_live(rewards, mask, axis)", "pass"),
    ],
    ("returns/off_policy.py", "test_returns.py"): [
        ("ρ for c", "(log_ratios, max_c)", "(log_ratios, max_rho)")
    ],
    ("returns/n_step.py", "test_returns.py"): [("n + 1 steps", "length)) - 1", "length))")],
    ("scan.py", "test_returns.py"): [
        ("masked steps discount", "jnp.where(mask, decay, 1)", "decay * jnp.ones_like(x)"),
        ("cut by multiplying", "jnp.where(self.cut, 0, later)", "(later * jnp.sqrt(~self.cut))"),
    ],
    ("conventions.py", "test_masks.py"): [
        (
            "mask by multiplying",
            "jnp.where(mask, x, jnp.zeros((), x.dtype))",
            "x * jnp.sqrt(mask).astype(x.dtype)",
        ),
    ],
    ("masks.py", "test_masks.py"): [
        ("padding is counted", "mask.sum(axes,", "(mask | True).sum(axes,"),
        ("empty mask divides by 0", "jnp.maximum(count - ddof, 1)", "(count - ddof)"),
        (
            "padding in the variance",
            "live_only(x - _mean(x, mask, axes, axis_name), mask)",
            "x - _mean(x, mask, axes, axis_name)",
        ),
        ("eps inside the root", "variance)) + eps)", "variance) + eps))"),
        ("mean of device means", "lax.psum(count, axis_name)", "count * lax.psum(1, axis_name)"),
    ],
    ("losses.py", "test_losses.py"): [
        (
            "clip ignores the sign",
            "jnp.where(advantages < 0, ratios < limit, ratios > limit)",
            "(ratios < 1 - below) | (ratios > 1 + above)",
        ),
        ("upper ε ignored", "1 + above,", "1 + below,"),
        ("dual clip for either sign", "(advantages < 0) & (ratios > d", "(ratios > d"),
        ("old policy is trained", "old_log_probs), stop_gradient)", "old_log_probs), False)"),
        ("advantages are trained", "-constant(advantages, stop_gradient) *", "-advantages *"),
        ("value clip takes the less", "abs(errors) >= abs(clipped)", "abs(errors) <= abs(clipped)"),
        (
            "k3 the other way round",
            "expm1(-difference) + difference",
            "expm1(difference) - difference",
        ),
    ],
    ("segments.py", "test_segments.py"): [
        ("end joins the next", "ends.shape)) - counts", "ends.shape))")
    ],
    ("distributions/categorical.py", "test_distributions.py"): [
        ("soft action mask", "jnp.where(mask, logits, -jnp.inf)", "jnp.where(mask, logits, -1e8)"),
    ],
}


def is_caught(file, tests, old, new):
    with tempfile.TemporaryDirectory() as copy:
        for folder in ("rljax", "tests"):
            shutil.copytree(ROOT / folder, Path(copy, folder))
        for name in ("conftest.py", "pyproject.toml"):
            shutil.copy(ROOT / name, copy)
        path = Path(copy, "rljax", "_core", file)
        assert path.read_text().count(old) == 1, f"{file} must hold {old!r} once"
        path.write_text(path.read_text().replace(old, new))
        command = [sys.executable, "-m", "pytest", "-x", f"tests/core/{tests}"]
        done = subprocess.run(command, cwd=copy, capture_output=True, text=True)
        assert done.returncode in (0, 1), done.stdout
        return done.returncode == 1


if __name__ == "__main__":
    missed = 0
    for place, breaks in BREAKS.items():
        for name, *change in breaks:
            if "".join(sys.argv[1:]) in name:
                caught = is_caught(*place, *change)
                missed += not caught
                print("caught" if caught else "MISSED", name, flush=True)
    sys.exit(missed)
