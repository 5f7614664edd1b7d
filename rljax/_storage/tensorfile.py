"""A safetensors file with checksums, written and read one tensor at a time.

The safetensors package wants all tensors in memory, and reads no URL.
"""

import dataclasses
import json
import math
import os
import zlib
from collections.abc import Iterable, Mapping
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from rljax._storage.migrations import VERSION

# NumPy's names and safetensors' codes. A leaf of any other dtype is stored as its bytes.
CODES = {"bool": "BOOL", "bfloat16": "BF16", "complex64": "C64"}
CODES |= {f"float{bits}": f"F{bits}" for bits in (16, 32, 64)}
CODES |= {
    f"{k}{bits}": f"{k[0].upper()}{bits}" for k in ("int", "uint") for bits in (8, 16, 32, 64)
}
_DTYPES = {code: jnp.dtype(name) for name, code in CODES.items()}
_METADATA = "__metadata__"
# The format's own limit.
_MAX_HEADER_BYTES = 10**8


class Unreadable(ValueError):
    """The message goes on from the file's name."""


@dataclasses.dataclass(frozen=True)
class Spec:
    """A tensor as stored. `kind` is its leaf's type: `float32`, `key<fry>` or `python int`."""

    kind: str
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ravel(array).view(np.uint8)


def checksum(data: memoryview | bytes) -> str:
    return f"{zlib.crc32(data):08x}"


def write(file: IO[bytes], specs: Mapping[str, Spec], tensors: Iterable[np.ndarray]) -> None:
    """`tensors` come in the order of `specs`."""
    # A checksum has a fixed width, so the header's length is known before they are.
    checksums = dict.fromkeys(specs, checksum(b""))
    file.seek(len(_header(specs, checksums)))
    for name, tensor in zip(specs, tensors, strict=True):
        data = as_bytes(tensor).data
        checksums[name] = checksum(data)
        file.write(data)
    file.seek(0)
    file.write(_header(specs, checksums))


class Reader:
    """An open file whose header has been checked. Version 1 has no `checksums`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        try:
            self._parse()
        except Unreadable:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise Unreadable(f"is truncated, damaged or no checkpoint ({error})") from None

    def read(self, name: str) -> np.ndarray:
        spec = self.specs[name]
        self._file.seek(self._starts[name])
        data = self._file.read(spec.nbytes)
        if self.checksums and checksum(data) != self.checksums.get(name):
            raise Unreadable(f"is damaged: leaf {name!r} does not match its checksum")
        return np.frombuffer(data, spec.dtype).reshape(spec.shape)

    def _parse(self) -> None:
        size = self._file.seek(0, os.SEEK_END)
        self._file.seek(0)
        length = int.from_bytes(self._file.read(8), "little")
        if length > min(size - 8, _MAX_HEADER_BYTES):
            raise ValueError("its header does not fit in it")
        header = json.loads(self._file.read(length).decode())
        metadata = header.pop(_METADATA, None) or {}
        self.version = _version(metadata)
        # Also under version 1, or damage to the version's digit would turn the check off.
        is_checked = self.version > 1 or "checksum" in metadata
        if is_checked and metadata.pop("checksum", None) != _header_checksum(header, metadata):
            raise Unreadable("is damaged: its header does not match its checksum")
        self.checksums: dict[str, str] = json.loads(metadata.get("checksums", "{}"))
        kinds = json.loads(metadata.get("dtypes", "{}"))
        self.specs: dict[str, Spec] = {}
        self._starts: dict[str, int] = {}
        end = 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            spec = Spec(kinds[name], _DTYPES[entry["dtype"]], tuple(entry["shape"]))
            is_sound = isinstance(spec.kind, str) and all(type(n) is int for n in spec.shape)
            if not is_sound or min(spec.shape, default=0) < 0:
                raise ValueError(f"leaf {name!r} has no proper type or shape")
            if entry["data_offsets"] != [end, end + spec.nbytes]:
                raise ValueError(f"leaf {name!r} is out of place")
            self.specs[name], self._starts[name] = spec, 8 + length + end
            end += spec.nbytes
        if 8 + length + end != size:
            raise ValueError(f"it has {size} bytes, and its header lists {8 + length + end}")


def _version(metadata: Mapping[str, str]) -> int:
    if metadata.get("format") != "rljax":
        raise Unreadable("is damaged, or a safetensors file that rljax.save did not write")
    version = int(metadata["version"])
    if version < 1:
        raise ValueError(f"there is no format version {version}")
    if version > VERSION:
        raise Unreadable(
            f"has format version {version} and this rljax reads up to {VERSION}: it needs a newer "
            "rljax, or is damaged"
        )
    return version


def _header(specs: Mapping[str, Spec], checksums: Mapping[str, str]) -> bytes:
    entries, end = {}, 0
    for name, spec in specs.items():
        offsets = [end, end + spec.nbytes]
        entries[name] = dict(dtype=CODES[spec.dtype.name], shape=spec.shape, data_offsets=offsets)
        end += spec.nbytes
    metadata = {
        "format": "rljax",
        "version": str(VERSION),
        "dtypes": json.dumps({name: spec.kind for name, spec in specs.items()}),
        "checksums": json.dumps(checksums),
    }
    metadata["checksum"] = _header_checksum(entries, metadata)
    text = json.dumps({_METADATA: metadata} | entries, separators=(",", ":")).encode()
    # Tensors start at a multiple of 8, so that a reader can map them into memory.
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _header_checksum(entries: Mapping[str, Any], metadata: Mapping[str, str]) -> str:
    """Leaves the offsets out, so that another program may store the tensors in another order."""
    tensors = {name: [entry["dtype"], entry["shape"]] for name, entry in entries.items()}
    return checksum(json.dumps([metadata, tensors], sort_keys=True).encode())
