import jax
import numpy as np
import pytest

import rljax
from rljax import Discrete
from tests.envs.pure import KEY, assert_steady_types, episode

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def jumanji():
    return pytest.importorskip("jumanji")


def first_legal(obs):
    return jax.tree.map(np.argmax, obs["action_mask"])


@pytest.mark.filterwarnings("ignore:scatter inputs")
def test_every_task_has_steady_types(jumanji):
    # Sokoban downloads its data.
    for name in jumanji.registered_environments() - {"Sokoban-v0"}:
        assert_steady_types(rljax.envs.make(f"jumanji:{name}"))


@pytest.mark.parametrize("name", ["Knapsack-v1", "Minesweeper-v0", "Cleaner-v0"])
def test_tasks_pass_the_check(name):
    assert rljax.envs.check(rljax.envs.make(f"jumanji:{name}")) is None


def test_a_joint_mask_makes_one_flat_action(jumanji):
    peer = jumanji.make("Tetris-v0")
    env = rljax.envs.from_jumanji(peer)
    assert env.action_space == Discrete(40)
    env_state, _ = jax.jit(env.reset)(KEY)
    obs = jax.jit(env.step)(KEY, env_state, 13)[1].obs
    theirs = jax.jit(peer.step)(env_state, np.array([1, 3]))[1].observation
    np.testing.assert_array_equal(obs["grid"], theirs.grid)
    np.testing.assert_array_equal(obs["action_mask"].reshape(4, 10), theirs.action_mask)


def test_a_mask_for_each_branch_makes_a_tuple(jumanji):
    peer = jumanji.make("LevelBasedForaging-v0", time_limit=2)
    env = rljax.envs.from_jumanji(peer)
    assert env.action_space == (Discrete(6), Discrete(6))
    steps = episode(env, lambda obs: (0, 0))
    theirs = jax.jit(peer.reset)(KEY)[1].observation
    np.testing.assert_array_equal(np.array(steps.obs["action_mask"])[:, 0], theirs.action_mask)
    assert steps.truncated.tolist() == [False, True]
    assert list(steps.info) == ["percent_eaten"]


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_time_limit_is_told_from_an_end(jumanji, wrapped):
    from jumanji import wrappers

    def snake(limit):
        env = jumanji.make("Snake-v1", time_limit=limit)
        env = wrappers.AutoResetWrapper(wrappers.Wrapper(env)) if wrapped else env
        return episode(rljax.envs.from_jumanji(env), lambda obs: 2)

    # The snake runs straight into a wall.
    length = len(snake(100).reward)
    crash, cut = snake(length), snake(length - 1)
    assert crash.terminated[-1] and not crash.truncated.any()
    assert cut.truncated[-1] and not cut.terminated.any()
    assert cut.obs["step_count"][-1] == pytest.approx(1)


def test_knapsack_ends_with_nothing_legal():
    steps = episode(rljax.envs.make("jumanji:Knapsack-v1"), first_legal)
    assert steps.terminated[-1]
    assert not steps.obs["action_mask"][-1].any()
    packed_value = steps.obs["values"][-1] @ steps.obs["packed_items"][-1]
    np.testing.assert_allclose(steps.reward.sum(), packed_value, rtol=1e-5)


def test_an_ambiguous_mask_is_refused(jumanji):
    from jumanji.environments.logic.minesweeper.generator import UniformSamplingGenerator

    with pytest.raises(ValueError, match="Cannot tell whether"):
        rljax.envs.make("jumanji:Minesweeper-v0", generator=UniformSamplingGenerator(2, 2, 1))


def test_no_wrapper_is_dropped_for_its_name(jumanji):
    from jumanji import wrappers

    class VmapSafeAutoResetBonus(wrappers.Wrapper):
        def step(self, state, action):
            state, timestep = self._env.step(state, action)
            return state, timestep.replace(reward=timestep.reward + 10)

    task = VmapSafeAutoResetBonus(jumanji.make("Snake-v1", time_limit=1))
    env = rljax.envs.from_jumanji(wrappers.VmapAutoResetWrapper(task))
    assert episode(env, lambda obs: obs["action_mask"].argmax()).reward[0] >= 10
