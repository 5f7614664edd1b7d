"""`unroll`, microbatches and V-trace, through `Learner`."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rljax
from tests.learning import linear
from tests.learning.linear import KEY, ONE_STEP, PARAMS, chosen, log_softmax
from tests.learning.wide import PLAIN, SCANNED, SGD, UNROLLED, uneven
from tests.support import assert_close, distance
from tests.training.toys import cartpole, score


def update(network, algorithm, steps):
    state, metrics = linear.update(algorithm, steps, rljax.Learner(network))
    assert metrics["skipped_updates"] == 0
    assert distance(state.params, network.init(KEY, linear.OBS)) > 1e-3
    return state.params, metrics


def with_scores(params, *sequence):
    """An `unroll` whose distribution has `log_prob` and `entropy` alone, and is no pytree."""
    (policy, value), carry = UNROLLED.unroll(params, *sequence)
    return (types.SimpleNamespace(log_prob=policy.log_prob, entropy=policy.entropy), value), carry


@pytest.fixture(scope="module")
def scanned():
    return update(SCANNED, SGD, uneven(recurrent=True))


@pytest.mark.parametrize(
    ("network", "parts"),
    [(UNROLLED, 1), (dataclasses.replace(UNROLLED, unroll=with_scores), 4), (SCANNED, 8)],
    ids=["unroll", "scores in microbatches", "scan in microbatches"],
)
def test_a_sequence_gives_one_update_however_it_is_worked_through(network, parts, scanned):
    algorithm = SGD.replace(num_microbatches=parts)
    assert_close(update(network, algorithm, uneven(recurrent=True)), scanned)


def test_unroll_is_told_each_start_and_takes_the_place_of_apply():
    class Starts(rljax.VPG):
        def loss(self, key, params, apply, batch):
            wrong = apply(params, batch.obs).extras != (batch.episode_step == 0)
            return super().loss(key, params, apply, batch)[0], {"wrong": wrong}

    def unroll(params, obs, carry, starts, mask):
        output, carry = UNROLLED.unroll(params, obs, carry, starts, mask)
        return (*output, starts), carry

    network = dataclasses.replace(UNROLLED, apply=None, unroll=unroll)
    steps = uneven().replace(next_obs=None, next_value=np.zeros((6, 16)))
    assert update(network, Starts(), steps)[1]["wrong"] == 0


def test_unroll_needs_no_copy_of_a_fresh_carry_for_each_sequence():
    def unroll(params, obs, cache, starts, mask):
        return UNROLLED.unroll(params, obs, cache[:16], starts, mask)[0], cache

    network = rljax.RecurrentNetwork(PLAIN.init, None, lambda: jnp.zeros(2**18), unroll=unroll)
    learner, steps = rljax.Learner(network), uneven(64)
    steps = steps.replace(next_obs=None, next_value=steps.reward)
    state = jax.eval_shape(learner.init, KEY, rljax.PPO(num_microbatches=2), linear.OBS)
    program = jax.jit(learner.update).lower(KEY, state, steps).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2 * 2**20


def test_microbatches_take_the_whole_minibatchs_step():
    # 90 samples fill 4 minibatches only with padding.
    steps, whole = uneven(15), SGD.replace(num_minibatches=4, normalize_advantages="minibatch")
    assert_close(
        update(PLAIN, whole.replace(num_microbatches=23), steps), update(PLAIN, whole, steps)
    )


@pytest.mark.parametrize(
    ("network", "cause"), [(PLAIN, "96 samples"), (UNROLLED, "16 whole sequences")]
)
def test_microbatches_that_do_not_divide_are_refused(network, cause):
    with pytest.raises(ValueError, match=f"num_microbatches=5 must divide the {cause}"):
        update(network, SGD.replace(num_microbatches=5), uneven())


def test_an_unroll_with_the_wrong_result_is_refused():
    def refused(unroll):
        return update(dataclasses.replace(UNROLLED, unroll=unroll), SGD, uneven())

    with pytest.raises(TypeError, match=r"unroll must return \(\(distribution, value\), carry\)"):
        refused(lambda *x: UNROLLED.unroll(*x)[0])
    with pytest.raises(ValueError, match=r"network.unroll .* shape \(6,\), got shape \(6, 1\)"):
        refused(lambda *x: ((UNROLLED.unroll(*x)[0][0], jnp.zeros((6, 1))), None))


def vtrace_by_loop(steps, ratio, gamma, lambda_):
    """Espeholt et al. (2018), equation 1: the advantages without their ratio, and the targets."""
    value, next_value = steps.obs @ PARAMS["v"], steps.next_obs @ PARAMS["v"]
    advantage, target, later = np.zeros(value.shape), np.zeros(value.shape), 0.0
    for t in reversed(range(len(value))):
        later = np.where(steps.terminated[t] | steps.truncated[t], 0, later)
        delta = steps.reward[t] + gamma * ~steps.terminated[t] * next_value[t] - value[t]
        advantage[t] = delta + gamma * lambda_ * later
        later = np.minimum(ratio[t], 1) * advantage[t]
        target[t] = value[t] + later
    return advantage, target


@pytest.mark.parametrize("kind", [rljax.PPO, rljax.VPG])
def test_vtrace_applies_each_ratio_once_and_ignores_old_values(kind):
    old = np.random.default_rng(3).normal(-1.4, 0.5, (6, 4)).astype(np.float32)
    steps = linear.random_trajectory(log_prob=old, value=old, next_value=old)
    ratio = np.exp(chosen(log_softmax(steps.obs), steps.action) - old)
    advantage, target = vtrace_by_loop(steps, ratio, 0.9, 0.8)
    if kind is rljax.PPO:
        weight = ratio * np.where(advantage > 0, ratio < 1.2, ratio > 0.8)
    else:
        weight = np.minimum(ratio, 1)
    error = steps.obs @ PARAMS["v"] - target
    expected = linear.descend(steps, -weight * advantage, 0.0, 0.5 * error)

    settings = dict(gamma=0.9, gae_lambda=0.8, normalize_advantages="none", **ONE_STEP)
    assert_close(linear.update(kind(vtrace=True, **settings), steps)[0].params, expected)


def test_vtrace_shows_a_subclass_the_log_ratio_and_needs_the_old_policy():
    class Shows(rljax.PPO):
        def advantages(self, trajectory):
            assert (trajectory.log_ratio is not None) == self.vtrace
            return trajectory.reward, trajectory.log_ratio if self.vtrace else trajectory.reward

        def loss(self, key, params, apply, batch):
            return 0 * batch.reward, {"target": batch.target}

    steps = uneven()
    live = jax.tree.map(lambda x: x[steps.mask], steps)
    expected = (chosen(log_softmax(live.obs), live.action) - live.log_prob).mean()
    assert_close(linear.update(Shows(vtrace=True, **ONE_STEP), steps)[1]["target"], expected)
    jax.eval_shape(lambda: linear.update(Shows(), steps))
    with pytest.raises(ValueError, match=r"vtrace=True needs trajectory\.log_prob"):
        linear.update(Shows(vtrace=True), steps.replace(log_prob=None))


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm",
    [
        rljax.PPO(vtrace=True, learning_rate=1e-3),
        rljax.VPG(
            vtrace=True, normalize_advantages="none", learning_rate=rljax.anneal(2e-3, 0, 600)
        ),
    ],
    ids=["PPO", "IMPALA"],
)
def test_vtrace_learns_cartpole_from_data_four_updates_old(algorithm):
    network = rljax.mlp(rljax.Discrete(2))
    trainer = cartpole(network, num_envs=16, rollout_length=32, normalize_rewards=True)
    state = trainer.init(KEY, algorithm)
    history = [state.params] * 5
    for _ in range(600):
        state, steps = trainer.collect(state.replace(params=history[-5]))
        state, _ = trainer.update(state.replace(params=history[-1]), steps)
        history = [*history[-4:], state.params]
    assert score(trainer, state) > 200
