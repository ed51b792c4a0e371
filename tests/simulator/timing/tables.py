"""The counts and the model as Markdown tables, for the page on performance."""

from collections.abc import Iterator, Mapping, Sequence

from simulator.report import Report
from simulator.timing.model import CARDS, PEER, PUBLISHED, Iteration


def _table(title: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    yield f"{title}\n"
    for row in (headings, ["---"] * len(headings), *rows):
        yield f"| {' | '.join(row)} |"
    yield ""


def _per_matrix(iteration: Iteration | None) -> list[str]:
    return (
        [f"{n / iteration.matrix:.2f}" for n in (iteration.vector, iteration.lds)] if iteration else ["", ""]
    )


def _shares(iteration: Iteration | None) -> list[str]:
    return [f"{share:.0%}" for share in iteration.shares()] if iteration else ["", ""]


def markdown(reports: Mapping[tuple[str, str], Report]) -> str:
    """Markdown, from the report on the main kernel of each (workload, target)."""
    ours = {key: Iteration.counted(report) for key, report in reports.items()}
    counted, modelled, timed = [], [], []
    for card in CARDS:
        for key in (key for key in ours if key[1] == card.target):
            report, peer = reports[key], PEER.get(key)
            resources = (
                ours[key].bank_conflicts,
                report.launch.vgprs,
                report.launch.lds_bytes,
                report.waves_per_simd,
            )
            counted.append(
                [*key, *_per_matrix(ours[key]), *_per_matrix(peer), *(f"{n:g}" for n in resources)]
            )
            peak = f"{card.peak(ours[key].element) / 1e12:.0f}"
            modelled.append([key[0], card.name, peak, *_shares(ours[key]), *_shares(peer)])
    for timing in PUBLISHED:
        key = (timing.workload, timing.card.target)
        if key in ours:
            peer_range, our_range = (
                "{:.2f} to {:.2f}".format(*timing.modelled(loop[key])) for loop in (PEER, ours)
            )
            gap = timing.milliseconds / timing.modelled(PEER[key])[1]
            timed.append(
                [
                    timing.label,
                    timing.card.name,
                    f"{timing.milliseconds:g}",
                    peer_range,
                    f"{gap:.2f}",
                    our_range,
                ]
            )
    return "\n".join(
        [
            *_table(
                "Counted: instructions for each matrix one in the loop. comfy-kitchen's counts are static.",
                [
                    "Workload",
                    "Target",
                    "Vector",
                    "LDS",
                    "comfy-kitchen: vector",
                    "comfy-kitchen: LDS",
                    "Bank conflicts",
                    "VGPRs",
                    "LDS bytes",
                    "Waves a SIMD",
                ],
                counted,
            ),
            *_table(
                "Modelled: the loop's share of the matrix peak.",
                [
                    "Workload",
                    "Card",
                    "Peak, T/s",
                    "LDS hidden",
                    "LDS added",
                    "comfy-kitchen: hidden",
                    "comfy-kitchen: added",
                ],
                modelled,
            ),
            *_table(
                "Modelled milliseconds, from LDS hidden to LDS added, beside published ones.",
                [
                    "Case",
                    "Card",
                    "comfy-kitchen: published",
                    "comfy-kitchen: modelled",
                    "Published / slower model",
                    "Kitchen: modelled",
                ],
                timed,
            ),
        ]
    )
