"""RLgraph's functions against NumPy loops."""

import jax
import numpy as np
import pytest

from rljax.compat import rlgraph
from tests.compat.loops import assert_close, draw, suffix_sums

REWARDS, VALUES = 2 * draw(0, 2, 9)
ENDS = np.array([1, 0, 0, 1, 0, 0, 1, 0, 0])
# Step 1 is a terminal that ends no sequence, step 3 a cut, and step 8 an end that is not marked.
TERMINALS = np.array([1, 1, 0, 0, 0, 0, 1, 0, 1])


def residuals(discount, clip=0.0, terminals=TERMINALS):
    errors = np.clip(REWARDS, -clip, clip) - VALUES if clip else REWARDS - VALUES
    for t in range(9):
        if t < 8 and not ENDS[t]:
            errors[t] += discount * VALUES[t + 1]
        elif not terminals[t]:
            errors[t] += discount * VALUES[t]
    return errors


def test_defaults():
    lengths, decays = rlgraph.calc_sequence_decays(ENDS)
    assert lengths.tolist() == [1, 3, 3, 2]
    assert_close(decays, 0.9 ** np.array([0, 0, 1, 2, 0, 1, 2, 0, 1]))
    sums = rlgraph.reverse_apply_decays_to_sequence(VALUES, ENDS)
    assert_close(sums, suffix_sums(VALUES, 0.9, ENDS))
    assert_close(rlgraph.bootstrap_values(REWARDS, VALUES, TERMINALS, ENDS), residuals(0.99))
    assert_close(rlgraph.calc_td_errors(VALUES, REWARDS, TERMINALS, ENDS), residuals(1))
    advantages = rlgraph.calc_gae_values(VALUES, REWARDS, TERMINALS, ENDS)
    assert_close(advantages, suffix_sums(residuals(1), 1, ENDS))


def estimates(values, rewards, terminals, discount, gae_lambda, clip):
    data = values, rewards, terminals, ENDS
    return (
        rlgraph.calc_td_errors(*data, discount, clip),
        rlgraph.calc_gae_values(*data, discount, gae_lambda, clip),
    )


@pytest.mark.parametrize("run", [estimates, jax.jit(estimates)], ids=["eager", "jit"])
@pytest.mark.parametrize("terminals", [TERMINALS, 0 * TERMINALS], ids=["terminals", "cuts"])
@pytest.mark.parametrize("options", [(0.9, 0.8, 0.0), (0.5, 0.0, 1.0), (1.0, 1.2, 0.3)])
def test_options(run, terminals, options):
    discount, gae_lambda, clip = options
    errors = residuals(discount, clip, terminals)
    expected = errors, suffix_sums(errors, discount * gae_lambda, ENDS)
    assert_close(run(VALUES, REWARDS, terminals, *options), expected)


def test_no_gradient_flows():
    def total(values, rewards, coefficient):
        return sum(
            x.sum()
            for x in (
                *estimates(values, rewards, TERMINALS, *[coefficient] * 3),
                rlgraph.bootstrap_values(rewards, values, TERMINALS, ENDS, coefficient),
                rlgraph.reverse_apply_decays_to_sequence(values, ENDS, coefficient),
            )
        )

    gradients = jax.jit(jax.grad(total, (0, 1, 2)))(VALUES, REWARDS, 0.5)
    assert not any(x.any() for x in jax.device_get(gradients))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"baseline_values": VALUES[:, None]}, AssertionError, r"baseline_values .* \(9, 1\)"),
        ({"rewards": REWARDS[1:]}, AssertionError, r"rewards must have shape \(9,\)"),
        ({"terminals": TERMINALS[1:]}, AssertionError, "terminals must have shape"),
        ({"sequence_indices": np.arange(9)}, ValueError, "sequence_indices must hold only"),
        ({"clip_rewards": -1.0}, ValueError, "clip_rewards must be within"),
        ({"discount": 1.1}, ValueError, "discount must be within"),
        ({"gae_lambda": VALUES}, AssertionError, r"gae_lambda must have shape \(\)"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    good = dict(baseline_values=VALUES, rewards=REWARDS, terminals=TERMINALS, sequence_indices=ENDS)
    with pytest.raises(error, match=message):
        rlgraph.calc_gae_values(**good | changes)
