"""With a code object that is wrong, the first-use check falls back and `kitchen selftest` fails."""

import dataclasses
import struct

import pytest
import torch

import kitchen_core as ck
from kitchen_core import _cli
from kitchen_core._engine import verification
from kitchen_core._engine.declaration import declared
from kitchen_core._engine.recorder import recording
from kitchen_core._machine import discovery, platform
from measures import same_bits


def miscompiled(code):
    """It loads and runs, but its largest INT8 code is 100."""
    for right, wrong in [(127, 100), (1 / 127, 1 / 100)]:
        code = code.replace(struct.pack("f", right), struct.pack("f", wrong))
    return code


@pytest.fixture
def damage(kernel_backend, monkeypatch, tmp_path):
    """Leaves kitchen-quant alone installed, unchecked, with its code passed through a function, or gone."""
    monkeypatch.delenv("KITCHEN_FIRST_USE_CHECK")
    monkeypatch.delenv("KITCHEN_STRICT", raising=False)

    def damage(change):
        device = platform.current.devices()[0]
        sound = discovery.plugins["kitchen-quant"]
        kernel = discovery.kernels["quantize_int8_rowwise"][1]
        plugin = dataclasses.replace(sound, kernels=[kernel])
        vars(plugin).update(code_folder=tmp_path, index=sound.index)
        if change:
            vars(plugin)["read_image"] = lambda *which: change(sound.read_image(*which))
        plugin.gpu(device).untrusted.add(kernel.family)  # As on AMD.
        monkeypatch.setattr(discovery, "plugins", {"kitchen-quant": plugin})
        monkeypatch.setattr(discovery, "kernels", {kernel.op: (plugin, kernel)})

    return damage


def quantize(x):
    with recording() as calls:
        codes, _ = ck.quantize_int8_rowwise(x)
    return codes.cpu(), calls[0].choice.backend


def expected(x):
    with ck.use_backend("eager"):
        return quantize(x)[0]


@pytest.mark.parametrize(
    ("change", "symptom"),
    [
        (miscompiled, "is off by"),
        (lambda _: bytes(4096), "loading code object"),
        (None, "kitchen-quant is damaged"),
    ],
    ids=["miscompiled", "not-code", "missing"],
)
def test_wrong_code_is_caught(kernel_backend, damage, change, symptom, capsys):
    damage(change)
    x = torch.randn(2, 64)
    with pytest.warns(ck.FallbackWarning, match=f"failed their check.*{symptom}") as caught:
        results = [quantize(kernel_backend.place(x)) for _ in range(2)]
    assert sum(each.category is ck.FallbackWarning for each in caught) == 1
    for codes, backend in results:
        assert backend == "eager"
        assert same_bits(codes, expected(kernel_backend.place(x)))
    assert _cli.main(["selftest"]) == 1
    assert symptom in capsys.readouterr().out


@pytest.mark.parametrize("generic", [False, True])
def test_a_refused_code_object_is_explained(simulated, monkeypatch, generic):
    device = platform.current.devices()[0]
    sound, kernel = discovery.kernels["quantize_int8_rowwise"]
    built = sound.index["built"][sound.code_target(device)]
    name = sound.index["families"][built["isa"]]["generic"] if generic else device.target
    plugin = dataclasses.replace(sound)
    vars(plugin).update(index=sound.index | {"built": {name: built}}, read_image=lambda *_: bytes(4096))
    monkeypatch.setattr(discovery, "kernels", {kernel.op: (plugin, kernel)})
    cause = (
        rf"only generic code for {device.target} \({name}\), which HIP 6.3.*ARCHS={name},{device.target}"
        if generic
        else "Update the driver, or reinstall: .*--force-reinstall"
    )
    with pytest.raises(RuntimeError, match=f"loading code object .* failed.*{cause}"):
        ck.quantize_int8_rowwise(torch.randn(2, 64))


def test_weights_that_are_truncated_and_not_rounded_are_caught(simulated):
    """AMD leaves the rounding of `v_cvt_pk_norm_u16_f32` open."""
    from simulator import native

    plugin, kernel = discovery.kernels["int8_attention"]
    gpu = plugin.gpu(platform.current.devices()[0])
    native.library().simTruncateUnorm(True)
    try:
        findings = verification.check(declared[kernel.op], kernel, gpu)
    finally:
        native.library().simTruncateUnorm(False)
    assert not all(finding.passed for finding in findings)


def test_right_code_passes(kernel_backend, damage, recwarn):
    damage(lambda code: code)
    x = torch.randn(2, 64)
    codes, backend = quantize(kernel_backend.place(x))
    assert backend != "eager"
    assert same_bits(codes, expected(x))
    assert _cli.main(["selftest"]) == 0
    assert not recwarn


def test_an_unchecked_kernel_is_not_captured(kernel_backend, damage):
    if kernel_backend.is_simulated:
        pytest.skip("needs a real GPU")
    damage(miscompiled)
    x = torch.randn(2, 64, device="cuda")
    random_state = torch.cuda.get_rng_state()
    graph = torch.cuda.CUDAGraph()
    with pytest.warns(ck.FallbackWarning, match="while a graph is captured"), torch.cuda.graph(graph):
        codes, _ = ck.quantize_int8_rowwise(x)
    graph.replay()
    assert same_bits(codes.cpu(), expected(x))
    with pytest.warns(ck.FallbackWarning, match="failed their check"):
        ck.quantize_int8_rowwise(x)
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
