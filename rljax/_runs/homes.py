"""Where a run's folder lives: on this disk, at a URL, or on the disk of process 0.

A job always works on a local folder. For a URL that is a temporary one, which is uploaded.
"""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import jax
import numpy as np

from rljax._core.processes import broadcast, lead
from rljax._core.records import PyTree
from rljax._runs import folders
from rljax._storage import checkpoint, files
from rljax._storage.files import PathLike


class Home:
    """A folder that a job owns. Every process makes the same calls, and process 0 alone writes.

    Attributes:
        name: The folder's path or URL.
        path: A local folder to read. Only on process 0 does it follow what is written.
    """

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path, self._lead_path = name, path, Path(lead(lambda: str(path.absolute())))
        self._uploaded = _stamps(path) if files.is_url(name) else {}

    def save(self, name: str, state: PyTree) -> None:
        checkpoint.save((self.path if jax.process_count() == 1 else self._lead_path) / name, state)

    def upload(self) -> None:
        """Makes a folder at a URL what the local one is."""
        lead(self._upload if files.is_url(self.name) else lambda: None)

    def _upload(self) -> None:
        (system, root), stamps = files.file_system(self.name), _stamps(self.path)
        for name in self._uploaded.keys() - stamps.keys():
            system.rm_file(f"{root.rstrip('/')}/{name}")
            del self._uploaded[name]
        for name, stamp in stamps.items():
            if self._uploaded.get(name) != stamp:
                target = files.replacing(f"{self.name.rstrip('/')}/{name}")
                with (self.path / name).open("rb") as source, target as file:
                    shutil.copyfileobj(source, file)
                self._uploaded[name] = stamp


@contextlib.contextmanager
def owning(place: PathLike, check: Callable[[Path], object]) -> Iterator[Home]:
    """Makes the folder if need be, and locks it. `check` may refuse it, and leave it untouched."""
    with contextlib.ExitStack() as stack:
        path = stack.enter_context(_standing_in(place)) if jax.process_index() else Path()

        def take() -> list[tuple[str, int]]:
            nonlocal path
            path = stack.enter_context(reading(place))
            check(path)
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(folders.lock(path))
            # Another process may have written before this one had the lock.
            check(path)
            return [(name, size) for name, (size, *_) in _stamps(path).items()]

        sizes = lead(take)
        for name, size in sizes if jax.process_count() > 1 else ():
            _share(path / name, size)
        yield Home(str(place), path)


@contextlib.contextmanager
def reading(place: PathLike, only: Collection[str] = folders.IN_ORDER) -> Iterator[Path]:
    """The folder itself, or a copy of one at a URL, in which all but `only` these are empty."""
    if not files.is_url(place):
        yield Path(place)
        return
    system, root = files.file_system(place)
    if system.isfile(root):
        raise NotADirectoryError(f"{place} is a file, not a folder")
    with _standing_in(place) as path:
        for found in system.find(root):
            name = Path(found.removeprefix(root).lstrip("/"))
            if name.parts and ".." not in name.parts:
                (path / name).parent.mkdir(parents=True, exist_ok=True)
                (path / name).touch()
                if name.parts[0] in only:
                    system.get_file(found, str(path / name))
        yield path


@contextlib.contextmanager
def _standing_in(place: PathLike) -> Iterator[Path]:
    """A temporary folder, which errors call `place`."""
    with tempfile.TemporaryDirectory(prefix="rljax-") as path:
        try:
            yield Path(path)
        except Exception as error:
            name = str(place).rstrip("/")
            error.args = tuple(x.replace(path, name) if type(x) is str else x for x in error.args)
            raise


def _stamps(path: Path) -> dict[str, tuple[int, ...]]:
    """The run's files in their order, each with its size and what else changes if it does."""
    # Sorted, the opponent's weights come before the config.json that marks its copy as whole.
    parts = (path / name for name in folders.IN_ORDER)
    found = (x for part in parts for x in (part, *sorted(part.glob("*"))))
    stats = {x.relative_to(path).as_posix(): x.stat() for x in found if x.is_file()}
    return {name: (x.st_size, x.st_mtime_ns, x.st_ino) for name, x in stats.items()}


def _share(path: Path, size: int) -> None:
    """Copies one of process 0's files to the others."""
    if not (is_sender := jax.process_index() == 0):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    if size:
        broadcast(np.memmap(path, np.uint8, "r" if is_sender else "w+", shape=size), is_sender)
