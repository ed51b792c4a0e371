"""Models Kitchen's times on Radeons beside comfy-kitchen's. With no calls, it rewrites the stored tables."""

import argparse
import json
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TABLE = ROOT / "docs" / "figures" / "radeon.json"
FOR_REPORTS = ROOT / "packages/kitchen-core/src/kitchen_core/_cli/modelled.json"
SHOWN = ("RX 9070 XT", "RX 7900 XTX", "Radeon 8060S")
FAMILIES = ("flux", "qwen-image", "wan-1.3b", "wan-14b", "h3")
OTHERS = (
    # Flux's.
    *(
        f"{op}_linear/4608x{kn}"
        for op in ("w4a8", "w4a4")
        for kn in ("3072x3072", "3072x12288", "12288x3072")
    ),
    "int8_attention/24x4608x128",
    "int8_attention/12x32760x128",
    # The three windows of LTX's decoder.
    "na3d/25x128x192x4x11x11",
    "na3d/15x44x80x16x3x7",
    "na3d/29x44x80x8x3x5",
    "fp16_conv3d/128x5x258x258",
    "fp16_conv3d/256x5x130x130",
)
_TWO_TILES = ("int8_linear", "w4a8_linear", "w4a4_linear")


def rows(card, calls):
    from simulator.timing import estimate, model, peer
    from simulator.timing.ours import trace_ours

    def times(traces):
        ends = (model.QUICK, model.SLOW)
        return {
            "ms": model.milliseconds(traces),
            "ms_by_latency": [model.milliseconds(traces, assumed=assumed) for assumed in ends],
            "main_kernel_ms": max(estimate(trace).milliseconds for trace in traces),
        }

    rivals = [call for call in calls if call.name not in ("attention", "scaled_mm_fp8")]
    theirs = {
        call: [times(traces)]
        for call, traces in zip(rivals, peer.trace_peer(peer.installed(), card, rivals), strict=True)
    }
    # On RDNA4 it has a second tile, which it takes on a card that it believes to be huge.
    linears = [call for call in rivals if call.name in _TWO_TILES and card.family == "gfx12"]
    for call, traces in zip(linears, peer.trace_peer(peer.installed(), card, linears, 100_000), strict=True):
        theirs[call].append(times(traces))
    for call in calls:
        best = min(theirs.get(call, ()), key=lambda found: found["ms"], default=None)
        row = {"card": card.name, "call": str(call), "kitchen": times(trace_ours(card, call)), "peer": best}
        against = (
            f"; comfy-kitchen {best['ms']:.3f} ms, {best['ms'] / row['kitchen']['ms']:.2f}x" if best else ""
        )
        print(f"{card.name:14}{call!s:36}{row['kitchen']['ms']:9.3f} ms{against}", flush=True)
        yield row


def write_tables():
    from kitchen_core._cli import benchmark, report
    from kitchen_core._cli.shapes import MODELS
    from simulator.timing import CARDS, milliseconds
    from simulator.timing.calls import Call
    from simulator.timing.ours import call_of, key_of, trace_ours

    shapes = {(MODELS[name].tokens, *sizes): None for name in FAMILIES for sizes in MODELS[name].linears}
    calls = [*(Call("int8_linear", shape) for shape in shapes), *map(Call.parse, OTHERS)]
    found = [row for name in SHOWN for row in rows(CARDS[name], calls)]
    rounded = json.loads(json.dumps(found), parse_float=lambda text: float(f"{float(text):.4g}"))
    TABLE.write_text("[\n" + ",\n".join(map(json.dumps, rounded)) + "\n]\n")
    cases = {case.name: call for case in benchmark.select(report._CASES) if (call := call_of(case.name))}
    cards = {key_of(card): card for card in reversed(CARDS.values())}
    modelled = {
        key: {name: round(milliseconds(trace_ours(card, call)), 3) for name, call in cases.items()}
        for key, card in cards.items()
    }
    FOR_REPORTS.write_text(json.dumps(modelled, indent=1) + "\n")


def main():
    os.environ["KITCHEN_FIRST_USE_CHECK"] = "0"
    sys.path[0] = str(ROOT / "tests")
    from simulator.timing import CARDS
    from simulator.timing.calls import FORMS, Call

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", nargs="*", type=Call.parse, metavar="CALL", help=FORMS)
    parser.add_argument("--card", choices=CARDS, default=SHOWN[0])
    options = parser.parse_args()
    if options.calls:
        list(rows(CARDS[options.card], options.calls))
    else:
        write_tables()


if __name__ == "__main__":
    main()
