"""`kitchen selftest`."""

import argparse
import time
from collections import Counter, defaultdict

from kitchen_core._cli import apart, diagnosis, doctor
from kitchen_core._engine import verification
from kitchen_core._engine.declaration import declared
from kitchen_core._machine import discovery, platform
from kitchen_core._machine.device_option import Subparsers, add_device, chosen_device, largest_first
from kitchen_core._machine.platform import Device
from kitchen_core._machine.plugin import Gpu, UnavailableError


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("selftest", help="check every kernel against its reference on each GPU")
    add_device(parser, default="each, the largest first")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    print(doctor.heading(diagnosis.system()), flush=True)
    chosen = chosen_device(arguments.device)
    devices = platform.current.devices()
    if chosen is None:
        print("\ntorch sees no GPU, so no kernel was checked. `kitchen doctor` says why.")
        return 0
    outcomes: Counter[bool] = Counter()
    for device in largest_first(devices) if arguments.device is None else [chosen]:
        outcomes += check(device, in_own_process=len(devices) > 1)
    if not outcomes:
        print("\nNo kernel could be checked. `kitchen doctor` says why.")
        return 1
    print(f"\nChecks passed: {outcomes[True]}. Failed: {outcomes[False]}.")
    return int(outcomes[False] > 0)


def check(device: Device, *, in_own_process: bool) -> Counter[bool]:
    """Print the checks of one GPU, and count them by whether they passed."""
    print(f"\nGPU {device.index}: {device.name}, {device.target}, {device.multiprocessors} multiprocessors")
    if not in_own_process:
        return _check_wheels(device)
    try:
        return apart.call(_check_wheels, device)
    except apart.CrashError as ending:
        print(f"  FAILED: the process crashed on this GPU ({ending}). If it is not the one that you")
        print("  generate on, leave it out with --device; `kitchen doctor` says how to hide it from torch.")
        return Counter([False])


def _check_wheels(device: Device) -> Counter[bool]:
    outcomes: Counter[bool] = Counter()
    for wheel, reason in discovery.skipped.items():
        print(f"  {wheel}: FAILED to load: {reason}")
        outcomes[False] += 1
    for wheel, plugin in sorted(discovery.plugins.items()):
        try:
            gpu = plugin.gpu(device)
        except UnavailableError as error:
            print(f"  {wheel}: not checked: {error}")
        else:
            print(f"  {wheel}, built for {gpu.code_target}")
            outcomes += _check_wheel(gpu)
    return outcomes


def _check_wheel(gpu: Gpu) -> Counter[bool]:
    families = defaultdict(list)
    for kernel in gpu.kernels:
        families[kernel.family].append(kernel)
    outcomes: Counter[bool] = Counter()
    for family, kernels in families.items():
        # Named first: a kernel that faults may take the process with it.
        print(f"    {family:<24}", end="", flush=True)
        began = time.perf_counter()
        try:
            findings = [
                each for kernel in kernels for each in verification.check(declared[kernel.op], kernel, gpu)
            ]
        except RuntimeError as error:  # Memory is full, or an earlier fault has left the device unusable.
            print(f"FAILED to start: {verification.summary(error)}")
            outcomes[False] += 1
            continue
        failures = [finding for finding in findings if not finding.passed]
        verdict = "FAILED" if failures else "ok" if findings else "unchecked"
        worst = max((finding.error for finding in findings), default=0)
        seconds = time.perf_counter() - began
        print(f"{verdict:<7}{len(findings):3} checks, largest error {worst:7.1e}, {seconds:.2f} s")
        for failure in failures:
            print(f"      {failure}")
        outcomes.update(finding.passed for finding in findings)
    return outcomes
