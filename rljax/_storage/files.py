"""Local files and URLs, which are replaced whole or not at all."""

import contextlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

PathLike = str | os.PathLike[str]


def is_url(path: PathLike) -> bool:
    """Also true of `Path("gs://bucket")`, which has lost a slash."""
    return re.match(r"([\w+.-]+::)*[\w+.-]{2,}:/", os.fspath(path)) is not None


def absolute(path: PathLike) -> str:
    return os.fspath(path) if is_url(path) else os.path.abspath(path)


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[IO[bytes]]:
    """An open file on a local disk; for a URL, a temporary copy."""
    if not is_url(path):
        with open(path, "rb") as file:
            yield file
        return
    system, name = file_system(path)
    with system.open(name, "rb") as remote, tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(remote, copy)
        copy.flush()
        yield copy


def replacing(path: PathLike) -> contextlib.AbstractContextManager[IO[bytes]]:
    """A seekable file that takes the place of `path`, in a folder made if need be, once whole."""
    if is_url(path):
        return _replacing_url(path)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return _replacing_file(Path(path))


def write_atomically(path: Path, data: bytes) -> None:
    """Replaces a local file, or on any failure leaves the file as it was."""
    with _replacing_file(path) as file:
        file.write(data)


def _partial_name() -> str:
    return f".rljax-{uuid.uuid4().hex}.partial"


@contextlib.contextmanager
def _replacing_file(path: Path) -> Iterator[IO[bytes]]:
    # A link is replaced and not followed, so a copied run folder cannot write outside itself.
    partial = path.parent / _partial_name()
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno is None:
            raise
        # The user knows the file by this name, and not by its temporary one.
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def _replacing_url(url: PathLike) -> Iterator[IO[bytes]]:
    system, name = file_system(url)
    if system.isdir(name):
        raise IsADirectoryError(f"{url} is a folder")
    if any(sign in os.fspath(url) and sign not in name for sign in "?#"):
        raise ValueError(f"{url} would be saved as {name}: choose a name without ? or #")
    folder, slash, _ = name.rpartition("/")
    partial = folder + slash + _partial_name()
    # An upload cannot seek, so the file is put together here first.
    with tempfile.NamedTemporaryFile() as file:
        yield file
        file.flush()
        system.makedirs(folder, exist_ok=True)
        try:
            system.put_file(file.name, partial)
            _move(system, partial, name)
        finally:
            if system.exists(partial):
                system.rm_file(partial)
            system.invalidate_cache()


def _move(system: Any, source: str, target: str) -> None:
    """May leave `source` behind."""
    from fsspec import AbstractFileSystem

    # An object store's `mv` reads `*` and `[` as a pattern, and its copy is atomic. Others rename.
    if system.async_impl or type(system).mv is AbstractFileSystem.mv:
        system.cp_file(source, target)
    else:
        system.mv(source, target)


def file_system(url: PathLike) -> tuple[Any, str]:
    """The store behind any caches, which forget the file, since any process may replace it."""
    if "://" not in os.fspath(url):
        raise ValueError(
            f"{url} looks like a URL that pathlib has taken a slash from: pass a URL as a string. "
            "For a local folder of that name, give its absolute path"
        )
    try:
        import fsspec
        from fsspec.implementations.cached import CachingFileSystem
    except ImportError as error:
        raise ImportError(f"{url} is a URL, which needs fsspec: pip install fsspec") from error
    system, name = fsspec.core.url_to_fs(os.fspath(url))
    while isinstance(system, CachingFileSystem):
        system.pop_from_cache(name)
        # `simplecache` keeps no list of its copies, so that call misses them.
        Path(system.storage[-1], system.hash_name(name)).unlink(missing_ok=True)
        system = system.fs
    system.invalidate_cache()
    return system, name
