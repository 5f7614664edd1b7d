"""`examples/ppg.py`."""

import jax
import numpy as np
import pytest

import rljax
from examples.ppg import PPG, Auxiliary, with_aux_head
from tests.examples import critics
from tests.examples.combinations import FRESH, PLAIN, SIZES, check_combinations, small_gru
from tests.learning.linear import KEY
from tests.support import assert_close, distance

ENV = critics.Noise()
NETWORK = with_aux_head(small_gru(ENV, shared=True))


@pytest.mark.slow
def test_the_phase_is_a_step_on_each_kept_rollout_with_its_own_memory():
    trainer = rljax.Trainer(ENV, NETWORK, **SIZES, normalize_obs=True)
    options = dict(network=NETWORK, period=2, auxiliary=Auxiliary(**PLAIN, max_grad_norm=None))
    state, rollouts = trainer.init(KEY, PPG(**options, learning_rate=0)), []
    for i in range(4):
        before, (state, steps) = state, trainer.collect(state)
        rollouts.append((steps, trainer.advantages(state, steps)[1]))
        state, _ = trainer.update(state, steps)
        assert (distance(state.params, before.params) > 0) == (i % 2 == 1)

    def step(params, carry, row):
        raw, ended, target = row
        stats = before.obs_stats
        _, value, carry, aux = NETWORK.apply(params, (raw - stats.mean) / stats.var**0.5, carry)
        carry = jax.tree.map(lambda x: x * ~ended, carry)
        return carry, ((value - target) ** 2 + (aux - target) ** 2) / 2

    # At the first step, the KL has no gradient.
    def loss(params):
        scan = jax.vmap(lambda *x: jax.lax.scan(lambda *y: step(params, *y), *x)[1], (0, 1))
        rows = [(x.initial_carry, (x.raw_obs, x.terminated | x.truncated, y)) for x, y in rollouts]
        return sum(scan(*x).mean() for x in rows[2:]) / 2

    grads = jax.jit(jax.grad(loss))(before.params)
    assert_close(state.params, jax.tree.map(lambda x, g: x - 0.1 * g, before.params, grads), 1e-4)


@pytest.mark.slow
def test_with_a_memory_it_is_swept_split_and_resumed(tmp_path):
    ppg = PPG(**PLAIN, network=NETWORK, period=2, auxiliary=Auxiliary(**PLAIN))
    settings = rljax.grid(ppg, value_coef=[0.1, 0.5])
    check_combinations(ENV, NETWORK, settings, tmp_path, normalize_obs=True)


@pytest.mark.slow
def test_the_phase_teaches_the_value_and_holds_the_policy_still():
    env = rljax.envs.make("CartPole-v1")
    network = with_aux_head(rljax.mlp(env.action_space, shared=True))
    trainer = rljax.Trainer(env, network, num_envs=16, normalize_obs=True, normalize_rewards=True)
    ppg = PPG(network=network, period=8, learning_rate=2e-3)
    apply = jax.jit(jax.vmap(jax.vmap(network.apply, (None, 0)), (None, 0)))
    returns = []
    for key in jax.random.split(FRESH, 3):
        state, steps = trainer.collect(trainer.run(trainer.init(key, ppg), 7)[0])
        target, (policy, _, aux) = (
            trainer.advantages(state, steps)[1],
            apply(state.params, steps.obs),
        )
        kls = []
        for clone_coef in 0.0, 1.0:
            own = ppg.replace(
                learning_rate=0, auxiliary=ppg.auxiliary.replace(clone_coef=clone_coef)
            )
            after, _ = trainer.update(state.replace(algorithm=own), steps)
            moved, _, taught = apply(after.params, steps.obs)
            kls.append(policy.kl(moved).mean())
        assert np.mean((taught - target) ** 2) < np.mean((aux - target) ** 2) / 2
        assert kls[1] < kls[0] / 2
        state, _ = trainer.run(after.replace(algorithm=ppg), 56)
        returns.append(float(trainer.evaluate(FRESH, state)["episode_return"].mean()))
    print(f"greedy returns: {returns}")
    assert np.median(returns) > 300
