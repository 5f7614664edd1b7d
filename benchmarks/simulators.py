"""The speed of training on costly tasks and with several agents, in CPU seconds on one thread.

    python benchmarks/simulators.py spread|craftax|agents

spread   JaxMARL's simple spread, beside a plain IPPO script with the same settings
craftax  Craftax-Classic, beside a plain PPO script with optimistic resets
agents   time, memory and compilation with 3 and with 30 agents

The contenders take turns in one process. Each figure is a median, with the least and the greatest.
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from peers import spread

import rljax

REPEATS = 5
# The settings of plain_ppo.py.
PPO = rljax.PPO(
    learning_rate=2.5e-4,
    value_clip_epsilon=0.2,
    entropy_coef=0.01,
    normalize_advantages="minibatch",
)


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    result = jax.block_until_ready(work())
    return result, time.process_time() - start


def race(
    name: str, reset: Callable[..., Any], step: Callable[..., Any], shape: tuple[int, int, int]
) -> None:
    """Times `(environments, rollout length, iterations)` at a time, as one run goes on."""
    import plain_ppo

    (envs, length, iterations), key = shape, jax.random.key(0)
    env = rljax.envs.make(name)
    trainer = rljax.Trainer(env, rljax.mlp(env.action_space), num_envs=envs, rollout_length=length)
    init, run = plain_ppo.build(reset, step, env.action_space.n, length)
    states = {"rljax": trainer.init(key, PPO), "plain": init(key)}
    seconds: dict[str, list[float]] = {side: [] for side in states}
    for _ in range(1 + REPEATS):
        for side, go in {"rljax": trainer.run, "plain": run}.items():
            (states[side], _), spent = timed(functools.partial(go, states[side], iterations))
            seconds[side].append(spent)
    for side, (first, *later) in seconds.items():
        speed = spread(np.prod(shape) / np.array(later))
        print(f"{side}: {speed} steps a second; compiling took {first - np.median(later):.0f} s")
    ratios = np.divide(seconds["plain"][1:], seconds["rljax"][1:])
    print(f"rljax is {spread(ratios, 2)} times as fast")


def simple_spread(envs: int = 16) -> None:
    import jaxmarl

    task = jaxmarl.make("MPE_simple_spread_v3")

    def rows(by_agent: dict[str, jax.Array]) -> jax.Array:
        return jnp.concatenate([by_agent[agent] for agent in task.agents])

    def reset(key: jax.Array) -> Any:
        obs, state = jax.vmap(task.reset)(jax.random.split(key, envs))
        return rows(obs), state

    def step(key: jax.Array, state: Any, action: jax.Array) -> Any:
        actions = dict(zip(task.agents, action.reshape(-1, envs), strict=True))
        keys = jax.random.split(key, envs)
        obs, state, reward, done, _ = jax.vmap(task.step)(keys, state, actions)
        return rows(obs), state, rows(reward), rows(done)

    race("jaxmarl:MPE_simple_spread_v3", reset, step, (envs, 128, 20))


def craftax(envs: int = 64, envs_per_world: int = 16) -> None:
    """The baseline builds a few new worlds at every step, and ended episodes share them."""
    from craftax.craftax_env import make_craftax_env_from_name

    name = "Craftax-Classic-Symbolic-v1"
    task = make_craftax_env_from_name(name, auto_reset=False)

    def reset(key: jax.Array, count: int = envs) -> Any:
        return jax.vmap(task.reset, (0, None))(jax.random.split(key, count), task.default_params)

    def step(key: jax.Array, state: Any, action: jax.Array) -> Any:
        keys, count = jax.random.split(key, envs + 1), envs // envs_per_world
        stepped = jax.vmap(task.step, (0, 0, 0, None))(keys[1:], state, action, task.default_params)
        obs, state, reward, done, _ = stepped
        world = jnp.cumsum(done) % count

        def choose(new: jax.Array, old: jax.Array) -> jax.Array:
            return jax.vmap(jax.lax.select)(done, new[world].astype(old.dtype), old)

        return *jax.tree.map(choose, reset(keys[0], count), (obs, state)), reward, done

    race(f"craftax:{name}", reset, step, (envs, 64, 3))


class Pendulums:
    """A pendulum for each agent, so that the task's own work is in proportion to their number."""

    def __init__(self, count: int) -> None:
        self.count, self.task = count, rljax.envs.make("Pendulum-v1")
        self.action_space = self.task.action_space

    def reset(self, key: jax.Array) -> Any:
        return jax.vmap(self.task.reset)(jax.random.split(key, self.count))

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Any:
        state, step = jax.vmap(self.task.step, (None, 0, 0))(key, state, action)
        return state, step.replace(terminated=step.terminated[0], truncated=step.truncated[0])


def agents() -> None:
    programs, compiles = {}, {}
    # The first program also pays for what a process does once, so it is not reported.
    for count in (2, 3, 30):
        env = Pendulums(count)
        trainer = rljax.Trainer(env, rljax.mlp(env.action_space), num_envs=16)
        state = trainer.init(jax.random.key(0), PPO)
        run = jax.jit(functools.partial(trainer.run, num_iterations=3))
        program, compiles[count] = timed(lambda run=run, state=state: run.lower(state).compile())
        programs[count] = functools.partial(program, state)
    seconds = np.array([[timed(programs[count])[1] for count in (3, 30)] for _ in range(REPEATS)])
    print("| agents | ms an iteration | working MiB | compile seconds |\n|" + " ---: |" * 4)
    for count, spent in zip((3, 30), seconds.T, strict=True):
        memory = programs[count].func.memory_analysis().temp_size_in_bytes / 2**20
        print(f"| {count} | {spread(spent / 3 * 1e3)} | {memory:.1f} | {compiles[count]:.1f} |")


def main() -> None:
    parts = dict(spread=simple_spread, craftax=craftax, agents=agents)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    part = parts[parser.parse_args().part]
    rljax.configure_cpu(1)
    jax.config.update("jax_enable_compilation_cache", False)
    part()


if __name__ == "__main__":
    main()
