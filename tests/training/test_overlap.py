"""A host environment on a mesh, and with `overlap=True`."""

import signal
import threading

import jax
import numpy as np
import pytest

import rljax
from tests.envs.toys import Counter, host
from tests.learning.wide import SGD, assert_split, mesh_of, networks, split_over
from tests.support import assert_close, distance, weights_of
from tests.training.toys import KEY, score

PLAIN, SCANNED, UNROLLED = networks(2)
SETTINGS = dict(num_envs=4, rollout_length=12, normalize_obs=True, normalize_rewards=True)


def gymnasium_cartpole(network=PLAIN, **options):
    return rljax.Trainer(rljax.envs.make("gymnasium:CartPole-v1"), network, **SETTINGS | options)


def train_and_play(trainer):
    state, metrics = trainer.run(trainer.init(KEY, SGD), 3)
    played = trainer.evaluate(KEY, state, 2), trainer.record(KEY, state, 20)[0]
    return state, (state.params, state.obs_stats, state.actors, metrics, played)


@pytest.mark.parametrize(
    ("network", "param_specs"),
    [
        (PLAIN, None),
        pytest.param(SCANNED, None, marks=pytest.mark.slow),
        pytest.param(UNROLLED, split_over("model"), marks=pytest.mark.slow),
    ],
    ids=["plain", "recurrent", "split"],
)
def test_a_simulator_teaches_a_mesh_what_it_teaches_one_device(network, param_specs):
    mesh = mesh_of((2, 2), "Explicit", "Explicit")
    trainer = gymnasium_cartpole(network, mesh=mesh, param_specs=param_specs, batch_axes="data")
    with jax.set_mesh(mesh):
        state, result = train_and_play(trainer)
    assert_split(state, 2 if param_specs else 1)
    assert state.actors.obs.addressable_data(0).shape == (2, 4)
    assert_close(result, train_and_play(gymnasium_cartpole(network))[1], 1e-4)


@pytest.fixture(scope="module")
def overlapped():
    return gymnasium_cartpole(overlap=True)


@pytest.mark.slow
def test_the_policy_that_acts_is_exactly_one_update_old(overlapped):
    plain = gymnasium_cartpole()
    state = plain.init(KEY, SGD)
    old = state
    for _ in range(4):
        acted, steps = plain.collect(state.replace(params=old.params, obs_stats=old.obs_stats))
        seen = np.asarray(steps.obs) * np.sqrt(old.obs_stats.var + 1e-8) + old.obs_stats.mean
        assert np.abs(steps.obs).max() < 10
        stats = state.obs_stats.update(seen, steps.mask, None)
        old, state = state, acted.replace(params=state.params, obs_stats=stats)
        state, _ = plain.update(state, steps)
    result, _ = overlapped.run(overlapped.init(KEY, SGD), 4)
    assert_close(
        (weights_of(result), weights_of(result.acting)), (weights_of(state), weights_of(old)), 1e-4
    )
    assert distance(result.params, plain.run(plain.init(KEY, SGD), 4)[0].params) > 1e-3


@pytest.mark.parametrize("options", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_overlapped_run_is_the_same_however_it_is_cut(overlapped, options, tmp_path):
    trainer, algorithm = overlapped, SGD
    if options:
        trainer = gymnasium_cartpole(SCANNED, overlap=True, mesh=mesh_of((4,), "Explicit"))
        algorithm = rljax.PPO(vtrace=True, num_minibatches=1)
    start = trainer.init(KEY, algorithm)
    whole, metrics = trainer.run(start, 6)
    assert_close(trainer.run(start, 6), (whole, metrics), 0)

    state, _ = trainer.run(start, 2)
    rljax.save(tmp_path / "state", state)
    state, _ = trainer.update(*trainer.collect(rljax.load(tmp_path / "state", like=start)))
    assert_close(trainer.run(state, 3), (whole, jax.tree.map(lambda x: x[3:], metrics)), 0)


@pytest.mark.slow
def test_the_updates_thread_has_the_callers_settings():
    precisions = []

    class Stops(rljax.PPO):
        def loss(self, *args):
            precisions.append(jax.config.jax_default_matmul_precision)
            raise ZeroDivisionError

    trainer = gymnasium_cartpole(overlap=True, normalize_obs=False, normalize_rewards=False)
    state = trainer.init(KEY, Stops())
    with jax.default_matmul_precision("highest"), pytest.raises(ZeroDivisionError):
        trainer.run(state, 3)
    assert precisions == ["highest"]


@pytest.fixture(scope="module")
def faulty():
    class Faulty(Counter):
        def step(self, action):
            plan["steps"] += 1
            if plan["steps"] == 11:
                plan["fail"]()
            return super().step(action)

    plan = {"steps": 100}
    env = host(lambda i: Faulty(), "SameStep")
    return rljax.Trainer(env, PLAIN, num_envs=1, rollout_length=4, overlap=True), plan


@pytest.mark.parametrize(
    ("fail", "error"),
    [
        (lambda: 1 / 0, ZeroDivisionError),
        (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
    ],
)
def test_a_failure_ends_the_run_at_once_and_leaves_no_thread(faulty, fail, error):
    (trainer, plan), threads = faulty, threading.enumerate()
    state = trainer.init(KEY, SGD)
    expected = trainer.run(state, 3)
    plan.update(steps=0, fail=fail)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(error):
            trainer.run(state, 1000)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert plan["steps"] == 11 and threading.enumerate() == threads
    assert_close(trainer.run(state, 3), expected, 0)


def test_overlap_needs_no_cpu_backend(monkeypatch):
    """As under JAX_PLATFORMS=cuda with one device."""
    device = jax.local_devices()[0]

    def local_devices(backend=None):
        if backend is not None:
            raise RuntimeError(f"Unknown backend {backend}")
        return [device]

    monkeypatch.setattr(jax, "local_devices", local_devices)
    trainer = gymnasium_cartpole(overlap=True)
    assert trainer.run(trainer.init(KEY, SGD), 2)[0].steps == 96


def test_overlap_is_refused_where_it_cannot_work():
    with pytest.raises(ValueError, match="overlap is for a host environment"):
        rljax.Trainer(rljax.envs.make("CartPole-v1"), PLAIN, overlap=True)
    with pytest.raises(ValueError, match=r"overlap .* cannot go with param_specs"):
        gymnasium_cartpole(overlap=True, mesh=mesh_of((4,), "Auto"), param_specs=split_over("data"))


@pytest.mark.slow
def test_cartpole_is_learnt_with_overlap_on_a_mesh():
    options = dict(num_envs=8, rollout_length=64, overlap=True, mesh=mesh_of((2,), "Explicit"))
    trainer = gymnasium_cartpole(rljax.mlp(rljax.Discrete(2)), **options)
    state, _ = trainer.run(trainer.init(KEY, rljax.PPO(learning_rate=1e-3, vtrace=True)), 50)
    assert score(trainer, state, max_steps=150) > 120
