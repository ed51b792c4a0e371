"""The timing model obeys the limits that it is built from, and is refitted from a report."""

import json

import pytest
import torch

import kitchen_core as ck
from simulator import simulate
from simulator.report import forced_kernels
from simulator.timing import CARDS, calls, milliseconds, model
from simulator.timing.calls import Call
from simulator.timing.ours import refit, trace_ours

CARD = CARDS["RX 9060 XT"]


def product(m, k, n):
    return trace_ours(CARD, Call("int8_linear", (m, k, n)))[-1]


def test_a_large_product_is_near_the_matrix_rate_and_never_above_it():
    m, k, n = 2048, 3072, 2048
    least = m * k * n / 2048 / CARD.wgps
    assert least < model.cycles(product(m, k, n), model.fitted("gfx12")) < 1.4 * least


def test_the_quantizer_takes_the_time_of_its_bytes():
    quantizer = trace_ours(CARD, Call("int8_linear", (16384, 3072, 32)))[0]
    ms = 3e3 * 16384 * 3072 / CARD.dram_bytes_per_second / model.fitted("gfx12").dram_share
    assert milliseconds([quantizer]) == pytest.approx(ms, rel=0.1)


@pytest.mark.parametrize("name", ["int8_linear", "fp16_linear"])
def test_a_stride_of_4096_bytes_is_no_cliff(name):
    step = 256 if name == "int8_linear" else 128
    slow, usual = (
        milliseconds(trace_ours(CARD, Call(name, (1024, k * step, 2048)))[-1:]) / k for k in (16, 17)
    )
    assert slow < 1.1 * usual


def test_a_report_of_a_slower_card_lowers_the_clock(tmp_path):
    frozen = model.fitted("gfx12")
    truth = frozen._replace(clock_share=0.7 * frozen.clock_share)
    times = [
        {
            "case": f"gemm/rdna/1024x2304x{n}",
            "measured_ms": milliseconds(trace_ours(CARD, Call("int8_linear", (1024, 2304, n))), truth),
        }
        # As in a real report, memory's share of the time differs widely, which tells it from the clock.
        for n in (1024, 8192)
    ]
    device = {"name": "AMD Radeon RX 9060 XT", "target": "gfx1200", "multiprocessors": 16, "times": times}
    (tmp_path / "report.json").write_text(json.dumps({"format": 1, "devices": [device]}))
    assert refit([tmp_path / "report.json"])["gfx12"].clock_share == pytest.approx(
        truth.clock_share, rel=0.03
    )
    (tmp_path / "report.json").write_text("[]")
    with pytest.raises(SystemExit, match="is not a file of `kitchen report`"):
        refit([tmp_path / "report.json"])


@pytest.mark.parametrize(
    "text",
    [
        *(f"{op}_linear/256x512x256" for op in ("int8", "w4a8", "w4a4")),
        "int8_attention/1x256x128",
        "attention/1x256x128",
        "na3d/4x8x8x1x11x11",
        "fp16_conv3d/32x3x18x18",
    ],
)
def test_a_trace_takes_the_path_of_ordinary_data(text, monkeypatch):
    """A trace reads zeros from every tensor. They must not send a kernel down a rare branch."""
    call = Call.parse(text)
    traced = max(trace_ours(CARD, call), key=lambda trace: trace.summary.matrix)
    monkeypatch.setattr(calls, "_empty", lambda *shape, dtype=torch.bfloat16: torch.randn(shape).to(dtype))
    with simulate("gfx1201", multiprocessors=CARD.wgps) as machine, forced_kernels():
        call(ck)
    (ran,) = (launch.counts for launch in machine.launches if launch.kernel == traced.kernel)
    assert traced.summary.vector / traced.summary.matrix == pytest.approx(ran.vector / ran.matrix, rel=0.1)
