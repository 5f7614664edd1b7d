"""Local files and URLs, which are replaced whole or not at all."""

import contextlib
import os
import re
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


def reading(path: PathLike) -> IO[bytes]:
    if not is_url(path):
        return open(path, "rb")
    system, name = _file_system(path)
    return system.open(name, "rb")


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
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def _replacing_url(url: PathLike) -> Iterator[IO[bytes]]:
    system, name = _file_system(url)
    if system.isdir(name):
        raise IsADirectoryError(f"{url} is a folder")
    folder, slash, _ = name.rpartition("/")
    partial = folder + slash + _partial_name()
    # An upload cannot seek, so the file is put together here first.
    with tempfile.NamedTemporaryFile() as file:
        yield file
        file.flush()
        system.makedirs(folder, exist_ok=True)
        try:
            system.put_file(file.name, partial)
            system.mv(partial, name)
        finally:
            if system.exists(partial):
                system.rm_file(partial)


def _file_system(url: PathLike) -> tuple[Any, str]:
    if "://" not in os.fspath(url):
        raise ValueError(
            f"{url} looks like a URL that pathlib has taken a slash from: pass a URL as a string. "
            "For a local folder of that name, give its absolute path"
        )
    try:
        import fsspec
    except ImportError:
        raise ImportError(f"{url} is a URL, which needs fsspec: pip install fsspec") from None
    return fsspec.core.url_to_fs(os.fspath(url))
