"""Says which .hip file is compiled for which targets, and writes the wheel's index.

CMake runs it, and gets a list with one `source|family|target,target...` for each archive.
"""

import argparse
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from targets import ELEMENTS, FAMILIES, ISA, choose_targets, write_index

_HOPPER = "sm_90a"


def needs(source: Path) -> set[str]:
    """The element types on the file's line `// Needs: f16 bf16`."""
    lines = re.findall(r"^// Needs:(.*)$", source.read_text(encoding="utf-8"), re.MULTILINE)
    named = set(" ".join(lines).split())
    if unknown := sorted(named - set(ELEMENTS)):
        raise SystemExit(f"{source} needs {', '.join(unknown)}; the element types are {', '.join(ELEMENTS)}")
    return named


def archives(
    targets: Sequence[str], kernels: Sequence[Path], hopper_kernels: Sequence[Path] = ()
) -> Iterator[tuple[Path, str, list[str]]]:
    """Each source, with a family and those of its targets that the source is compiled for."""
    for stem, count in Counter(source.stem for source in (*kernels, *hopper_kernels)).items():
        if count > 1:
            raise SystemExit(f"{count} files are named {stem}.hip, and a launcher asks for one by that name")
    for source in kernels:
        needed = needs(source)
        for isa, family in FAMILIES.items():
            chosen = sorted(target for target in targets if ISA[target] == isa)
            if chosen and needed.issubset(family["multiplies"]):
                yield source, isa, chosen
    if _HOPPER in targets:
        yield from ((source, ISA[_HOPPER], [_HOPPER]) for source in hopper_kernels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("index", type=Path)
    parser.add_argument("--kernels", type=Path, nargs="*", default=[])
    parser.add_argument("--hopper-kernels", type=Path, nargs="*", default=[])
    options = parser.parse_args()
    targets = choose_targets()
    plan = list(archives(targets, options.kernels, options.hopper_kernels))
    images = {target: [source.stem for source, _, chosen in plan if target in chosen] for target in targets}
    write_index(options.index, images)
    print(";".join(f"{source.as_posix()}|{isa}|{','.join(chosen)}" for source, isa, chosen in plan), end="")


if __name__ == "__main__":
    main()
