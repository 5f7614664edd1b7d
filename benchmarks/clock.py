"""The clock: how much sooner the recipe reaches the score at which a peer ends.

Each run has one core and a new process, and its seconds count from the start of that process, so
they hold imports and compilation. A peer trains on one seed, in a virtual environment of its own.
"""

import argparse
import re
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import curves
from benchmarks.race import environment

# From RL Baselines3 Zoo's hyperparams/ppo.yml, which leaves Ant at the library's defaults.
ZOO: dict[str, dict[str, Any]] = {
    "Ant-v4": {},
    "Hopper-v4": dict(
        n_steps=512,
        batch_size=32,
        n_epochs=5,
        gamma=0.999,
        gae_lambda=0.99,
        learning_rate=9.80828e-5,
        ent_coef=0.00229519,
        vf_coef=0.835671,
        max_grad_norm=0.7,
        policy_kwargs=dict(log_std_init=-2, ortho_init=False, net_arch=[256, 256]),
    ),
}
REJAX: dict[str, dict[str, Any]] = {
    "Rejax's own": {},
    "Rejax as CleanRL": dict(
        num_envs=4,
        num_steps=128,
        num_epochs=4,
        num_minibatches=4,
        learning_rate=2.5e-4,
        max_grad_norm=0.5,
        agent_kwargs={"activation": "tanh"},
    ),
}
SEEDS = range(20, 23)
# The recipe's arguments, and the peers of which the higher-scoring one is raced.
RACES = [
    *((f"envpool:{task} --steps 1e6 --eval-episodes 5", ["SB3's zoo"]) for task in ZOO),
    ("gymnax:SpaceInvaders-MinAtar --steps 2e6", list(REJAX)),
    ("gymnax:Breakout-MinAtar --steps 2e6", list(REJAX)),
]


def train_sb3(task: str, steps: int) -> list[Any]:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    settings = ZOO[task]
    if "policy_kwargs" in settings:
        settings["policy_kwargs"]["activation_fn"] = torch.nn.ReLU
    env = VecNormalize(make_vec_env(task, seed=0), gamma=settings.get("gamma", 0.99))
    ppo, rows, returns = PPO("MlpPolicy", env, seed=0, device="cpu", **settings), [], []

    def note(variables: dict[str, Any], _: Any) -> bool:
        returns.extend(info["episode"]["r"] for info in variables["infos"] if "episode" in info)
        if ppo.num_timesteps % 2048 == 0:
            seconds = time.perf_counter() - curves.START
            rows.append([ppo.num_timesteps, seconds, len(returns), np.mean(returns or 0)])
            returns.clear()
        return True

    ppo.learn(steps, callback=note)
    return rows


class Tallied:
    """A gymnax task whose state adds the episode's return, and the ended ones' number and sum."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("env"), name)

    def reset(self, key: Any, params: Any) -> Any:
        obs, state = self.env.reset(key, params)
        return obs, (state, *np.zeros(3, np.float32))

    def step(self, key: Any, state: Any, action: Any, params: Any) -> Any:
        state, own, count, total = state
        obs, state, reward, done, info = self.env.step(key, state, action, params)
        own += reward
        return obs, (state, own * ~done, count + done, total + own * done), reward, done, info


def train_rejax(task: str, steps: int, settings: dict[str, Any]) -> list[Any]:
    import gymnax
    import jax
    import rejax

    env, params = gymnax.make(task)
    ppo = rejax.PPO.create(env=Tallied(env), env_params=params, **settings)
    train = jax.jit(lambda n, s: jax.lax.fori_loop(0, n, lambda _, s: ppo.train_iteration(s), s))
    state, rows, before = jax.jit(ppo.init_state)(jax.random.PRNGKey(0)), [], np.zeros(2)
    for part in np.array_split(range(steps // ppo.iteration_size), 100):
        state = train(len(part), state)
        after = np.sum(state.env_state[2:], 1)
        (ended, total), before = after - before, after
        seconds = time.perf_counter() - curves.START
        rows.append([int(state.global_step), seconds, ended, total / max(ended, 1)])
    return rows


def train_peer(out: Path, peer: str, arguments: str) -> None:
    name, _, steps = arguments.split()[:3]
    sizes = name.split(":")[1], int(float(steps))
    rows = train_rejax(*sizes, REJAX[peer]) if peer in REJAX else train_sb3(*sizes)
    curves.write(out, f"{peer} {arguments}", 0, rows)


def peer_command(out: Path, peer: str, arguments: str) -> list[str]:
    if curves.path_of(out, f"{peer} {arguments}", 0).exists():
        return []
    python = environment("rejax" if peer in REJAX else "sb3")
    return ["env", "PJRT_NPROC=1", python, "-m", __name__, str(out), peer, arguments]


def main(args: argparse.Namespace) -> None:
    out, races = args.out, [race for race in RACES if re.search(args.only, race[0])]
    curves.run_all(
        [peer_command(out, peer, arguments) for arguments, peers in races for peer in peers]
        + [curves.command(out, arguments, [i]) for arguments, _ in races for i in SEEDS]
    )
    print("| task | peer | its score | its seconds: in all, to that score | recipe's | sooner |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    for arguments, peers in races:
        theirs = {peer: curves.read(out, f"{peer} {arguments}", [0])[0] for peer in peers}
        peer = max(theirs, key=lambda name: curves.final(theirs[name]))
        score, whole = curves.final(theirs[peer]), theirs[peer]["curve"][-1][1]
        needed = curves.reached(theirs[peer], score)[1]
        ours = [curves.reached(run, score)[1] for run in curves.read(out, arguments, SEEDS)]
        cells = arguments.split()[0], peer, f"{score:.4g}", f"{whole:.0f}, {needed:.0f}"
        sooner = f"{whole / np.median(ours):.1f}×, {needed / np.median(ours):.1f}×"
        print("|", " | ".join([*cells, ", ".join(f"{x:.0f}" for x in ours), sooner]), "|")


if __name__ == "__main__":
    train_peer(Path(sys.argv[1]), *sys.argv[2:])
