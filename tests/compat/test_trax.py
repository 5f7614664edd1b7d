"""Trax's functions against NumPy, on a mask with a gap and padding."""

import jax
import numpy as np
import pytest

from rljax.compat import trax
from tests.compat.loops import assert_close, draw, suffix_sums

MASK = np.array([[1, 0, 1, 0], [1, 1, 1, 1]])
ACTIONS = np.array([[2, 0, 1, 0], [3, 3, 0, 1]])
REWARDS, VALUES = draw(0, 2, 4), draw(1, 2, 5)
NEW, OLD = 0.3 * draw(2, 2, 2, 5, 4) - 1


def chosen(rows):
    return np.array([[rows[b, t, ACTIONS[b, t]] for t in range(4)] for b in range(2)])


def everything(rewards, values, new, old, actions, mask, gamma=(), lambda_=(), epsilon=()):
    """Each option is `()` for the default, or holds one value."""
    ratios = trax.compute_probab_ratios(new, old, actions, mask)
    return (
        trax.approximate_entropy(new, mask),
        trax.approximate_kl(new, old, mask),
        trax.rewards_to_go(rewards, mask, *gamma),
        trax.deltas(values, rewards, mask, *gamma),
        trax.gae_advantages(rewards, mask, *lambda_, *gamma),
        trax.value_loss_given_predictions(values[..., None], rewards, mask, *gamma),
        ratios,
        trax.clipped_probab_ratios(ratios, *epsilon),
        trax.clipped_objective(ratios, rewards, mask, *epsilon),
    )


def expected(gamma=0.99, lambda_=0.95, epsilon=0.2):
    live, to_go = MASK == 1, suffix_sums(MASK * REWARDS, gamma)
    ratios = MASK * np.exp(chosen(NEW) - chosen(OLD))
    clipped = np.clip(ratios, 1 - epsilon, 1 + epsilon)
    return (
        -NEW[:, :4][live].sum(-1).mean(),
        (OLD - NEW)[:, :4][live].sum(-1).mean(),
        to_go,
        MASK * (REWARDS + gamma * VALUES[:, 1:] - VALUES[:, :4]),
        suffix_sums(MASK * REWARDS, gamma * lambda_),
        ((MASK * VALUES[:, :4] - to_go) ** 2).sum() / MASK.sum(),
        ratios,
        clipped,
        MASK * np.minimum(ratios * REWARDS, clipped * REWARDS),
    )


def test_defaults():
    assert_close(everything(REWARDS, VALUES, NEW, OLD, ACTIONS, MASK), expected())


def test_traced_options_under_jit():
    run = jax.jit(everything)
    for options in (0.9, 0.5, 0.1), (1.0, 1.3, 0.0):
        actual = run(REWARDS, VALUES, NEW, OLD, ACTIONS, MASK, *[(x,) for x in options])
        assert_close(actual, expected(*options))


def test_chosen_probabs():
    for function in trax.chosen_probabs, jax.jit(trax.chosen_probabs):
        assert_close(function(NEW, ACTIONS), chosen(NEW))


def test_junk_under_the_mask_changes_no_value_or_gradient():
    def total(data, actions):
        return sum(x.sum() for x in everything(data[0], VALUES, *data[1:], actions, MASK))

    run, live = jax.jit(jax.value_and_grad(total)), np.pad(MASK, [(0, 0), (0, 1)])[..., None]
    junk = np.where(MASK, REWARDS, np.nan), np.where(live, NEW, np.nan), np.where(live, OLD, np.inf)
    actions = np.where(MASK, ACTIONS, -100)
    assert_close(run(junk, actions), run((REWARDS, NEW, OLD), ACTIONS))
    assert_close(trax.compute_probab_ratios(*junk[1:], actions, MASK), expected()[6])


def test_the_value_loss_is_differentiable():
    gradient = jax.jit(jax.grad(trax.value_loss_given_predictions))(
        VALUES[..., None], REWARDS, MASK
    )
    errors = MASK * (VALUES[:, :4] - suffix_sums(MASK * REWARDS, 0.99))
    assert_close(gradient[..., 0], np.pad(2 * errors / MASK.sum(), [(0, 0), (0, 1)]))


@pytest.mark.parametrize(
    ("lengths", "options", "padded"),
    [((3, 1), {}, 20), ((2, 5, 0), {"boundary": 4}, 8), ((4, 3), {"boundary": 4}, 4)],
)
def test_pad_trajectories(lengths, options, padded):
    trajectories = [
        (np.full((t + 1, 2, 3), 7, np.uint8), np.ones(t, np.int16), np.float32(draw(t, t)))
        for t in lengths
    ]
    counts, mask, *arrays = trax.pad_trajectories(trajectories, **options)
    assert counts == [padded - t for t in lengths]
    assert mask.tolist() == [[1] * t + [0] * (padded - t) for t in lengths]
    assert [x.shape[1] for x in arrays] == [padded + 1, padded, padded]
    for b, parts in enumerate(trajectories):
        for array, part in zip(arrays, parts, strict=True):
            assert array.dtype == part.dtype
            assert_close(array[b, : len(part)], part)
            assert not array[b, len(part) :].any()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: trax.approximate_entropy(NEW[:, 1:], MASK), AssertionError, r"\(2, 5, any\)"),
        (lambda: trax.approximate_kl(NEW, OLD[..., 1:], MASK), AssertionError, "log_prob_old"),
        (lambda: trax.rewards_to_go(REWARDS[0], MASK[0]), AssertionError, "mask must have shape"),
        (lambda: trax.rewards_to_go(REWARDS, MASK / 2), ValueError, "mask must hold only"),
        (lambda: trax.rewards_to_go(REWARDS, MASK, 1.5), ValueError, "gamma must be within"),
        (lambda: trax.deltas(REWARDS, REWARDS, MASK), AssertionError, r"predicted_values .*2, 5"),
        (lambda: trax.gae_advantages(REWARDS, MASK, -1), ValueError, "lambda_ must be within"),
        (
            lambda: trax.value_loss_given_predictions(VALUES, REWARDS, MASK),
            AssertionError,
            r"value_prediction must have shape \(2, 5, 1\), got \(2, 5\)",
        ),
        (lambda: trax.chosen_probabs(NEW, ACTIONS + 1), ValueError, r"actions .*3\], got 4"),
        (lambda: trax.chosen_probabs(NEW, ACTIONS / 2), ValueError, "actions must be whole"),
        (lambda: trax.clipped_probab_ratios(REWARDS, np.ones(4)), AssertionError, "epsilon"),
        (lambda: trax.clipped_objective(REWARDS, VALUES, MASK), AssertionError, "advantages"),
        (lambda: trax.pad_trajectories([]), ValueError, "trajectories is empty"),
        (lambda: trax.pad_trajectories([([1], [1], [1])]), ValueError, r"t \+ 1 observations"),
        (lambda: trax.pad_trajectories([([1, 2], [1])]), ValueError, r"got lengths \[2, 1\]"),
        (lambda: trax.pad_trajectories([([1, 2], [1], [1])], 0), ValueError, "boundary"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
