"""Arrays that are split over several processes, on their way to one file."""

import collections
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from rljax._core.processes import broadcast
from rljax._storage.tensorfile import as_bytes, checksum

# The start and the stop, on each axis, of a shard.
Region = tuple[tuple[int, int], ...]


def shared_checksums(array: jax.Array | np.ndarray) -> dict[str, str]:
    """The checksum of each part of `array` that this process and another both hold."""
    if isinstance(array, jax.Array) and is_global(array):
        holders, shards = _holders(array), _own_shards(array).items()
        parts = (
            (str(region), _fetch(shard)) for region, shard in shards if len(holders[region]) > 1
        )
        return {name: checksum(part) for name, part in parts}
    return {"whole": checksum(to_host(array, [jax.process_index()]))}


def is_global(array: Any) -> bool:
    return isinstance(array, jax.Array) and not array.is_fully_addressable


def to_host(array: Any, receivers: Collection[int]) -> np.ndarray:
    """Joins the shards in the memory of each receiving process; the others get an empty array."""
    if not isinstance(array, jax.Array):
        return array
    me, own = jax.process_index(), _own_shards(array)
    whole = np.empty(array.shape if me in receivers else 0, array.dtype)
    to_send = collections.defaultdict(list)
    for region, holders in _holders(array).items():
        if is_global(array) and not holders.issuperset(receivers):
            to_send[min(holders)].append(region)
        elif me in receivers:
            whole[_index(region)] = _fetch(own[region])
    for sender, regions in sorted(to_send.items()):
        shape = len(regions), *(stop - start for start, stop in regions[0])
        if me == sender:
            shards = np.stack([_fetch(own[region]) for region in regions])
        else:
            shards = np.empty(shape, array.dtype)
        broadcast(as_bytes(shards), me == sender)
        for region, shard in zip(regions, shards, strict=True) if me in receivers else ():
            whole[_index(region)] = shard
    return whole


def _holders(array: jax.Array) -> dict[Region, set[int]]:
    """The processes that hold each shard."""
    holders = collections.defaultdict(set)
    indices: Any = array.sharding.devices_indices_map(array.shape)
    for device, index in indices.items():
        holders[_region(index, array.shape)].add(device.process_index)
    return dict(sorted(holders.items()))


def _own_shards(array: jax.Array) -> dict[Region, jax.Array]:
    return {_region(shard.index, array.shape): shard.data for shard in array.addressable_shards}


def _region(index: Any, shape: tuple[int, ...]) -> Region:
    return tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))


def _index(region: Region) -> tuple[slice, ...]:
    return tuple(slice(*bounds) for bounds in region)


def _fetch(shard: jax.Array) -> np.ndarray:
    # JAX keeps an array's host copy for as long as the array lives, so fetch a temporary copy.
    return np.asarray(jax.device_put(shard, may_alias=False))
