"""`stagger`: the copies come to stand at different points of their episodes."""

import dataclasses

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rljax
from tests.support import assert_close
from tests.training.teams import Copies
from tests.training.toys import KEY, Clock, linear

LENGTH, COPIES = 12, 32
VPG = rljax.VPG(learning_rate=0.0)


class HostClock(gymnasium.Env):
    observation_space, action_space = (
        gymnasium.spaces.Box(0, 99, (1,)),
        gymnasium.spaces.Discrete(2),
    )

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.float32([self.steps]), 1.0, self.steps == LENGTH, False, {}


def on_host(mode, wrap=lambda envs: envs):
    return rljax.envs.from_gymnasium(
        lambda n: wrap(gymnasium.vector.SyncVectorEnv([HostClock] * n, autoreset_mode=mode))
    )


def remembering():
    """Its value is the number of steps that its memory has seen."""

    def apply(params, obs, carry):
        return rljax.Categorical(params), carry, carry + 1

    return rljax.RecurrentNetwork(lambda key, obs: jnp.zeros(2), apply, jnp.zeros(()))


CLOCK = Clock(LENGTH, truncate=False)
slow = pytest.mark.slow
CASES = [
    pytest.param(lambda: CLOCK, 1, id="pure"),
    pytest.param(lambda: Copies(CLOCK), 1, id="agents", marks=slow),
    pytest.param(lambda: CLOCK, 2, id="mesh", marks=slow),
    pytest.param(lambda: on_host("NextStep"), 1, id="next step"),
    pytest.param(lambda: on_host("SameStep"), 2, id="same step, on a mesh", marks=slow),
    pytest.param(lambda: on_host("Disabled"), 1, id="on request", marks=slow),
]


@pytest.mark.parametrize(("make", "devices"), CASES)
def test_only_the_second_episode_is_cut_and_it_bootstraps_and_is_in_no_metric(make, devices):
    mesh = jax.sharding.Mesh(jax.devices()[:devices], "x") if devices > 1 else None
    options = dict(num_envs=COPIES, rollout_length=5, stagger=True, mesh=mesh)
    trainer = rljax.Trainer(make(), remembering(), **options)
    state, parts, counted = trainer.init(KEY, VPG), [], 0
    for _ in range(10):
        state, steps = trainer.collect(state)
        parts.append(jax.device_get(steps.replace(initial_carry=None)))
        if count := int(state.episodes["num_episodes"]):
            assert state.episodes["episode_length"] == state.episodes["episode_return"] == LENGTH
        counted += count
    steps = jax.tree.map(lambda *x: np.concatenate(x), *parts)
    seconds, agents = [], steps.mask.shape[1] // COPIES
    for i in range(steps.mask.shape[1]):
        own = jax.tree.map(lambda x, i=i: x[steps.mask[:, i], i], steps)
        lengths = np.diff(np.flatnonzero(own.terminated | own.truncated), prepend=-1)
        assert set(np.delete(lengths, 1)) == {LENGTH}
        seconds.append(lengths[1])
        # The task and the memory start again, and the cut is valued at its own successor.
        assert_close((own.obs[:, 0], own.value), (own.episode_step,) * 2)
        assert own.next_value[own.truncated].tolist() == [lengths[1]] * int(lengths[1] < LENGTH)
    assert len(set(seconds)) >= 8 and (np.ptp(np.reshape(seconds, (-1, agents)), axis=1) == 0).all()
    assert counted * agents == (steps.terminated & steps.mask).sum()


def test_what_cannot_be_honoured_is_refused():
    env = on_host("NextStep", gymnasium.vector.VectorWrapper)
    with pytest.raises(ValueError, match="stagger resets one copy at a time"):
        rljax.Trainer(env, linear(), stagger=True)
    assert not rljax.recipe(env, num_envs=256).trainer._runner.setup.stagger
    plain = jax.eval_shape(rljax.Trainer(CLOCK, linear()).init, KEY, VPG)
    with pytest.raises(ValueError, match="made with stagger=False"):
        rljax.Trainer(CLOCK, linear(), stagger=True).run(plain, 1)


@slow
def test_a_sweep_and_a_resumed_run_are_cut_as_an_unbroken_one(tmp_path):
    trainer = rljax.Trainer(CLOCK, linear(), num_envs=8, rollout_length=5, stagger=True)
    first = trainer.init(jax.random.split(KEY, 2)[1], VPG)
    whole = trainer.run(first, 6)[0].actors
    rljax.train(trainer, first, 3, folder=tmp_path, eval_episodes=None)
    resumed = rljax.train(trainer, first, 6, folder=tmp_path, eval_episodes=None)[0]
    member = rljax.sweep(KEY, trainer, VPG, num_seeds=2, num_iterations=6).member(0, 1)
    assert_close((resumed.actors, member.actors), (whole, whole), 0)
    assert len(set(whole.episode_step.tolist())) > 2


@dataclasses.dataclass(frozen=True)
class Flip:
    """For 512 steps, pays for naming a coin, and from halfway for naming its other side."""

    action_space = rljax.Discrete(2)

    def observe(self, key, t):
        coin = jax.random.bernoulli(key)
        return (t, coin), jnp.stack([2.0 * coin - 1, 2.0 * (t >= 256) - 1])

    def reset(self, key):
        return self.observe(key, 0)

    def step(self, key, env_state, action):
        t, coin = env_state
        env_state, obs = self.observe(key, t + 1)
        reward = action == (coin ^ (t >= 256))
        return env_state, rljax.TimeStep(
            obs=obs, reward=reward, terminated=t == 511, truncated=False
        )


@slow
def test_short_rollouts_learn_both_halves_of_a_long_episode():
    trainer, ppo, count = rljax.recipe(Flip(), 400_000, num_envs=128, rollout_length=8)
    state, _ = trainer.run(trainer.init(KEY, ppo), count)
    assert trainer.evaluate(KEY, state, 8, greedy=False)["episode_return"].mean() > 0.9 * 512
