"""One of two processes, with two devices each: `python -m THIS_MODULE ADDRESS INDEX NAME ...`.

It runs the named functions, and saves what they return in the working folder.
"""

import functools
import pickle
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import rljax


def grid_mesh():
    """Its first axis runs over the processes."""
    return Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))


def whole(tree):
    return multihost_utils.process_allgather(tree, tiled=True)


def training():
    from tests.training.test_mesh import SETTINGS, SGD
    from tests.training.toys import KEY, cartpole

    trainer = cartpole(mesh=jax.make_mesh((4,), ("batch",)), **SETTINGS)
    start = trainer.init(KEY, SGD)
    state, _ = trainer.run(start, 2)
    rljax.save("state", state)
    state, metrics = trainer.run(rljax.load("state", like=start), 2)
    return state.params, state.steps, metrics, trainer.evaluate(KEY, state, 3)


def sweeping():
    from tests.training.test_mesh import SWEPT
    from tests.training.toys import KEY, cartpole

    result = rljax.sweep(KEY, cartpole(), SWEPT, num_seeds=2, num_iterations=1, mesh=grid_mesh())
    rljax.save("sweep", result)
    result = rljax.load("sweep", like=result).run(2)
    assert result.states.params.addressable_data(0).shape[:2] == (3, 1)
    assert len(result.ranking("loss")) == 3
    return [[result.member(i, j).params for j in range(2)] for i in range(3)], result.metrics


def split_learning():
    from tests.learning.linear import KEY, OBS
    from tests.learning.wide import PLAIN, SGD, assert_split, split_over, uneven

    mesh, steps, index = grid_mesh(), uneven(), jax.process_index()
    learner = rljax.Learner(PLAIN, mesh=mesh, param_specs=split_over(("data", "model")))
    join = functools.partial(
        jax.make_array_from_process_local_data, NamedSharding(mesh, P(None, mesh.axis_names))
    )
    joined = jax.tree.map(lambda x: join(np.split(x, 2, axis=1)[index]), steps)
    state, _ = learner.update(KEY, learner.init(KEY, SGD, OBS), joined)
    state, metrics = learner.update(KEY, state, steps)
    assert_split(state, 4)
    with pytest.raises(ValueError, match=r"shape \(6, 16\) differs between the processes"):
        learner.update(KEY, state, steps.replace(reward=steps.reward + index))
    return whole(state.params), metrics


def simulators():
    from tests.learning.wide import SGD, split_over
    from tests.support import assert_close
    from tests.training.test_overlap import gymnasium_cartpole
    from tests.training.toys import KEY

    trainer = gymnasium_cartpole(mesh=grid_mesh(), overlap=True)
    start = trainer.init(KEY, SGD)
    state, _ = trainer.run(start, 3)
    after, steps = trainer.collect(trainer.run(start, 2)[0])
    assert_close(trainer.update(after, steps)[0].params, state.params, 0)
    after, steps = trainer.collect(start)
    state, _ = trainer.update(after, steps)

    options = dict(mesh=grid_mesh(), batch_axes="data")
    split = gymnasium_cartpole(param_specs=split_over("model"), **options)
    assert_close(whole(split.run(split.init(KEY, SGD), 1)[0].params), state.params)
    with pytest.raises(ValueError, match="param_specs may only name axes within a process"):
        gymnasium_cartpole(param_specs=split_over("data"), **options).run(start, 1)
    with pytest.raises(ValueError, match="would give two processes the same ones"):
        gymnasium_cartpole(mesh=grid_mesh(), batch_axes="model")
    return whole(steps), state.params, trainer.evaluate(KEY, state, 2)


def manual():
    page = (Path(__file__).parents[2] / "docs" / "devices.md").read_text()
    sys.argv[1:] = ["--hosts"]
    names = {}
    exec("\n".join(re.findall("^```python\n(.*?)^```", page, re.M | re.S)), names)
    return jax.process_count(), names["mesh"].size, names["metrics"]


if __name__ == "__main__":
    address, index, *names = sys.argv[1:]
    jax.distributed.initialize = functools.partial(
        jax.distributed.initialize,
        address,
        num_processes=2,
        process_id=int(index),
        local_device_ids=[0],
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    # The manual's script starts JAX itself.
    if names[0] != "manual":
        rljax.configure_cpu(2)
        jax.distributed.initialize()
    results = {name: jax.device_get(globals()[name]()) for name in names}
    Path(f"{index}.pickle").write_bytes(pickle.dumps(results))
