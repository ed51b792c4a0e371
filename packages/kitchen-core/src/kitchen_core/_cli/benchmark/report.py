"""Benchmark results as text and as JSON."""

import dataclasses
import statistics
from collections import defaultdict
from typing import Any

import torch

from kitchen_core._base.bench_case import Case
from kitchen_core._cli.benchmark.baseline import about_attention
from kitchen_core._cli.benchmark.card import Card
from kitchen_core._cli.benchmark.result import KITCHEN, Result, Timing
from kitchen_core._machine import discovery


class Report:
    def __init__(self, card: Card, about_peer: str, rounds: int) -> None:
        self._card, self._about_peer, self._rounds = card, about_peer, rounds
        self.results: list[Result] = []
        # Each is measured when a case first needs it.
        self._limits: dict[str, float] = {}

    @property
    def failed(self) -> bool:
        """Whether one of Kitchen's ops raised, or none could be timed."""
        timed = any(KITCHEN in result.timings for result in self.results)
        return not timed or any(result.failed for result in self.results)

    def heading(self) -> str:
        device = self._card.device
        return (
            f"{device.name} ({device.target}), torch {torch.__version__}, Kitchen {discovery.VERSION}; "
            f"peer: {self._about_peer}\nMedians of {self._rounds} alternating rounds, with their range. "
            "'x' is a contender's time over Kitchen's; 'differs' is its output's relative distance."
        )

    def add(self, result: Result) -> str:
        """Keep a result, and return its lines."""
        self.results.append(result)
        lines = [self._line(result, name, timing) for name, timing in result.timings.items()]
        if found := result.profile:
            lines.append(
                f"  Kitchen keeps the GPU busy for {found.busy_ms:.1f} ms, {found.outside:.1%} of it outside "
                f"its kernels; the longest launch takes {found.longest_launch_ms:.1f} ms"
            )
        for name, reason in result.skipped.items():
            verdict = "FAILED" if name == KITCHEN and result.failed else "skipped"
            lines.append(f"  {name:<10} {verdict}: {reason}")
        return "\n".join(lines)

    def summary(self) -> str:
        lines = [""]
        for limit, rate in self._limits.items():
            lines.append(f"Measured limit, {limit}: {_rate(limit, rate)}")
        for group, means in self._geometric_means().items():
            ratios = [f"{mean['speedup']:.2f}x {name} ({mean['cases']})" for name, mean in means.items()]
            lines.append(f"Geometric mean (cases), {group}: {', '.join(ratios)}")
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        return {
            "device": dataclasses.asdict(self._card.device),
            "torch": torch.__version__,
            "kitchen": discovery.VERSION,
            "peer": self._about_peer,
            "cases": [self._case_as_json(result) for result in self.results],
            "limits_per_s": self._limits,
            "geometric_means": self._geometric_means(),
        }

    def _case_as_json(self, result: Result) -> dict[str, Any]:
        return {
            "name": result.case.name,
            "clock": "host" if result.case.host else "gpu",
            "backends": result.backends,
            "timings": {
                name: {
                    "ms": timing.ms,
                    **dataclasses.asdict(timing),
                    "shares": self._shares(result.case, timing),
                }
                for name, timing in result.timings.items()
            },
            "speedups": result.speedups(),
            "skipped": result.skipped,
            "profile": result.profile and result.profile._asdict(),
        }

    def _line(self, result: Result, name: str, timing: Timing) -> str:
        case = result.case
        time = f"{timing.ms * 1e3:9.1f} us" if case.host else f"{timing.ms:9.4f} ms"
        spread = (max(timing.rounds_ms) - min(timing.rounds_ms)) / timing.ms
        speedup = result.speedups().get(name)
        verdict = "+".join(sorted(set(result.backends.values()))) if name == KITCHEN else ""
        parts = [f"  {name:<10}{time} ({spread:3.0%})", f"{speedup:6.2f}x" if speedup else f"{verdict:>7}"]
        for limit, share in self._shares(case, timing).items():
            parts.append(f"{_rate(limit, share * self._limits[limit]):>10}, {share:4.0%} of {limit}")
        if case.show_memory:
            parts.append(f"peak {timing.peak_bytes / 2**20:.0f} MiB")
        if timing.difference is not None:
            parts.append(f"differs {timing.difference:.1e}")
        if timing.attention:
            parts.append(f"({about_attention(timing.attention)})")
        if timing.by_host:
            parts.append("(by the host's clock)")
        if timing.waited:
            parts.append("(includes waiting for the host)")
        return "  ".join(parts)

    def _shares(self, case: Case, timing: Timing) -> dict[str, float]:
        amounts = {}
        if case.bytes_moved:
            amounts["copy"], self._limits["copy"] = case.bytes_moved, self._card.copy_bytes_per_s
        if case.operations:
            amounts["16-bit matmul"], self._limits["16-bit matmul"] = case.operations, self._card.matmul_per_s
        return {limit: amount / (timing.ms / 1e3) / self._limits[limit] for limit, amount in amounts.items()}

    def _geometric_means(self) -> dict[str, dict[str, dict[str, float]]]:
        speedups: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for result in self.results:
            for name, speedup in result.speedups().items():
                speedups[result.case.group][name].append(speedup)
        return {
            group: {
                name: {"speedup": statistics.geometric_mean(ratios), "cases": len(ratios)}
                for name, ratios in by_contender.items()
            }
            for group, by_contender in speedups.items()
        }


def _rate(limit: str, per_s: float) -> str:
    return f"{per_s / 1e9:.0f} GB/s" if limit == "copy" else f"{per_s / 1e12:.0f} T/s"
