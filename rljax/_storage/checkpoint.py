"""Any pytree of arrays as one safetensors file. docs/formats.md describes the format."""

import collections
import json
import os
import uuid
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from jax.experimental import multihost_utils

from rljax._core.records import PyTree
from rljax._core.trees import is_key
from rljax._learning.learner import LearnerState

T = TypeVar("T")

VERSION = 1
_NUMBERS = (bool, int, float, complex)
# Any other dtype, such as complex128 or int4, is stored as its bytes.
_NATIVE = {"bool", "bfloat16", "float16", "float32", "float64", "complex64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def save(path: str | os.PathLike[str], state: PyTree) -> None:
    """Host-only: writes a pytree of arrays, typed keys and Python numbers to one file.

    The file is replaced atomically: after a crash or a full disk it holds the old state or the
    new one. Static fields are not stored. On several hosts every process calls `save`, process 0
    writes, and all return once the file is complete.

    Example:
        >>> import jax.numpy as jnp, rljax, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rljax.save(f"{folder}/state.safetensors", {"w": jnp.arange(3)})
        ...     rljax.load(f"{folder}/state.safetensors", like={"w": jnp.zeros(3, int)})
        {'w': Array([0, 1, 2], dtype=int32)}
    """
    path, leaves = Path(path), _named_leaves(state)
    dtypes = {name: _dtype_name(name, leaf) for name, leaf in leaves.items()}
    tensors = {name: _to_tensor(leaf) for name, leaf in leaves.items()}
    metadata = {"format": "rljax", "version": str(VERSION), "dtypes": json.dumps(dtypes)}
    written = False
    try:
        if jax.process_index() == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, safetensors.numpy.save(tensors, metadata))
            written = True
    finally:
        # Also after a failure, or the other processes would wait for ever.
        if jax.process_count() > 1:
            written = bool(multihost_utils.broadcast_one_to_all(np.int32(written)))
    if not written:
        raise OSError(f"process 0 could not write {path}")


def load(path: str | os.PathLike[str], *, like: T) -> T:
    """Host-only: reads what `save` wrote. It never runs code from the file.

    `like` gives the structure, the static fields and each leaf's sharding, and every leaf's value
    comes from the file. Its leaves may be JAX or NumPy arrays, Python numbers (which come back as
    such) or `jax.ShapeDtypeStruct`s. A file that is broken, or whose leaves, shapes or dtypes are
    not those of `like`, is a `ValueError`. On several hosts every process calls `load`.

    Example:
        >>> import rljax, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rljax.save(f"{folder}/state.safetensors", {"rate": 0.25})
        ...     rljax.load(f"{folder}/state.safetensors", like={"rate": 1.0})
        {'rate': 0.25}
    """
    tensors, dtypes = _read(Path(path))
    wanted = _named_leaves(like)
    try:
        _check_names(tensors, wanted)
        leaves = [_to_leaf(name, tensors[name], dtypes[name], x) for name, x in wanted.items()]
    except ValueError as error:
        advice = "The network, num_envs, the normalisers and the algorithm must be as they were"
        advice = f". {advice}" * isinstance(like, LearnerState)
        raise ValueError(f"{path} does not match the state to restore: {error}{advice}") from None
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def write_atomically(path: Path, data: bytes) -> None:
    """Replaces a file, or on any failure leaves the file as it was."""
    # A link is replaced and not followed, so a copied run folder cannot write outside itself.
    partial = path.parent / f".rljax-{uuid.uuid4().hex}.partial"
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def _named_leaves(tree: PyTree) -> dict[str, Any]:
    """The leaves in order, by their paths; one that would repeat a name gets `#2`, `#3`, ..."""
    named: dict[str, Any] = {}
    uses: collections.Counter[str] = collections.Counter()
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = base = jax.tree_util.keystr(path, simple=True, separator="/") or "value"
        while name in named or name == "__metadata__":
            uses[base] += 1
            name = f"{base}#{uses[base] + 1}"
        named[name] = leaf
    return named


def _dtype_name(name: str, leaf: Any) -> str:
    """As in `float32` or `key<fry>`, and for a Python number its type, as in `python float`."""
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError(f"save and load are host-only, but leaf {name!r} is traced")
    if is_key(leaf):
        return str(leaf.dtype)
    if hasattr(leaf, "dtype"):
        if jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool:
            return leaf.dtype.name
    elif isinstance(leaf, _NUMBERS) and np.asarray(leaf).dtype != object:
        return f"python {type(np.asarray(leaf).item()).__name__}"
    raise TypeError(f"leaf {name!r} must be an array of numbers or a number, got {leaf!r}")


def _to_tensor(leaf: Any) -> np.ndarray:
    if is_key(leaf):
        leaf = jax.random.key_data(leaf)
    if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
        leaf = multihost_utils.process_allgather(leaf, tiled=True)
    # safetensors copies memory as it lies, whatever the strides.
    array = np.asarray(leaf, order="C")
    return array if array.dtype.name in _NATIVE else array[..., None].view(np.uint8)


def _read(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    # Python's errors for a missing file or a folder name the path; safetensors' do not.
    path.open("rb").close()
    try:
        with safetensors.safe_open(path, framework="np") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != "rljax":
                raise ValueError("it is a safetensors file that rljax.save did not write")
            if metadata.get("version") != str(VERSION):
                raise ValueError(
                    f"it has format version {metadata.get('version')} and this rljax reads "
                    f"version {VERSION}; a newer file needs a newer rljax"
                )
            tensors, dtypes = file.get_tensors(), json.loads(metadata.get("dtypes", "{}"))
        if not isinstance(dtypes, dict) or not all(isinstance(dtypes.get(n), str) for n in tensors):
            raise ValueError("its list of leaves is damaged")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, damaged or no checkpoint ({error})") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} cannot be loaded: {error}") from None
    return tensors, dtypes


def _check_names(saved: Collection[str], wanted: Collection[str]) -> None:
    missing = [name for name in wanted if name not in saved]
    extra = sorted(name for name in saved if name not in wanted)
    for leaves, others, here, there in [
        (missing, extra, "`like`", "the file"),
        (extra, missing, "the file", "`like`"),
    ]:
        groups = {name.rpartition("/")[0] for name in others}
        for name in leaves:
            if name in groups:
                raise ValueError(
                    f"{name!r} is a schedule or another pytree in {there}, but a single number or "
                    f"array in {here}. Load with the kind that was saved, then replace it"
                )
    causes = [
        f"{where} has no leaf {', '.join(map(repr, names[:3]))}"
        + (f" and lacks {len(names) - 3} more" if len(names) > 3 else "")
        for where, names in [("the file", missing), ("`like`", extra)]
        if names
    ]
    if causes:
        raise ValueError("; ".join(causes))


def _to_leaf(name: str, data: np.ndarray, saved: str, like: Any) -> Any:
    wanted = _dtype_name(name, like)
    # A Python number has no dtype of its own, so it meets any array that can hold it.
    if wanted.startswith("python"):
        fits = saved in _NATIVE or saved.startswith("python")
    elif saved.startswith("python") and not is_key(like):
        fits = jnp.issubdtype(like.dtype, jnp.inexact) or data.astype(like.dtype) == data
    else:
        fits = saved == wanted
    if not fits:
        raise ValueError(f"leaf {name!r} has dtype {saved} in the file and {wanted} in `like`")
    if saved == "python complex":
        data = data.view(np.complex128)[..., 0]
    elif saved == wanted and data.dtype == np.uint8 and saved != "uint8":
        data = data.view(like.dtype)[..., 0]
    shape = data.shape[:-1] if is_key(like) else data.shape
    if shape != np.shape(like):
        raise ValueError(
            f"leaf {name!r} has shape {shape} in the file and {np.shape(like)} in `like`"
        )
    if wanted.startswith("python"):
        return data.item()
    if isinstance(like, np.ndarray | np.generic):
        data = data.astype(like.dtype)
        return data if isinstance(like, np.ndarray) else data[()]
    return _place(data, like)


def _place(data: np.ndarray, like: Any) -> jax.Array:
    """An array of `like`'s type and sharding, so that a compiled function takes it as it is."""
    # An uncommitted array stays free to follow the other arguments of a jitted function.
    sharding = like.sharding if getattr(like, "committed", True) else None
    data = data if is_key(like) else data.astype(like.dtype, copy=False)
    if sharding is None:
        array = jnp.asarray(data)
    else:
        array = jax.make_array_from_callback(data.shape, sharding, lambda index: data[index])
    if is_key(like):
        return jax.random.wrap_key_data(array, dtype=like.dtype)
    if like.weak_type:
        return jax.lax.convert_element_type_p.bind(
            array, new_dtype=array.dtype, weak_type=True, sharding=None
        )
    return array
