"""Fits the timing model, and prints its error on the times that it was not fitted to."""

import argparse
import json
import os
import statistics
import sys
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="fit anew, and replace timing/fitted.json")
    parser.add_argument("reports", nargs="*", type=Path, help="files of `kitchen report`, to refit from")
    options = parser.parse_args()
    os.environ["KITCHEN_FIRST_USE_CHECK"] = "0"
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from simulator.timing import CARDS, model, ours, published

    stored = json.loads(model.FITTED.read_text())
    if options.reports or options.write:
        found = ours.refit(options.reports) if options.reports else published.fit_families()
        stored |= {family: own._asdict() for family, own in found.items()}
    print(text := json.dumps(stored, indent=2))
    if options.write:
        model.FITTED.write_text(text + "\n")
    if options.reports:
        return
    for use in ("fit", "held out"):
        print(f"{use}: the modelled time over the published one, and with the least and most latency")
        errors = []
        for point in published.points(use):
            numbers = model.fitted(CARDS[point.card].family)
            ratios = [point.ratio(numbers, assumed) for assumed in (model.MIDDLE, model.QUICK, model.SLOW)]
            errors.append(abs(ratios[0] - 1))
            print(
                f"  {point.card:20}{point.release:8}{point.call:38}{point.setting:14}"
                f"{point.modelled(numbers):9.4g} for {point.value:>8} {point.unit:13}"
                "{:5.2f} ({:.2f} to {:.2f})".format(*ratios),
                flush=True,
            )
        within = sum(error <= 0.15 for error in errors)
        print(f"  mean error {statistics.mean(errors):.1%}; {within} of {len(errors)} are within 15%\n")


if __name__ == "__main__":
    main()
