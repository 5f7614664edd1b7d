"""Compiles for H100 GPUs on a machine that has none, and counts what the program would do.

It needs `pip install "jax[cuda13]"` and `JAX_PLATFORMS=cpu`. Nothing runs and nothing is
autotuned, so the figures are counts and sizes, and never times.
"""

import collections
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 85_000_000_000,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 52_428_800,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 49_152,
    "shared_memory_per_block_optin": 232_448,
    "shared_memory_per_core": 233_472,
    "registers_per_block_limit": 65_536,
    "registers_per_core_limit": 65_536,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65_535,
    "block_dim_limit_z": 65_535,
}
OPTIONS = {"xla_gpu_autotune_level": 0}
KERNELS = ("fusion", "custom-call", "copy", "sort", "scatter")
COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")


class Instruction(NamedTuple):
    """A line of the compiled program, and how often one call of the program runs it."""

    name: str
    shape: str
    operation: str
    rest: str
    times: int


def devices(count: int = 1) -> list[Any]:
    """Devices that can be compiled for, alone or in a `Mesh`."""
    numbers = " ".join(f"{name}: {value}" for name, value in DEVICE.items())
    config = (
        'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        "runtime_version { major: 13 } dnn_version_info { major: 9 minor: 22 } "
        f"gpu_device_info {{ cuda_compute_capability {{ major: 9 }} {numbers} }}"
    )
    shape = f"1x1x{count}"
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=config, topology=shape
    ).devices


def shapes_on(where: Any, tree: Any) -> Any:
    """The shapes of `tree`'s arrays, on a device or with a sharding."""
    is_sharding = isinstance(where, jax.sharding.Sharding)
    sharding = where if is_sharding else jax.sharding.SingleDeviceSharding(where)

    def shape(x: Any) -> jax.ShapeDtypeStruct:
        weak = getattr(x, "weak_type", False)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding, weak_type=weak)

    return jax.tree.map(shape, tree)


def instructions(compiled: Any) -> Iterator[Instruction]:
    """A loop of unknown length counts as one turn, and each branch of a conditional once."""
    bodies: dict[str, list[tuple[str, ...]]] = {}
    for line in compiled.as_text().splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(", line):
            body = bodies["ENTRY" if header[1] else header[2]] = []
        elif parts := re.match(r"\s+(?:ROOT )?%(\S+) = (.*?[\]})]) ([a-z-]+)\((.*)", line):
            body.append(parts.groups())

    def walk(body: str, times: int) -> Iterator[Instruction]:
        for name, shape, operation, rest in bodies[body]:
            operation = operation.removesuffix("-start")
            yield Instruction(name, shape, operation, rest, times)
            if operation == "while":
                turns = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
                callee = re.search(r"body=%([\w.-]+)", rest)[1]
                yield from walk(callee, times * int(turns[1] if turns else 1))
            elif operation in ("conditional", "call", "async"):
                for callee in set(re.findall(r"%([\w.-]+)", rest)) & bodies.keys():
                    yield from walk(callee, times)

    return walk("ENTRY", 1)


def cost(compiled: Any) -> dict[str, int]:
    """Totals for one call on one device. At each of its `waits`, the host reads a flag back."""
    totals = collections.Counter(kernels=0, waits=0, bytes_written=0)
    for line in instructions(compiled):
        is_open_loop = line.operation == "while" and "known_trip_count" not in line.rest
        if is_open_loop or line.operation == "conditional":
            totals["waits"] += line.times
        elif line.operation in COLLECTIVES:
            totals[line.operation] += line.times
        elif line.operation in KERNELS:
            totals["kernels"] += line.times
            totals["bytes_written"] += line.times * bytes_written(line)
    return dict(totals, temporary_bytes=compiled.memory_analysis().temp_size_in_bytes)


def bytes_written(line: Instruction) -> int:
    """An update in place writes next to nothing, and `s8` results are a library's workspace."""
    if re.search("dynamic.update.slice", line.name):
        return 0
    total = 0
    for dtype, bits, sizes in re.findall(r"([a-z]+?)(\d*)\[([\d,]*)\]", line.shape):
        if (dtype, bits) != ("s", "8"):
            total += math.ceil(int(bits or 8) / 8) * math.prod(map(int, re.findall(r"\d+", sizes)))
    return total
