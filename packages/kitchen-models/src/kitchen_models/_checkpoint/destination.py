"""The file that a writer makes. It harms no other, and appears whole or not at all."""

import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from kitchen_models._errors import CheckpointError


class Destination:
    """Raises CheckpointError at once if `path` may not be written. `inputs` never may, under any name."""

    def __init__(self, path: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
        self.path, self.overwrite = path, overwrite
        # A link stays, and the file that it leads to is written.
        self._real = Path(os.path.realpath(path))
        if os.path.lexists(self._real):
            if not self._real.is_file():
                raise CheckpointError(f"{path} is not a regular file; name the file to write")
            if any(other.exists() and self._real.samefile(other) for other in inputs):
                raise CheckpointError(f"{path} is the input, or a file of it; name another file to write")
        elif not self._real.parent.is_dir():
            raise CheckpointError(f"the folder {self._real.parent} does not exist")
        self._require_free()

    def _require_free(self) -> None:
        if not self.overwrite and (os.path.lexists(self.path) or os.path.lexists(self._real)):
            raise CheckpointError(
                f"{self.path} exists; name another file, or replace it with --force (overwrite=True)"
            )

    @contextmanager
    def open(self, size: int) -> Iterator[BinaryIO]:
        """A file beside the destination that takes its place once it is whole and on the disk."""
        real = self._real
        disk = shutil.disk_usage(real.parent)
        # Some network file systems report no size at all.
        if disk.total and disk.free < size:
            raise OSError(errno.ENOSPC, f"{self.path} needs {size} bytes, and its disk has {disk.free} free")
        old = real.stat() if real.exists() else None
        partial = real.with_name(f"{real.name[:48]}.{secrets.token_hex(4)}.partial")
        # What replaces a private file is private from its first byte.
        mode = 0o600 if old else 0o666
        try:
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
        except BaseException:
            partial.unlink(missing_ok=True)
            raise
        if old:
            _inherit(partial, old)
        try:
            # Another process may have written it meanwhile. On Windows, one may have it open.
            self._require_free()
            partial.replace(real)
        except (CheckpointError, OSError) as error:
            kept = partial.rename(partial.with_suffix(".safetensors"))
            raise CheckpointError(
                f"{self.path} could not be replaced ({error}). The result is whole, and is kept as {kept}. "
                "Close any program that has the old file open, and rename it"
            ) from error


def _inherit(path: Path, old: os.stat_result) -> None:
    """As far as this user may, and this file system can."""
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)) if hasattr(os, "chown") else ():
        with suppress(OSError):
            os.chown(path, owner, group)
    with suppress(OSError):
        path.chmod(stat.S_IMODE(old.st_mode))
