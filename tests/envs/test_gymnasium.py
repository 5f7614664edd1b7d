import functools
import subprocess
import sys

import chex
import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

import rljax
from rljax import Box, Discrete
from tests.envs.toys import MODES, Counter, Echo, host


def run(env, num_envs, num_steps, seed=0):
    """The first observation, then `(timestep, obs, live)` stacked only after the last step."""
    simulator = env.open(num_envs)
    first = simulator.reset(seed)
    steps = [simulator.step(np.zeros(num_envs, np.int32)) for _ in range(num_steps)]
    simulator.close()
    return first, *jax.tree.map(lambda *xs: np.stack(xs), *steps)


@pytest.mark.parametrize("mode", MODES)
def test_every_reset_mode_gives_the_same_live_steps(mode):
    env = host(lambda i: Counter(length=3 - i, truncate=i == 1), mode)
    first, steps, obs, live = run(env, 2, 12)
    acted_on = np.concatenate([first[None], obs[:-1]])
    for i, length in enumerate([3, 2]):
        rows = live[:, i]
        assert rows.sum() == (12 - 12 // (length + 1) if mode == "NextStep" else 12)
        episode, step = np.divmod(np.arange(rows.sum()), length)
        last = step == length - 1
        np.testing.assert_array_equal(acted_on[rows, i], np.c_[step, episode])
        np.testing.assert_array_equal(steps.obs[rows, i], np.c_[step + 1, episode])
        np.testing.assert_array_equal(steps.reward[rows, i], 1)
        np.testing.assert_array_equal(steps.terminated[rows, i], last & (i == 0))
        np.testing.assert_array_equal(steps.truncated[rows, i], last & (i == 1))
        at_ends = {name: set(x[rows, i][last]) for name, x in steps.info.items()}
        assert at_ends == {"score/total": {2.5}, "steps": {length}, "won": {1}}
    assert obs.dtype == steps.obs.dtype == steps.reward.dtype == np.float32
    rljax.envs.check(env)


def test_the_reset_mode_is_not_taken_from_shared_metadata():
    def factory(num_envs):
        envs = gymnasium.vector.SyncVectorEnv([Counter] * num_envs, autoreset_mode="SameStep")
        gymnasium.vector.SyncVectorEnv([Counter], autoreset_mode="NextStep")
        return envs

    assert run(rljax.envs.from_gymnasium(factory), 1, 8)[3].all()


def test_a_vector_wrappers_info_and_subprocesses():
    def factory(num_envs):
        build = functools.partial(gymnasium.make, "CartPole-v1", max_episode_steps=3)
        envs = gymnasium.vector.AsyncVectorEnv([build] * num_envs, context="spawn")
        return gymnasium.wrappers.vector.RecordEpisodeStatistics(envs)

    env = rljax.envs.from_gymnasium(factory, info_names=["episode/r"])
    info = run(env, 1, 3)[1].info
    assert list(info) == ["episode/r"]
    assert info["episode/r"][-1] == 3


def test_an_info_name_that_the_trial_missed_joins_the_others():
    def build(i):
        return Echo(info={"rare": 4} if i == 1 else {})

    assert run(host(build, info_names=[]), 2, 2)[1].info == {}
    for env in host(build), host(build, info_names=["rare"]):
        np.testing.assert_array_equal(run(env, 2, 2)[1].info["rare"][-1], [np.nan, 4])


def test_a_task_that_never_ends_in_the_trial():
    assert list(host(lambda i: Counter(length=10**9)).example.info) == ["steps"]


@pytest.mark.parametrize("mode", MODES)
def test_observation_spaces(mode):
    space = spaces.Dict(
        cell=spaces.Discrete(3, start=-1),
        dice=spaces.MultiDiscrete([[2], [3]], start=[[1], [5]]),
        pair=spaces.Tuple([spaces.MultiBinary(2), spaces.Box(0, 9, (), np.int64)]),
        image=spaces.Box(0, 255, (1, 1, 3), np.uint8),
    )
    image = np.uint8([[[0, 7, 255]]])
    raw = {"cell": 1, "dice": np.array([[1], [6]]), "pair": (np.int8([1, 0]), 4), "image": image}
    env = host(lambda i: Echo(space, raw), mode)
    expected = {
        "cell": np.float32([0, 0, 1]),
        "dice": np.float32([1, 0, 0, 1, 0]),
        "pair": (np.float32([1, 0]), np.array(4, np.float32)),
        "image": image,
    }
    final = jax.tree.map(lambda x: x[-1, 1, ...], run(env, 2, 2)[1].obs)
    chex.assert_trees_all_equal(env.example.obs, final, expected, strict=True)


def test_action_spaces():
    space = spaces.Dict(
        gear=spaces.Discrete(3, start=-1),
        grid=spaces.MultiDiscrete([[2], [3]], start=[[1], [5]]),
        pair=spaces.Tuple([spaces.MultiBinary(2), spaces.Box(-0.1, 0.1, (1,), np.float64)]),
        whole=spaces.Box(0, 9, (1,), np.int32),
    )
    env = host(lambda i: Echo(action_space=space))
    assert env.action_space == {
        "gear": Discrete(3),
        "grid": (Discrete(2), Discrete(3)),
        "pair": ((Discrete(2), Discrete(2)), Box(-0.1, 0.1, (1,))),
        "whole": Box(0, 9, (1,)),
    }
    simulator = env.open(2)
    simulator.reset(0)
    zero, one, two = np.int32([[0, 0], [0, 1], [0, 2]])
    pair = ((one, zero), np.float32([[0], [0.1]]))
    simulator.step({"gear": two, "grid": (zero, two), "pair": pair, "whole": np.c_[[0, 3.7]]})
    received = jax.tree.map(lambda x: x.tolist(), dict(simulator.envs.envs[1].action))
    assert received == {"gear": 1, "grid": [[1], [7]], "pair": ([1, 0], [0.1]), "whole": [4]}


BRANCHES = (np.array([True, False]), np.array([False, True]))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "mask", [BRANCHES, np.int8(BRANCHES), np.int8([1, 0, 0, 1]), [1, 0, 0, 1], [[1, 0], [0, 1]]]
)
def test_masks_in_info_take_the_action_spaces_structure(mode, mask):
    space = spaces.Dict(pick=spaces.MultiDiscrete([2, 2]), push=spaces.Box(-1, 1))
    env = host(lambda i: Echo(action_space=space, info={"action_mask": {"pick": mask}}), mode)
    expected = {"pick": BRANCHES, "push": None}
    chex.assert_trees_all_equal(env.example.obs["action_mask"], expected, strict=True)
    rljax.envs.check(env)


def test_a_mask_in_the_observation():
    space = spaces.Dict(board=spaces.Discrete(2), action_mask=spaces.MultiBinary(3))
    raw = {"board": 1, "action_mask": np.int8([0, 1, 1])}
    env = host(lambda i: Echo(space, raw, spaces.Discrete(3)))
    expected = {"board": np.float32([0, 1]), "action_mask": np.array([False, True, True])}
    chex.assert_trees_all_equal(env.example.obs, expected, strict=True)
    with pytest.raises(ValueError, match=r"action_mask of shape \(3,\) does not fit"):
        host(lambda i: Echo(space, raw, spaces.Discrete(4)))


@pytest.mark.parametrize("mode", MODES)
def test_taxis_mask_belongs_to_the_observation_beside_it(mode):
    def build(i):
        return gymnasium.make("Taxi-v4", max_episode_steps=3 + i)

    _, steps, obs, _ = run(host(build, mode), 2, 20)
    legal = np.vectorize(build(0).unwrapped.action_mask, signature="()->(n)")
    for seen in (obs, steps.obs):
        np.testing.assert_array_equal(seen["action_mask"], legal(seen["observation"].argmax(-1)))


def test_make_follows_gymnasiums_own_episodes():
    env = rljax.envs.make("gymnasium:CartPole-v1", max_episode_steps=9)
    first, steps, obs, live = run(env, 2, 60, seed=7)
    peer = gymnasium.make("CartPole-v1", max_episode_steps=9)
    np.testing.assert_array_equal(first[1], peer.reset(seed=8)[0])
    for t in range(60):
        final, _, terminated, truncated, _ = peer.step(0)
        assert (steps.terminated[t, 1], steps.truncated[t, 1]) == (terminated, truncated)
        np.testing.assert_array_equal(steps.obs[t, 1], final)
        np.testing.assert_array_equal(
            obs[t, 1], peer.reset()[0] if terminated | truncated else final
        )
    assert live.all()
    assert steps.terminated.any() and steps.truncated.any()


@pytest.mark.parametrize("truncate", [False, True])
def test_registered_tasks_take_a_fast_path_with_the_same_result(truncate, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Counter-v0", entry_point=Counter)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    fast = rljax.envs.make("gymnasium:Counter-v0", truncate=truncate)
    plain = host(lambda i: Counter(truncate=truncate), "Disabled")
    chex.assert_trees_all_equal(run(fast, 2, 8), run(plain, 2, 8), strict=True)


def test_a_mask_that_reset_leaves_out_is_refused():
    class Late(Echo):
        def reset(self, **arguments):
            return super().reset(**arguments)[0], {}

    with pytest.raises(ValueError, match="but reset does not"):
        host(lambda i: Late(info={"action_mask": np.ones(1, np.int8)}))


def test_a_native_vector_environment():
    rljax.envs.check(rljax.envs.from_gymnasium(lambda n: gymnasium.make_vec("CartPole-v1", n)))


def test_bad_factories_are_refused():
    with pytest.raises(TypeError, match="function from num_envs"):
        rljax.envs.from_gymnasium(gymnasium.make_vec("CartPole-v1", 2))
    with pytest.raises(ValueError, match="vector environment with num_envs=1"):
        rljax.envs.from_gymnasium(lambda n: gymnasium.make("CartPole-v1"))
    with pytest.raises(ValueError, match="vector environment with num_envs=1"):
        rljax.envs.from_gymnasium(lambda n: gymnasium.make_vec("CartPole-v1", 4))
    with pytest.raises(ValueError, match=r"Text.* is not supported"):
        host(lambda i: Echo(spaces.Text(3), "abc"))


@pytest.mark.slow
def test_mujoco():
    pytest.importorskip("mujoco")
    env = rljax.envs.make("gymnasium:Hopper-v5")
    rljax.envs.check(env)
    assert env.action_space == Box(-1, 1, (3,))
    assert env.example.obs.dtype == np.float32
    assert "x_position" in env.example.info


class Scorer(Counter):
    """Its score is the integer 0 until the last step, and `won` is first a bool."""

    def step(self, action):
        *result, _ = super().step(action)
        over = self.steps == self.length
        info = {"score": 0.75 if over else 0, "deep": {"won": 5 if over else False}}
        return *result, info | ({"pickup": 2} if self.steps == 1 else {})


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_info_is_each_copys_own_at_every_step(mode, listed):
    def factory(num_envs):
        builders = [functools.partial(Scorer, length=4 - i) for i in range(num_envs)]
        envs = gymnasium.vector.SyncVectorEnv(builders, autoreset_mode=mode)
        return gymnasium.wrappers.vector.DictInfoToList(envs) if listed else envs

    _, steps, _, live = run(rljax.envs.from_gymnasium(factory), 3, 12)
    count, ended = steps.obs[..., 0], steps.terminated
    expected = {"score": 0.75 * ended, "deep/won": 5.0 * ended}
    expected["pickup"] = np.where(count == 1, 2, np.nan)
    np.testing.assert_equal(steps.info, {k: np.where(live, x, np.nan) for k, x in expected.items()})


def test_a_registered_tasks_info_is_each_copys_own(monkeypatch):
    lengths = iter([4, 4, 3, 2])
    spec = gymnasium.envs.registration.EnvSpec("A-v0", entry_point=lambda: Scorer(next(lengths)))
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    fast = run(rljax.envs.make("gymnasium:A-v0"), 3, 8)
    chex.assert_trees_all_equal(fast, run(host(lambda i: Scorer(4 - i), "Disabled"), 3, 8))


@pytest.mark.filterwarnings("ignore:.*Casting input x")
@pytest.mark.parametrize("in_info", [False, True])
@pytest.mark.parametrize(
    ("space", "mask", "ours", "only"),
    [
        (spaces.Box(1, 3, (2,), int), [[0, 0, 1], [0, 1, 0]], (Discrete(3),) * 2, [3, 2]),
        (spaces.Box(0, np.array([1, 2]), dtype=int), [[0, 0, 0], [1, 0, 0]], Discrete(6), [1, 0]),
        (spaces.MultiDiscrete([2, 3]), [[0, 0, 1], [0, 0, 0]], Discrete(6), [0, 2]),
        (spaces.Box(-1, 1, (), int), [0, 0, 1], Discrete(3), 1),
    ],
)
def test_integer_actions_obey_their_mask(space, mask, ours, only, in_info):
    seen = {"action_mask": np.int8(mask)}
    observed = spaces.Dict(action_mask=spaces.MultiBinary(np.shape(mask)))
    env = host(lambda i: Echo(None, 0, space, seen) if in_info else Echo(observed, seen, space))
    assert env.action_space == ours
    simulator = env.open(1)
    simulator.step(jax.tree.map(lambda x: x.argmax(-1), simulator.reset(0)["action_mask"]))
    assert simulator.envs.envs[0].action.tolist() == only


def test_a_mask_that_cannot_be_obeyed_is_refused():
    with pytest.raises(ValueError, match="cannot be obeyed by the real-valued"):
        host(lambda i: Echo(action_space=spaces.Box(-1, 1), info={"action_mask": np.ones(1)}))
    space = spaces.Dict(pick=spaces.Discrete(2))
    with pytest.raises(ValueError, match="action_mask has 'pik'"):
        host(lambda i: Echo(action_space=space, info={"action_mask": {"pik": np.ones(2)}}))


@pytest.mark.slow
def test_atari_needs_no_import():
    pytest.importorskip("ale_py")
    program = "import rljax; print(rljax.envs.make('gymnasium:ALE/Pong-v5').example.obs.shape)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "(210, 160, 3)\n"


class Boxed(Counter):
    """Gives each number as an array of `shape`."""

    shape = (1,)

    def step(self, action):
        obs, *numbers, _ = super().step(action)
        reward, terminated, truncated = (np.full(self.shape, x) for x in numbers)
        return obs, reward, terminated, truncated, {"cost": 2 * reward}


@pytest.mark.parametrize("way", [*MODES, "by name", pytest.param("async", marks=pytest.mark.slow)])
def test_a_number_of_shape_one_is_that_number(way, monkeypatch):
    if way == "by name":
        spec = gymnasium.envs.registration.EnvSpec("Boxed-v0", Boxed)
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        env = rljax.envs.make("gymnasium:Boxed-v0")
    elif way == "async":
        env = rljax.envs.from_gymnasium(
            lambda n: gymnasium.vector.AsyncVectorEnv(
                [functools.partial(Boxed, 3 + i) for i in range(n)], context="spawn"
            )
        )
    else:
        env = host(lambda i: Boxed(3 + i), way)
    _, steps, _, live = run(env, 2, 5)
    assert steps.terminated[:3, 0].tolist() == [False, False, True]
    np.testing.assert_array_equal(steps.reward, live)
    np.testing.assert_array_equal(steps.info["cost"], np.where(live, 2, np.nan))


def test_a_reward_of_several_numbers_is_refused(monkeypatch):
    monkeypatch.setattr(Boxed, "shape", (2,))
    with pytest.raises(ValueError, match=r"reward must be one number, got shape \(2,\)"):
        host(lambda i: Boxed())


def test_a_normalizer_of_observations_is_refused_unless_it_is_frozen():
    name = "NormalizeObservation"

    def build(i, update=True):
        env = getattr(gymnasium.wrappers, name)(Counter())
        env.update_running_mean = update
        return gymnasium.wrappers.TimeLimit(env, 5)

    def factory(num_envs):
        envs = gymnasium.vector.SyncVectorEnv([Counter] * num_envs)
        return gymnasium.vector.VectorWrapper(getattr(gymnasium.wrappers.vector, name)(envs))

    for adapt in lambda: host(build), lambda: rljax.envs.from_gymnasium(factory):
        with pytest.raises(ValueError, match=f"{name}.* normalize_obs=True"):
            adapt()
    assert host(lambda i: build(i, False)).action_space == Discrete(2)
    assert host(lambda i: gymnasium.wrappers.NormalizeReward(Counter())).action_space == Discrete(2)
