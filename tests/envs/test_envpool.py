import gymnasium
import jax
import numpy as np
import pytest

import rljax
from rljax.envs._adapters.host.envpool import Pool
from rljax.envs._make import make_stored
from rljax.envs._probing import random_action
from tests.envs.test_gymnasium import run

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*precision lowered")]


@pytest.fixture
def envpool():
    return pytest.importorskip("envpool")


def test_steps_are_the_pools_own_and_reset_rows_are_not_live(envpool):
    env = rljax.envs.make("envpool:CartPole-v1", max_episode_steps=9)
    first, steps, _, live = run(env, 3, 60, seed=5)
    peer = envpool.make_gymnasium("CartPole-v1", num_envs=3, seed=5, max_episode_steps=9)
    np.testing.assert_array_equal(first, peer.reset()[0])
    for t in range(60):
        obs, reward, terminated, truncated, info = peer.step(np.zeros(3, int))
        np.testing.assert_array_equal(steps.obs[t], obs)
        np.testing.assert_array_equal(steps.reward[t], reward)
        np.testing.assert_array_equal(steps.terminated[t], terminated)
        np.testing.assert_array_equal(steps.truncated[t], truncated)
        np.testing.assert_array_equal(live[t], info["elapsed_step"] > 0)
    assert steps.terminated.any() and steps.truncated.any() and not live.all()
    assert steps.info == {}


def test_info_is_the_pools_own_at_every_live_step(envpool):
    simulator, peer = (
        rljax.envs.make("envpool:Hopper-v4").open(2),
        envpool.make_gymnasium("Hopper-v4", num_envs=2, seed=0),
    )
    simulator.reset(0), peer.reset()
    action = np.float32([[1, 1, 1], [-1, 0, -1]])
    steps = [(simulator.step(action), peer.step(action)[4]) for _ in range(40)]
    for (timestep, _, live), info in steps:
        expected = np.where(live, info["x_velocity"], np.nan).astype(np.float32)
        np.testing.assert_array_equal(timestep.info["x_velocity"], expected, strict=True)
    assert not all(live.all() for (_, _, live), _ in steps)


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_seed_of_reset_decides(envpool, wrapped):
    def factory(num_envs):
        pool = envpool.make_gymnasium("CartPole-v1", num_envs=num_envs, seed=[1] * num_envs)
        return gymnasium.wrappers.vector.TransformReward(pool, np.negative) if wrapped else pool

    simulator = rljax.envs.from_envpool(factory).open(2)
    first, other, again = (simulator.reset(seed) for seed in (2**32 - 1, 40, 2**32 - 1))
    np.testing.assert_array_equal(first, again)
    assert len(np.unique([first, other])) == 16
    assert simulator.step(np.zeros(2, int))[0].reward.tolist() == [-1 if wrapped else 1] * 2


@pytest.mark.parametrize("name", ["Pendulum-v1", "FrozenLake-v1", "Hopper-v4", "CheetahRun-v1"])
def test_tasks_pass_the_check(envpool, name):
    assert rljax.envs.check(rljax.envs.make(f"envpool:{name}")) is None


def test_atari_frames_are_uint8_with_channels_last(envpool):
    frames = rljax.envs.make("envpool:Pong-v5", info_names=[]).example.obs
    peer = envpool.make_gymnasium("Pong-v5", seed=0).reset()[0]
    np.testing.assert_array_equal(frames, peer[0].transpose(1, 2, 0), strict=True)


def test_unusable_pools_are_refused(envpool):
    with pytest.raises(ValueError, match="'seed': the trainer sets it"):
        rljax.envs.make("envpool:CartPole-v1", seed=3)
    with pytest.raises(ValueError, match="make_gymnasium"):
        rljax.envs.from_envpool(lambda n: gymnasium.make_vec("CartPole-v1", n))
    env = rljax.envs.from_envpool(
        lambda n: envpool.make_gymnasium("CartPole-v1", num_envs=n, batch_size=1)
    )
    with pytest.raises(ValueError, match="batch_size = num_envs"):
        env.open(2)


def legal_steps(simulator, env, num_steps, seed=0):
    """Yields one copy's steps under random legal actions."""
    rng, obs = np.random.default_rng(0), simulator.reset(seed)
    for _ in range(num_steps):
        action = random_action(rng, env.action_space, obs, (1,))
        timestep, obs, _ = simulator.step(action)
        yield action, timestep


def test_other_images_have_channels_last_but_not_in_version_1(envpool):
    peer = envpool.make_gymnasium("Racetrack-v0", seed=0).reset()[0][0]

    def first_obs(name, format_1):
        return make_stored(f"envpool:{name}", {"info_names": []}, format_1=format_1).example.obs

    new, old = first_obs("Racetrack-v0", False), first_obs("Racetrack-v0", True)
    np.testing.assert_array_equal(new, peer.transpose(1, 2, 0), strict=True)
    np.testing.assert_array_equal(old, peer, strict=True)
    assert first_obs("Pong-v5", True).shape == (84, 84, 4)


def test_mujocos_pixels_have_channels_last(envpool):
    # Drawing needs OpenGL, so the pool is built and never reset.
    pool = envpool.make_gymnasium("Hopper-v4", from_pixels=True, frame_stack=2, render_width=4)
    assert pool.observation_space.shape == (6, 84, 4)
    assert Pool(pool).layout((6, 84, 4)) == (1, 2, 0)


@pytest.mark.parametrize(
    ("name", "space"), [("Tetris-v0", rljax.Discrete(40)), ("Cleaner-v0", (rljax.Discrete(4),) * 3)]
)
def test_integer_boxes_obey_their_masks(envpool, name, space):
    env = rljax.envs.make(f"envpool:{name}")
    assert env.action_space == space
    peer = envpool.make_gymnasium(name, seed=0)
    mask = peer.reset()[0]["action_mask"][0]
    for action, timestep in legal_steps(env.open(1), env, 4):
        raw = np.unravel_index(action, (4, 10)) if name == "Tetris-v0" else action
        assert np.all(mask[raw] if name == "Tetris-v0" else mask[range(3), np.ravel(raw)])
        obs, _, terminated, *_ = peer.step(np.stack(raw, -1))
        mask = obs["action_mask"][0]
        np.testing.assert_array_equal(np.ravel(timestep.obs["action_mask"]), mask.ravel())
        assert not terminated

    old = make_stored(f"envpool:{name}", {}, format_1=True)
    assert isinstance(old.action_space, rljax.Box) and old.example.obs["action_mask"] is None


@pytest.mark.parametrize(
    ("name", "length", "limit"),
    [
        ("RubiksCube-v0", 200, True),
        ("SlidingTilePuzzle-v0", 500, True),
        ("Cleaner-v0", 100, True),
        ("TSP-v1", 20, False),
    ],
)
def test_jumanjis_time_limits_are_told_from_its_ends(envpool, name, length, limit):
    env = rljax.envs.make(f"envpool:{name}", info_names=[])
    *_, (_, last) = legal_steps(env.open(1), env, length)
    assert (last.truncated[0], last.terminated[0]) == (limit, not limit)
    with pytest.raises(ValueError, match="do not obey max_episode_steps"):
        rljax.envs.make(f"envpool:{name}", max_episode_steps=3)


def test_the_games_own_score_is_reported(envpool):
    options = {"episodic_life": True, "reward_clip": True}
    env = rljax.envs.make("envpool:SpaceInvaders-v5", **options)
    training = list(legal_steps(env.open(1), env, 1500))
    peer = envpool.make_gymnasium("SpaceInvaders-v5", seed=0, **options)
    peer.reset()
    scores, ends, running, lives = [], [], 0, 0
    for t, (action, timestep) in enumerate(training):
        _, _, terminated, _, info = peer.step(action)
        running, lives = running + info["reward"][0], lives + terminated[0]
        if info["terminated"][0]:
            scores, ends, running = [*scores, running], [*ends, t], 0
        if t == 0 or not training[t - 1][1].terminated[0]:
            assert timestep.info["game_score"][0] == (scores[-1] if scores else running)
    assert len(scores) >= 2 and lives >= 3 * len(scores)
    assert scores[0] > sum(timestep.reward[0] for _, timestep in training[: ends[0] + 1])

    evaluation = legal_steps(env.open_for_evaluation(1), env, 1500)
    assert [t for t, (_, timestep) in enumerate(evaluation) if timestep.terminated[0]] == ends


def test_evaluation_reports_whole_games(envpool):
    options = {"episodic_life": True, "reward_clip": True, "img_height": 8, "img_width": 8}
    env = rljax.envs.make("envpool:SpaceInvaders-v5", **options)
    trainer = rljax.Trainer(env, rljax.mlp(env.action_space, hidden_sizes=(2,)), num_envs=1)
    key = jax.random.key(0)
    result = trainer.evaluate(key, trainer.init(key, rljax.PPO()), num_episodes=2, greedy=False)
    assert (result["info/lives"] == 0).all() and (result["info/terminated"] == 1).all()
    np.testing.assert_array_equal(result["info/game_score"], result["info_sum/reward"])
    assert (result["info/game_score"] > result["episode_return"]).all()
