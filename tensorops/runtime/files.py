"""The cache folder, and writing files that are never seen half-written."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path
from typing import BinaryIO

from tensorops.base.forking import import_module
from tensorops.base.printing import printable_logger
from tensorops.scalar.stored_text import digest

logger = printable_logger(__name__)

ENTRIES_KEPT = 10_000
"""The most files that are kept in each `CacheFolder`."""
_TRIMMING_PREFIX = "00"
"""Writing a file with this prefix trims its folder. That is one write in 256, and needs no shared counter."""

_warned_folders: dict[Path, object] = {}


def cache_folder() -> Path:
    named = os.environ.get("TENSOROPS_CACHE_DIR") or import_module("platformdirs").user_cache_dir("tensorops")
    return Path(os.path.expanduser(named))  # noqa: PTH111 - pathlib raises for an unknown user.


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as stream:
        stream.write(content)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file, and rename it to `path` once the block has written it.

    A file that is replaced keeps its permissions. Until they are copied, only the owner can read the temporary file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        replaced = path.stat()
    except FileNotFoundError:
        replaced = None
    temporary, mode = path.with_name(_temporary_name(path, os.urandom(8).hex())), 0o666 if replaced is None else 0o600
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
            yield stream
        if replaced is not None:
            _copy_permissions(replaced, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def remove_leftovers(path: Path) -> None:
    """Remove the temporary files of writers that were killed while `replacing` this path."""
    for temporary in path.parent.glob(_temporary_name(path, "*")):
        temporary.unlink(missing_ok=True)


def _temporary_name(path: Path, unique: str) -> str:
    return f".{digest(ascii(path.name))[:16]}{unique}.tmp"


def _copy_permissions(source: os.stat_result, target: Path) -> None:
    mode = stat.S_IMODE(source.st_mode)
    if target.stat().st_gid != source.st_gid:  # Never on Windows, which has no chown and reports group 0.
        try:
            import_module("shutil").chown(target, group=source.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3  # Another group gets no more than everyone had.
    with suppress(OSError):  # Some file systems have no modes to set.
        target.chmod(mode)


class CacheFolder(Enum):
    """A subfolder of the cache, whose value is the suffix of its files. Any number of processes may share it."""

    PLANS = "json"
    KERNELS = "bin"

    @property
    def folder(self) -> Path:
        return cache_folder() / self.name.lower()

    def entry(self, key: str) -> Path:
        return self.folder / f"{digest(key)[:32]}.{self.value}"

    def put(self, entry: Path, content: bytes) -> None:
        """Store an entry. If the cache cannot be written, warn once and carry on."""
        try:
            write_atomically(entry, content)
            if entry.name.startswith(_TRIMMING_PREFIX):
                self.trim(ENTRIES_KEPT)
        except OSError as error:
            # `setdefault` is atomic, so only one of several compiling threads warns.
            if _warned_folders.setdefault(cache_folder(), ours := object()) is ours:
                logger.warning("plans and kernels could not be stored in %s: %s", cache_folder(), error.strerror)

    def files(self) -> dict[Path, os.stat_result]:
        """List the entries, and the temporary files of writers that were killed. Unrelated files are left out."""
        ours, found = re.compile(rf"[0-9a-f]{{32}}\.{self.value}|\.[0-9a-f]{{32}}\.tmp"), {}
        for path in self.folder.iterdir() if self.folder.is_dir() else ():
            if ours.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    found[path] = path.lstat()
        return found

    def trim(self, kept: int) -> int:
        """Remove all but the newest `kept` files, and return how many were removed."""
        files = self.files()
        surplus = sorted(files, key=lambda path: files[path].st_mtime, reverse=True)[kept:]
        for path in surplus:
            path.unlink(missing_ok=True)
        return len(surplus)
