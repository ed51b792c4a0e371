import pytest
import torch

from core.fakes import FakeMachine, FakeWheel
from kitchen_core._machine import discovery, platform


@pytest.fixture
def no_wheels(monkeypatch):
    for name in ["plugins", "skipped", "kernels"]:
        monkeypatch.setattr(discovery, name, {})
    monkeypatch.delenv("KITCHEN_STRICT", raising=False)


@pytest.fixture
def machine_of(monkeypatch, no_wheels):
    def install(*targets, **options):
        monkeypatch.setattr(platform, "current", FakeMachine(*targets, **options))
        return platform.current

    return install


@pytest.fixture
def machine(machine_of):
    return machine_of("gfx1201")


@pytest.fixture
def wheel(monkeypatch, no_wheels):
    """Has kernels for the two FP8 conversions. The first declines fp32, and the second needs fp16."""
    fake = FakeWheel(monkeypatch)
    return fake.install(
        fake.kernel(
            "quantize_per_tensor_fp8",
            declines=lambda gpu, x, *_: "no fp32" if x.dtype == torch.float32 else None,
        ),
        fake.kernel("dequantize_per_tensor_fp8", needs=("f16",)),
    )
