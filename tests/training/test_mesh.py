import os
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import rljax
from tests.support import ROOT, assert_close, compilations, to_numpy
from tests.training.toys import KEY, cartpole, score

SGD = rljax.PPO(optimizer=optax.sgd, learning_rate=0.1, num_epochs=2, num_minibatches=1)
SETTINGS = dict(num_envs=8, rollout_length=23, normalize_obs=True, normalize_rewards=True)
MESHES = {
    "explicit": lambda: jax.make_mesh((4,), ("batch",), (AxisType.Explicit,)),
    "auto, two axes": lambda: jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2),
}


@pytest.fixture(scope="module")
def lone():
    return cartpole(**SETTINGS)


@pytest.fixture(scope="module", params=MESHES)
def sharded(request):
    return cartpole(mesh=MESHES[request.param](), **SETTINGS)


def test_an_update_on_the_mesh_equals_the_update_on_one_device(lone, sharded):
    state = sharded.init(KEY, SGD)
    assert_close(state, lone.init(KEY, SGD))
    state, steps = sharded.collect(state)
    assert steps.reward.addressable_data(0).shape == (23, 2)

    obs, ends = np.asarray(steps.obs), np.asarray(steps.terminated)
    assert_close(state.obs_stats.var, obs.var((0, 1)))
    assert len({column.tobytes() for column in np.asarray(steps.action).T}) == 8

    on_host, steps_on_host = to_numpy((state, steps))
    on_one = lone.update(on_host.replace(key=jax.random.wrap_key_data(on_host.key)), steps_on_host)
    state, metrics = sharded.update(state, steps)
    assert_close((state, metrics), on_one, 1e-4)
    assert metrics["num_episodes"] == ends.sum() and state.steps == 8 * 23
    assert_close(metrics["episode_length"], np.asarray(steps.episode_step)[ends].mean() + 1)


def test_the_rollout_is_never_gathered(sharded):
    state = sharded.init(KEY, rljax.PPO(normalize_advantages="minibatch", target_kl=0.1))
    text = jax.jit(lambda state: sharded.run(state, 2)).lower(state).compile().as_text()
    assert not re.search("all-gather|all-to-all|collective-permute", text)
    sums = re.findall(r"= (.*?) all-reduce", text)
    assert sums and not any(re.search(r"\[(23,|46\b|184\b)", shapes) for shapes in sums)


def test_a_run_is_saved_and_goes_on_without_compiling(sharded, tmp_path):
    start = sharded.init(KEY, SGD)
    state, _ = sharded.run(start, 2)
    rljax.save(tmp_path / "state", state)
    loaded = rljax.load(tmp_path / "state", like=start)
    with compilations() as compiled:
        resumed = sharded.run(loaded, 2)
    assert compiled == []
    assert_close(resumed, sharded.run(state, 2), 0)
    assert sharded.act(KEY, state, np.zeros(4))[0].shape == ()


@pytest.mark.parametrize("build", [rljax.mlp, rljax.gru])
def test_cartpole_is_learnt(build):
    options = dict(carry_size=16, hidden_sizes=(16,)) if build is rljax.gru else {}
    settings = SETTINGS | dict(num_envs=16, rollout_length=32, mesh=MESHES["explicit"]())
    trainer = cartpole(build(rljax.Discrete(2), **options), **settings)
    state = trainer.init(KEY, rljax.PPO(learning_rate=3e-3, num_minibatches=2))
    state, _ = trainer.run(state, 80)
    assert score(trainer, state) > 120


def test_the_program_lowers_for_a_tpu_mesh():
    trainer = cartpole(mesh=MESHES["explicit"](), **SETTINGS)
    train = jax.jit(lambda key: trainer.run(trainer.init(key, SGD), 2)[1])
    exported = jax.export.export(train, platforms=["tpu"])(KEY)
    assert exported.nr_devices == 4 and "callback" not in exported.mlir_module()


def test_a_batch_that_does_not_fit_is_refused_with_the_numbers():
    with pytest.raises(ValueError, match=r"num_envs=6 .* 4 devices"):
        cartpole(mesh=MESHES["explicit"](), num_envs=6)


WORKER = """
import sys
import jax, numpy as np, rljax

address, index, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
rljax.configure_cpu(1)
jax.distributed.initialize(
    address, num_processes=2, process_id=index, local_device_ids=[0],
    coordinator_bind_address=address, cluster_detection_method="deactivate",
)
from tests.training.toys import KEY, cartpole
from tests.training.test_mesh import SETTINGS, SGD

trainer = cartpole(mesh=jax.make_mesh((2,), ("batch",)), **SETTINGS)
start = trainer.init(KEY, SGD)
state, _ = trainer.run(start, 2)
rljax.save(f"{folder}/state", state)
state, metrics = trainer.run(rljax.load(f"{folder}/state", like=start), 2)
returns = trainer.evaluate(KEY, state, 3)["episode_return"]
np.savez(f"{folder}/{index}", params=state.params, steps=state.steps, returns=returns, **metrics)
"""


def test_two_processes_train_together(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    options = dict(env=os.environ | {"JAX_PLATFORMS": "cpu"}, cwd=ROOT)
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, address, str(i), tmp_path], **options)
        for i in range(2)
    ]
    try:
        assert [worker.wait(200) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (dict(np.load(tmp_path / f"{i}.npz")) for i in range(2))
    assert_close(first, second, 0)

    mesh = jax.make_mesh((2,), ("batch",), devices=jax.devices()[:2])
    trainer = cartpole(mesh=mesh, **SETTINGS)
    state, _ = trainer.run(trainer.init(KEY, SGD), 4)
    assert_close(first["params"], state.params, 1e-4)
    assert first["steps"] == 4 * 8 * 23
