"""The other libraries' tasks through `Trainer`."""

import jax
import numpy as np
import pytest

import rljax
from rljax._acting import pure

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Brax System", "ignore:.*precision lowered"),
]

KEY = jax.random.key(0)


def start(name, algorithm, options=None, hidden_sizes=(64, 64), **settings):
    pytest.importorskip(name.partition(":")[0])
    env = rljax.envs.make(name, **options or {})
    network = rljax.mlp(env.action_space, hidden_sizes=hidden_sizes)
    trainer = rljax.Trainer(env, network, **settings)
    return trainer, trainer.init(KEY, algorithm)


def learn(trainer, state, num_iterations, episodes=32):
    """The mean returns of the untrained policy, which is all but random, and of the trained one."""
    trained, metrics = trainer.run(state, num_iterations)
    assert not metrics["skipped_updates"].any()
    returns = [
        float(trainer.evaluate(KEY, s, episodes, greedy=False)["episode_return"].mean())
        for s in (state, trained)
    ]
    print("untrained and trained:", returns)
    return *returns, metrics


def test_a_gymnax_task_is_learnt():
    algorithm = rljax.PPO(learning_rate=3e-3)
    trainer, state = start("gymnax:Catch-bsuite", algorithm, num_envs=16, rollout_length=32)
    random, trained, _ = learn(trainer, state, 100)
    assert random < 0 and trained > 0.5


def test_a_brax_task_is_learnt():
    trainer, state = start(
        "brax:inverted_pendulum",
        rljax.PPO(learning_rate=3e-3),
        dict(backend="spring", episode_length=200),
        num_envs=32,
        rollout_length=32,
        normalize_obs=True,
        normalize_rewards=True,
    )
    random, trained, _ = learn(trainer, state, 60)
    assert trained > 5 * random


def test_a_masked_jumanji_task_is_learnt():
    pytest.importorskip("jumanji")
    from jumanji.environments.packing.knapsack.generator import RandomGenerator

    trainer, state = start(
        "jumanji:Knapsack-v1",
        rljax.PPO(learning_rate=3e-3),
        dict(generator=RandomGenerator(num_items=10, total_budget=1.5)),
        num_envs=64,
        rollout_length=16,
        normalize_obs=True,
    )
    random, trained, _ = learn(trainer, state, 100, episodes=2000)
    # The gain is near 0.75, and an episode's return varies by less than 1.
    assert trained > random + 0.4


def test_a_costly_reset_runs_only_where_an_episode_ended(monkeypatch):
    calls, recompute = [], pure.on_demand

    def counting(function, *arguments, **options):
        # Counting inside the environment would itself make the reset look costly.
        def counted(key):
            jax.debug.callback(calls.append, jax.random.key_data(key))
            return function(key)

        is_reset = function.__name__ == "reset"
        return recompute(counted if is_reset else function, *arguments, **options)

    monkeypatch.setattr(pure, "on_demand", counting)
    trainer, state = start(
        "jumanji:Maze-v0", rljax.PPO(), dict(time_limit=20), (), num_envs=8, rollout_length=50
    )
    steps = trainer.collect(state)[1]
    ends = int((steps.terminated | steps.truncated).sum())
    jax.effects_barrier()
    assert 16 <= len(calls) == ends < 100
    assert np.take_along_axis(steps.obs["action_mask"], steps.action[..., None], -1).all()


def test_an_envpool_task_is_learnt_without_its_reset_rows():
    algorithm = rljax.PPO(learning_rate=1e-3)
    trainer, state = start("envpool:CartPole-v1", algorithm, num_envs=8, rollout_length=64)
    after, steps = trainer.collect(state)
    assert after.steps == 512 - (steps.terminated | steps.truncated)[:-1].sum() < 512
    random, trained, metrics = learn(trainer, state, 60)
    np.testing.assert_array_equal(metrics["episode_return"], metrics["episode_length"])
    assert trained > 3 * random


@pytest.mark.parametrize("name", ["gymnasium:Hopper-v5", "envpool:Hopper-v4"])
def test_mujoco_info_reaches_the_metrics(name):
    pytest.importorskip("mujoco")
    settings = dict(num_envs=1, rollout_length=256, normalize_obs=True, normalize_rewards=True)
    trainer, state = start(name, rljax.VPG(), hidden_sizes=(), **settings)
    metrics = trainer.run(state, 1)[1]
    assert metrics["num_episodes"] > 0 and metrics["skipped_updates"] == 0
    assert 0 < abs(metrics["info/x_position"]) < 10
