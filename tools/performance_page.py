"""Rewrites the chart and the tables of docs/performance.md from the output of `kitchen bench --json`.

python tools/performance_page.py RESULTS.json
"""

import json
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"
_GENERATED = re.compile(r"(<!-- bench -->\n).*?(<!-- /bench -->)", re.DOTALL)

Case = Mapping[str, Any]


def _group(case: Case) -> str:
    return "/".join(case["name"].split("/")[:2])


def _time(case: Case, contender: str) -> str:
    if contender not in case["timings"]:
        return ""
    ms = case["timings"][contender]["ms"]
    value = ms * 1e3 if case["clock"] == "host" else ms
    text = f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}"
    return text + (f" ({case['speedups'][contender]:.2f}x)" if contender in case["speedups"] else "")


def _table(group: str, cases: Sequence[Case], means: Mapping[str, Any]) -> Iterator[str]:
    contenders = list(dict.fromkeys(name for case in cases for name in case["timings"]))
    limit = next(iter(cases[0]["timings"]["kitchen"]["shares"]), None)
    unit = "us on the host" if cases[0]["clock"] == "host" else "ms"
    heading = [f"`{group}`, {unit}", *contenders, *([f"Share of {limit}"] if limit else [])]
    rows = [heading, ["---"] * len(heading)]
    for case in cases:
        share = case["timings"]["kitchen"]["shares"].get(limit)
        row = [case["name"].removeprefix(f"{group}/"), *(_time(case, name) for name in contenders)]
        rows.append([*row, *([f"{share:.0%}" if share else ""] if limit else [])])
    if len(cases) > 1 and means:
        ratios = [f"**{means[name]['speedup']:.2f}x**" if name in means else "" for name in contenders]
        rows.append(["Geometric mean", *ratios, *([""] if limit else [])])
    yield from (f"| {' | '.join(row)} |" for row in rows)
    yield ""


def tables(results: Mapping[str, Any]) -> str:
    timed = sorted((case for case in results["cases"] if "kitchen" in case["timings"]), key=_group)
    limits = results["limits_per_s"]
    lines = [
        f"{results['device']['name']}, torch {results['torch']}, {results['peer']}. Measured limits: copy "
        f"{limits['copy'] / 1e9:.0f} GB/s, 16-bit matmul {limits['16-bit matmul'] / 1e12:.0f} T/s.",
        "",
    ]
    for group, cases in groupby(timed, _group):
        lines += _table(group, list(cases), results["geometric_means"].get(group, {}))
    return "\n".join(lines)


def chart(results: Mapping[str, Any], path: Path) -> None:
    """Each group's geometric mean against the peer as a bar, and its cases as dots."""
    means = {group: by["peer"]["speedup"] for group, by in results["geometric_means"].items() if "peer" in by}
    groups = sorted(means, key=means.__getitem__)
    figure = Figure(figsize=(7.5, 0.9 + 0.25 * len(groups)), layout="constrained")
    axes = figure.subplots()
    axes.barh(groups, [means[group] - 1 for group in groups], left=1, color="#8fb8de")
    for case in results["cases"]:
        if "peer" in case["speedups"]:
            axes.plot(case["speedups"]["peer"], groups.index(_group(case)), ".", color="#1d3557")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("Speed over comfy-kitchen: geometric mean (bar), each case (dots)")
    axes.set_title(f"Measured on an {results['device']['name']}")
    axes.margins(y=0.01)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kitchen"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main(results_file: str) -> None:
    results = json.loads(Path(results_file).read_text(encoding="utf-8"))
    page = DOCS / "performance.md"
    text = _GENERATED.sub(
        lambda found: found[1] + tables(results) + found[2], page.read_text(encoding="utf-8")
    )
    page.write_text(text, encoding="utf-8")
    chart(results, DOCS / "performance.svg")


if __name__ == "__main__":
    main(*sys.argv[1:])
