"""`kitchen report`, and timings that can be believed."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn import attention, functional

from core.scripted import ClockedCard
from kitchen_core import _cli
from kitchen_core._base.bench_case import Case
from kitchen_core._cli import report
from kitchen_core._cli.anonymity import anonymous
from kitchen_core._cli.benchmark import baseline, measure
from kitchen_core._cli.benchmark.card import Card


def test_the_report_sets_the_models_time_beside_the_measured_one(machine, wheel, monkeypatch, tmp_path):
    machine.launches = []
    case = Case(
        "gemm/rdna",
        "tiny",
        lambda: (torch.ones(8).half(), torch.ones(())),
        lambda ck, *args: ck.quantize_per_tensor_fp8(*args),
    )
    monkeypatch.chdir(tmp_path)
    Path("modelled.json").write_text('{"gfx1201 32": {"gemm/rdna/tiny": 45.0}}')
    monkeypatch.setattr(measure, "_MOST_SETS", 1)
    monkeypatch.setattr(report, "_MODELLED", Path("modelled.json"))
    monkeypatch.setattr(report, "Card", lambda _: ClockedCard(machine, lambda _: 50.0))
    monkeypatch.setattr(report.benchmark, "select", lambda _: [case])
    monkeypatch.setattr(machine, "runtime_library", lambda _: str(tmp_path / "libamdhip64.so"))
    assert _cli.main(["report"]) == 0
    text = Path("kitchen-report.json").read_text()
    written = json.loads(text)
    (device,) = written["devices"]
    assert device["times"] == [{"case": "gemm/rdna/tiny", "measured_ms": 50.0, "modelled_ms": 45.0}]
    assert (device["clock_mhz"], device["driver"]) == (2400, "no driver")
    assert "Failed: 0." in written["selftest"]["lines"][-1]
    assert written["doctor"]["devices"][0]["runtime"] == "<folder>/libamdhip64.so"
    assert tmp_path.name not in text
    with pytest.raises(SystemExit, match="give --force"):
        _cli.main(["report"])


def test_every_pattern_of_the_report_has_a_case():
    assert all(report.benchmark.select([pattern]) for pattern in report._CASES)


@pytest.mark.parametrize(
    ("text", "cleaned"),
    [
        (r"fix: 'C:\Users\A B\python.exe' -m pip install D:\A B\attn", "fix: '<folder>/attn"),
        ("cannot open /home/a b/lib/x.so: no", "cannot open <folder>/x.so: no"),
        (r"\\server\a\x.dll", "<folder>/x.dll"),
        ("kitchen @ git+https://a:b@host/a/kitchen", "kitchen @ <folder>/kitchen"),
        ("GPU-1a2b3c4d-0000,1", "<serial>,1"),
        ("gemm/rdna/4608x3072x3072, 5 GB/s, (a)/b", "gemm/rdna/4608x3072x3072, 5 GB/s, (a)/b"),
    ],
)
def test_nothing_personal_is_left(text, cleaned):
    assert anonymous({"a": [text, 1]}) == {"a": [cleaned, 1]}


@pytest.mark.parametrize("elapsed", [0.0, -3.0, float("nan"), 1e9])
def test_an_impossible_event_time_gives_way_to_the_hosts_clock(machine, monkeypatch, elapsed):
    event = SimpleNamespace(record=list, synchronize=list, query=bool, elapsed_time=lambda _: elapsed)
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: event)
    monkeypatch.setattr(torch.cuda, "synchronize", list)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda _: None)
    clock = iter(range(1000))
    monkeypatch.setattr("kitchen_core._cli.benchmark.card.time", SimpleNamespace(perf_counter=clock.__next__))
    assert Card(machine.cards[0]).time(list, head_start_ms=1.0) == (2000, 1000, False, True)


def test_the_baselines_attention_is_named(monkeypatch):
    q, names = torch.ones(1, 1, 4, 8), []
    for backend in (attention.SDPBackend.MATH, attention.SDPBackend.FLASH_ATTENTION):
        with attention.sdpa_kernel(backend), baseline.AttentionWatch() as watch:
            functional.scaled_dot_product_attention(q, q, q)
        names.append(watch.backend)
    assert names == ["math", "flash"]
    monkeypatch.setattr(torch.version, "hip", "7.1")
    assert "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1" in baseline.about_attention("math")
