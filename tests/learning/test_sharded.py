"""`Learner(mesh=)`, with and without `param_specs`, against one device."""

import functools
import re

import jax
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import rljax
from tests.learning.linear import KEY, OBS
from tests.learning.wide import (
    ADAM,
    PLAIN,
    SCANNED,
    SGD,
    UNROLLED,
    assert_split,
    mesh_of,
    split_over,
    uneven,
)
from tests.support import assert_close, compilations

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
LONE = rljax.Learner(PLAIN)


def split_learner(*kinds, network=PLAIN):
    mesh = mesh_of((2, 2), *kinds)
    return rljax.Learner(network, mesh=mesh, param_specs=split_over("model"), batch_axes="data")


def two_updates(learner, algorithm, steps):
    state, _ = learner.update(KEY, learner.init(KEY, algorithm, OBS), steps)
    return learner.update(KEY, state, steps)


def learnt(result):
    return result[0].params, result[1]


@pytest.fixture(scope="module")
def expected():
    return learnt(two_updates(LONE, ADAM, uneven()))


@pytest.mark.parametrize(
    ("kinds", "within"),
    [
        (("Explicit", "Auto"), "set_mesh"),
        slow(("Explicit", "Explicit"), "jit"),
        slow(("Auto", "Explicit"), "jit"),
        slow(("Auto", "Auto"), "jit"),
        slow(("Auto", "Auto"), "set_mesh"),
        slow(("Explicit", "Explicit"), "set_mesh, jit"),
        slow(("Explicit", "Auto"), "set_mesh, jit"),
    ],
    ids=str,
)
def test_split_parameters_work_inside_a_users_jit_or_mesh(kinds, within, expected):
    train = functools.partial(two_updates, split_learner(*kinds), ADAM)
    with jax.set_mesh(mesh_of((2, 2), *kinds) if "set_mesh" in within else None):
        result = (jax.jit(train) if "jit" in within else train)(uneven())
    assert_split(result[0], 2)
    assert_close(learnt(result), expected)


@pytest.mark.slow
def test_a_state_moves_between_placements_with_its_moments(tmp_path):
    steps, split = uneven(), split_learner("Explicit", "Explicit")
    whole = rljax.Learner(PLAIN, mesh=mesh_of((4,), "Explicit"))
    moved = stayed = LONE.init(KEY, ADAM, OBS)
    for learner in (LONE, split, whole, split, LONE):
        moved, stayed = learner.update(KEY, moved, steps)[0], LONE.update(KEY, stayed, steps)[0]
    assert_close(moved, stayed)

    rljax.save(tmp_path / "state", stayed)
    loaded = rljax.load(tmp_path / "state", like=split.init(KEY, ADAM, OBS))
    assert_split(loaded, 2)
    with compilations() as compiled:
        result = split.update(KEY, split.update(KEY, loaded, steps)[0], steps)
    assert compiled == []
    stayed = LONE.update(KEY, LONE.update(KEY, stayed, steps)[0], steps)
    assert_close(learnt(result), learnt(stayed))


@pytest.mark.parametrize("network", [PLAIN, slow(UNROLLED)], ids=["plain", "unroll"])
def test_minibatches_are_shuffled_within_each_device_and_no_batch_is_gathered(network):
    mesh = mesh_of((4,), "Auto")
    learner = rljax.Learner(network, mesh=mesh, param_specs=lambda path, shape: P())
    steps = jax.device_put(uneven(64), NamedSharding(mesh, P(None, "data")))
    algorithm = SGD.replace(num_minibatches=2, num_microbatches=2, learning_rate=0)
    state = learner.init(KEY, algorithm, OBS)
    program = jax.jit(learner.update).lower(KEY, state, steps).compile()
    moved = re.findall(r"= (.*?) (?:all-gather|all-to-all|collective-permute)", program.as_text())
    sizes = [np.prod(list(map(int, re.findall(r"(?<=[\[,])\d+", x.split("{")[0])))) for x in moved]
    assert max(sizes, default=0) < 16, moved

    # With no learning, the means show whether each live step was seen once an epoch.
    lone = rljax.Learner(network)
    expected = lone.update(KEY, lone.init(KEY, SGD.replace(learning_rate=0), OBS), uneven(64))[1]
    assert_close(program(KEY, state, steps)[1] | {"grad_norm": 0}, expected | {"grad_norm": 0})


@pytest.mark.slow
@pytest.mark.parametrize("network", [SCANNED, UNROLLED], ids=["scan", "unroll"])
def test_split_parameters_go_with_recurrence_vtrace_and_any_optimiser(network):
    def optimizer(rate):
        return optax.inject_hyperparams(optax.adamw)(rate, eps=1e-4)

    algorithm = ADAM.replace(vtrace=True, optimizer=optimizer, desired_kl=0.01)
    steps = uneven(recurrent=True)
    split = split_learner("Explicit", "Explicit", network=network)
    result = two_updates(split, algorithm.replace(num_microbatches=4), steps)
    assert_split(result[0], 2)
    assert_close(learnt(result), learnt(two_updates(rljax.Learner(SCANNED), algorithm, steps)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(mesh=None, batch_axes="data"), ValueError, "but mesh is None"),
        (dict(mesh=4), TypeError, "mesh must be such as jax.sharding.Mesh"),
        (dict(axis_name="data"), ValueError, "axis_name .* cannot go with mesh"),
        (dict(batch_axes="batch"), ValueError, r"batch_axes must name .*\('batch',\)"),
        (dict(batch_axes=0), TypeError, "batch_axes must be"),
        (dict(param_specs=P("data")), TypeError, "param_specs must be a function"),
        (dict(param_specs=lambda *_: None), ValueError, "gives None for 'body'"),
        (dict(param_specs=lambda *_: P(None, "data")), ValueError, "'head/w'|'head/b'"),
        (dict(param_specs=split_over("fsdp")), ValueError, "'body' .* axes of the mesh"),
        (dict(param_specs=lambda *_: P("data")), ValueError, "4 devices do not divide the size 3"),
        (dict(param_specs=lambda *_: P(P.UNCONSTRAINED)), ValueError, "'body' .* axes of the mesh"),
    ],
)
def test_a_placement_that_cannot_work_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        rljax.Learner(PLAIN, **dict(mesh=mesh_of((4,), "Auto")) | options).init(KEY, SGD, OBS)


def test_a_batch_that_the_devices_do_not_divide_is_refused():
    with pytest.raises(ValueError, match="B=15 must be a multiple of the 2 devices"):
        split_learner("Auto", "Auto").update(KEY, LONE.init(KEY, SGD, OBS), uneven(15))
