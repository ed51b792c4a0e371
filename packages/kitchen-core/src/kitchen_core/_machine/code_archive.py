"""Reads a code object from the archive that shared/cmake/pack_code.py made for its family."""

import io
import tarfile
from pathlib import Path

# Several times the largest archive, unpacked. The decoder's own memory has the same limit.
_MOST_BYTES = 64 * 2**20


def read(archive: Path, target: str) -> bytes:
    """Raises OSError or ValueError if the archive is damaged. No byte is given before its checksum passes."""
    # Here, since some Pythons are built without it, and the references run on those too.
    import lzma

    if archive.stat().st_size > _MOST_BYTES:
        raise ValueError("it is too large")
    decoder = lzma.LZMADecompressor(lzma.FORMAT_XZ, memlimit=_MOST_BYTES)
    try:
        unpacked = decoder.decompress(archive.read_bytes(), max_length=_MOST_BYTES)
        if not decoder.eof:
            raise ValueError("it is cut short" if decoder.needs_input else "it is too large")
        with tarfile.open(fileobj=io.BytesIO(unpacked), mode="r:") as tar:
            member = next((member for member in tar if member.name == target and member.isfile()), None)
    except (lzma.LZMAError, tarfile.TarError) as error:
        raise ValueError(str(error)) from error
    if member is None:
        raise ValueError(f"it has no code for {target}")
    return unpacked[member.offset_data : member.offset_data + member.size]
