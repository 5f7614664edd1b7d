import os
import pickle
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
from tests.learning import wide
from tests.learning.test_sharded import two_updates
from tests.learning.wide import ADAM, assert_split, mesh_of, split_over
from tests.support import ROOT, assert_close, compilations, to_numpy, weights_of
from tests.training.test_overlap import gymnasium_cartpole
from tests.training.toys import KEY, cartpole, score

SGD = rljax.PPO(optimizer=optax.sgd, learning_rate=0.1, num_epochs=2, num_minibatches=1)
SETTINGS = dict(num_envs=8, rollout_length=23, normalize_obs=True, normalize_rewards=True)
NETWORKS = wide.networks(2)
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
    # With these, the first rollout shows the raw observations.
    raw = state.obs_stats.replace(mean=0 * state.obs_stats.mean, var=state.obs_stats.var**0)
    state, steps = sharded.collect(state.replace(obs_stats=raw))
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


@pytest.mark.parametrize(
    "build", [rljax.mlp, rljax.gru, pytest.param(rljax.mingru, marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_cartpole_is_learnt(build):
    options = dict(carry_size=16, hidden_sizes=(16,)) if build is not rljax.mlp else {}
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


@pytest.mark.slow
@pytest.mark.parametrize("network", NETWORKS[::2], ids=["plain", "unroll"])
def test_a_trainer_with_split_parameters_does_what_one_device_does(network):
    def train(trainer):
        return trainer.run(trainer.init(KEY, ADAM.replace(num_microbatches=2)), 2)

    def play(trainer, state):
        action = trainer.act(KEY, state, np.ones(4))
        return action, trainer.evaluate(KEY, state, 3), trainer.record(KEY, state, 5)

    mesh, lone = mesh_of((2, 2), "Explicit", "Explicit"), cartpole(network, **SETTINGS)
    options = dict(mesh=mesh, param_specs=split_over("model"), batch_axes="data")
    split = cartpole(network, **options, **SETTINGS)
    (state, metrics), (expected, expected_metrics) = train(split), train(lone)
    assert_split(state, 2)
    assert state.actors.obs.addressable_data(0).shape == (4, 4)
    assert_close((weights_of(state), metrics), (weights_of(expected), expected_metrics), 1e-4)
    assert_close(play(split, state), play(lone, expected), 1e-4)

    carry = [network.initial_carry] if hasattr(network, "initial_carry") else []
    (policy, params), (_, lone_params) = split.policy(state), lone.policy(expected)
    outputs = [policy.apply(jax.device_get(x), np.ones(4), *carry) for x in (params, lone_params)]
    assert_close(*outputs, 1e-4)


SWEPT = rljax.grid(SGD, learning_rate=[0.01, 0.1, 0.3])


@pytest.fixture(scope="module")
def lone_runs():
    """Each of `SWEPT` from two seeds: the parameters after 3 iterations, and the last 2 losses."""
    trainer, keys = cartpole(), jax.random.split(KEY)
    runs = [[trainer.run(trainer.init(key, x), 3) for key in keys] for x in SWEPT]
    params = [[state.params for state, _ in row] for row in runs]
    return params, np.array([[metrics["loss"][1:] for _, metrics in row] for row in runs])


@pytest.mark.slow
def test_a_sweep_on_a_mesh_works_inside_set_mesh(lone_runs):
    mesh = MESHES["explicit"]()
    with jax.set_mesh(mesh):
        key = jax.random.key(0)
        result = rljax.sweep(key, cartpole(), SWEPT, num_seeds=2, num_iterations=1, mesh=mesh).run(
            2
        )
        params = [[result.member(i, j).params for j in range(2)] for i in range(3)]
        assert len(result.ranking("loss")) == 3
    assert_close((params, result.metrics["loss"]), lone_runs, 1e-4)
    program = jax.jit(lambda x, i: x.member(i, i)).lower(result, 1).compile()
    assert "all-gather" not in program.as_text()


@pytest.mark.parametrize("checks", ["split_steps collectives", "more_split_steps"])
@pytest.mark.slow
def test_eight_devices(checks):
    command = [sys.executable, "-m", "tests.training.eight_devices", *checks.split()]
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    subprocess.run(command, cwd=ROOT, env=env, check=True)


def in_two_processes(folder, *names):
    """What these functions of `two_processes.py` return, which both processes must agree on."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.training.two_processes", address]
    env = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
    workers = [subprocess.Popen([*command, i, *names], env=env, cwd=folder) for i in "01"]
    try:
        assert [worker.wait(280) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (pickle.loads((folder / f"{i}.pickle").read_bytes()) for i in "01")
    assert_close(first, second, 0)
    return [first[name] for name in names]


@pytest.mark.slow
def test_two_processes_train_together(tmp_path):
    [trained] = in_two_processes(tmp_path, "training")
    trainer = cartpole(mesh=MESHES["explicit"](), **SETTINGS)
    state, _ = trainer.run(trainer.init(KEY, SGD), 4)
    assert_close(trained[:2], (state.params, 4 * 8 * 23), 1e-4)


@pytest.mark.slow
def test_a_member_of_a_sweep_over_two_processes_equals_its_lone_run(lone_runs, tmp_path):
    [(members, metrics)] = in_two_processes(tmp_path, "sweeping")
    assert_close((members, metrics["loss"]), lone_runs, 1e-4)


@pytest.mark.slow
def test_two_processes_split_parameters_and_step_simulators(tmp_path):
    learnt, (steps, params, _) = in_two_processes(tmp_path, "split_learning", "simulators")
    state, metrics = two_updates(rljax.Learner(wide.PLAIN), wide.SGD, wide.uneven())
    assert_close(learnt, (state.params, metrics))

    assert len({column.tobytes() for column in steps.obs.swapaxes(0, 1)}) == 4
    trainer = gymnasium_cartpole()
    assert_close(params, trainer.update(trainer.init(KEY, wide.SGD), steps)[0].params)


@pytest.mark.slow
def test_the_manuals_scripts_run_as_two_processes(tmp_path):
    [(num_processes, num_devices, metrics)] = in_two_processes(tmp_path, "manual")
    assert (num_processes, num_devices) == (2, 4) and not metrics["skipped_updates"].any()
