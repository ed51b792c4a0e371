"""The GPU families of shared/cmake/targets.json."""

import json
from pathlib import Path

FAMILIES = json.loads((Path(__file__).parents[1] / "shared" / "cmake" / "targets.json").read_text())
# The cards' own targets, by the generic one that covers them.
GENERIC = {family["generic"]: family["targets"] for family in FAMILIES.values() if "generic" in family}
RDNA = [target for targets in GENERIC.values() for target in targets]
# The name of each target's family.
ISA = {
    target: isa
    for isa, family in FAMILIES.items()
    for target in (*family["targets"], family.get("generic"))
    if target
}


def multiplies(target: str) -> dict[str, float]:
    """Multiply-adds for each multiprocessor and clock, by the element types that the target multiplies."""
    return FAMILIES[ISA[target]]["multiplies"]
