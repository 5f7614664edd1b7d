"""ML-Agents' action model against SciPy."""

import jax
import numpy as np
import pytest
from scipy import special, stats

from rljax.compat.mlagents import (
    ActionModel,
    ActionSpec,
    AgentAction,
    CategoricalDistInstance,
    DistInstances,
    GaussianDistInstance,
)
from tests.compat.loops import assert_close, draw

KEY = jax.random.key(0)
SPEC = ActionSpec(2, (3, 2))
INPUTS = draw(0, 3, 4)
# The last row allows nothing in its first branch.
MASKS = np.array([[1, 1, 1, 1, 1], [0, 1, 1, 1, 0], [0, 0, 0, 1, 1]])
ACTION = AgentAction(np.tanh(draw(1, 3, 2)), [np.array([2, 1, 0]), np.array([[1], [0], [1]])])
MODEL = ActionModel(4, SPEC)


def head(seed, width):
    return {"kernel": 0.3 * draw(seed, 4, width), "bias": 0.3 * draw(seed + 9, width)}


def linear(head):
    return INPUTS @ head["kernel"] + head["bias"]


PARAMS = {"mu": head(2, 2), "log_sigma": draw(3, 2), "branches": [head(4, 3), head(5, 2)]}


def expected(params, tanh_squash=False):
    """The log-probabilities of `ACTION`, and the entropy columns."""
    log_sigma, x = params["log_sigma"], ACTION.continuous_tensor
    log_sigma = linear(log_sigma) if isinstance(log_sigma, dict) else log_sigma
    normal = stats.norm(linear(params["mu"]), np.exp(log_sigma))
    continuous = (
        normal.logpdf(np.arctanh(x)) - np.log(1 - x**2) if tanh_squash else normal.logpdf(x)
    )
    every = [
        special.log_softmax(np.where(allowed, linear(head), -1e8), 1)
        for allowed, head in zip(np.split(MASKS, [3], 1), params["branches"], strict=True)
    ]
    chosen = [p[range(3), a.ravel()] for p, a in zip(every, ACTION.discrete_list, strict=True)]
    entropies = [normal.entropy().mean(1), *(stats.entropy(np.exp(p), axis=1) for p in every)]
    return (continuous, chosen, every), np.stack(entropies, 1)


@pytest.mark.parametrize("conditional_sigma", [False, True])
@pytest.mark.parametrize("tanh_squash", [False, True])
def test_matches_scipy(conditional_sigma, tanh_squash):
    model = ActionModel(4, SPEC, conditional_sigma, tanh_squash)
    params = PARAMS | {"log_sigma": head(6, 2)} if conditional_sigma else PARAMS

    @jax.jit
    def run(params, inputs, masks, action):
        dists = model.get_dists(params, inputs, masks)
        return model.get_probs_and_entropy(action, dists), model.evaluate(
            params, inputs, masks, action
        )

    log_probs, entropies = expected(params, tanh_squash)
    assert_close(
        run(params, INPUTS, MASKS, ACTION), [(log_probs, entropies), (log_probs, entropies.sum(1))]
    )


def test_dists():
    log_sigma = {"kernel": np.zeros((4, 2)), "bias": np.array([-30.0, 30.0])}
    get_dists = jax.jit(ActionModel(4, SPEC, conditional_sigma=True).get_dists)
    normal, branches = get_dists(PARAMS | {"log_sigma": log_sigma}, INPUTS, MASKS)
    assert type(normal) is GaussianDistInstance
    assert [type(branch) for branch in branches] == [CategoricalDistInstance] * 2
    assert_close(np.log(normal.std), [[-20, 2]] * 3)
    logits = np.hstack([linear(head) for head in PARAMS["branches"]])
    assert_close(np.hstack([x.logits for x in branches]), np.where(MASKS, logits, -1e8))


@pytest.mark.parametrize("spec", [ActionSpec(2, ()), ActionSpec(0, [3, 2])])
def test_a_part_may_be_absent(spec):
    model = ActionModel(4, spec)

    def run(key):
        params = model.init(key)
        dists = model.get_dists(params, INPUTS, None)
        action = model.sample_action(key, dists)
        return dists, action, *model.get_probs_and_entropy(action, dists)

    *records, entropies = jax.tree.map(
        lambda x: x.shape, jax.eval_shape(run, jax.random.PRNGKey(0))
    )
    if spec.continuous_size:
        assert records == [(((3, 2), (3, 2)), None), ((3, 2), None), ((3, 2), None, None)]
        assert entropies == (3, 1)
    else:
        assert records == [
            (None, [((3, 3),), ((3, 2),)]),
            (None, [(3, 1), (3, 1)]),
            (None, [(3,), (3,)], [(3, 3), (3, 2)]),
        ]
        assert entropies == (3, 2)


def test_init():
    spec = ActionSpec(20, (20,))
    params = jax.device_get(ActionModel(400, spec, conditional_sigma=True).init(KEY))
    heads = params["mu"], params["log_sigma"], *params["branches"]
    np.testing.assert_allclose([20 * x["kernel"].std() for x in heads], [0.2, 0.2, 0.1], rtol=0.05)
    assert not any(x["bias"].any() for x in heads)
    assert abs(np.corrcoef([x["kernel"].ravel() for x in heads]) - np.eye(3)).max() < 0.06
    assert_close(ActionModel(400, spec).init(KEY)["log_sigma"], np.zeros(20))


def many_dists(n=10_000):
    logits = np.tile([np.log(3), -1e8, 0.0], (n, 1))
    normal = GaussianDistInstance(np.full((n, 1), 1.5), np.full((n, 1), 0.5))
    return DistInstances(normal, [CategoricalDistInstance(logits)])


@pytest.mark.parametrize("tanh_squash", [False, True])
def test_samples(tanh_squash):
    model = ActionModel(4, ActionSpec(1, (3,)), tanh_squash=tanh_squash)
    x, (choices,) = jax.device_get(jax.jit(model.sample_action)(KEY, many_dists()))
    x = np.arctanh(x) if tanh_squash else x
    assert stats.kstest(x[:, 0], stats.norm(1.5, 0.5).cdf).statistic < 0.025
    assert set(choices[:, 0]) == {0, 2}
    assert abs(np.mean(choices == 0) - 0.75) < 0.025


def test_deterministic_actions_are_not_squashed():
    model = ActionModel(4, ActionSpec(1, (3,)), tanh_squash=True, deterministic=True)
    assert_close(jax.jit(model.sample_action)(KEY, many_dists(2)), ([[1.5]] * 2, [[[0]] * 2]))


def test_gradients_are_finite_at_saturation_and_under_masks():
    def total(params, x):
        action = ACTION._replace(continuous_tensor=x)
        model = ActionModel(4, SPEC, tanh_squash=True)
        (continuous, chosen, _), entropy = model.evaluate(params, INPUTS, MASKS, action)
        return continuous.sum() + (sum(chosen) + entropy).sum()

    gradients = jax.jit(jax.grad(total))(PARAMS, np.sign(ACTION.continuous_tensor))
    assert all(
        np.isfinite(x).all() and np.any(x) for x in jax.device_get(jax.tree.leaves(gradients))
    )


DISTS = DistInstances(
    GaussianDistInstance(np.zeros((1, 2)), np.ones((1, 2))),
    [CategoricalDistInstance(np.zeros((1, 2)))],
)


def score(continuous=((0, 0),), discrete=([0],)):
    return MODEL.get_probs_and_entropy(AgentAction(continuous, discrete), DISTS)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ActionModel(0, SPEC), ValueError, "hidden_size"),
        (lambda: ActionModel(4, ActionSpec(0, ())), ValueError, "action_spec has neither"),
        (lambda: ActionModel(4, ActionSpec(1, (0,))), ValueError, "discrete_branches"),
        (lambda: MODEL.get_dists(PARAMS, INPUTS[0], MASKS), AssertionError, r"inputs .*\(any, 4\)"),
        (lambda: MODEL.get_dists(PARAMS, INPUTS, MASKS[1:]), AssertionError, r"masks .*\(3, 5\)"),
        (lambda: MODEL.sample_action(KEY, DistInstances(None, [])), ValueError, "has neither"),
        (lambda: score(continuous=None), ValueError, "must have the same parts"),
        (lambda: score(discrete=[[0], [0]]), ValueError, "number of branches"),
        (lambda: score(continuous=[0, 0]), AssertionError, r"continuous_tensor .*\(1, 2\)"),
        (lambda: score(discrete=[[0, 0]]), AssertionError, r"discrete_list must have shape \(1,\)"),
        (lambda: score(discrete=[[2]]), ValueError, r"discrete_list .*\[0, 1\], got 2"),
        (
            lambda: MODEL.sample_action(KEY, DISTS._replace(discrete=many_dists(2).discrete)),
            AssertionError,
            r"discrete\[0\].logits must have shape \(1, any\)",
        ),
        (
            lambda: MODEL.sample_action(KEY, DistInstances(GaussianDistInstance([[0]], -1), None)),
            ValueError,
            "std must be within",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
