"""The descriptor's fields that several formats share."""

from reprlib import repr as brief

from kitchen_models._errors import RefusedError
from kitchen_models._formats.weight import Fields


def flag(fields: Fields, name: str) -> bool | None:
    if name not in fields:
        return None
    if fields[name] not in (True, False):
        raise RefusedError(f"{name} is {brief(fields[name])}; it must be true or false")
    return bool(fields[name])


def is_rotated(fields: Fields) -> bool:
    # `quarot` is an older name for the same rotation.
    flags = {flag(fields, name) for name in ("convrot", "quarot")} - {None}
    if len(flags) > 1:
        raise RefusedError("its convrot and quarot flags disagree")
    return True in flags


def rotation_group(fields: Fields, width: int) -> int:
    sizes = [fields[name] for name in ("convrot_groupsize", "quarot_groupsize") if name in fields]
    size = sizes[0] if sizes else 256
    if size not in [4**power for power in range(1, 16)]:
        raise RefusedError(
            f"its rotation group is {brief(size)}, not a power of 4, and the file does not say which matrix "
            "was used. Convert the float model again, with a group of 256, 64 or 16"
        )
    if sizes and size != sizes[-1]:
        raise RefusedError("its convrot_groupsize and quarot_groupsize disagree")
    if width % size:
        origin = "" if sizes else " (the default: the file gives none)"
        raise RefusedError(f"its rotation group of {size}{origin} does not divide K = {width}")
    return int(size)


def whole_number(fields: Fields, name: str, default: int | None = None) -> int:
    value = fields.get(name, default)
    if type(value) is not int or not 0 < value < 1 << 31:
        raise RefusedError(f"its {name} is {brief(value)}; it must be a positive integer")
    return value
