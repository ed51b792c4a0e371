"""Rewrites the chart and the tables of docs/performance.md from the rows in docs/figures/.

python tools/performance_page.py [RESULTS.json ...]

Files from `kitchen bench --json` first replace the rows that were measured on Hopper.
"""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"
RADEON, HOPPER = DOCS / "figures" / "radeon.json", DOCS / "figures" / "hopper.json"

Row = Mapping[str, Any]
# The contenders that are Kitchen with one thing changed.
_CHANGES = {
    "portable": "portable loops",
    "both": "compiled",
    "graph": "`graph=True`",
    "int8": '`vae="int8"`',
    "no-lora": "no LoRA",
}


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, ["---"] * len(heading), *rows))


def _mean(ratios: Sequence[float]) -> str:
    if len(ratios) < 2:
        return "".join(f"{ratio:.2f}x" for ratio in ratios)
    return f"**{geometric_mean(ratios):.2f}x** ({min(ratios):.2f} to {max(ratios):.2f})"


def _modelled(rows: Sequence[Row], field: str = "ms") -> dict[tuple[str, str], list[float]]:
    """Speeds over comfy-kitchen, by op and card."""
    ratios = defaultdict(list)
    for row in rows:
        ratios[row["call"].partition("/")[0], row["card"]].append(row["peer"][field] / row["kitchen"][field])
    return ratios


def radeon_table(rows: Sequence[Row]) -> str:
    whole, alone = _modelled(rows), _modelled(rows, "main_kernel_ms")
    ops, cards = (list(dict.fromkeys(names)) for names in zip(*whole, strict=True))

    def lines() -> Iterator[list[str]]:
        for op in ops:
            yield [f"`{op}`, {len(whole[op, cards[0]])} shapes", *(_mean(whole[op, card]) for card in cards)]
            if op.endswith("_linear"):
                yield ["Its GEMM alone", *(_mean(alone[op, card]) for card in cards)]

    return _table(["Modelled, over comfy-kitchen", *cards], lines())


def chart(rows: Sequence[Row], path: Path) -> None:
    ratios = dict(sorted(_modelled(rows).items(), key=lambda item: item[0][0]))
    figure = Figure(figsize=(7.5, 1.1 + 0.27 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    axes.axvspan(1 / 1.2, 1.2, color="#eeeeee", label="too close to tell")
    for (op, card), own in ratios.items():
        axes.barh(f"{op}, {card}", geometric_mean(own) - 1, left=1, color="#8fb8de")
        axes.plot(own, [f"{op}, {card}"] * len(own), ".", color="#1d3557")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("Modelled speed over comfy-kitchen: mean (bar), each shape (dots)")
    axes.legend(loc="upper right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kitchen"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _over(row: Row, rival: str, ours: str = "kitchen") -> list[float]:
    return [row["ms"][rival] / row["ms"][ours]] if {rival, ours} <= row["ms"].keys() else []


def model_table(rows: Sequence[Row]) -> str:
    shown = "kitchen", "torch", "compiled"

    def line(row: Row) -> list[str]:
        speeds = (_mean(_over(row, rival)) for rival in ("torch", "compiled"))
        peaks = " / ".join(str(row["peak_mib"][name]) for name in shown if name in row["peak_mib"])
        changed = (
            f"{words} {row['ms']['kitchen'] / row['ms'][name]:.2f}x"
            for name, words in _CHANGES.items()
            if name in row["ms"]
        )
        name, outside = row["case"].removeprefix("model/"), row["share_outside_kernels"]
        return [
            f"`{name}`",
            f"{row['ms']['kitchen']:.3g}",
            *speeds,
            peaks,
            f"{outside:.0%}",
            ", ".join(changed),
        ]

    models = [row for row in rows if row["case"].startswith("model/")]
    transformers = [row for row in models if "/transformer/" in row["case"]]
    means = (_mean([x for row in transformers for x in _over(row, rival)]) for rival in ("torch", "compiled"))
    heading = [
        "Case",
        "Kitchen, ms",
        "Over diffusers",
        "Over compiled",
        "Peak MiB of the three",
        "Outside",
        "Kitchen's speed with a change",
    ]
    return _table(heading, [*map(line, models), ["The transformers' mean", "", *means, "", "", ""]])


def kernel_table(rows: Sequence[Row]) -> str:
    groups = defaultdict(list)
    for row in rows:
        if not row["case"].startswith("model/"):
            groups["/".join(row["case"].split("/")[:2])].append(row)
    columns = [("peer", "kitchen"), ("torch", "kitchen"), ("peer", "portable")]

    def line(group: str, own: Sequence[Row]) -> list[str]:
        speeds = (_mean([x for row in own for x in _over(row, *by)]) for by in columns)
        copy = [row["share_of_copy"] for row in own if row["share_of_copy"]]
        return [f"`{group}`", str(len(own)), *speeds, f"{geometric_mean(copy):.0%}" if copy else ""]

    heading = [
        "Group",
        "Cases",
        "Over comfy-kitchen",
        "Over PyTorch",
        "Portable loops over comfy-kitchen",
        "Of copy speed",
    ]
    return _table(heading, (line(*item) for item in sorted(groups.items())))


def measured_rows(results: Row) -> Iterator[Row]:
    for case in results["cases"]:
        if "kitchen" in (timings := case["timings"]):
            yield {
                "device": results["device"]["name"],
                "case": case["name"],
                "ms": {name: float(f"{timing['ms']:.4g}") for name, timing in timings.items()},
                "peak_mib": {name: timing["peak_bytes"] >> 20 for name, timing in timings.items()},
                "share_of_copy": timings["kitchen"]["shares"].get("copy")
                and round(timings["kitchen"]["shares"]["copy"], 2),
                "share_outside_kernels": case["profile"] and round(case["profile"]["outside"], 3),
            }


def main(*results: str) -> None:
    if results:
        rows = [row for name in results for row in measured_rows(json.loads(Path(name).read_bytes()))]
        HOPPER.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n", encoding="utf-8")
    radeon, hopper = (json.loads(path.read_bytes()) for path in (RADEON, HOPPER))
    tables = {"radeon": radeon_table(radeon), "models": model_table(hopper), "kernels": kernel_table(hopper)}
    page = DOCS / "performance.md"
    text = re.sub(
        r"<!-- (\w+) -->\n.*?<!-- /\1 -->",
        lambda found: f"<!-- {found[1]} -->\n{tables[found[1]]}<!-- /{found[1]} -->",
        page.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )
    page.write_text(text, encoding="utf-8")
    chart(radeon, DOCS / "figures" / "radeon.svg")


if __name__ == "__main__":
    main(*sys.argv[1:])
