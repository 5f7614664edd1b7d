"""An algorithm's own state and hooks, and frozen weights, through `Learner`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import rljax
from tests.learning import linear, wide
from tests.learning.linear import KEY, LEARNER, OBS, ONE_STEP, PARAMS, random_trajectory, update
from tests.support import assert_close, compilations, distance

PLACEMENTS = {
    "one device": dict,
    "mesh": lambda: dict(mesh=wide.mesh_of((4,), "Explicit")),
    "split": lambda: dict(mesh=wide.mesh_of((4,), "Auto"), param_specs=lambda *_: P()),
}


class Bonus(rljax.PPO):
    """Adds the last update's mean reward and a draw to every reward, and records what it saw."""

    rate: float = rljax.anneal(1.0, 0.0, 4)

    def init_state(self, key, state, obs, shape):
        state = super().init_state(key, state, obs, shape)
        return state.replace(learned=state.learned | dict(mean=0.5, count=0, best=-jnp.inf))

    def prepare(self, key, state, apply, trajectory):
        learned = state.learned | {"count": state.learned["count"] + 1}
        bonus = state.learned["mean"] + jax.random.uniform(key)
        reward = trajectory.reward + bonus + 0 / trajectory.weight
        return state.replace(learned=learned), trajectory.replace(reward=reward)

    def advantages(self, trajectory):
        centred = trajectory.reward - trajectory.reward.mean(1, keepdims=True)
        return centred * self.replace(gamma=0.0).learned["count"], trajectory.reward

    def finish(self, key, state, apply, batch, metrics):
        value = rljax.masked_mean(apply(state.params, batch.obs).value, batch.mask)
        learned = state.learned | {"mean": rljax.masked_mean(batch.target, batch.mask)}
        added = dict(value=value, now=self.rate, next=state.algorithm.rate(state.iteration))
        return state.replace(learned=learned), metrics | added | {"top": batch.advantage.max()}

    def after_update(self, metrics):
        return {"clip_epsilon": metrics["next"] * self.learned["count"] / 10}


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_hooks_run_in_order_on_the_whole_batch_with_one_key(placement):
    steps, learner = wide.uneven(), rljax.Learner(linear.NETWORK, **PLACEMENTS[placement]())
    state, metrics = update(Bonus(**ONE_STEP, num_microbatches=2), steps, learner)

    draw = state.learned["mean"] - steps.reward[steps.mask].mean() - 0.5
    reward = np.where(steps.mask, steps.reward + 0.5 + draw, 0)
    assert 0 < draw < 1 and metrics["skipped_updates"] == 0
    assert_close(metrics["top"], (reward - reward.mean(1, keepdims=True))[steps.mask].max())
    assert_close(metrics["value"], (steps.obs[steps.mask] @ np.asarray(state.params["v"])).mean())
    assert_close((metrics["now"], metrics["next"], state.algorithm.clip_epsilon), (1, 0.75, 0.075))
    assert state.learned["count"].dtype == np.int32 and state.learned["best"] == -np.inf
    assert_close((state, metrics)[0].params, update(Bonus(**ONE_STEP), steps)[0].params)


@pytest.mark.parametrize("name", ["prepare", "finish"])
def test_a_hook_that_spoils_its_state_is_undone_and_counted(name):
    def spoil(self, key, state, apply, *others):
        state.learned["count"] += 1
        params = state.params | {"v": state.params["v"] / self.divisor}
        return state.replace(params=params), others[-1]

    class Spoils(rljax.PPO):
        divisor: float = 1.0
        init_state = staticmethod(lambda key, state, *_: state.replace(learned={"count": 0}))

    setattr(Spoils, name, spoil)
    (good, _), (bad, metrics) = (
        update(Spoils(divisor=x, **ONE_STEP), random_trajectory()) for x in (1, 0)
    )
    assert (good.learned["count"], bad.learned["count"], metrics["skipped_updates"]) == (1, 0, 1)
    assert_close(bad.params, good.params, 0)


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda state, metrics: state, r"must return \(state, metrics\)"),
        (lambda state, m: (state.replace(learned={"x": 1.0}), m), "learned/x.*init_state"),
        (lambda s, m: (s.replace(params=s.params | {"v": 0.0}), m), r"params/v.*\[3\]"),
        (lambda state, m: (state, m | {"loss": 0.0}), "'loss', which would replace"),
        (lambda state, m: (state, {"x": jnp.ones(2)}), "'x' must be a scalar"),
    ],
)
def test_a_broken_hook_is_told_what_is_wrong(finish, message):
    class Broken(rljax.VPG):
        def finish(self, key, state, apply, batch, metrics):
            return finish(state, metrics)

    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: update(Broken(), random_trajectory()))


@pytest.mark.parametrize("name", ["learned", "prepare", "finish", "init_state", "make_optimizer"])
def test_a_field_with_the_name_of_a_hook_is_refused(name):
    kind = type("Mine", (rljax.PPO,), {"__annotations__": {name: float}, name: 0.5})
    with pytest.raises(TypeError, match=f"{name} is a name of Algorithm's own"):
        kind()


def test_a_declared_baseline_is_honoured_and_a_misspelt_one_refused():
    class Mine(rljax.PPO):
        baseline: str = rljax.static("linear")

    assert update(Mine(), random_trajectory())[0].learned["baseline"].any()
    with pytest.raises(ValueError, match=r"baseline.*'linaer'"):
        Mine(baseline="linaer")


@pytest.mark.parametrize("inject", [False, True])
def test_the_optimiser_follows_a_scheduled_field(inject):
    def decay(rate, weight):
        return optax.chain(optax.set_to_zero(), optax.add_decayed_weights(-rate * weight))

    class Decays(rljax.VPG):
        weight: float = 0.0

        def make_optimizer(self, rate):
            return (optax.inject_hyperparams(decay) if inject else decay)(rate, self.weight)

    state, _ = update(Decays(learning_rate=1, weight=rljax.anneal(0.5, 0, 2)), random_trajectory())
    with compilations() as compiled:
        state, _ = LEARNER.update(KEY, state, random_trajectory())
    assert_close(state.params["v"], PARAMS["v"] * 0.5 * 0.75)
    assert not compiled


def test_apply_in_a_hook_takes_the_memory_of_a_microbatch_with_its_gradient_too():
    class Looks(rljax.PPO):
        def finish(self, key, state, apply, batch, metrics):
            grads = jax.grad(lambda p: (apply(p, batch.next_obs).value ** 2).mean())(state.params)
            return state, {"norm": optax.tree.norm(grads)}

    learner = rljax.Learner(rljax.mlp(rljax.Discrete(4), hidden_sizes=(256,)))
    state = jax.eval_shape(learner.init, KEY, Looks(num_microbatches=8), OBS)
    program = jax.jit(learner.update).lower(KEY, state, random_trajectory(shape=(64, 128)))
    assert program.compile().memory_analysis().temp_size_in_bytes < 64 * 128 * 256 * 4 / 2


def test_log_probs_in_a_hook_need_no_logits_of_the_whole_batch():
    class Scores(rljax.VPG):
        def prepare(self, key, state, apply, steps):
            policy = apply(state.params, steps.obs).distribution
            reward = policy.log_prob(steps.action) + policy.entropy()
            return state, steps.replace(reward=reward)

    learner = rljax.Learner(rljax.mlp(rljax.Discrete(1000), hidden_sizes=(4,)))
    state = jax.eval_shape(learner.init, KEY, Scores(num_microbatches=32), OBS)
    program = jax.jit(learner.update).lower(KEY, state, random_trajectory(shape=(64, 128)))
    assert program.compile().memory_analysis().temp_size_in_bytes < 64 * 128 * 1000 * 4 / 2


def with_base(network):
    """The same function, from a frozen half-precision matrix, a frozen integer and the rest."""

    def init(key, obs):
        base = {"eye": jnp.eye(3, dtype=jnp.bfloat16), "one": jnp.int32(1)}
        return {"base": base, "own": network.init(key, obs)}

    def apply(params, obs):
        return network.apply(params["own"], params["base"]["eye"] @ obs * params["base"]["one"])

    return rljax.Network(init, apply, frozen=lambda path: path.startswith("base/"))


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_frozen_leaf_is_in_no_norm_and_comes_back_as_the_same_array(placement, tmp_path):
    ppo, steps = wide.ADAM.replace(max_grad_norm=0.1), wide.uneven()
    learner = rljax.Learner(with_base(linear.NETWORK), **PLACEMENTS[placement]())
    start = learner.init(KEY, ppo, OBS)
    state, metrics = learner.update(KEY, start, steps)
    expected, expected_metrics = update(ppo, steps)
    assert_close((state.params["own"], metrics), (expected.params, expected_metrics))
    for name, dtype in ("eye", jnp.bfloat16), ("one", jnp.int32):
        assert state.params["base"][name] is start.params["base"][name]
        assert state.params["base"][name].dtype == dtype

    lone = rljax.Learner(with_base(linear.NETWORK))
    rljax.save(tmp_path / "state", state)
    loaded = rljax.load(tmp_path / "state", like=jax.eval_shape(lone.init, KEY, ppo, OBS))
    assert_close(*(jax.tree.leaves(x.opt_state) for x in (loaded, expected)))


def test_the_optimiser_sees_none_for_a_frozen_leaf_and_a_hook_may_replace_it():
    class Doubles(rljax.PPO):
        def finish(self, key, state, apply, batch, metrics):
            return state.replace(params=state.params | {"v": 2 * state.params["v"]}), metrics

    network = dataclasses.replace(linear.NETWORK, frozen=lambda path: path == "v")
    state, _ = update(Doubles(optimizer=optax.adamw), random_trajectory(), rljax.Learner(network))
    assert state.opt_state[0].mu["v"] is None and distance(state.params["w"], PARAMS["w"]) > 1e-4
    assert_close(state.params["v"], 2 * PARAMS["v"], 0)
    for ppo in Doubles(optimizer=optax.adamw), rljax.PPO():
        with pytest.raises(ValueError, match="other frozen leaves"):
            LEARNER.update(KEY, rljax.Learner(network).init(KEY, ppo, OBS), random_trajectory())
    with pytest.warns(UserWarning, match="frozen is true of no path"):
        typo = dataclasses.replace(network, frozen=lambda path: path == "V")
        jax.eval_shape(rljax.Learner(typo).init, KEY, rljax.PPO(), OBS)
