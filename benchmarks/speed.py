"""Who races whom, and on what. A timing includes initialisation, and compilation is timed apart."""

import argparse
import importlib.util
import os
import re
import statistics
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.race import CLONE, Contender, environment, header, platform, race, row, spread
from benchmarks.workloads import EPOCHS, ON_ACCELERATOR, Work

Field = dict[str, Contender]
ONE_THREAD = {"PJRT_NPROC": "1", "OMP_NUM_THREADS": "1"}
# Each is a shape and its time axis. On an accelerator a scan's step is a kernel, so none is long.
GAE_ON_BOTH = [((2048, 64), 0), ((1024, 4096), 0), ((64, 8192), 1), ((1024, 512), 1)]
GAE_ON_CPU = [((128, 64), 0), ((128, 1024), 0), ((2**20, 1), 0), *GAE_ON_BOTH]
GAE_ON_ACCELERATOR = [((16, 4096), 0), ((128, 4096), 0), ((128, 65536), 0), *GAE_ON_BOTH]


def either_way(name: str, peer: Contender) -> Field:
    """On a CPU, a peer gets the better of its default threads and one."""
    alone = {f"{name}, one thread": peer._replace(variables=ONE_THREAD)}
    return {name: peer} | (alone if platform() == "cpu" else {})


def rejax(work: Work) -> Field:
    return either_way("Rejax", Contender("peers:rejax", {"work": work}, {}, environment("rejax")))


def sb3(work: Work) -> Field:
    return either_way("SB3", Contender("peers:sb3", {"work": work}, {}, environment("sb3")))


def script(work: Work) -> Field:
    name = "a plain script" + "'s GRU" * ("gru" in work.network)
    return {name: Contender("plain_ppo:train", {"work": work}, ONE_THREAD)}


def products(work: Work) -> Field:
    """Breakout's `cnn` goes forwards once to act; in each epoch, forwards and twice backwards."""
    multiplications = 8 * 8 * 36 * 16 + 1024 * 128 + 128 * 4
    options = {"operations": 2 * multiplications * work.steps * (1 + 3 * EPOCHS)}
    return {"pure matrix multiplication": Contender("peers:products", options, ONE_THREAD)}


MEMORY = Work(64, 128, 3, hidden_sizes=(128,), shared=True)
RECIPE = Work(16, 128, 30, network="recipe")
PIXELS = MEMORY._replace(network="cnn", iterations=2)
# Each row's work, its CPU devices and its peers.
ON_CPU: dict[str, tuple[Work, int, Callable[[Work], Field]]] = {
    "4 envs × 128 steps": (Work(4, 128, 300), 1, rejax),
    "256 envs × 32 steps, two cores": (Work(256, 32, 30), 2, rejax),
    "16 runs of 4 × 128, two cores": (Work(4, 128, 30, runs=16), 2, rejax),
    "the recipe, 16 × 128": (RECIPE, 1, lambda _: {}),
    "the recipe on Breakout, 16 × 128": (
        RECIPE._replace(iterations=5, task="gymnax:Breakout-MinAtar"),
        1,
        lambda _: {},
    ),
    "gru of 128, 64 × 128": (MEMORY._replace(network="gru"), 1, script),
    "mingru of 128, 64 × 128": (MEMORY._replace(network="mingru"), 1, script),
    "cnn on Breakout, 64 × 128": (PIXELS._replace(task="gymnax:Breakout-MinAtar"), 1, products),
    "cnn on Pong, 8 × 128": (
        PIXELS._replace(envs=8, iterations=1, task="envpool:Pong-v5", hidden_sizes=(512,)),
        1,
        lambda work: {"SB3, one thread": sb3(work)["SB3, one thread"]},
    ),
    "Gymnasium's CartPole, 4 × 128": (Work(4, 128, 20, task="gymnasium:CartPole-v1"), 1, sb3),
    "simple spread, 16 × 128": (Work(16, 128, 20, task="jaxmarl:MPE_simple_spread_v3"), 1, script),
    "Craftax, 64 × 64": (Work(64, 64, 3, task="craftax:Craftax-Classic-Symbolic-v1"), 1, script),
}


def training_rows(only: str, with_peers: bool) -> Iterator[tuple[str, Work, Contender, Field]]:
    on_accelerator = {
        title: (work, 1, rejax if work.has_peer else lambda _: {})
        for title, work in ON_ACCELERATOR.items()
    }
    for title, (work, devices, peers) in (
        ON_CPU if platform() == "cpu" else on_accelerator
    ).items():
        library = work.task.rpartition(":")[0]
        if not re.search(only, title):
            continue
        if library and not importlib.util.find_spec(library):
            row(title, f"needs `pip install {library}`", *[""] * 4)
            continue
        ours = Contender("ours:train", {"work": work, "devices": devices})
        yield title, work, ours, peers(work) if with_peers else {}
    if platform() == "cpu" and re.search(only, title := "overlap, with a slow simulator"):
        work = Work(64, 16, 10, hidden_sizes=(512, 512))
        ours, plain = (
            Contender("ours:train_slow_simulator", {"work": work, "overlap": overlap})
            for overlap in (True, False)
        )
        yield title, work, ours, {"rljax without it": plain}


def compare(ours: Contender, peers: Field, args: argparse.Namespace) -> tuple:
    """rljax's timing, then the fastest peer's name and timing, and its seconds over rljax's."""
    if args.beside:
        paths = os.pathsep.join([str(args.beside.resolve()), str(CLONE)])
        peers = {"the other clone": ours._replace(variables={"PYTHONPATH": paths})}
    timings = race({"rljax": ours} | peers, args.turns)
    own = timings["rljax"]
    name = min(peers, key=lambda name: np.median(timings[name].seconds), default="rljax")
    return own, name, timings[name], timings[name].seconds / own.seconds


def training(args: argparse.Namespace) -> None:
    speeds = "thousand steps a second"
    header("work", speeds, "peer", "its speed", "times as fast", "seconds to compile: ours, its")
    for title, work, ours, peers in training_rows(args.only, not args.beside):
        own, name, peer, ratios = compare(ours, peers, args)
        speed, theirs = (f"{work.steps / np.median(x.seconds) / 1e3:,.4g}" for x in (own, peer))
        cells = ("",) * 3 if peer is own else (name, theirs, spread(ratios, 2))
        row(title, speed, *cells, f"{own.first:.1f}" + f", {peer.first:.1f}" * (peer is not own))


def gae(args: argparse.Namespace) -> None:
    header("shape", "ms", "rlax's ms", "times as fast")
    medians = []
    for shape, axis in GAE_ON_CPU if platform() == "cpu" else GAE_ON_ACCELERATOR:
        title = "{:,} × {:,}, ".format(*shape) + ("time first", "time last")[axis]
        if re.search(args.only, title):
            options = {"shape": shape, "axis": axis}
            rlax = either_way("rlax", Contender("peers:rlax", options))
            own, _, peer, ratios = compare(Contender("ours:gae", options), rlax, args)
            medians.append(np.median(ratios))
            times = (f"{1e3 * np.median(x.seconds):.3g}" for x in (own, peer))
            row(title, *times, spread(ratios, 2))
    if medians:
        print(f"\nThe geometric mean is {statistics.geometric_mean(medians):.2f}.")


def folder(args: argparse.Namespace) -> None:
    from benchmarks import ours

    plain, kept = (
        Contender("ours:with_folder", {"steps": 10**6, "has_folder": x}) for x in (False, True)
    )
    own, _, _, ratios = compare(plain, {"train": kept}, args)
    header("seconds of trainer.run", "train with a folder takes this many times as long")
    row(spread(own.seconds, 2), spread(ratios, 3))
    header("million steps", "ms an iteration", "peak MiB")
    for i, (milliseconds, peak) in enumerate(ours.growth(10)):
        row(i + 1, f"{milliseconds:.1f}", f"{peak:.0f}")


def start(args: argparse.Namespace) -> None:
    header("cache", "seconds", *["times as fast"] * bool(args.beside))
    for title in ("empty", "full"):
        options = {"keeps_cache": title == "full"}
        own, _, _, ratios = compare(Contender("ours:first_command", options), {}, args)
        row(title, spread(own.seconds, 1), *[spread(ratios, 2)] * bool(args.beside))
