"""MuJoCo Warp, on a CPU. Its kernels take minutes to compile, and are then cached."""

import jax
import numpy as np
import pytest

import rljax
from tests.envs.test_playground import randomize
from tests.support import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
KEY, NAME = jax.random.key(0), "WalkerWalk"


@pytest.fixture(autouse=True)
def playground():
    return pytest.importorskip("mujoco_playground")


def make(**options):
    return rljax.envs.make(f"playground:{NAME}", impl="warp", **options)


def play(reset, step, count, steps=30):
    keys = jax.random.split(KEY, count)
    actions = np.random.default_rng(0).uniform(-1, 1, (steps, count, 6)).astype(np.float32)
    play = lambda: jax.lax.scan(jax.vmap(step), jax.vmap(reset)(keys), actions)[1]  # noqa: E731
    return jax.jit(play)()


def ours(env, count, steps=30):
    def step(state, action):
        state, result = env.step(KEY, state, action)
        return state, (result.obs, result.reward)

    return play(lambda key: env.reset(key)[0], step, count, steps)


def test_the_steps_are_playgrounds_own(playground):
    task = playground.registry.load(NAME, config_overrides={"impl": "warp", "naconmax": 500})

    def step(state, action):
        state = task.step(state, action)
        return state, (state.obs, state.reward, state.data._impl.nefc)

    obs, reward, constraints = play(task.reset, step, 3)
    assert constraints.max() > 4
    assert_close(ours(make(), 3), (obs, reward), 1e-4)


def test_the_room_grows_with_the_copies_and_an_overflow_loses_the_step():
    assert np.isfinite(ours(make(naconmax=16 * 1024), 64, 20)[1]).all()
    assert np.isnan(ours(make(naconmax=64), 64, 20)[1]).any()


def test_it_trains_evaluates_shards_saves_and_sweeps_with_its_own_physics(tmp_path):
    env = make(episode_length=6, randomize=randomize)
    network = rljax.mlp(env.action_space, hidden_sizes=(4,))
    options, vpg = dict(num_envs=4, rollout_length=4, stagger=True), rljax.VPG()
    trainer = rljax.Trainer(env, network, mesh=jax.sharding.Mesh(jax.devices()[:2], "x"), **options)
    first = trainer.init(KEY, vpg)
    masses = next(x for name, x in first.actors.env_state.items() if "body_mass" in name)
    assert len(set(np.asarray(masses)[:, 1].tolist())) == 4
    settings = dict(folder=tmp_path, eval_episodes=2)
    rljax.train(trainer, first, 1, **settings)
    state, metrics = rljax.train(trainer, first, 2, **settings)
    assert_close(state.params, trainer.run(first, 2)[0].params, 0)
    assert metrics["episode_length"][-1] == 6 and not metrics["lost_steps"].any()

    result = rljax.sweep(
        KEY,
        rljax.Trainer(env, network, **options),
        vpg,
        num_seeds=8,
        num_iterations=2,
        chunk_size=2,
    )
    assert (result.metrics["episode_length"][..., -1] == 6).all()
    assert not result.metrics["lost_steps"].any()
