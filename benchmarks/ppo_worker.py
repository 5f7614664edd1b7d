"""One contender of `ppo.py`, in a process of its own, since thread settings last for a process.

It compiles, prints the seconds that took, then times one training for each line that it reads.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

EPOCHS = MINIBATCHES = 4
Train = Callable[[jax.Array], Any]


def build_rljax(envs: int, length: int, runs: int, iterations: int, devices: int) -> Train:
    import rljax

    rljax.configure_cpu(devices)
    env = rljax.envs.make("CartPole-v1")
    mesh = mesh_of(devices) if devices > 1 and runs == 1 else None
    trainer = rljax.Trainer(
        env, rljax.mlp(env.action_space), num_envs=envs, rollout_length=length, mesh=mesh
    )
    ppo = rljax.PPO(
        learning_rate=2.5e-4,
        value_clip_epsilon=0.2,
        entropy_coef=0.01,
        normalize_advantages="minibatch",
        num_epochs=EPOCHS,
        num_minibatches=MINIBATCHES,
    )
    if runs == 1:
        return lambda key: trainer.run(trainer.init(key, ppo), iterations)
    return lambda key: rljax.sweep(key, trainer, [ppo], num_seeds=runs, num_iterations=iterations)


def build_rejax(envs: int, length: int, runs: int, iterations: int, devices: int) -> Train:
    jax.config.update("jax_num_cpu_devices", devices)
    import rejax

    steps = envs * length * iterations
    ppo = rejax.PPO.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        num_envs=envs,
        num_steps=length,
        num_epochs=EPOCHS,
        num_minibatches=MINIBATCHES,
        learning_rate=2.5e-4,
        max_grad_norm=0.5,
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
    ).replace(eval_callback=lambda *_: ())
    if runs == 1:
        return jax.jit(ppo.train)
    train = spread(jax.vmap(ppo.train), devices)
    return jax.jit(lambda key: train(jax.random.split(key, runs)))


def build_limit(envs: int, length: int, runs: int, iterations: int, devices: int) -> Train:
    """The networks' forward and backward passes on the same minibatches, and nothing else."""
    import rljax

    rljax.configure_cpu(devices)
    network, on_cpu = rljax.mlp(rljax.Discrete(2)), jax.default_backend() == "cpu"
    size = envs * length // MINIBATCHES // (devices if runs == 1 else 1)
    params = jax.device_get(jax.jit(network.init)(jax.random.key(0), np.zeros(4)))

    def passes(key: jax.Array) -> Any:
        obs = jax.random.normal(key, (size, 4))

        def loss(params: Any) -> jax.Array:
            policy, value = jax.vmap(network.apply, (None, 0))(params, obs)
            return jnp.sum(policy.logits**2) + jnp.sum(value**2)

        def step(_: int, params: Any) -> Any:
            return jax.tree.map(lambda p, g: p - 1e-6 * g, params, jax.grad(loss)(params))

        return jax.lax.fori_loop(0, iterations * EPOCHS * MINIBATCHES, step, params)

    work = spread(lambda keys: jax.lax.map(passes, keys, batch_size=None if on_cpu else 0), devices)
    return jax.jit(lambda key: work(jax.random.split(key, max(runs, devices))))


def mesh_of(devices: int) -> Mesh:
    return Mesh(np.array(jax.devices()[:devices]), ("batch",))


def spread(function: Train, devices: int) -> Train:
    if devices == 1:
        return function
    specs = dict(in_specs=PartitionSpec("batch"), out_specs=PartitionSpec("batch"))
    return jax.shard_map(function, mesh=mesh_of(devices), check_vma=False, **specs)


def main() -> None:
    options = json.loads(sys.argv[1])
    replies, sys.stdout = sys.stdout, open(os.devnull, "w")  # noqa: SIM115
    jax.config.update("jax_enable_compilation_cache", False)
    build = {"rljax": build_rljax, "rejax": build_rejax, "limit": build_limit}[options.pop("side")]
    train, compiling = build(**options), []

    def listen(event: str, start: float, end: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            compiling.append((start, end))

    def timed(seed: int) -> float:
        key = jax.block_until_ready(jax.random.key(seed))
        compiling.clear()
        start = time.perf_counter()
        jax.block_until_ready(train(key))
        return time.perf_counter() - start

    jax.monitoring.register_event_time_span_listener(listen)
    timed(0)
    # Tracing, lowering and compiling. Spans of tracing nest, so each moment counts once.
    seconds, reached = 0.0, 0.0
    for start, end in sorted(compiling):
        seconds, reached = seconds + max(end - max(start, reached), 0), max(reached, end)
    print(seconds, file=replies, flush=True)
    for line in sys.stdin:
        print(timed(int(line)), file=replies, flush=True)


if __name__ == "__main__":
    main()
