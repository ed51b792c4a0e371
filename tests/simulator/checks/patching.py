"""Takes instructions out of a finished code object."""

import struct

_S_NOP = struct.pack("<I", 0xBF800000)
_EXECUTABLE = 4


def without(code_object, instructions):
    """`instructions` come from a launch's profile."""
    assert instructions
    (table,), (count,) = (
        struct.unpack_from("<Q", code_object, 0x28),
        struct.unpack_from("<H", code_object, 0x3C),
    )
    sections = (struct.unpack_from("<3Q", code_object, table + 64 * index + 8) for index in range(count))
    shift = next(offset - address for flags, address, offset in sections if flags & _EXECUTABLE)
    patched = bytearray(code_object)
    for line in instructions:
        patched[line.address + shift : line.address + shift + line.size] = _S_NOP * (line.size // 4)
    return bytes(patched)
