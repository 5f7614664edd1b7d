import errno
import os
import pickle
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import rljax
from rljax import load, save
from tests.storage import released


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def raw(leaf):
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    return np.asarray(leaf).tobytes()


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (type(a), np.shape(a), raw(a)) == (type(b), np.shape(b), raw(b))
        assert getattr(a, "dtype", None) == getattr(b, "dtype", None)


def leaves(n):
    grid = np.arange(12.0).reshape(3, 4) + n
    return {
        "key": jax.random.key(n),
        "keys": jax.random.split(jax.random.key(n, impl="rbg"), (2, 3)),
        "raw key": jax.random.PRNGKey(n),
        "halves": [jnp.asarray(grid, jnp.bfloat16), jnp.asarray(grid, jnp.float16)],
        "narrow": [jnp.asarray(grid, jnp.float8_e4m3fn), jnp.full((), n, jnp.int4)],
        "bytes": np.full((2, 1), n, np.uint8),
        "strided": [grid.T, grid[::-1, ::2], np.broadcast_to(grid[0], (2, 4))],
        "big-endian": grid.astype(">f4"),
        "complex": [grid * 1j, jnp.asarray(grid * 1j)],
        "scalars": [jnp.float32(n), np.float64(n / 3), np.int64(2**40 + n), np.array(n == 1)],
        "python": [n == 1, 2**40 + n, n / 3, n * 1j],
        "special": jnp.array([jnp.nan, jnp.inf, -0.0]) * n,
        "empty": [jnp.zeros((0, 3)), None, (), {}],
    }


def test_every_kind_of_leaf_comes_back_bit_for_bit(path):
    save(path, leaves(1))
    assert_identical(load(path, like=leaves(2)), leaves(1))


@pytest.mark.parametrize(
    "build",
    [
        lambda n: np.float32(n),
        lambda n: {},
        lambda n: {"a/b": n, "a": {"b": n + 1, "b#2": n + 2}, "a/b#2": n + 3},
        lambda n: {"__metadata__": n, "": n + 1, "value": n + 2, 'é"\n': n + 3},
    ],
)
def test_awkward_paths(path, build):
    save(str(path), build(1))
    assert_identical(load(str(path), like=build(7)), build(1))


def test_other_programs_read_the_file(path):
    save(path, {"params": [{"w": np.arange(6).reshape(2, 3).T}]})
    assert safetensors.numpy.load_file(path)["params/0/w"].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_the_host_holds_one_leaf_at_a_time(path):
    mesh = jax.make_mesh((2, 2), ("x", "y"))
    leaves = [np.full((512, 512), i, np.float32) for i in range(16)]
    state = jax.device_put(leaves, NamedSharding(mesh, PartitionSpec("y", "x")))
    tracemalloc.start()
    try:
        save(path, state)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * leaves[0].nbytes
    assert_identical(load(path, like=leaves), leaves)


def test_like_may_be_abstract(path):
    state = {"key": jax.random.key(3, impl="rbg"), "w": jnp.arange(3.0)}
    save(path, state)
    assert_identical(load(path, like=jax.eval_shape(lambda: state)), state)


def test_python_numbers_and_arrays_stand_in_for_each_other(path):
    save(path, [jnp.float32(0.5), 0.25, 3])
    loaded = load(path, like=[1, jnp.bfloat16(0), jnp.int32(0)])
    assert_identical(loaded, [0.5, jnp.bfloat16(0.25), jnp.int32(3)])
    with pytest.raises(ValueError, match="'1' has dtype python float in the file and int32"):
        load(path, like=[1, jnp.int32(0), 0])


def test_a_loaded_state_does_not_trace_again(path):
    traces = []
    step = jax.jit(lambda state: traces.append(1) or state)
    state = [jnp.asarray(2.0), jnp.full(3, 1), jnp.ones(2), jax.random.key(0)]
    save(path, step(state))
    loaded = load(path, like=state)
    step(loaded)
    assert len(traces) == 1
    assert not any(leaf.committed for leaf in loaded)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_like_gives_the_sharding(path, axis_type):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(axis_type,))
    state = [jnp.arange(8.0), jax.random.split(jax.random.key(0), 4), jnp.full(4, 2.0)]
    sharded = jax.device_put(state, NamedSharding(mesh, PartitionSpec("x")))
    save(path, sharded)
    assert_identical(load(path, like=state), state)
    loaded = load(path, like=sharded)
    assert_identical(loaded, state)
    for a, b in zip(loaded, sharded, strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, 1)
        assert jax.typeof(a) == jax.typeof(b)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w": np.zeros((3, 2))}, r"'w' has shape \(2, 3\) in the file and \(3, 2\)"),
        ({"w": 1.0}, r"'w' has shape \(2, 3\) in the file and \(\)"),
        ({"w": np.zeros((2, 3), np.int32)}, "'w' has dtype float64 in the file and int32"),
        ({"key": np.zeros(2, np.uint32)}, "'key' has dtype key<fry> in the file and uint32"),
        ({"w": None}, "`like` has no leaf 'w'"),
        ({"b": 0.0}, "the file has no leaf 'b'"),
        ({"rate": 0.1}, "'rate' is a schedule .* in the file, but a single number"),
        ({"w": {"start": 0.1}}, "'w' is a schedule .* in `like`, but a single number"),
    ],
)
def test_a_mismatch_names_the_file_and_the_leaf(path, changes, message):
    state = {"w": np.zeros((2, 3)), "key": jax.random.key(0), "rate": {"start": 1.0, "end": 0.0}}
    save(path, state)
    with pytest.raises(ValueError, match=f"state.safetensors.*{message}"):
        load(path, like=state | changes)


@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_widened_to_float32_and_nothing_else_is_converted(path, half):
    x = np.array([1 / 3, -6e4, np.inf]).astype(half)
    save(path, x)
    for like in np.zeros(3, np.float32), jnp.zeros(3):
        assert_identical(load(path, like=like), like + x.astype(np.float32))
    for saved, wanted in [
        (half, "f8"),
        (half, "i4"),
        ("f4", half),
        ("i2", "f4"),
        ("f2", "bfloat16"),
    ]:
        save(path, np.ones(3, saved))
        with pytest.raises(ValueError, match="has dtype"):
            load(path, like=np.ones(3, wanted))


def with_info(state, value, *names):
    episodes = {name: x for name, x in state.episodes.items() if not name.startswith("info")}
    episodes |= {f"{kind}/{x}": jnp.float32(value) for kind in ("info", "info_sum") for x in names}
    sums = dict.fromkeys(names, state.actors.episode_return + value) or None
    return state.replace(actors=state.actors.replace(info_sum=sums), episodes=episodes)


def first_state(name):
    env = rljax.envs.make(name)
    network = rljax.Network(lambda *_: jnp.zeros(2), lambda p, _: (rljax.Categorical(p), p[0]))
    return rljax.Trainer(env, network).init(jax.random.key(0), rljax.VPG())


def test_a_host_trainers_info_names_may_differ(path):
    state = first_state("gymnasium:CartPole-v1")
    stored = with_info(state, 1, "won", "goal/near")
    save(path, [stored])
    for names in [], ["won"]:
        assert_identical(load(path, like=[with_info(state, 2, *names)]), [stored])
    (loaded,) = load(path, like=jax.eval_shape(lambda: [with_info(state, 2, "won", "late")]))
    assert_identical(loaded.episodes, with_info(state, 0, "late").episodes | stored.episodes)
    sums = {name: x.tolist() for name, x in loaded.actors.info_sum.items()}
    assert sums == {"won": [1] * 4, "goal/near": [1] * 4, "late": [0] * 4}

    save(path, stored)
    like = with_info(state, 2, "late")
    assert_identical(load(path, like=like, only=["params"]), like)
    with pytest.raises(ValueError, match="the file has no leaf 'episodes/luck'"):
        load(path, like=state.replace(episodes=state.episodes | {"luck": 0.0}))


def test_a_pure_trainers_info_names_may_not(path):
    state = first_state("CartPole-v1")
    for stored, like in [(with_info(state, 1, "won"), state), (state, with_info(state, 1, "won"))]:
        save(path, stored)
        with pytest.raises(ValueError, match="has no leaf 'actors/info_sum/won'"):
            load(path, like=like)


def test_a_file_cut_anywhere_is_refused(path):
    save(path, np.arange(4))
    data = path.read_bytes()
    for size in range(len(data)):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"state\.safetensors is truncated"):
            load(path, like=np.arange(4))


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "rljax.save did not write"),
        ({"format": "pt"}, "rljax.save did not write"),
        ({"format": "rljax", "version": "99"}, "version 99 .* newer rljax"),
        ({"format": "rljax", "version": "1", "dtypes": "[]"}, "damaged"),
        ({"format": "rljax", "version": "1", "dtypes": '{"value": []}'}, "damaged"),
        ({"format": "rljax", "version": "1", "dtypes": "[" * 10**5}, "damaged"),
    ],
)
def test_foreign_and_newer_files_are_refused(path, metadata, message):
    safetensors.numpy.save_file({"value": np.zeros(1)}, path, metadata)
    with pytest.raises(ValueError, match=f"state.safetensors.*{message}"):
        load(path, like=np.zeros(1))


def test_every_flipped_bit_is_refused(path):
    state = {"var": np.float32([1, 2]), "n": np.int32([3, 4])}
    save(path, state)
    intact = path.read_bytes()
    damaged = [intact.replace(b'"version":"4"', b'"version":"1"'), intact.replace(b"I32", b"U32")]
    for bit in range(8 * len(intact)):
        damaged.append(data := bytearray(intact))
        data[bit // 8] ^= 1 << bit % 8
    for data in damaged:
        path.write_bytes(data)
        with pytest.raises(ValueError, match=r"state\.safetensors (is .*damaged|has format)"):
            load(path, like=state)


def test_only_reads_some_fields_and_keeps_the_rest(path):
    save(path, {"params": {"w": np.ones(2)}, "params2": 1, "stats": 1.0, "envs": np.ones(4)})
    like = {
        "params": {"w": np.zeros(2)},
        "params2": 0,
        "stats": None,
        "envs": np.zeros(8),
        "new": 0,
    }
    assert_identical(load(path, like=like, only=["params"]), like | {"params": {"w": np.ones(2)}})
    for only, message in [
        (["params", "stats"], "`like` has no leaf 'stats'"),
        (["new"], "the file has no leaf 'new'"),
        (["params/w"], "only must name some of `like`'s fields, params, params2, stats"),
        ([], "only must name"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(path, like=like, only=only)


def test_a_url_goes_through_fsspec(tmp_path, monkeypatch):
    fsspec = pytest.importorskip("fsspec")
    monkeypatch.chdir(tmp_path)
    for folder in (f"memory://{tmp_path.name}/new", f"file://{tmp_path}/new"):
        url, (system, name) = f"{folder}/state.safetensors", fsspec.core.url_to_fs(folder)
        with pytest.raises(FileNotFoundError):
            load(url, like=0)
        save(url, leaves(2)), save(url, leaves(1))

        def torn(source, target, system=system):
            system.pipe_file(target, b"half")
            raise OSError("the connection was lost")

        with monkeypatch.context() as patch, pytest.raises(OSError, match="was lost"):
            patch.setattr(system, "put_file", torn)
            save(url, leaves(3))
        assert_identical(load(url, like=leaves(2)), leaves(1))
        assert system.ls(name, detail=False) == [f"{name}/state.safetensors"]
    assert os.listdir() == ["new"]


def test_a_url_never_becomes_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="pass a URL as a string"):
        save(Path("memory://bucket/state.safetensors"), 1)
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(ImportError, match="pip install fsspec"):
        save("memory://bucket/state.safetensors", 1)
    assert not os.listdir()


def test_a_pickle_a_folder_and_a_missing_file_are_refused(path):
    with pytest.raises(FileNotFoundError, match=r"state\.safetensors"):
        load(path, like=0)
    with pytest.raises(IsADirectoryError):
        load(path.parent, like=0)
    path.write_bytes(pickle.dumps(np.zeros(3)))
    with pytest.raises(ValueError, match="no checkpoint"):
        load(path, like=np.zeros(3))


@pytest.mark.parametrize("leaf", ["text", len, np.array(["a"]), np.array([None]), 2**80])
def test_a_leaf_that_is_no_array_is_named(path, leaf):
    with pytest.raises(TypeError, match="'bad'"):
        save(path, {"bad": leaf})
    assert not path.exists()


def test_saving_under_jit_is_refused(path):
    with pytest.raises(TypeError, match="host-only"):
        jax.jit(lambda x: save(path, x))(1.0)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(path, 1)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*state\.safetensors"):
        save(path, 2)
    assert load(path, like=0) == 1
    assert list(path.parent.iterdir()) == [path]


@pytest.fixture(scope="module", params=["one device", "mesh"])
def training(request):
    """A trainer, its state part of the way through a run, and the first state of another run."""
    env = rljax.envs.make("CartPole-v1")
    trainer = rljax.Trainer(
        env,
        rljax.gru(env.action_space, hidden_sizes=(), carry_size=4, shared=True),
        rollout_length=6,
        normalize_obs=True,
        normalize_rewards=True,
        mesh=jax.make_mesh((4,), ("x",)) if request.param == "mesh" else None,
    )
    first, other = (
        trainer.init(jax.random.key(n), rljax.VPG(learning_rate=rljax.anneal(0.1 / n, 0, 9)))
        for n in (1, 2)
    )
    return trainer, trainer.run(first, 3)[0], other


def assert_trains_on(trainer, loaded, state):
    assert_identical(loaded, state)
    for a, b in zip(jax.tree.leaves(loaded), jax.tree.leaves(state), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)
    assert_identical(trainer.run(loaded, 3), trainer.run(state, 3))


def test_a_loaded_trainer_state_trains_on_bit_for_bit(path, training):
    trainer, state, other = training
    save(path, state)
    assert_trains_on(trainer, load(path, like=other), state)


@pytest.mark.slow
def test_a_trainer_state_passes_through_orbax(tmp_path, training):
    orbax = pytest.importorskip("orbax.checkpoint")
    trainer, state, other = training
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        assert_trains_on(trainer, checkpointer.restore(tmp_path / "state", other), state)


@pytest.mark.slow
def test_a_learner_moves_between_one_device_and_sharded_parameters(path):
    def specs(name, shape):
        return PartitionSpec(None, "x") if shape[1:] == (4,) else PartitionSpec()

    learner, state, trajectory = released.learner()
    key, network = jax.random.key(0), rljax.mlp(rljax.Discrete(2), hidden_sizes=(4,))
    sharded = rljax.Learner(network, mesh=jax.make_mesh((2,), ("x",)), param_specs=specs)
    like = sharded.init(key, state.algorithm, np.zeros(3, np.float32))
    state, _ = learner.update(key, state, trajectory)
    save(path, state)
    save(path, sharded.update(key, load(path, like=like), trajectory)[0])
    expected, _ = learner.update(key, state, trajectory)
    close = partial(np.testing.assert_allclose, atol=1e-5)
    jax.tree.map(close, load(path, like=state), expected)
