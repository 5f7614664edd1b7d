"""The set-ups whose files are in version-3/. Run with commit 4c96f7c's rljax, this writes them.

Only what the manual shows is used here, so that they can be built again in every release.
"""

import dataclasses
from pathlib import Path

import jax
import numpy as np

import rljax
from tests.storage.released_2 import Heater, behaviour, run_command, waves, write_expected

FOLDER = Path(__file__).parent / "version-3"
# Muon took only the kernels of 16 outputs or more.
SMALL = ("--num-envs", "4", "--rollout-length", "16", "--hidden-sizes", "16", "--steps", "512")
WATCHED = (*SMALL, "--eval-every", "128", "--eval-episodes", "4")
COMMANDS = {
    "recipe": ("train", "Pendulum-v1", *WATCHED, "--env-option", "max_episode_steps=24"),
    "host": ("train", "gymnasium:FrozenLake-v1", *WATCHED),
    "sweep": (
        *("sweep", "CartPole-v1", *SMALL, "--num-seeds", "2"),
        *("--learning-rate", "0.003", "0.01"),
    ),
}
OBSERVATIONS = {
    "recipe": list(waves(3, 3)),
    "host": list(np.eye(16, dtype=np.float32)[[0, 1, 4]]),
    "sweep": list(0.1 * waves(3, 4)),
}


class Dial(Heater):
    """Float, int32 and uint8 features, and a head that is wide enough for Muon."""

    action_space = rljax.Discrete(16)

    def step(self, key, t, action):
        return super().step(key, t, 15.0 + action[None])


class Screen(Dial):
    """A picture whose channels come first, and a stack of frames."""

    def observe(self, xp, t):
        shapes = {"picture": (3, 32, 32), "frames": (2, 2, 2, 3)}
        cells = {name: xp.arange(np.prod(x)).reshape(x) for name, x in shapes.items()}
        return {name: ((37 * t + 7 * x) % 251).astype(np.uint8) for name, x in cells.items()}


class Tuned(rljax.PPO):
    """The manual's algorithm that learns its entropy bonus."""

    def init_state(self, key, state, obs, shape):
        state = super().init_state(key, state, obs, shape)
        return state.replace(learned=state.learned | {"bonus": 0.0})

    def loss(self, key, params, apply, batch):
        loss, metrics = super().loss(key, params, apply, batch)
        return loss - self.learned["bonus"] * metrics["entropy"], metrics

    def finish(self, key, state, apply, batch, metrics):
        state, metrics = super().finish(key, state, apply, batch, metrics)
        bonus = state.learned["bonus"] + 0.01 * (1 - metrics["entropy"])
        return state.replace(learned=state.learned | {"bonus": bonus}), metrics | {"bonus": bonus}


def observations(env):
    return [env.observe(np, t) for t in range(3)]


def recipe(env, kind, normalize_obs=True, **options):
    network = kind(env.action_space, layer_norm=True, activation=jax.nn.relu, **options)
    trainer, ppo, _ = rljax.recipe(
        env, 320, network=network, num_envs=4, rollout_length=8, normalize_obs=normalize_obs
    )
    return trainer, ppo, observations(env)


def frozen():
    env = Heater()
    network = rljax.mlp(env.action_space, hidden_sizes=(4,))
    network = dataclasses.replace(network, frozen=lambda path: path.startswith("actor/dense"))
    trainer = rljax.Trainer(
        env, network, rollout_length=8, normalize_obs=True, normalize_rewards=True
    )
    return trainer, Tuned(learning_rate=0.01, num_minibatches=1, num_epochs=2), observations(env)


def wrapped():
    """Only a bare built-in network standardised its integers."""
    env = Heater()
    inner = rljax.mlp(env.action_space, hidden_sizes=(4,))
    network = rljax.Network(lambda *x: [inner.init(*x)], lambda p, obs: inner.apply(p[0], obs))
    trainer = rljax.Trainer(env, network, rollout_length=8, normalize_obs=True)
    return trainer, rljax.PPO(num_minibatches=1, num_epochs=2), observations(env)


# Each gives a trainer, an algorithm and three observations.
TRAINERS = {
    "integers": lambda: recipe(Dial(), rljax.mlp, hidden_sizes=(16,)),
    "frozen": frozen,
    "wrapped": wrapped,
    "channels_first": lambda: recipe(
        Screen(), rljax.cnn, normalize_obs=False, convolutions=((2, 2, 16),), hidden_sizes=(4,)
    ),
}


def write():
    expected = {}
    for name, make in TRAINERS.items():
        trainer, algorithm, obs = make()
        state, _ = trainer.run(trainer.init(jax.random.key(0), algorithm), 5)
        rljax.save(FOLDER / f"trainer-{name}.safetensors", state)
        if name == "wrapped":
            rljax.save(FOLDER / "collected.safetensors", trainer.collect(state))
        expected[f"trainer-{name}"] = behaviour(*trainer.policy(state), obs)
    for name, words in COMMANDS.items():
        run_command(words, FOLDER / name)
        trainer, state = rljax.load_run(FOLDER / name)
        expected[name] = behaviour(*trainer.policy(state), OBSERVATIONS[name])
    write_expected(FOLDER, expected)


if __name__ == "__main__":
    write()
