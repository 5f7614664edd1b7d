import jax
import numpy as np
import optax
import pytest

import rljax
from rljax._algorithms import optimizers
from tests.support import assert_close, distance


def steps_of(optimizer, gradients):
    state, update = optimizer.init(gradients[0]), jax.jit(optimizer.update)
    for gradient in gradients:
        step, state = update(gradient, state, gradient)
    return step


@pytest.mark.parametrize("form", ["_apart", "_in_one_batch"])
def test_matrices_step_along_their_singular_vectors_and_the_rest_as_with_adam(monkeypatch, form):
    # The accelerator's form too, with one matrix that is too large for its batch.
    monkeypatch.setattr(optimizers, "_apart", getattr(optimizers, form))
    monkeypatch.setattr(optimizers, "SMALL_WORK", 16 * 16 * 39)
    rng = np.random.default_rng(0)
    shapes = dict(wide=(5, 32), tall=(40, 16), convolution=(3, 3, 2, 16), head=(32, 3), bias=(32,))
    gradients = [
        {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
        for _ in range(3)
    ]
    step = steps_of(rljax.muon(1.0), gradients)
    for name, shape in shapes.items():
        is_kernel = name != "bias"
        own = [x[name].reshape(-1, shape[-1]) for x in gradients]
        if not is_kernel:
            expected = steps_of(optax.nadam(1.0), own)
        else:
            momentum = 0
            for gradient in own:
                momentum = 0.95 * momentum + gradient
            u, sigma, vt = np.linalg.svd(gradient + 0.95 * momentum, full_matrices=False)
            sigma = sigma / np.linalg.norm(sigma)
            for _ in range(5):
                sigma = 3.4445 * sigma - 4.7750 * sigma**3 + 2.0315 * sigma**5
            expected = -0.2 * max(gradient.shape) ** 0.5 * (u * sigma) @ vt
        assert_close(step[name], expected.reshape(shape), 1e-4)


def test_a_gradient_of_zero_takes_no_step():
    zeros = {"kernel": np.zeros((4, 16), np.float32), "bias": np.zeros(16, np.float32)}
    assert_close(steps_of(rljax.muon(1.0), [zeros]), zeros, 0)


def test_a_step_does_not_depend_on_how_the_matrices_are_laid_out():
    rng = np.random.default_rng(0)
    scales = np.float32([1, 0.1, 0.01, 0.001])[:, None, None]
    stack = scales * rng.normal(size=(4, 24, 3)).astype(np.float32)
    steps = steps_of(rljax.muon(1.0), [dict(stack=stack, apart=list(stack), turned=stack.mT)])
    assert_close(np.stack(steps["apart"]), steps["stack"], 1e-4)
    assert_close(steps["turned"].mT, steps["stack"], 1e-4)


def test_the_steps_die_away_with_the_gradient():
    gradient, muon = np.eye(16, dtype=np.float32), rljax.muon(1.0)
    assert abs(steps_of(muon, [gradient] * 100)).max() > 0.5
    assert abs(steps_of(muon, [gradient, 1e-4 * gradient])).max() < 0.01
    assert abs(steps_of(muon, [gradient, 0 * gradient])).max() < 1e-9


@pytest.mark.parametrize("actions", [15, 16])
def test_a_built_in_networks_heads_take_adams_steps_whatever_their_width(actions):
    network = rljax.mlp(rljax.Discrete(actions), hidden_sizes=(4,))
    shapes = jax.eval_shape(network.init, jax.random.key(0), np.zeros(3, np.float32))
    rng = np.random.default_rng(0)
    gradient = {"wrapped": jax.tree.map(lambda x: rng.normal(size=x.shape).astype(x.dtype), shapes)}
    ours, adams = (steps_of(x(1.0), [gradient])["wrapped"] for x in (rljax.muon, optax.nadam))
    assert_close(ours["actor"]["heads"], adams["actor"]["heads"])
    assert_close(ours["critic"]["head"], adams["critic"]["head"])
    assert distance(ours["actor"]["dense"], adams["actor"]["dense"]) > 0.5
