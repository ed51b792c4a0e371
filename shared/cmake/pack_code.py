"""Packs one .hip file's code objects for one family: pack_code.py ARCHIVE CODE_OBJECT...

They are nearly alike, so in one xz stream the others add little to the first. Each is named for its target,
which is its folder's name. The archive holds no date or owner: the same code gives the same bytes.
"""

import io
import sys
import tarfile
from collections.abc import Mapping
from pathlib import Path


def pack(archive: Path, code_by_target: Mapping[str, bytes]) -> None:
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(archive, "w:xz", format=tarfile.USTAR_FORMAT) as tar:
        for target, code in code_by_target.items():
            member = tarfile.TarInfo(target)
            member.size = len(code)
            tar.addfile(member, io.BytesIO(code))


if __name__ == "__main__":
    destination, *objects = map(Path, sys.argv[1:])
    pack(destination, {path.parent.name: path.read_bytes() for path in objects})
