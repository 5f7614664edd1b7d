import jax
import numpy as np
import pytest

import rljax
from tests.support import assert_close, compilations, distance, run_python
from tests.training.toys import KEY, Clock, cartpole, linear

PPO = rljax.PPO(learning_rate=rljax.anneal(1e-2, 0, 10), num_epochs=1, num_minibatches=2)
RATES = [rljax.anneal(1e-2, 0, 10), rljax.anneal(3e-2, 1e-3, 2)]
SETTINGS = rljax.grid(PPO, learning_rate=RATES)
# Six runs, which four devices do not divide.
SIZES = dict(num_seeds=3, num_iterations=4)


@pytest.fixture(scope="module")
def trainer():
    return cartpole(normalize_obs=True)


@pytest.fixture(scope="module")
def result(trainer):
    return rljax.sweep(KEY, trainer, SETTINGS, **SIZES)


def test_a_member_is_the_lone_run_and_trains_on(trainer, result):
    assert result.metrics["episode_return"].shape == (2, 3, 4)
    for i, j in np.ndindex(2, 3):
        state, metrics = trainer.run(trainer.init(jax.random.split(KEY, 3)[j], SETTINGS[i]), 4)
        assert_close(result.member(i, j), state, 1e-4)
        assert_close({name: x[i, j] for name, x in result.metrics.items()}, metrics, 1e-3)
    assert_close(trainer.run(result.member(1, 2), 4), trainer.run(state, 4), 1e-3)
    assert trainer.evaluate(KEY, result.member(0, -1), 2)["episode_return"].min() > 0
    with pytest.raises(IndexError, match="seed 3"):
        result.member(0, 3)


def test_mapped_chunks_and_a_users_jit_give_the_same(trainer, result):
    mapped = jax.jit(lambda key: rljax.sweep(key, trainer, SETTINGS, chunk_size=2, **SIZES))(KEY)
    assert_close(mapped.states, result.states, 1e-4)


def test_new_values_compile_nothing_and_a_diverging_member_harms_no_other(trainer, result):
    settings, key = [SETTINGS[0], PPO.replace(value_coef=3e38, gamma=1)], jax.random.key(0)
    with compilations() as compiled:
        other = rljax.sweep(key, trainer, settings, **SIZES)
    assert compiled == []
    assert other.metrics["skipped_updates"][1].all()
    for j in range(3):
        assert_close(other.member(0, j), result.member(0, j), 0)


def test_a_sweep_goes_on_with_new_hyperparameters_and_copied_members(trainer, result, tmp_path):
    whole = rljax.sweep(KEY, trainer, SETTINGS, num_seeds=3, num_iterations=8)
    rljax.save(tmp_path / "sweep", result)
    assert_close(rljax.load(tmp_path / "sweep", like=result).run(4).states, whole.states, 0)

    copied = result.replace(states=jax.tree.map(lambda x: x[np.array([1, 1])], result.states))
    later = copied.run(4, [PPO.replace(learning_rate=rljax.anneal(0, 0, 1)), SETTINGS[1]])
    assert_close(later.member(0, 0).params, result.member(1, 0).params, 0)
    assert_close(later.member(1, 0), whole.member(1, 0), 0)
    assert distance(later.member(1, 0).params, result.member(1, 0).params) > 1e-4
    with pytest.raises(ValueError, match="1 settings, but the sweep has 2"):
        result.run(1, [PPO])


def test_a_sweep_in_chunks_is_ranked_whole(trainer, result):
    whole = rljax.sweep(KEY, trainer, SETTINGS, num_seeds=3, num_iterations=12)
    chunked = result.run(4, append=True).run(4, append=True)
    assert_close(chunked.metrics, whole.metrics, 0)
    assert chunked.ranking(last=0.75) == whole.ranking(last=0.75)
    assert result.run(4).metrics["loss"].shape == (2, 3, 4)


@pytest.mark.slow
def test_a_ranking_names_all_that_was_varied(trainer, result):
    def settings(result):
        return [row["setting"] for row in sorted(result.ranking("loss"), key=lambda x: x["index"])]

    names = "learning_rate", "learning_rate/end", "learning_rate/num_iterations"
    expected = [dict(zip(names, row, strict=True)) for row in [(1e-2, 0, 10), (3e-2, 1e-3, 2)]]
    assert settings(result) == expected

    adapted = rljax.grid(
        PPO.replace(learning_rate=1.0, desired_kl=0.01), learning_rate=[1e-4, 1e-3]
    )
    planets = [{"gravity": x, "force": 5.0} for x in (3.7, 9.8)]
    result = rljax.sweep(KEY, trainer, adapted, num_seeds=1, num_iterations=2, env_params=planets)
    assert settings(result) == [
        {"learning_rate": 1e-4, "gravity": 3.7},
        {"learning_rate": 1e-3, "gravity": 9.8},
    ]
    swapped = result.replace(states=jax.tree.map(lambda x: x[::-1], result.states))
    assert settings(swapped) == [{"gravity": 9.8}, {"gravity": 3.7}]


def test_grid_varies_the_last_field_fastest():
    assert rljax.grid(rljax.VPG())[0].gamma == 0.99 and len(rljax.grid(rljax.VPG())) == 1
    settings = rljax.grid(rljax.PPO(), gamma=np.array([0.5, 1]), value_coef=(1, 2))
    assert [(s.gamma, s.value_coef) for s in settings] == [(0.5, 1), (0.5, 2), (1, 1), (1, 2)]


@pytest.mark.parametrize(
    ("message", "values"),
    [
        ("num_epochs is a static field.*one sweep for each", dict(num_epochs=[1, 2])),
        ("no field lr.*learning_rate", dict(lr=[1e-3])),
        ("gamma must be a list", dict(gamma=0.9)),
        ("gamma must be a list", dict(gamma=[])),
        ("gamma.*1.5", dict(gamma=[1.5])),
        ("target_kl is None in one setting and a number", dict(target_kl=[None, 0.1])),
        ("learning_rate is a number .* a schedule", dict(learning_rate=[0.1, RATES[0]])),
    ],
)
def test_a_bad_grid_is_refused_by_name(message, values):
    with pytest.raises(ValueError, match=message):
        rljax.grid(rljax.PPO(), **values)


@pytest.mark.parametrize(
    ("message", "algorithms", "options"),
    [
        ("must be a list", [], {}),
        ("mixes PPO and VPG", [PPO, rljax.VPG()], {}),
        ("num_epochs is a static field", [PPO, PPO.replace(num_epochs=2)], {}),
        ("chunk_size", [PPO], dict(chunk_size=0)),
        ("a sweep of 100000000 runs .* GiB", [PPO], dict(num_seeds=10**8)),
    ],
)
def test_a_bad_sweep_is_refused_by_name(trainer, message, algorithms, options):
    with pytest.raises(ValueError, match=message):
        rljax.sweep(KEY, trainer, algorithms, **SIZES | options)


ORTHOGONAL = """
import rljax
rljax.configure_cpu({devices})
import jax, numpy as np
from tests.training.toys import cartpole

def init(key, obs):
    shapes = [(4, 64), (64, 64), (64, 3)]
    orthogonal = jax.nn.initializers.orthogonal()
    return [orthogonal(k, shape) for k, shape in zip(jax.random.split(key, 3), shapes)]

def apply(params, obs):
    out = jax.nn.tanh(jax.nn.tanh(obs @ params[0]) @ params[1]) @ params[2]
    return rljax.Categorical(out[:2]), out[2]

trainer = cartpole(rljax.Network(init, apply), rollout_length=4)
for seed in range(20):
    result = rljax.sweep(
        jax.random.key(seed), trainer, [rljax.VPG(baseline="linear")],
        num_seeds=64, num_iterations=2, chunk_size=64,
    )
    print(int(np.sum(result.states.iteration)))
"""


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.slow
def test_twenty_sweeps_of_an_orthogonal_network_do_not_hang(devices, monkeypatch):
    # The deadlock needs a pool of threads, and a process of its own has a timeout that works.
    monkeypatch.setenv("PJRT_NPROC", "2")
    assert run_python(ORTHOGONAL.format(devices=devices)).split() == ["128"] * 20


def test_a_task_whose_state_holds_an_empty_array_is_swept_in_chunks():
    class Hollow(rljax.envs.Wrapper):
        def reset(self, key):
            env_state, obs = self.env.reset(key)
            return (env_state, np.zeros((0, 3), np.float32)), obs

        def step(self, key, env_state, action):
            inner, step = self.env.step(key, env_state[0], action)
            return (inner, env_state[1]), step

    trainer = rljax.Trainer(Hollow(Clock()), linear(), rollout_length=4)
    options = dict(num_seeds=16, num_iterations=1, chunk_size=2)
    result = jax.eval_shape(lambda: rljax.sweep(KEY, trainer, rljax.VPG(), **options))
    assert result.states.actors.env_state[1].shape == (1, 16, 4, 0, 3)
