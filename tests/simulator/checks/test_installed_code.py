import gzip

import pytest

from kitchen_core._machine import discovery
from simulator import native
from simulator.checks.compiler import code_object


def test_an_unknown_instruction_is_found_without_running_it():
    found = native.unknown_instructions(code_object("probes", "gfx1201"))
    assert "unknown instruction: v_cubeid_f32 v7, 0, 0, 0" in found
    assert "unknown modifier clamp: v_mad_u32_u24 v7, 0, 0, 0 clamp" in found
    assert any(line.startswith("unknown operand 0x3c00") for line in found)


@pytest.mark.parametrize("wheel", sorted(discovery.plugins))
def test_every_instruction_of_every_installed_code_object_is_known(wheel):
    paths = sorted(discovery.plugins[wheel].code_folder.glob("gfx*/*.gz"))
    if not paths:
        pytest.skip(f"{wheel} was built for no AMD target: set KITCHEN_ARCHS")
    unknown = {
        f"{path.parent.name}/{path.stem}": lines[:3]
        for path in paths
        if (lines := native.unknown_instructions(gzip.decompress(path.read_bytes())))
    }
    assert not unknown
