"""PPO for discrete actions in the form that scripts usually have, to be timed beside rljax.

It has Flax's layers, Distrax's distribution, a scan for the advantages, and a full shuffle in each
epoch. As in those scripts, a time limit counts as an end.
"""

from collections.abc import Callable
from typing import Any

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

EPOCHS = MINIBATCHES = 4
RATE, GAMMA, LAMBDA, CLIP, ENTROPY = 2.5e-4, 0.99, 0.95, 0.2, 0.01
Function = Callable[..., Any]


class ActorCritic(nn.Module):
    num_actions: int

    @nn.compact
    def __call__(self, obs: jax.Array) -> tuple[distrax.Categorical, jax.Array]:
        def tower(size: int, gain: float) -> jax.Array:
            x = obs
            for _ in range(2):
                x = nn.tanh(nn.Dense(64, kernel_init=nn.initializers.orthogonal(2**0.5))(x))
            return nn.Dense(size, kernel_init=nn.initializers.orthogonal(gain))(x)

        return distrax.Categorical(tower(self.num_actions, 0.01)), tower(1, 1.0)[..., 0]


def build(reset: Function, step: Function, num_actions: int, length: int) -> tuple[Function, ...]:
    """Returns `init(key) -> runner` and `run(runner, iterations) -> (runner, mean rewards)`.

    `reset(key)` gives `(obs, env_state)` for a batch, with a row of `obs` for each agent, and
    `step(key, env_state, action)` gives `(obs, env_state, reward, done)` and resets by itself.
    """
    network = ActorCritic(num_actions)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(RATE, eps=1e-5))

    def init(key: jax.Array) -> Any:
        key, network_key, reset_key = jax.random.split(key, 3)
        obs, env_state = reset(reset_key)
        params = network.init(network_key, obs[0])
        state = TrainState.create(apply_fn=network.apply, params=params, tx=optimizer)
        return state.replace(step=jnp.int32(0)), env_state, obs, key

    def act(runner: Any, _: None) -> Any:
        state, env_state, obs, key = runner
        key, action_key, step_key = jax.random.split(key, 3)
        policy, value = network.apply(state.params, obs)
        action = policy.sample(seed=action_key)
        next_obs, env_state, reward, done = step(step_key, env_state, action)
        row = obs, action, policy.log_prob(action), value, reward, done
        return (state, env_state, next_obs, key), row

    def backwards(later: Any, row: Any) -> Any:
        (advantage, next_value), (value, reward, done) = later, row
        error = reward + GAMMA * next_value * (1 - done) - value
        advantage = error + GAMMA * LAMBDA * (1 - done) * advantage
        return (advantage, value), advantage

    def loss(params: Any, batch: Any) -> jax.Array:
        obs, action, old_log_prob, old_value, advantage, target = batch
        policy, value = network.apply(params, obs)
        near = old_value + (value - old_value).clip(-CLIP, CLIP)
        critic = 0.5 * jnp.maximum((value - target) ** 2, (near - target) ** 2).mean()
        ratio = jnp.exp(policy.log_prob(action) - old_log_prob)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage).mean()
        return 0.5 * critic - gain - ENTROPY * policy.entropy().mean()

    def descend(state: TrainState, batch: Any) -> Any:
        return state.apply_gradients(grads=jax.grad(loss)(state.params, batch)), None

    def iterate(runner: Any, _: None) -> Any:
        (state, env_state, obs, key), rows = jax.lax.scan(act, runner, length=length)
        last = network.apply(state.params, obs)[1]
        _, advantage = jax.lax.scan(backwards, (0 * last, last), rows[3:], reverse=True, unroll=8)
        batch = *rows[:4], advantage, advantage + rows[3]

        def epoch(state: TrainState, key: jax.Array) -> Any:
            order = jax.random.permutation(key, advantage.size).reshape(MINIBATCHES, -1)
            shuffled = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[order], batch)
            return jax.lax.scan(descend, state, shuffled)

        keys = jax.random.split(key, 1 + EPOCHS)
        state, _ = jax.lax.scan(epoch, state, keys[1:])
        return (state, env_state, obs, keys[0]), rows[4].mean()

    def run(runner: Any, iterations: int) -> Any:
        return jax.lax.scan(iterate, runner, length=iterations)

    return jax.jit(init), jax.jit(run, static_argnums=1)
