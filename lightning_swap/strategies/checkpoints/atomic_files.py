"""Files that appear whole or not at all, and leave what was there before untouched until then."""

import contextlib
import io
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

WRITE_BACK_EVERY = 32 * 2**20


@contextlib.contextmanager
def replace_atomically(url: str) -> Iterator[IO[bytes]]:
    filesystem, path = url_to_fs(url)
    filesystem.makedirs(os.path.dirname(path), exist_ok=True)
    if isinstance(filesystem, LocalFileSystem):
        with _replace_locally(Path(path)) as file:
            yield file
    else:
        with filesystem.transaction, filesystem.open(path, "wb") as file:
            yield file


@contextlib.contextmanager
def _replace_locally(path: Path) -> Iterator[IO[bytes]]:
    partial = path.with_name(f".{uuid.uuid4().hex[:12]}.partial")
    nameless = _open_nameless(path.parent)
    folder = os.open(path.parent, os.O_RDONLY) if os.name == "posix" else None
    try:
        with _WrittenBack(io.FileIO(partial if nameless is None else nameless, "w")) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the new name on half a file
            if nameless is not None:
                os.link(f"/proc/self/fd/{nameless}", partial.name, dst_dir_fd=folder)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
        if folder is not None:
            os.close(folder)


class _WrittenBack(io.BufferedWriter):
    """Sends its pages to the disk as it goes, so that they do not fill the page cache and leave all to `fsync`."""

    _unsent = 0

    def write(self, data: Any, /) -> int:
        count = super().write(data)
        self._unsent += count
        if self._unsent >= WRITE_BACK_EVERY and hasattr(os, "posix_fadvise"):
            self._unsent = 0
            with contextlib.suppress(OSError):
                os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return count


def _open_nameless(folder: Path) -> int | None:
    """Where the system has them: a file that vanishes if the process is killed while writing it."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None
