"""Breaks a copy of the library in one way at a time, and fails if the tests miss a break.

python -m tests.mutate [TEXT]    # only the breaks whose name holds TEXT
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import ROOT

# The file to break and the tests that must notice, then each break's name, old text and new text.
# XLA turns a product with a bool into a select, so the breaks that multiply take a root first.
BREAKS = {
    ("_core/returns/steps.py", "core/test_returns.py"): [
        ("time limit leaks", "None else terminated | truncated", "None else terminated"),
        ("terminal bootstraps", "jnp.where(terminated, 0, next_values)", "next_values"),
        ("λ without γ", "_off_at(ends, gamma) * _off_at(ends, l", "_off_at(ends, l"),
        ("last row for last live step", "jnp.where(mask, index, -1).max(", "index.max("),
        ("gradient flows into targets", "lax.stop_gradient(result) if", "result if"),
    ],
    ("_core/returns/on_policy.py", "core/test_returns.py"): [
        (
            "time limit is terminal",
            "gamma, terminated) - v",
            "gamma, any_end(terminated, truncated)) - v",
        ),
        ("advantages under the mask", "advantages = live_only(sums, mask)", "advantages = sums"),
        ("targets from the successor", "advantages + values)", "advantages + next_values)"),
        ("no bootstrap at the batch's end", "ends |= last_live(rewards, mask, axis)", "pass"),
    ],
    ("_core/returns/off_policy.py", "core/test_returns.py"): [
        ("ρ for c", "(log_ratios, max_c)", "(log_ratios, max_rho)")
    ],
    ("_core/returns/n_step.py", "core/test_returns.py"): [
        ("n + 1 steps", "length)) - 1", "length))")
    ],
    ("_core/scan.py", "core/test_returns.py"): [
        ("masked steps discount", "jnp.where(mask, decay, 1)", "decay * jnp.ones_like(x)"),
        ("cut by multiplying", "jnp.where(self.cut, 0, later)", "(later * jnp.sqrt(~self.cut))"),
    ],
    ("_core/conventions.py", "core/test_masks.py"): [
        (
            "mask by multiplying",
            "jnp.where(mask, x, jnp.zeros((), x.dtype))",
            "x * jnp.sqrt(mask).astype(x.dtype)",
        ),
    ],
    ("_core/masks.py", "core/test_masks.py"): [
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
    ("_core/losses.py", "core/test_losses.py"): [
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
    ("_core/segments.py", "core/test_segments.py"): [
        ("end joins the next", "ends.shape)) - counts", "ends.shape))")
    ],
    ("_core/distributions/categorical.py", "core/test_distributions.py"): [
        ("soft action mask", "jnp.where(mask, logits, -jnp.inf)", "jnp.where(mask, logits, -1e8)"),
    ],
    ("_learning/guards.py", "learning/test_learner.py -k 'clipped or nan_gradient'"): [
        ("small gradients are scaled up", "norm > self.limit, self", "norm > 0, self"),
        ("a NaN gradient is applied", 'jnp.isfinite(step.metrics["grad_norm"])', "True"),
    ],
    ("_learning/gradient.py", "learning/test_learner.py -k 'reset_row or masked_rows'"): [
        ("masked steps dilute the gradient", "self.minibatch.reward.size / live", "live / live"),
        (
            "masked steps are learnt from",
            'live_only(per_step["loss"], part.mask)',
            'per_step["loss"]',
        ),
    ],
    ("_learning/update.py", "learning/test_learner.py -k 'overflow or each_minibatch'"): [
        ("an overflow is kept", "select(finite, end, start)", "end"),
        ("minibatches are not standardised", "if plan.advantage is not None", "if False"),
    ],
    ("_learning/batching.py", "learning/test_learner.py -k indivisible"): [
        ("padding is a sample", "indices < self.size(samples)", "indices <= self.size(samples)"),
    ],
    ("_learning/optimizer.py", "learning/test_optimizer.py -k inject"): [
        ("an injected rate goes stale", 'fresh if ".hyperparams" in name else old', "old"),
    ],
    ("_networks/model.py", "learning/test_learner.py -k recurrent_carry"): [
        (
            "a replayed carry outlives its episode",
            "self.reset_carry(after, ended), carry), keep",
            "after, carry), keep",
        ),
    ],
    ("_networks/model.py", "acting/test_fast_forms.py -k staged_gru"): [
        (
            "a staged carry outlives its episode",
            "self.reset_carry(after, ended), carry), after",
            "after, carry), after",
        ),
    ],
    ("_acting/pure.py", "training/test_trainer.py -k final_observation_and"): [
        (
            "no value at a time limit",
            "steps.terminated | steps.truncated | d",
            "steps.terminated | d",
        ),
        ("no reset at a time limit", "result.terminated | result.truncated", "result.terminated"),
    ],
    ("_acting/pure.py", "acting/test_fast_forms.py -k values_found"): [
        ("a carry outlives its episode", "self.policy.model.reset_carry(carry, ended)", "carry"),
        ("no value at a rollout's end", "ended | draws.is_last", "ended"),
    ],
    ("_acting/host.py", "acting/test_host.py -k 'carry_lasts or interrupted'"): [
        ("a reset row moves the carry", "result.truncated | ~live", "result.truncated"),
        ("a stale simulator goes on", "self._bookmark = None\n        if", "if"),
    ],
    ("_acting/sums.py", "training/test_trainer.py -k logged_whole"): [
        ("a return outlives its episode", "jnp.where(ended[-1], 0, sums[-1])", "sums[-1]"),
    ],
    ("_acting/normalizers.py", "acting/test_normalizers.py -k 'not trainer and not counts'"): [
        ("the variance ignores a shift", " + (kept * shift) * (new * shift)", ""),
        ("one feature freezes all", "jnp.isfinite(var) & (", "jnp.isfinite(var).all() & ("),
        (
            "masked samples are counted",
            "if mask is None else mask\n        valid",
            "\n        valid",
        ),
        ("returns are not discounted", "jnp.where(counts, gamma, 1)", "jnp.where(counts, 1.0, 1)"),
    ],
    ("_storage/tensorfile.py", "storage/test_checkpoint.py -k flipped"): [
        ("leaves are not checked", "if self.checksums and checksum", "if False and checksum"),
        ("the header is not checked", "if is_checked and metadata", "if False and metadata"),
    ],
    ("_storage/moments.py", "storage/test_checkpoint.py -k flat_moments"): [
        ("moments are cut in the wrong place", "start : start + size]", ":size]"),
    ],
    ("_storage/migrations.py", "storage/test_migrations.py -k one_entry"): [
        ("a new field is filled with 0", "return field.before", "return 0"),
    ],
}


def is_caught(file, tests, old, new):
    with tempfile.TemporaryDirectory() as copy:
        for folder in ("rljax", "tests"):
            shutil.copytree(ROOT / folder, Path(copy, folder))
        for name in ("conftest.py", "pyproject.toml"):
            shutil.copy(ROOT / name, copy)
        path = Path(copy, "rljax", file)
        assert path.read_text().count(old) == 1, f"{file} must hold {old!r} once"
        path.write_text(path.read_text().replace(old, new))
        command = [sys.executable, "-m", "pytest", "-x", *shlex.split(f"tests/{tests}")]
        done = subprocess.run(
            command, cwd=copy, env=os.environ | {"PYTHONPATH": copy}, capture_output=True, text=True
        )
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
