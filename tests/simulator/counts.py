"""Prints what each kernel executes in the simulator, and fails unless each workload meets its budget."""

import argparse
import fnmatch
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def _print(name: str, reports: Sequence[Any], options: argparse.Namespace) -> None:
    print(f"== {name}")
    for report in reports:
        print(report)
        if options.mnemonics:
            print(report.mnemonics())
        if options.listing:
            print(report.listing())
    print()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=[""], help="starts of names: gemm, 'vae/*norm'")
    parser.add_argument("--targets", help="comma-separated, in place of each workload's own")
    parser.add_argument("--mnemonics", action="store_true", help="count the loop's instructions by name")
    parser.add_argument("--listing", action="store_true", help="print the loop's instructions")
    options = parser.parse_args()

    os.environ["KITCHEN_FIRST_USE_CHECK"] = "0"
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    import torch

    from simulator import count, workloads

    table = dict(workloads.table())
    names = [name for name in table if any(fnmatch.fnmatch(name, f"{start}*") for start in options.patterns)]
    if not names:
        parser.error(f"no workload matches; there are {', '.join(table)}")
    breaches = []
    for name in names:
        workload = table[name]
        for target in options.targets.split(",") if options.targets else workload.targets:
            budget = workload.budgets.get(target)
            torch.manual_seed(0)
            reports = count(target, workload.call, workload.multiprocessors)
            _print(name, reports, options)
            if not budget and target in workload.targets:
                breaches.append(f"{name} on {target}: it has no budget")
            if budget:
                busiest = max(
                    reports, key=lambda report: (report.launch.counts.matrix, report.launch.counts.vector)
                )
                breaches += [f"{name} on {target}: {breach}" for breach in budget.breaches(busiest)]
    for breach in breaches:
        print(f"budget: {breach}", file=sys.stderr)
    return bool(breaches)


if __name__ == "__main__":
    raise SystemExit(main())
