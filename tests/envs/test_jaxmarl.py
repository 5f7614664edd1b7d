import chex
import jax
import numpy as np
import pytest

import rljax
from tests.envs.pure import KEY, episode

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(autouse=True)
def jaxmarl():
    return pytest.importorskip("jaxmarl")


def play_both(env, peer, choose=None, key=KEY):
    """Yields `(obs, timestep, peer's obs, peer's state)` of an episode that both play alike."""
    rng, step, own_step = np.random.default_rng(0), jax.jit(env.step), jax.jit(peer.step_env)
    (state, obs), own = jax.jit(env.reset)(key), peer.reset(key)[1]
    while True:
        key, mask = jax.random.fold_in(key, 1), np.asarray(obs["action_mask"])
        legal = (rng.random(mask.shape) + mask).argmax(-1) if choose is None else choose(mask)
        state, timestep = step(key, state, np.where(obs["active"], legal, 1234))
        own_obs, own, rewards, dones, _ = own_step(
            key, own, dict(zip(peer.agents, legal, strict=True))
        )
        for i, agent in enumerate(peer.agents):
            view, size = timestep.obs["observation"][i], len(own_obs[agent])
            np.testing.assert_allclose(view[:size], own_obs[agent], atol=1e-5)
            assert not view[size:].any() and view.dtype == np.float32
            np.testing.assert_allclose(timestep.reward[i], rewards[agent], atol=1e-5)
        assert timestep.terminated | timestep.truncated == dones["__all__"]
        yield obs, timestep, own_obs, own
        obs = timestep.obs
        if dones["__all__"]:
            return


def test_a_time_limit_keeps_the_final_observation_and_smaller_agents_are_padded(jaxmarl):
    name = "MPE_simple_speaker_listener_v4"
    env = rljax.envs.make(f"jaxmarl:{name}", max_steps=4, world_state=True)
    *_, (_, last, own_obs, _) = play_both(env, jaxmarl.make(name, max_steps=4))
    assert last.truncated and not last.terminated and last.obs["active"].all()
    assert last.obs["action_mask"].sum(1).tolist() == [3, 5]
    joined = np.concatenate([own_obs["speaker_0"], own_obs["listener_0"]])
    np.testing.assert_allclose(last.obs["world_state"], [joined, joined], atol=1e-5)
    rljax.envs.check(env)


def test_smax_has_deaths_masks_and_wins(jaxmarl):
    from jaxmarl.environments.smax import map_name_to_scenario

    env = rljax.envs.make("jaxmarl:SMAX", scenario="3m", world_state=True)
    peer = jaxmarl.make("SMAX", scenario=map_name_to_scenario("3m"))

    def allies_attack(mask):
        # They shoot if they can and else go east. The enemies stand still.
        shoot = np.where(mask[:, 5:].any(1), 5 + mask[:, 5:].argmax(1), 1)
        return np.where(np.arange(6) < 3, shoot, 4)

    steps = list(play_both(env, peer, allies_attack))
    for _, timestep, own_obs, own in steps:
        legal = peer.get_avail_actions(own)
        np.testing.assert_array_equal(timestep.obs["action_mask"], [legal[a] for a in peer.agents])
        np.testing.assert_array_equal(timestep.obs["active"], own.unit_alive)
        np.testing.assert_allclose(
            timestep.obs["world_state"][5], own_obs["world_state"], atol=1e-5
        )
    assert any(not obs["active"].all() for obs, *_ in steps)
    assert [x[1].info["won"] for x in steps] == [0] * (len(steps) - 1) + [1]
    assert steps[-1][1].terminated


def test_smax_against_scripted_enemies_has_a_time_limit():
    env = rljax.envs.make("jaxmarl:HeuristicEnemySMAX", scenario="3m", max_steps=1)
    steps = episode(env, lambda obs: np.full(3, 4))
    assert steps.truncated[-1] and not steps.terminated.any() and not steps.info["won"].any()
    assert steps.obs["active"].all() and "world_state" not in steps.obs


def test_hanabi_is_played_in_turns(jaxmarl):
    options = {"num_agents": 3, "shuffle_player_order": True}
    env, peer = rljax.envs.make("jaxmarl:hanabi", **options), jaxmarl.make("hanabi", **options)
    for obs, timestep, _, _ in play_both(env, peer):
        # Passing, the last action, is legal exactly for those who wait.
        np.testing.assert_array_equal(obs["active"], ~obs["action_mask"][:, -1])
        assert not timestep.truncated


@pytest.mark.parametrize(("action", "told"), [(0, False), (2, True)])
def test_a_task_with_both_an_end_and_a_limit(jaxmarl, action, told):
    env, peer = rljax.envs.make("jaxmarl:switch_riddle"), jaxmarl.make("switch_riddle")
    *_, (obs, last, _, _) = play_both(env, peer, lambda mask: np.full(3, action))
    assert (last.terminated, last.truncated) == (told, not told)
    np.testing.assert_array_equal(obs["active"], obs["observation"][:, 0])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("overcooked", {"max_steps": 3, "layout": "coord_ring"}),
        ("coin_game", {"num_inner_steps": 3, "num_outer_steps": 1}),
    ],
)
def test_other_time_limits(name, options):
    steps = episode(rljax.envs.make(f"jaxmarl:{name}", **options), lambda obs: np.zeros(2, int))
    assert steps.truncated.tolist() == [False, False, True] and not steps.terminated.any()
    assert steps.obs["active"].all() and steps.obs["observation"].dtype == np.float32


def test_two_player_storm_is_given_its_actions(jaxmarl):
    env, peer = rljax.envs.make("jaxmarl:storm_2p"), jaxmarl.make("storm_2p")
    state = jax.jit(env.reset)(KEY)[0]
    ours = jax.jit(env.step)(KEY, state, np.array([1, 0]))[0][0]
    own = jax.jit(peer.step_env)(KEY, state[0], (1, 0))[1]
    chex.assert_trees_all_equal((ours.red_pos, ours.blue_pos), (own.red_pos, own.blue_pos))


def test_continuous_actions_raw_keys_and_strict_ranks():
    with jax.numpy_rank_promotion("raise"):
        env = rljax.envs.make("jaxmarl:MPE_simple_spread_v3", action_type="Continuous", max_steps=1)
        steps = episode(env, lambda obs: np.zeros((3, 5), "f"), jax.random.PRNGKey(0))
    assert env.action_space == rljax.Box(0, 1, (5,)) and steps.reward.shape == (2, 3)


def test_refusals(jaxmarl):
    from jaxmarl.wrappers import baselines

    for name, options, message in [
        ("MPE_simple_world_comm_v3", {}, "leadadversary_0 has the actions .* but adversary_0"),
        ("MPE_simple_spread_v3", {"num_agent": 5}, "Did you mean 'num_agents'"),
        ("hanabi", {"colour": 1}, "has no option 'colour'"),
        ("SMAX", {"scenario": "3n"}, "Unknown scenario '3n'.* 2s3z"),
        ("storm", {}, "an entry for each of the agents"),
    ]:
        with pytest.raises(ValueError, match=message):
            rljax.envs.make(f"jaxmarl:{name}", **options)

    class Shaped(baselines.JaxMARLWrapper):
        def step(self, *arguments):
            return self._env.step(*arguments)

    task = jaxmarl.make("MPE_simple_spread_v3")
    assert rljax.envs.from_jaxmarl(baselines.MPELogWrapper(task)).action_space == rljax.Discrete(5)
    with pytest.raises(ValueError, match="Shaped whose work is in `step`"):
        rljax.envs.from_jaxmarl(baselines.LogWrapper(Shaped(task)))
