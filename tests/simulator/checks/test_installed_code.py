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
    plugin = discovery.plugins[wheel]
    targets = [target for target in plugin.index["built"] if target.startswith("gfx")]
    if not targets:
        pytest.skip(f"{wheel} was built for no AMD target: set KITCHEN_ARCHS")
    found = {
        f"{target}/{image}": native.unknown_instructions(plugin.read_image(target, image))[:3]
        for target in targets
        for image in plugin.images(target)
    }
    assert found
    assert not {name: lines for name, lines in found.items() if lines}
