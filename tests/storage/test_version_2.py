"""Files that format version 2 wrote open whole, act as they did, and train on."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import rljax
from tests.storage.released_2 import FOLDER, LEARNERS, TRAINERS, behaviour, flat, trajectory, waves
from tests.support import to_numpy

EXPECTED = json.loads((FOLDER / "expected.json").read_text())
KEY = jax.random.key(1)
pytestmark = pytest.mark.filterwarnings("ignore:normalize_obs")


def assert_whole(state, path, run_axes=0):
    """Every tensor of the file is in the state: under its name, or else moved or laid out anew.

    `run_axes` counts the axes of a sweep's settings and seeds.
    """
    leaves = {
        jax.tree_util.keystr(name, simple=True, separator="/"): x.astype(float)
        for name, x in jax.tree.leaves_with_path(to_numpy(state))
    }

    def rows(x):
        return x.reshape(*x.shape[:run_axes], -1)

    for name, tensor in safetensors.numpy.load_file(path).items():
        tensor = tensor.astype(float)
        if name in leaves and leaves[name].shape == tensor.shape:
            np.testing.assert_array_equal(leaves[name], tensor, err_msg=name)
            continue
        if "inner_states/" in name:
            # A matrix has moved between Adam, which keeps a mean, and Muon, which keeps a sum.
            mean, total = "adam/inner_state/mu", "muon/inner_state/0/trace"
            if total in name:
                np.testing.assert_allclose(leaves[name.replace(total, mean)], tensor / 20, 1e-6)
                assert leaves[name.replace(total, "adam/inner_state/nu")].min() > 0
            elif mean in name:
                np.testing.assert_allclose(leaves[name.replace(mean, total)], tensor * 20, 1e-6)
            continue
        alike = [x for x in leaves.values() if x.shape[:run_axes] == tensor.shape[:run_axes]]
        everything, tensor = np.concatenate([rows(x) for x in alike], -1), rows(tensor)
        starts = range(everything.shape[-1] - tensor.shape[-1] + 1)
        windows = (everything[..., start : start + tensor.shape[-1]] for start in starts)
        assert any(np.array_equal(x, tensor, equal_nan=True) for x in windows), name


def assert_acts_as(name, network, params, observations, expected=EXPECTED):
    actual = behaviour(network, params, observations)
    np.testing.assert_allclose(actual, expected[name], rtol=1e-5, atol=1e-6)


def assert_trained_on(before, after):
    """By one iteration, from the stored moments. Adam's second keeps 0.999 of itself in a step."""
    counts, moments = (
        [np.array(flat(optax.tree_utils.tree_get(x.opt_state, name))) for x in (before, after)]
        for name in ("count", "nu")
    )
    updates = counts[1] - counts[0]
    assert after.iteration == before.iteration + 1
    assert updates * before.iteration == counts[0] > 0
    assert moments[0].any() and (moments[1] >= 0.998**updates * moments[0]).all()
    assert np.isfinite(flat(after.params)).all() and flat(after.params) != flat(before.params)


def open_trainer(name):
    trainer, algorithm, observations = TRAINERS[name]()
    like = jax.eval_shape(trainer.init, KEY, algorithm)
    return trainer, rljax.load(FOLDER / f"trainer-{name}.safetensors", like=like), observations


def cases(names, quick):
    return [pytest.param(x, marks=() if x in quick else pytest.mark.slow) for x in names]


@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_state_opens_whole_and_acts_as_it_did(name):
    trainer, state, observations = open_trainer(name)
    assert_whole(state, FOLDER / f"trainer-{name}.safetensors")
    assert_acts_as(f"trainer-{name}", *trainer.policy(state), observations)


@pytest.mark.parametrize("name", cases(TRAINERS, quick=["units"]))
def test_a_trainer_state_trains_on(name):
    trainer, state, _ = open_trainer(name)
    later, metrics = trainer.run(state, 1)
    assert_trained_on(state, later)
    assert later.steps == state.steps * 6 // 5
    assert all(np.isfinite(x).all() for x in metrics.values())


def test_an_adapted_learning_rate_goes_on_from_where_it_was():
    stored = safetensors.numpy.load_file(FOLDER / "trainer-desired_kl.safetensors")
    assert stored["algorithm/learning_rate"] > 2e-3
    assert (
        open_trainer("desired_kl")[1].algorithm.learning_rate == stored["algorithm/learning_rate"]
    )


def open_learner(name, **changes):
    network, algorithm, options = LEARNERS[name]()
    learner = rljax.Learner(network, **options | changes)
    like = jax.eval_shape(learner.init, KEY, algorithm, waves(3))
    state = rljax.load(FOLDER / f"learner-{name}.safetensors", like=like)
    assert_whole(state, FOLDER / f"learner-{name}.safetensors")
    return network, learner, state


def assert_takes_its_step(name, learner, state, tolerance=1e-5):
    later, _ = learner.update(KEY, state, trajectory(2))
    expected = EXPECTED[f"learner-{name}, updated"]
    assert flat(later.params) == pytest.approx(expected, abs=tolerance)
    assert_trained_on(state, later)


@pytest.mark.parametrize("name", [name for name in LEARNERS if name != "bfloat16"])
def test_a_learner_state_opens_whole_and_acts_as_it_did(name):
    network, _, state = open_learner(name)
    assert_acts_as(f"learner-{name}", network, state.params, waves(3, 3))


@pytest.mark.parametrize("name", cases(["adamw", "flat_adamw", "linear", "sharded"], ["linear"]))
def test_a_learner_state_takes_the_step_that_it_would_have(name):
    assert_takes_its_step(name, *open_learner(name)[1:])


def test_a_sharded_state_goes_on_on_one_device():
    _, learner, state = open_learner("sharded", mesh=None, param_specs=None, batch_axes=None)
    assert_takes_its_step("sharded", learner, state)


def test_bfloat16_weights():
    network, learner, state = open_learner("bfloat16")
    params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), state.params)
    assert_acts_as("learner-bfloat16", network, params, waves(3, 3))
    # Version 2 rounded the weights and moments after each step, by up to 2⁻⁸ of their size.
    assert_takes_its_step("bfloat16", learner, state, tolerance=6e-3)
