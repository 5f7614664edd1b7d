"""The numbers of the five original systems, and beside them the textbook's from the core.

`cases.json` names each case's source. Those marked "the original's test" are from the test suites
of Trax (in tensor2tensor, commit 18b3f88), Tensorforce (30a86dec), RLgraph (8e5e6a4), garage
(563acaf) and Unity ML-Agents (release 0.28), and are their authors' work.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rljax
from rljax.compat import mlagents
from tests.compat.loops import assert_close

CASES = json.loads(Path(__file__).with_name("cases.json").read_text())
HOST_ONLY = {"calc_sequence_lengths", "calc_sequence_decays", "process_samples"}


def each(cases):
    ids = [f"{case['system']}.{case['function']}" for case in cases]
    return pytest.mark.parametrize("case", cases, ids=ids)


def call(function, inputs, jit):
    """Eagerly on plain lists, or with every array and real number traced."""
    if not jit:
        return function(**inputs)
    traced = {k: np.array(x) for k, x in inputs.items() if isinstance(x, list | float)}
    return jax.jit(lambda traced: function(**inputs | traced))(traced)


def probs_and_entropy(mean, std, logits, continuous_action, discrete_actions):
    model = mlagents.ActionModel(4, mlagents.ActionSpec(2, (2, 2)))
    dists = mlagents.DistInstances(
        mlagents.GaussianDistInstance(mean, std),
        [mlagents.CategoricalDistInstance(x) for x in logits],
    )
    action = mlagents.AgentAction(continuous_action, list(discrete_actions))
    log_probs, entropies = model.get_probs_and_entropy(action, dists)
    return log_probs.continuous_tensor, log_probs.discrete_list, entropies


def check(case, jit):
    if case["system"] == "mlagents":
        function = probs_and_entropy
    else:
        function = getattr(getattr(rljax.compat, case["system"]), case["function"])
    if "raises" in case:
        with pytest.raises({"IndexError": IndexError}[case["raises"]], match="axis"):
            call(function, case["inputs"], jit)
    else:
        expected = case["expected"]
        expected = list(expected.values()) if isinstance(expected, dict) else expected
        assert_close(call(function, case["inputs"], jit), expected)


@each(CASES)
def test_eager(case):
    check(case, jit=False)


@each([case for case in CASES if case["function"] not in HOST_ONLY])
def test_jitted(case):
    check(case, jit=True)


def entropy(log_probs, mask):
    return rljax.masked_entropy(jnp.array(log_probs)[:, :-1], mask)


def kl(log_prob_new, log_prob_old, mask):
    old, new = jnp.array(log_prob_old)[:, :-1], jnp.array(log_prob_new)[:, :-1]
    return rljax.masked_kl(old, new, mask)


def advantages(rewards, terminals, baseline, discount, gae_lambda, **_):
    next_values = rljax.shift_values(baseline, 0.0)
    return rljax.gae(
        rewards, baseline, next_values, gamma=discount, lambda_=gae_lambda, terminated=terminals
    ).advantages


def objective(rewards, baselines, log_likelihoods, entropies, valids, **options):
    mask = rljax.length_mask(valids, 5, axis=1)
    if options["entropy_method"] == "max":
        rewards = jnp.array(rewards) + options["policy_ent_coeff"] * jnp.array(entropies)
    weights, _ = rljax.gae(
        rewards,
        baselines,
        rljax.shift_values(baselines, 0.0, mask=mask, axis=1),
        gamma=options["discount"],
        lambda_=options["gae_lambda"],
        terminated=jnp.zeros_like(mask),
        mask=mask,
        axis=1,
    )
    if options["center_adv"]:
        weights = rljax.normalize(weights, mask, axis=1, ddof=1)
    if options["positive_adv"]:
        weights -= weights.min(where=mask, initial=np.inf)
    return -rljax.masked_mean(rljax.policy_gradient_loss(log_likelihoods, weights), mask)


CORE = {
    "approximate_entropy": entropy,
    "approximate_kl": kl,
    "reward_estimation": advantages,
    "compute_loss": objective,
}


@pytest.mark.parametrize("jit", [False, True])
@each([case for case in CASES if "textbook" in case])
def test_the_core_gives_the_textbook_result(case, jit):
    assert_close(call(CORE[case["function"]], case["inputs"], jit), case["textbook"])
