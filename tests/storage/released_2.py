"""The set-ups whose files are in version-2/. Run with commit 2658886's rljax, this writes them.

Only what the manual shows is used here, so that they can be built again in every release.
"""

import contextlib
import dataclasses
import json
import runpy
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

import rljax

FOLDER = Path(__file__).parent / "version-2"
SMALL = ("--num-envs", "4", "--rollout-length", "16", "--hidden-sizes", "4", "--steps", "512")
GAME = ("train", "pgx:tic_tac_toe", *SMALL, "--num-minibatches", "2", "--eval-episodes", "20")
COMMANDS = {
    "opponent": (*GAME, "--seed", "1"),
    "game": (*GAME, "--eval-every", "128", "--opponent", "opponent"),
    "watched": ("train", "Pendulum-v1", *SMALL, "--eval-every", "128", "--eval-episodes", "4"),
    "sweep": (
        *("sweep", "Pendulum-v1", *SMALL, "--num-seeds", "2", "--num-minibatches", "2"),
        *("--learning-rate", "0.003", "0.01", "--env-option", "gravity=3.7", "gravity=9.8"),
        "max_episode_steps=16",
    ),
}


def waves(*shape):
    return np.sin(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape)


def readings(xp, t):
    """A float far from 0, an integer near 1,000, a board of codes and a picture."""
    cells = xp.arange(16).reshape(4, 4)
    return {
        "warmth": (20 + 3 * xp.sin(t + xp.arange(2))).astype(np.float32),
        "count": (1000 + t + xp.arange(1)).astype(np.int32),
        "board": ((t + cells[0]) % 3).astype(np.uint8),
        "picture": ((37 * t + 15 * cells) % 256).astype(np.uint8),
    }


@dataclasses.dataclass(frozen=True)
class Heater:
    """Pays for a setting near 21. With `entry`, the observation is that one array."""

    entry: str | None = None
    action_space = rljax.Box(15.0, 25.0, (2,))

    def observe(self, xp, t):
        return readings(xp, t) if self.entry is None else readings(xp, t)[self.entry]

    def reset(self, key):
        t = jax.random.randint(key, (), 0, 4)
        return t, self.observe(jnp, t)

    def step(self, key, t, action):
        reward = -jnp.abs(action - 21).sum()
        return t + 1, rljax.TimeStep(
            obs=self.observe(jnp, t + 1),
            reward=reward,
            terminated=False,
            truncated=t >= 6,
            info={"cold": action[0] < 18},
        )


def sharding():
    def param_specs(path, shape):
        return P(None, "model") if len(shape) == 2 and shape[1] == 4 else P()

    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"))
    return dict(mesh=mesh, param_specs=param_specs, batch_axes="data")


def ppo(**fields):
    return rljax.PPO(**dict(learning_rate=0.01, num_minibatches=1, num_epochs=2) | fields)


def heater(entry=None, kind=rljax.mlp, **options):
    env = Heater(entry)
    network = kind(env.action_space, hidden_sizes=(4,), **options)
    trainer = rljax.Trainer(
        env, network, rollout_length=8, normalize_obs=True, normalize_rewards=True
    )
    return trainer, ppo(), [env.observe(np, t) for t in range(3)]


def cartpole(algorithm, name="CartPole-v1", kind=rljax.mlp, network=None, **options):
    env = rljax.envs.make(name)
    network = kind(env.action_space, hidden_sizes=(4,), **network or {})
    trainer = rljax.Trainer(env, network, rollout_length=16, normalize_obs=True, **options)
    return trainer, algorithm, list(0.1 * waves(3, 4))


# Each gives a trainer, an algorithm and three observations.
TRAINERS = {
    "units": heater,
    "squashed": lambda: heater(
        kind=rljax.cnn, convolutions=((2, 2, 2),), continuous="tanh", state_dependent_scale=True
    ),
    "integers": lambda: heater("board", continuous="beta"),
    "linear": lambda: cartpole(
        rljax.VPG(learning_rate=0.01, baseline="linear"), network={"critic": False}
    ),
    "desired_kl": lambda: cartpole(ppo(learning_rate=1e-3, num_epochs=4, desired_kl=0.01)),
    "overlap": lambda: cartpole(
        ppo(vtrace=True), "gymnasium:CartPole-v1", rljax.gru, {"carry_size": 2}, overlap=True
    ),
    "sharded": lambda: cartpole(ppo(), **sharding()),
}


def half_precision():
    def init(key, obs):
        shapes = {"actor": (3, 2), "critic": (3,)}
        return {name: 0.3 * jax.random.normal(key, x, jnp.bfloat16) for name, x in shapes.items()}

    def apply(params, obs):
        assert params["actor"].dtype == params["critic"].dtype == jnp.bfloat16
        return rljax.Categorical(obs @ params["actor"]), obs @ params["critic"]

    return rljax.Network(init, apply)


def small(**options):
    return rljax.mlp(rljax.Discrete(2), hidden_sizes=(4,), **options)


# Each gives a network, an algorithm and the learner's options. The default Adam's moments were
# stored as one flat vector, but leaf by leaf for sharded parameters, as any other optimiser's were.
LEARNERS = {
    "bfloat16": lambda: (half_precision(), ppo(learning_rate=0.05), {}),
    "adamw": lambda: (small(), ppo(optimizer=optax.adamw), {}),
    "flat_adamw": lambda: (small(), ppo(optimizer=lambda x: optax.flatten(optax.adamw(x))), {}),
    "linear": lambda: (small(critic=False), rljax.VPG(learning_rate=0.01, baseline="linear"), {}),
    "sharded": lambda: (small(), ppo(), sharding()),
}


def trajectory(phase):
    """With one minibatch and fixed data, an update depends on no random stream."""
    steps = np.arange(12).reshape(6, 2)
    return rljax.Trajectory(
        obs=waves(6, 2, 3),
        action=steps % 3 % 2,
        reward=np.cos(steps + phase, dtype=np.float32),
        terminated=steps % 6 >= 4,
        truncated=steps < 0,
    )


def observations(folder):
    if COMMANDS[folder][1] == "Pendulum-v1":
        return list(waves(3, 3))
    boards = waves(3, 3, 3, 2) > 0.7
    return [{"observation": x, "action_mask": ~x.any(-1).ravel(), "active": True} for x in boards]


def behaviour(network, params, observations):
    """For each observation in turn: the likeliest action, a log-probability, entropy and value."""

    @jax.jit
    def step(params, obs, *carry):
        distribution, value, *carry = network.apply(params, obs, *carry)
        mode = distribution.mode()
        near = mode if jnp.issubdtype(mode.dtype, jnp.integer) else mode + 0.25
        action = distribution.to_action(mode)
        return (action, distribution.log_prob(near), distribution.entropy(), value), carry

    rows = []
    carry = [network.initial_carry] if isinstance(network, rljax.RecurrentNetwork) else []
    for obs in observations:
        outputs, carry = step(params, obs, *carry)
        rows.append(flat(outputs))
    return rows


def flat(tree):
    return [float(x) for leaf in jax.tree.leaves(tree) for x in np.ravel(leaf)]


def run_command(words, folder):
    sys.argv[1:] = [*words, "--out", folder.name]
    with contextlib.chdir(folder.parent):
        try:
            runpy.run_module("rljax", run_name="__main__")
        except SystemExit as exit:
            assert not exit.code
    for path in folder.iterdir():
        if path.name == ".lock" or path.suffix == ".png":
            path.unlink()
        elif path.suffix in (".json", ".jsonl"):
            # The opponent's path was stored whole. The tests put their own folder back before it.
            path.write_text(path.read_text().replace(f"{folder.parent.resolve()}/", ""))


def write_expected(folder, expected):
    lines = [f"{json.dumps(name)}: {json.dumps(x)}" for name, x in expected.items()]
    (folder / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write():
    expected, key = {}, jax.random.key(0)
    for name, make in TRAINERS.items():
        trainer, algorithm, obs = make()
        state, _ = trainer.run(trainer.init(key, algorithm), 5)
        rljax.save(FOLDER / f"trainer-{name}.safetensors", state)
        expected[f"trainer-{name}"] = behaviour(*trainer.policy(state), obs)
    for name, make in LEARNERS.items():
        network, algorithm, options = make()
        learner = rljax.Learner(network, **options)
        state = learner.init(key, algorithm, waves(3))
        for _ in range(3):
            state, _ = learner.update(key, state, trajectory(0))
        rljax.save(FOLDER / f"learner-{name}.safetensors", state)
        expected[f"learner-{name}"] = behaviour(network, state.params, waves(3, 3))
        later, _ = learner.update(key, state, trajectory(2))
        expected[f"learner-{name}, updated"] = flat(later.params)
    for name, words in COMMANDS.items():
        run_command(words, FOLDER / name)
        trainer, state = rljax.load_run(FOLDER / name)
        expected[name] = behaviour(*trainer.policy(state), observations(name))
    write_expected(FOLDER, expected)


if __name__ == "__main__":
    rljax.configure_cpu(4)
    write()
