"""Which steps count, and how much: `context`, `active` and `weight`."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import rljax
from rljax._algorithms.trajectory import checked
from rljax._learning.filling import fill_inactive
from tests.learning import linear, wide
from tests.learning.linear import KEY, OBS, ONE_STEP, PARAMS, random_trajectory, update
from tests.support import assert_close

ACTOR = rljax.Learner(
    rljax.Network(lambda *_: jnp.zeros(2), lambda params, obs: (rljax.Categorical(params), None))
)
PLAIN = dict(ONE_STEP, normalize_advantages="none")


class Keeps(rljax.PPO):
    """Keeps the batch, and the network's values along it."""

    shape: tuple = rljax.static(())

    def init_state(self, key, state, obs, shape):
        return state.replace(learned={"rows": jnp.zeros((7, *self.shape))})

    def finish(self, key, state, apply, batch, metrics):
        seen = (apply(state.params, obs).value for obs in (batch.obs, batch.next_obs))
        rows = batch.advantage, batch.reward, batch.mask, batch.truncated, batch.episode_step, *seen
        return state.replace(learned={"rows": jnp.array(rows, float)}), metrics


def column(length, **fields):
    """One episode, which ends with a reward of 1."""
    last = np.arange(length)[:, None] == length - 1
    data = dict(obs=np.zeros((length, 1, 3)), action=0 * last, reward=last, terminated=last)
    fields = {name: np.reshape(x, (length, 1)) for name, x in fields.items()}
    return rljax.Trajectory(**data | fields, truncated=0 * last)


@pytest.mark.parametrize("kind", ["active", "context"])
def test_a_step_that_trains_nothing_is_in_no_mean(kind):
    is_prompt = np.arange(10) < 9
    steps = column(10, **{kind: is_prompt if kind == "context" else ~is_prompt})
    state, _ = update(rljax.VPG(baseline=None, **PLAIN), steps, ACTOR)
    assert_close(state.params, np.array([0.5, -0.5]))


class Refills(Keeps):
    def prepare(self, key, state, apply, trajectory):
        return state, jax.jit(lambda x: x)(trajectory)


@pytest.mark.parametrize("kind", [Keeps, Refills])
def test_context_rows_agree_with_a_loop(kind):
    """A network whose value is the running sum, over packed rows with every kind of row."""

    def apply(params, obs, carry):
        return rljax.Categorical(params), carry + obs[0], carry + obs[0]

    rng, shape, gamma, lambda_ = np.random.default_rng(0), (14, 24), 0.9, 0.8
    mask, context = rng.random(shape) < 0.85, rng.random(shape) < 0.5
    steps = random_trajectory(shape=shape)
    steps = linear.spoil(steps, mask).replace(
        context=context | ~mask,
        action=np.where(context, -100, steps.action),
        log_prob=np.where(context, np.nan, -1.0),
    )

    expected = np.zeros((7, *shape))
    for b in range(shape[1]):
        total, episode, rows = 0.0, [], np.flatnonzero(mask[:, b])
        for t in rows:
            expected[5, t, b] = total = total + steps.obs[t, b, 0]
            if not context[t, b]:
                expected[[2, 4], t, b] = 1, len(episode)
                episode.append(t)
            if episode:
                expected[1, episode[-1], b] += steps.reward[t, b]
            if steps.terminated[t, b] or steps.truncated[t, b] or t == rows[-1]:
                after = total + steps.next_obs[t, b, 0]
                expected[3, episode[-1:], b], later = steps.truncated[t, b], 0
                for s in episode[::-1]:
                    expected[6, s, b] = after
                    after *= not (s == episode[-1] and steps.terminated[t, b])
                    delta = expected[1, s, b] + gamma * after - expected[5, s, b]
                    expected[0, s, b] = later = delta + gamma * lambda_ * later
                    after = expected[5, s, b]
                total, episode = 0.0, []

    learner = rljax.Learner(rljax.RecurrentNetwork(lambda *_: jnp.zeros(4), apply, 0.0))
    state, metrics = update(kind(shape=shape, gamma=gamma, gae_lambda=lambda_), steps, learner)
    rows = np.array(state.learned["rows"])
    rows[[4, 6]] *= rows[2]
    rows[5] *= mask
    assert_close(rows, expected)
    assert metrics["skipped_updates"] == 0


def test_context_that_prepare_declares_is_as_if_it_were_given():
    class Declares(rljax.VPG):
        def prepare(self, key, state, apply, trajectory):
            return state, trajectory.replace(context=trajectory.extras)

    context = np.random.default_rng(0).random((6, 4)) < 0.4
    steps = random_trajectory(extras=context)
    given = update(rljax.VPG(**PLAIN), steps.replace(context=context))[0]
    assert_close(update(Declares(**PLAIN), steps)[0].params, given.params)


def test_values_without_a_critic_need_their_successors():
    steps = random_trajectory(action=np.zeros((6, 4), int), value=np.ones((6, 4)))
    with pytest.raises(ValueError, match="needs next_value too"):
        update(rljax.Algorithm(), steps, ACTOR)


def test_filler_has_no_reward_and_is_not_active():
    class Sums(rljax.VPG):
        def finish(self, key, state, apply, batch, metrics):
            return state, dict(first=batch.reward.sum(0)[0], active=batch.active.sum())

    reward, mask = np.array([[1, 0], [0, 0], [0, 2]]), np.arange(3)[:, None] < [1, 3]
    steps = random_trajectory(shape=(3, 2), reward=reward, mask=mask, active=np.ones((3, 2)))
    metrics = update(Sums(), steps)[1]
    assert (metrics["first"], metrics["active"]) == (1, 4)


class Slope(rljax.Algorithm):
    def loss(self, key, params, apply, batch):
        x = batch.reward
        return params["v"][0] * x, {"kl": x, "ref_kl": x, "value_loss": x}


@pytest.mark.parametrize("scale", [1e-6, 1])
def test_the_loss_and_the_metrics_are_weighted_over_microbatches_and_devices(scale):
    rng, steps = np.random.default_rng(0), wide.uneven()
    weight = scale * rng.random((6, 16)) * (rng.random((6, 16)) < 0.7)
    steps = steps.replace(weight=np.where(steps.mask, weight, -1), active=rng.random((6, 16)) < 0.6)
    state, metrics = update(Slope(**ONE_STEP, num_microbatches=4), steps, ON_MESH)

    live, active = (
        np.average(steps.reward[x], weights=weight[x])
        for x in (steps.mask, steps.mask & steps.active)
    )
    assert_close((PARAMS["v"][0] - state.params["v"][0], metrics["value_loss"]), (live, live))
    assert_close((metrics["kl"], metrics["ref_kl"]), (active, active))


ON_MESH = rljax.Learner(linear.NETWORK, mesh=wide.mesh_of((4,), "Auto"))


def test_no_weight_takes_no_step_and_a_bad_one_is_refused_or_skipped():
    start, steps = linear.LEARNER.init(KEY, rljax.VPG(), OBS), random_trajectory()
    step, weight = jax.jit(linear.LEARNER.update), np.zeros((6, 4), np.float32)
    for bad in 0, -1, np.nan, np.inf:
        weight[0, 0] = bad
        state, metrics = step(KEY, start, steps.replace(weight=weight.copy()))
        assert_close((state.params, state.opt_state), (start.params, start.opt_state), 0)
        assert metrics["skipped_updates"] == (bad != 0)
        if bad != 0:
            with pytest.raises(ValueError, match="weight must be finite and not negative"):
                linear.LEARNER.update(KEY, start, steps.replace(weight=weight))


@pytest.mark.parametrize("has_next_obs", [False, True])
def test_a_truncated_answer_without_a_critic_needs_no_one_step_apply(has_next_obs):
    def unroll(*arguments):
        (policy, _), carry = wide.UNROLLED.unroll(*arguments)
        return (policy, None), carry

    learner = rljax.Learner(dataclasses.replace(wide.UNROLLED, apply=None, unroll=unroll))
    steps = random_trajectory() if has_next_obs else random_trajectory(next_obs=None)
    assert update(rljax.VPG(baseline=None), steps, learner)[1]["grad_norm"] > 0

    class Critic(rljax.Algorithm):
        loss = lambda self, key, params, apply, batch: (batch.advantage, {})  # noqa: E731

    state = learner.init(KEY, Critic(), OBS)
    assert learner.update(KEY, state, steps)[1]["skipped_updates"] == 0


def test_a_prompt_that_is_cut_off_needs_no_bootstrap():
    steps = column(4, terminated=[0, 1, 0, 0], context=[1, 0, 1, 1])
    assert update(rljax.VPG(), steps)[1]["skipped_updates"] == 0
    with pytest.raises(ValueError, match="next_obs or next_value"):
        update(rljax.VPG(), steps.replace(context=np.eye(4)[:, :1]))


@pytest.mark.parametrize(
    ("kind", "is_split"), [("Auto", True), ("Explicit", True), ("Explicit", False)]
)
def test_a_shard_map_in_unroll_gets_only_its_devices_sequences(kind, is_split):
    mesh = wide.mesh_of((4,), kind)

    def unroll(params, obs, *others):
        options = dict(mesh=mesh) if kind == "Auto" else {}
        kernel = jax.shard_map(jnp.cosh, in_specs=P(), out_specs=P(), **options)
        if not is_split and jax.__version_info__ >= (0, 12):
            kernel = jnp.cosh  # It refuses a `shard_map` where every axis is manual already.
        return wide.UNROLLED.unroll(params, kernel(obs), *others)

    network = dataclasses.replace(wide.UNROLLED, unroll=unroll)
    learner = rljax.Learner(network, mesh=mesh, param_specs=(lambda *_: P()) if is_split else None)
    steps = random_trajectory(shape=(6, 20), next_obs=None, next_value=np.zeros((6, 20)))
    state = jax.eval_shape(learner.init, KEY, rljax.VPG(), OBS)
    text = jax.jit(learner.update).lower(KEY, state, steps).compile().as_text()
    assert (
        set(re.findall(r"f32\[([\d,]+)\]\S* cosh", text)) <= {"5,6,3", "6,5,3"} and "cosh" in text
    )


def test_the_filler_of_context_rows_takes_no_softmax_for_each():
    """It is a constant, which XLA would fold for minutes if each row had a real vocabulary."""
    steps = column(50, context=np.arange(50) < 9, log_prob=np.zeros(50))
    steps = steps.replace(distribution=rljax.Categorical(np.zeros((50, 1, 100))))
    program = jax.jit(lambda x: fill_inactive(checked(x, vtrace=False)).log_prob).lower(steps)
    assert 0 < program.cost_analysis()["transcendentals"] < 200
