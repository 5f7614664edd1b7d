"""A step that the simulator got wrong costs that step, and no other."""

import dataclasses

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rljax
from tests.envs.toys import MODES, Counter, host
from tests.support import assert_close, distance
from tests.training.toys import KEY, linear

SOUND, BAD_REWARD, BAD_SUCCESSOR, BAD_END, BAD_START = range(5)
BOTH = dict(normalize_obs=True, normalize_rewards=True)


@dataclasses.dataclass(frozen=True)
class Fated:
    """Observes `[age, fate]`, pays 1 a step and terminates after 4. The fate says what goes wrong.

    With `agents`, only the first of them is hit.
    """

    agents: tuple = ()
    action_space = rljax.Discrete(2)

    def hit(self, is_hit, x):
        x = jnp.broadcast_to(x, self.agents + jnp.shape(x)).astype(float)
        return jnp.where(is_hit, x.at[0].set(jnp.nan) if self.agents else x + jnp.nan, x)

    def reset(self, key):
        fate = jax.random.randint(key, (), 0, 5)
        return (0, fate), self.hit(fate == BAD_START, jnp.stack([0, fate]))

    def step(self, key, env_state, action):
        age, fate = env_state
        is_blind = (fate == BAD_SUCCESSOR) & (age == 2) | (fate == BAD_END) & (age == 3)
        return (age + 1, fate), rljax.TimeStep(
            obs=self.hit(is_blind, jnp.stack([age + 1, fate])),
            reward=self.hit((fate == BAD_REWARD) & (age == 2), 1.0),
            terminated=age == 3,
            truncated=False,
            info={"fate": fate},
        )


class Replay(rljax.PPO):
    """Learns nothing, and reports how far the update's values are from the rollout's."""

    learning_rate = 0.0
    num_epochs = 1

    def loss(self, key, params, apply, batch):
        loss, _ = super().loss(key, params, apply, batch)
        return loss, {"error": abs(apply(params, batch.obs).value - batch.value)}


def small(kind, env, **options):
    return kind(env.action_space, hidden_sizes=(4,), **options)


def test_a_rollout_masks_the_lost_steps_and_truncates_those_before():
    trainer = rljax.Trainer(Fated(), linear(2), num_envs=16, rollout_length=24)
    state, steps = trainer.collect(trainer.init(KEY, rljax.VPG()))
    steps, params = jax.device_get((steps, state.params))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(steps))
    seen = set()
    for copy in range(16):
        t = 0
        while t < 24 - 4:
            fate = int(steps.obs[t, copy, 1]) if steps.mask[t, copy] else BAD_START
            live, length = {BAD_START: (0, 1), BAD_REWARD: (2, 3), BAD_SUCCESSOR: (2, 3)}.get(
                fate, (4, 4)
            )
            episode = jax.tree.map(lambda x, t=t, n=length, i=copy: x[t : t + n, i], steps)
            assert episode.mask.tolist() == [True] * live + [False] * (length - live)
            assert episode.obs[:live, 0].tolist() == list(range(live))
            assert episode.truncated.tolist() == [live == 2 and i == 1 for i in range(length)]
            assert episode.terminated.tolist() == [i == 3 for i in range(length)]
            if live == 2:
                assert_close(episode.next_value[1], params[0, 2] + [2, fate] @ params[1:, 2])
            if fate == BAD_END:
                assert episode.next_obs[3].tolist() == [3, fate]
            seen.add(fate)
            t += length
    assert len(seen) == 5

    state, metrics = trainer.update(state, steps)
    assert metrics["lost_steps"] == (~steps.mask).sum() and not metrics["skipped_updates"]
    assert state.steps == metrics["num_steps"] == 16 * 24
    # Only whole episodes count.
    assert metrics["num_episodes"] == steps.terminated.sum()
    assert metrics["episode_return"] == metrics["episode_length"] == 4
    assert_close(metrics["info/fate"], steps.obs[steps.terminated][:, 1].mean())

    played = trainer.evaluate(KEY, state, 50)
    is_whole = np.isin(played["info/fate"], [SOUND, BAD_END])
    np.testing.assert_array_equal(played["episode_return"], np.where(is_whole, 4, np.nan))


def test_one_agents_glitch_truncates_the_others_and_reaches_no_statistic():
    trainer = rljax.Trainer(Fated((2,)), linear(2), num_envs=8, rollout_length=24, **BOTH)
    state, steps = trainer.collect(trainer.init(KEY, rljax.VPG()))
    lost = ~steps.mask[:, ::2]
    assert lost.any() and steps.mask[:, 1::2].all()
    np.testing.assert_array_equal(steps.truncated[:, 1::2], lost)
    assert int(state.obs_stats.count) == steps.mask.sum()
    state, metrics = trainer.update(state, steps)
    assert int(state.reward_stats.count) == steps.mask.sum()
    assert metrics["lost_steps"] == lost.sum() and not metrics["skipped_updates"]
    assert metrics["num_episodes"] == steps.terminated[:, 1::2].sum()
    assert metrics["agent_return/0"] == metrics["agent_return/1"] == 4


def mesh():
    return dict(mesh=jax.sharding.Mesh(np.array(jax.devices()[:2]), ("devices",)))


@pytest.mark.parametrize(
    ("kind", "agents", "size", "options"),
    [
        (rljax.gru, (), 4, dict),
        pytest.param(rljax.mingru, (2,), 4, mesh, marks=pytest.mark.slow),
        # A large carry is handled in the step, and not in one batch afterwards.
        pytest.param(rljax.gru, (), 200, dict, marks=pytest.mark.slow),
    ],
)
def test_a_memory_is_replayed_as_it_acted(kind, agents, size, options):
    env = Fated(agents)
    network = small(kind, env, carry_size=size)
    trainer = rljax.Trainer(env, network, num_envs=8, rollout_length=5, **BOTH, **options())
    algorithm = Replay(num_minibatches=2, num_microbatches=2)
    _, metrics = trainer.run(trainer.init(KEY, algorithm), 20)
    assert metrics["lost_steps"].sum() > 50 and not metrics["skipped_updates"].any()
    assert metrics["error"].max() < 1e-6


@pytest.mark.slow
def test_a_sweeps_member_is_its_lone_run():
    trainer = rljax.Trainer(Fated(), linear(2), rollout_length=8, **BOTH)
    result = rljax.sweep(KEY, trainer, [rljax.PPO()], num_seeds=2, num_iterations=3)
    state, metrics = trainer.run(trainer.init(jax.random.split(KEY)[1], rljax.PPO()), 3)
    assert metrics["lost_steps"].all()
    assert_close(jax.tree.map(lambda x: x[0, 1], result.metrics), metrics, 1e-4)
    assert_close(result.member(0, 1).params, state.params)


def test_a_networks_own_nan_skips_the_update_and_so_does_an_iteration_that_is_all_lost():
    class Echo:
        action_space = rljax.Box(-9, 9, (1,))

        def reset(self, key):
            return (), jax.random.normal(key, (1,))

        def step(self, key, env_state, action):
            reward = jnp.where(action[0] > 8, jnp.inf, action[0])
            return (), rljax.TimeStep(obs=action, reward=reward, terminated=True, truncated=False)

    network = rljax.Network(
        lambda key, obs: jnp.zeros(2),
        lambda p, obs: (rljax.Normal(jnp.sqrt(obs + 20 - p[0]) + p[1], -9.0), None),
    )
    trainer = rljax.Trainer(Echo(), network, rollout_length=8)
    state = trainer.init(KEY, rljax.VPG(baseline=None, num_epochs=3))
    for params, counts in [([0, 0], (0, 0)), ([20, 0], (0, 3)), ([0, 50], (32, 3))]:
        _, metrics = trainer.run(state.replace(params=jnp.float32(params)), 1)
        assert (metrics["lost_steps"][0], metrics["skipped_updates"][0]) == counts


class Shaky(Counter):
    """Episodes of 5 steps. In every other one, steps 2 and 3 give no observation."""

    action_space = gymnasium.spaces.Box(-9, 9, (1,))

    def __init__(self):
        super().__init__(length=5)

    def step(self, action):
        assert np.isfinite(action).all()
        obs, *rest = super().step(action)
        return obs + (np.nan if self.episode % 2 and self.steps in (2, 3) else 0), *rest


def wrapped_shaky():
    """Under a wrapper, one copy cannot be reset alone."""
    return rljax.envs.from_gymnasium(
        lambda n: gymnasium.vector.VectorWrapper(gymnasium.vector.SyncVectorEnv([Shaky] * n))
    )


@pytest.mark.parametrize("mode", [*MODES, "wrapped"])
def test_a_host_restarts_the_copy_or_else_waits_for_it(mode):
    env = wrapped_shaky() if mode == "wrapped" else host(lambda i: Shaky(), mode)
    network = rljax.Network(
        lambda key, obs: jnp.float32([1, 10]), lambda p, obs: (rljax.Normal(obs[:1], 0.0), p @ obs)
    )
    trainer = rljax.Trainer(env, network, num_envs=1, rollout_length=18)
    state, steps = trainer.collect(trainer.init(KEY, rljax.VPG()))
    rows = np.asarray(steps.mask[:, 0])
    obs, truncated, next_value = (
        x[rows, 0] for x in (steps.obs, steps.truncated, steps.next_value)
    )
    broken = [[0, 1], [4, 1]] if mode == "wrapped" else [[0, 1]]
    expected = [*([t, 0] for t in range(5)), *broken, *([t, 2] for t in range(5))]
    assert obs[: len(expected)].tolist() == expected
    assert np.flatnonzero(truncated[: len(expected)]).tolist() == [5] and next_value[5] == 11
    _, metrics = trainer.update(state, steps)
    assert metrics["lost_steps"] == (3 if mode == "wrapped" else 2)
    assert metrics["episode_return"] == 5 and not metrics["skipped_updates"]
    assert metrics["num_episodes"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [False, True])
def test_a_memory_is_replayed_as_it_acted_on_a_host(overlap):
    def apply(params, obs, carry):
        carry = params * carry + obs[0] + 1
        return rljax.Normal(carry[None] / 9, -9.0), carry, carry

    class Acted(Replay):
        def loss(self, key, params, apply, batch):
            loss, _ = super().loss(key, params, apply, batch)
            return loss, {"error": abs(apply(params, batch.obs).value / 9 - batch.action[..., 0])}

    network = rljax.RecurrentNetwork(lambda key, obs: jnp.float32(0.5), apply, jnp.float32(4))
    for env in wrapped_shaky(), host(lambda i: Shaky()):
        trainer = rljax.Trainer(env, network, num_envs=2, rollout_length=4, overlap=overlap)
        _, metrics = trainer.run(trainer.init(KEY, Acted(num_minibatches=1)), 20)
        assert metrics["lost_steps"].sum() > 10 and metrics["error"].max() < 1e-3
        assert set(metrics["episode_return"][2:].tolist()) == {5}


@pytest.mark.slow
def test_envpool_restarts_only_the_copies_that_are_asked():
    pytest.importorskip("envpool")
    env = rljax.envs.make("envpool:Pendulum-v1", max_episode_steps=5)
    simulator, rows = env.open(3), np.array([False, True, True])
    simulator.reset(0)
    obs = simulator.step(np.zeros((3, 1), np.float32))[1]
    assert (simulator.restart(rows, obs) != obs).any(1).tolist() == rows.tolist()
    ends = [simulator.step(np.zeros((3, 1), np.float32))[0].truncated for _ in range(5)]
    assert np.argmax(ends, 0).tolist() == [3, 4, 4]


@pytest.mark.parametrize("has_next_obs", [True, False])
@pytest.mark.parametrize("field", ["reward", "obs"])
def test_a_learner_takes_the_step_that_a_mask_would_give(field, has_next_obs):
    def apply(params, obs, carry):
        carry = 0.5 * carry + obs @ params
        return rljax.Categorical(carry[:2]), carry[2], carry

    rng = np.random.default_rng(0)
    network = rljax.RecurrentNetwork(lambda key, obs: jnp.eye(3), apply, jnp.ones(3))
    obs, ends = rng.normal(size=(7, 2, 3)).astype("f"), np.arange(12).reshape(6, 2) >= 10
    clean = rljax.Trajectory(
        obs=obs[:-1],
        next_obs=obs[1:],
        action=rng.integers(2, size=(6, 2)),
        reward=rng.normal(size=(6, 2)).astype("f"),
        terminated=ends,
        truncated=ends & False,
        initial_carry=np.full((2, 3), 3, "f"),
    )
    spoilt, lost = getattr(clean, field).copy(), np.zeros((6, 2), bool)
    spoilt[3, 0], spoilt[0, 1], lost[3, 0], lost[0, 1] = np.nan, np.inf, True, True
    # Without `next_obs`, a step's successor is the next one's observation.
    lost[2, 0] = field == "obs" and not has_next_obs
    masked = clean.replace(
        mask=~lost,
        truncated=np.roll(lost, -1, 0) & ~ends,
        initial_carry=np.float32([[3] * 3, [1] * 3]),
    )
    given = clean.replace(**{field: spoilt}, next_obs=clean.next_obs if has_next_obs else None)
    learner = rljax.Learner(network)
    start = learner.init(KEY, rljax.VPG(optimizer=optax.sgd, learning_rate=1.0), obs[0, 0])
    (state, metrics), (expected, theirs) = (learner.update(KEY, start, x) for x in (given, masked))
    assert_close((state.params, metrics), (expected.params, theirs | {"lost_steps": lost.sum()}))
    assert distance(state.params, start.params) > 0.01


@dataclasses.dataclass(frozen=True)
class Sign:
    """Pays 1 for naming the sign of its observation, but for these chances in a step."""

    nan: float = 0.0
    huge_obs: float = 0.0
    huge_reward: float = 0.0
    action_space = rljax.Discrete(2)

    def with_params(self, params):
        return dataclasses.replace(self, **params)

    def reset(self, key):
        x = jax.random.normal(key, (1,))
        return x, x

    def step(self, key, x, action):
        is_nan, is_huge, is_costly = jax.random.uniform(jax.random.fold_in(key, 1), (3,)) < (
            jnp.array([self.nan, self.huge_obs, self.huge_reward])
        )
        reward, (x, _) = jnp.where(is_costly, -1e8, action == (x[0] > 0)), self.reset(key)
        obs = jnp.where(is_huge, 1e8, x)
        obs, reward = (jnp.where(is_nan, jnp.nan, y) for y in (obs, reward))
        return x, rljax.TimeStep(obs=obs, reward=reward, terminated=is_nan, truncated=False)


@pytest.fixture(scope="module")
def sign_trainer():
    return rljax.Trainer(Sign(), linear(), num_envs=256, rollout_length=10, **BOTH)


@pytest.mark.parametrize("glitch", ["nan", "huge_obs", "huge_reward"])
def test_it_learns_through_glitches_from_the_first_batch_on(sign_trainer, glitch):
    none = dict.fromkeys(["nan", "huge_obs", "huge_reward"], 0.0)
    # The spikes are about three in the first batch, and as many in one that comes later.
    phases = [(1e-3, 1), (0, 9), (1e-3, 1), (0, 19)] if glitch != "nan" else [(3e-3, 30)]
    ppo = rljax.PPO(learning_rate=0.05, gamma=0.9, gae_lambda=0.0)
    state = sign_trainer.init(KEY, ppo, env_params=none)
    for chance, count in phases:
        state, metrics = sign_trainer.run(state.replace(env_params=none | {glitch: chance}), count)
        assert not metrics["skipped_updates"].any()
    assert state.obs_stats.var == pytest.approx(1, rel=0.05)
    assert 1 < state.reward_stats.var < 30 and state.actors.discounted_return.min() > 0
    assert sign_trainer.collect(state.replace(env_params=none))[1].reward.mean() > 0.9
