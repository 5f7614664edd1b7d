import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rljax
from rljax._learning.batching import shuffle
from tests.learning import linear
from tests.learning.linear import KEY, LEARNER, OBS, ONE_STEP, PARAMS, random_trajectory, update
from tests.support import assert_close, compilations, distance


class Probe(rljax.Algorithm):
    """Subtracts `extras["field"]`-weighted rows, so the parameters record what the loss saw."""

    def loss(self, key, params, apply, batch):
        return -(batch.extras @ params["seen"]) * batch.advantage, {}


def probe(shape, algorithm, **fields):
    """Each step's advantage, summed over the epochs and divided by its minibatch's size."""
    size = shape[0] * shape[1]
    learner = rljax.Learner(
        rljax.Network(
            lambda *_: {"seen": jnp.zeros(size)},
            lambda params, obs: (rljax.Categorical(jnp.zeros(4)), jnp.zeros(())),
        )
    )
    steps = random_trajectory(shape=shape, extras=np.eye(size).reshape(*shape, size), **fields)
    return np.asarray(update(algorithm, steps, learner)[0].params["seen"])


def test_a_time_limit_bootstraps_and_a_reset_row_counts_in_nothing():
    def column(*x):
        return np.array(x)[:, None]

    seen = probe(
        (5, 1),
        Probe(gamma=0.9, gae_lambda=0.8, normalize_advantages="none", **ONE_STEP),
        reward=column(1, 2, 0, 3, 4),
        value=column(10, 20, 25, 30, 40),
        next_value=column(20, 25, 30, 40, 50),
        terminated=column(0, 0, 0, 0, 0),
        truncated=column(0, 1, 0, 0, 0),
        mask=column(1, 1, 0, 1, 1),
    )
    assert_close(4 * seen, np.array([12.24, 4.5, 0, 15.48, 9]))


def test_an_indivisible_batch_trains_on_every_sample_once():
    options = ONE_STEP | dict(num_minibatches=4, gamma=0.0, normalize_advantages="none")
    seen = probe((7, 3), Probe(**options), reward=np.ones((7, 3)))
    sizes = np.round(1 / seen).astype(int)
    assert_close(seen, 1 / sizes)
    assert set(sizes) == {5, 6}
    assert_close(seen.sum(), 4)


def test_advantages_are_normalised_in_each_minibatch():
    options = ONE_STEP | dict(num_minibatches=4, normalize_advantages="minibatch")
    # Of two samples, one is a deviation above their mean and the other a deviation below.
    assert_close(abs(2 * probe((4, 2), Probe(**options))), np.ones(8))


@pytest.mark.parametrize(("size", "count"), [(24, 4), (21, 4), (9, 4), (5, 5), (64, 3)])
def test_each_epoch_deals_out_every_sample_evenly(size, count):
    indices = np.asarray(shuffle(KEY, size, 400, count)[1]).reshape(400, count, -1)
    homes = np.zeros((400, size), int)
    for epoch, minibatches in enumerate(indices):
        assert sorted(minibatches[minibatches < size]) == list(range(size))
        assert np.ptp((minibatches < size).sum(1)) <= 1
        for home, members in enumerate(minibatches):
            homes[epoch, members[members < size]] = home
    shares = (homes[..., None] == np.arange(count)).mean(0)
    assert abs(shares - 1 / count).max() < 0.12


def test_the_gradient_is_clipped_by_its_global_norm():
    steps, ppo = random_trajectory(), rljax.PPO(**ONE_STEP)
    free, metrics = update(ppo, steps)
    for share in (0.25, 2.0):
        clipped, _ = update(ppo.replace(max_grad_norm=share * metrics["grad_norm"]), steps)
        expected = jax.tree.map(lambda a, b, s=share: a + min(s, 1) * (b - a), PARAMS, free.params)
        assert_close(clipped.params, expected)


def test_the_default_optimiser_is_optax_adam():
    steps, ppo = random_trajectory(), rljax.PPO(learning_rate=0.05)
    plain = ppo.replace(optimizer=lambda rate: optax.adam(rate, eps=1e-5))
    state, _ = update(ppo, steps)
    assert_close(state.params, update(plain, steps)[0].params)
    assert distance(state.params, PARAMS) > 0.1


def test_a_users_optimiser_sees_the_parameter_tree():
    def optimizer(rate):
        decay = optax.add_decayed_weights(0.5, mask={"w": True, "v": False})
        parts = {"on": optax.sgd(rate), "off": optax.set_to_zero()}
        return optax.chain(decay, optax.multi_transform(parts, {"w": "on", "v": "off"}))

    steps, ppo = random_trajectory(), rljax.PPO(**ONE_STEP)
    state, _ = update(ppo.replace(optimizer=optimizer), steps)
    expected = {"w": update(ppo, steps)[0].params["w"] - 0.5 * PARAMS["w"], "v": PARAMS["v"]}
    assert_close(state.params, expected)


def test_a_line_search_gets_the_loss():
    def optimizer(rate):
        return optax.chain(optax.sgd(rate), optax.scale_by_backtracking_linesearch(60))

    steps = random_trajectory(next_value=np.zeros((6, 4)), value=np.zeros((6, 4)))
    steps = steps.replace(log_prob=linear.chosen(linear.log_softmax(steps.obs), steps.action))
    ppo = rljax.PPO(**ONE_STEP | dict(learning_rate=1000.0, optimizer=optimizer))
    state, first = update(ppo, steps)
    assert LEARNER.update(KEY, state, steps)[1]["loss"] < first["loss"]


def test_a_schedule_counts_updates_and_new_values_compile_nothing():
    steps = random_trajectory()
    options = ONE_STEP | dict(learning_rate=rljax.anneal(1, 0.0, 2))
    states = [LEARNER.init(KEY, rljax.PPO(**options), OBS)]
    states.append(LEARNER.update(KEY, states[0], steps)[0])
    with compilations() as compiled:
        for _ in range(2):
            states.append(LEARNER.update(KEY, states[-1], steps)[0])
        other = rljax.PPO(**ONE_STEP | dict(learning_rate=rljax.anneal(0.5, 0.5, 9.0)))
        halved, _ = LEARNER.update(KEY, states[1].replace(algorithm=other), steps)
    assert not compiled
    assert_close(states[1].params, update(rljax.PPO(**ONE_STEP), steps)[0].params)
    assert_close(states[2].params, halved.params)
    assert_close(states[3].params, states[2].params, 0)
    assert states[3].iteration == 3


@pytest.mark.parametrize("field", ["value", "next_value"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_value_skips_the_update_and_training_goes_on(field, bad):
    zeros = np.zeros((6, 4), np.float32)
    steps = random_trajectory(terminated=zeros > 0, value=zeros, next_value=zeros)
    state = LEARNER.init(KEY, rljax.PPO(), OBS)
    spoilt = getattr(steps, field).copy()
    spoilt[2, 1] = bad
    after, metrics = LEARNER.update(KEY, state, steps.replace(**{field: spoilt}))
    assert metrics["skipped_updates"] == 16
    assert_close((after.params, after.opt_state), (state.params, state.opt_state), 0)
    after, metrics = LEARNER.update(KEY, after, steps)
    assert metrics["skipped_updates"] == 0
    assert 0 < distance(after.params, state.params) < 1


def test_a_nan_gradient_of_a_finite_loss_skips_only_its_minibatch():
    class Kinked(rljax.PPO):
        def loss(self, key, params, apply, batch):
            loss, metrics = super().loss(key, params, apply, batch)
            return loss + jnp.sqrt(batch.extras + 0 * params["v"][0]), metrics

    extras = np.arange(24.0).reshape(6, 4)
    state, metrics = update(Kinked(), random_trajectory(extras=extras))
    assert metrics["skipped_updates"] == 4
    assert 0 < distance(state.params, PARAMS) < 1
    assert all(np.isfinite(x) for x in metrics.values())


def test_masked_rows_are_quiet_and_an_empty_mask_changes_nothing():
    steps, ppo = random_trajectory(), rljax.PPO(entropy_coef=0.01)
    mask = np.random.default_rng(0).random((6, 4)) < 0.6
    with jax.debug_nans(True):
        spoilt = update(ppo, linear.spoil(steps, mask))
    assert_close(spoilt, update(ppo, steps.replace(mask=mask)), 0)

    state, metrics = update(ppo, linear.spoil(steps, np.zeros_like(mask)))
    assert_close(
        (state.params, state.opt_state), (PARAMS, LEARNER.init(KEY, ppo, OBS).opt_state), 0
    )
    assert not any(metrics.values())


def test_masked_rows_add_nothing_to_the_entropy_bonus_or_the_value_loss():
    steps, ppo = random_trajectory(), rljax.PPO(entropy_coef=0.5, **ONE_STEP)
    padded = steps.replace(mask=np.broadcast_to(np.arange(4) < 2, (6, 4)))
    assert_close(update(ppo, padded), update(ppo, jax.tree.map(lambda x: x[:, :2], steps)))


def test_terminated_episodes_need_no_successor_but_cut_ones_do():
    ends = np.zeros((6, 4), bool)
    ends[[2, 5]] = True
    steps = random_trajectory(terminated=ends, truncated=np.zeros_like(ends))
    steps = steps.replace(next_obs=np.roll(steps.obs, -1, 0))
    ppo = rljax.PPO(**ONE_STEP)
    assert_close(update(ppo, steps.replace(next_obs=None)), update(ppo, steps))
    with pytest.raises(ValueError, match="next_obs or next_value"):
        update(ppo, steps.replace(next_obs=None, terminated=steps.truncated, truncated=ends))


def test_a_recurrent_carry_is_reset_after_an_end_and_held_over_a_masked_step():
    def apply(params, obs, carry):
        carry = 0.5 * carry + obs[0]
        return rljax.Categorical(params["w"][0] * carry), carry, carry

    class Report(rljax.PPO):
        def loss(self, key, params, apply, batch):
            loss, metrics = super().loss(key, params, apply, batch)
            fields = dict(h=apply(params, batch.obs).value, next=batch.next_value)
            rows = {f"{k}{t}": x[t, 0] for k, x in fields.items() for t in (0, 1, 2, 4)}
            return loss, metrics | rows

    x = np.array([1, 2, 3, np.nan, 4], np.float32).reshape(5, 1, 1)
    steps = random_trajectory(
        shape=(5, 1),
        obs=x,
        next_obs=x + 10,
        terminated=np.zeros((5, 1)),
        truncated=np.eye(5)[:, 1:2],
        mask=np.isfinite(x[..., 0]),
    )
    learner = rljax.Learner(rljax.RecurrentNetwork(linear.NETWORK.init, apply, 0.0))
    _, metrics = update(Report(**ONE_STEP), steps, learner)
    assert [metrics[f"h{t}"] for t in (0, 1, 2, 4)] == [1, 2.5, 3, 5.5]
    assert [metrics[f"next{t}"] for t in (0, 1, 2, 4)] == [11.5, 13.25, 14.5, 16.75]
    assert metrics["approx_kl"] == 0

    with pytest.raises(ValueError, match=r"num_minibatches=4 exceeds the 1 whole sequences"):
        update(rljax.PPO(), steps, learner)


def test_lists_half_precision_and_strict_promotion():
    # Optax's Adam itself fails under strict promotion.
    ppo = rljax.PPO(value_clip_epsilon=0.2, num_minibatches=5, optimizer=optax.sgd)
    steps = random_trajectory()
    steps = steps.replace(reward=steps.reward.astype(np.float16))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        strict = update(ppo, steps.replace(terminated=steps.terminated.astype(int).tolist()))
    assert_close(strict, update(ppo, steps.replace(reward=steps.reward.astype(np.float32))))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(reward=np.zeros((6, 4, 1))), r"reward.*\(6, 4, 1\)"),
        (dict(value=np.zeros((6, 1))), r"reward \(6, 4\).*value \(6, 1\)"),
        (dict(obs=np.zeros((4, 6, 3))), r"obs \(4, 6, 3\)"),
        (dict(action={"a": np.zeros((6, 4), int)}), "action must have the structure"),
        (dict(initial_carry=np.zeros(4)), "not recurrent"),
        (dict(terminated=np.full((6, 4), 0.99)), "terminated must hold only"),
    ],
)
def test_a_bad_trajectory_is_refused_by_name(fields, message):
    with pytest.raises((AssertionError, ValueError), match=message):
        update(rljax.PPO(), random_trajectory(**fields))


def test_a_broken_subclass_is_told_what_is_wrong():
    class Reduces(rljax.PPO):
        def loss(self, key, params, apply, batch):
            return super().loss(key, params, apply, batch)[0].mean(), {}

    class Adapts(rljax.PPO):
        def after_update(self, metrics):
            return {"learning_rate": 0.1}

    class Named(rljax.PPO):
        kind: str = "a"

    with pytest.raises(ValueError, match="one loss a step"):
        update(Reduces(), random_trajectory())
    with pytest.raises(ValueError, match="'learning_rate' is scheduled"):
        update(Adapts(learning_rate=rljax.anneal(1.0, 0.0, 3)), random_trajectory())
    with pytest.raises(TypeError, match=r"kind.*rljax\.static"):
        update(Named(), random_trajectory())
    with pytest.raises(TypeError, match=r"learning_rate.*rljax\.anneal"):
        rljax.PPO(learning_rate=optax.linear_schedule(1.0, 0.0, 3))
    with pytest.raises(TypeError, match="function of the learning rate"):
        rljax.PPO(optimizer=optax.sgd(0.1))


def test_an_overflow_in_the_optimiser_undoes_the_update():
    algorithm = rljax.VPG(
        optimizer=optax.sgd, learning_rate=1e30, max_grad_norm=None, normalize_advantages="none"
    )
    steps = random_trajectory()
    state, metrics = update(algorithm, steps.replace(reward=1e12 * steps.reward))
    assert metrics["skipped_updates"] == 1
    assert_close(state.params, PARAMS, 0)


@pytest.mark.parametrize("with_unroll", [False, True])
def test_a_loss_sees_each_successor_with_the_carry_after_its_step(with_unroll):
    def apply(params, obs, carry):
        return rljax.Categorical(params), carry + obs, carry + obs

    def unroll(params, obs, carry, starts, mask):
        return (rljax.Categorical(jnp.tile(params, (4, 1))), carry + obs.cumsum()), carry

    class Probe(rljax.VPG):
        def loss(self, key, params, apply, batch):
            same = apply(params, batch.next_obs).value
            doubled = apply(params, 2 * batch.next_obs, successors=True).value
            errors = dict(same=same - batch.extras[0], doubled=doubled - batch.extras[1])
            return 0 * same, jax.tree.map(jnp.abs, errors)

    obs, zeros = np.arange(1.0, 5)[:, None], np.zeros((4, 1))
    # The third step ends its episode, whose final observation is still seen with its memory.
    steps = rljax.Trajectory(
        obs=obs, next_obs=obs + 1, action=zeros.astype(int), reward=zeros, terminated=zeros,
        truncated=obs == 3, extras=tuple(np.array([[3, 6, 10, 9], [5, 9, 14, 14]])[..., None]),
    )  # fmt: skip
    options = dict(unroll=unroll) if with_unroll else {}
    learner = rljax.Learner(rljax.RecurrentNetwork(lambda *_: jnp.zeros(2), apply, 0.0, **options))
    _, metrics = learner.update(KEY, learner.init(KEY, Probe(), 0.0), steps)
    assert metrics["same"] == metrics["doubled"] == metrics["skipped_updates"] == 0
