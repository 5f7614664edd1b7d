import jax
import numpy as np
import pytest

import rljax
from tests.envs.pure import KEY, assert_steady_types

pytestmark = pytest.mark.slow
NAME = "Craftax-Classic-Symbolic-v1"


@pytest.fixture(autouse=True)
def peer():
    return pytest.importorskip("craftax.craftax_env").make_craftax_env_from_name(NAME, False)


def test_a_time_limit_is_told_from_a_death_and_achievements_are_reported(peer):
    env = rljax.envs.make(f"craftax:{NAME}", max_timesteps=3)
    params, step = peer.default_params.replace(max_timesteps=3), jax.jit(env.step)
    state = own = jax.jit(env.reset)(KEY)[0]
    state = own = state.replace(achievements=state.achievements.at[0].set(True))
    for t in range(3):
        before, (state, timestep) = state, step(KEY, state, 1)
        obs, own, reward, done, _ = peer.step(KEY, own, 1, params)
        np.testing.assert_allclose(timestep.obs, obs, atol=1e-6)
        assert (timestep.reward, timestep.truncated, timestep.terminated) == (reward, done, False)
        assert done == (t == 2)
    achieved = {name: x for name, x in timestep.info.items() if x and name != "score"}
    assert achieved == {"Achievements/collect_wood": 100} and len(timestep.info) == 23

    dead = step(KEY, before.replace(player_health=0 * before.player_health), 1)[1]
    assert dead.terminated and not dead.truncated


def test_options_and_refusals(peer):
    env = rljax.envs.make(f"craftax:{NAME}", map_size=[32, 32])
    assert jax.eval_shape(env.reset, KEY)[0].map.shape == (32, 32)
    with pytest.raises(ValueError, match="Did you mean 'day_length'"):
        rljax.envs.make(f"craftax:{NAME}", daylength=5)
    with pytest.raises(TypeError, match=r'rljax\.envs\.make\("craftax:'):
        rljax.envs.from_gymnax(peer)


def test_the_full_game_has_steady_types():
    assert_steady_types(rljax.envs.make("craftax:Craftax-Symbolic-v1"))
