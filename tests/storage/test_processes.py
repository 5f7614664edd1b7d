"""Saving and loading from several processes, and a kill in the middle of a save."""

import os
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import rljax
from tests.support import ROOT

WEIGHTS = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)


def sharded(mesh, scale, specs):
    def put(x, spec):
        return jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), lambda i: x[i])

    state = {name: put(scale * WEIGHTS, spec) for name, spec in specs.items()}
    keys = put(np.arange(8, dtype=np.uint32).reshape(4, 2) * np.uint32(scale), P("x"))
    return state | {"keys": jax.random.wrap_key_data(keys), "step": scale}


def assert_shards_hold(x, whole):
    for shard in x.addressable_shards:
        np.testing.assert_array_equal(shard.data, whole[shard.index])


def work(address, index, folder):
    from rljax._core import processes

    rljax.configure_cpu(2)
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=index,
        local_device_ids=[0, 1],
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    # A shard then takes several blocks.
    processes.BLOCK_BYTES = 4096
    path, own = f"{folder}/state.safetensors", f"{folder}/{index}.safetensors"
    mesh, line = jax.make_mesh((2, 2), ("x", "y")), jax.make_mesh((4,), ("x",))
    specs = {"both": P("y", "x"), "rows": P("x"), "local": P(None, "y"), "whole": P()}
    state = sharded(mesh, 3, specs)
    rljax.save(path, state)
    like = sharded(line, 0, dict.fromkeys(specs, P(None, "x")))
    loaded = rljax.load(path, like=like)
    for name in specs:
        assert loaded[name].sharding == like[name].sharding
        assert_shards_hold(loaded[name], 3 * WEIGHTS)
    assert_shards_hold(jax.random.key_data(loaded["keys"]), 3 * np.arange(8).reshape(4, 2))

    mine = sharded(mesh, index, specs)
    for where, what, message in [
        (own, state, "process 0 saves to .*0.safetensors and process 1 to"),
        (path, state | {"step": index}, "'step' differs.*per_process=True"),
        (path, state | {"local": mine["local"]}, "'local' differs"),
        (path, state | {"whole": mine["whole"]}, "'whole' differs"),
        (path, state | {"new": [0] * index}, "'new/0' differs"),
        (path, state | {"step": [0, "text"][index]}, "'step' must be an array"),
        (f"{path}/under/a/file", state, "Not a directory"),
    ]:
        with pytest.raises((ValueError, TypeError, OSError), match=message):
            rljax.save(where, what)

    rljax.save(own, state | {"step": index}, per_process=True)
    loaded = rljax.load(own, like=like)
    assert loaded["step"] == index
    assert_shards_hold(loaded["both"], 3 * WEIGHTS)
    rljax.save(own, {"whole": mine["whole"]}, per_process=True)
    with pytest.raises(ValueError, match="share leaf 'whole', but it differs"):
        rljax.load(own, like={"whole": like["whole"]})
    with pytest.raises(OSError, match="No such file"):
        rljax.load([path, f"{folder}/missing"][index], like=like)


def test_two_processes_save_a_sharded_state_and_load_it_onto_another_mesh(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    options = dict(env=os.environ | {"JAX_PLATFORMS": "cpu"}, cwd=ROOT)
    command = sys.executable, "-m", __name__, address
    workers = [subprocess.Popen([*command, str(i), tmp_path], **options) for i in range(2)]
    try:
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    saved = safetensors.numpy.load_file(tmp_path / "state.safetensors")
    for name in ("both", "rows", "local", "whole"):
        np.testing.assert_array_equal(saved[name], 3 * WEIGHTS)


KILLED = """
import os, signal, sys, numpy as np, rljax
from rljax._storage import processes

def dying(array, receivers):
    if array[0] == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return array

processes.to_host = dying
rljax.save(sys.argv[1], [np.full(10**5, 2), np.full(10**5, 3)])
"""


@pytest.mark.slow
def test_a_kill_during_a_save_leaves_the_last_one_whole(tmp_path):
    rljax.save(path := tmp_path / "state.safetensors", [0, 1])
    assert subprocess.run([sys.executable, "-c", KILLED, path]).returncode == -signal.SIGKILL
    assert max(file.stat().st_size for file in tmp_path.iterdir()) > 10**5
    assert rljax.load(path, like=[9, 9]) == [0, 1]


if __name__ == "__main__":
    work(sys.argv[1], int(sys.argv[2]), sys.argv[3])
