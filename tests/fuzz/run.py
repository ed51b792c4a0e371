"""Fuzzes the reading of checkpoints with atheris, guided by coverage, on Linux.

    python dev.py fuzz -- --seconds 3600

The folder keeps the corpus between runs. The run goes on past a finding: the first input of each kind stays
in its findings/ with its traceback, and the exit status is then 1. `--seconds 0` tries them again.
"""

import argparse
import hashlib
import os
import resource
import signal
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

# For one input, which has a few kilobytes.
CPU_LIMIT_SECONDS = 5
# Beyond what Python and torch take.
MEMORY_LIMIT_BYTES = 512 << 20


class TooSlowError(BaseException):
    pass


def too_slow(*_):
    raise TooSlowError


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=int, default=3600)
    arguments = parser.parse_args()
    corpus, findings = arguments.folder / "corpus", arguments.folder / "findings"
    corpus.mkdir(parents=True, exist_ok=True)
    findings.mkdir(exist_ok=True)
    sys.path[0] = str(Path(__file__).parents[1])

    import atheris
    import torch

    import kitchen_core  # noqa: F401 (before the instrumentation, which it does not need)

    # The loader of an editable install would hide the modules from atheris. They are on the path too.
    sys.meta_path[:] = [finder for finder in sys.meta_path if "kitchen" not in type(finder).__module__]
    with atheris.instrument_imports(include=["kitchen_models", "fuzz"]):
        from fuzz import files, target

    if not arguments.seconds:
        for path in findings.glob("*.input"):
            print(path.name, target.check(path.read_bytes()))
        return
    torch.set_num_threads(1)
    for number, seed in enumerate(files.seeds(400)):
        (corpus / f"seed-{number}").write_bytes(seed)
    # The first calls import and allocate much that later ones do not.
    target.check(b"\0\0\0\1")
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + MEMORY_LIMIT_BYTES,) * 2)
    signal.signal(signal.SIGPROF, too_slow)
    outcomes, start = Counter(), time.monotonic()

    def one_input(data):
        signal.setitimer(signal.ITIMER_PROF, CPU_LIMIT_SECONDS)
        try:
            outcomes[target.check(data)] += 1
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A panic in safetensors is no Exception.
            signal.setitimer(signal.ITIMER_PROF, 0)
            outcomes["findings"] += 1
            keep(findings, data, error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        # libFuzzer would end the process itself, with no word on the findings.
        if (seconds := time.monotonic() - start) >= arguments.seconds:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
            print(f"{seconds:.0f} s, {time.process_time():.0f} s of CPU, {peak} MB at most")
            print(f"{sum(outcomes.values())} inputs: {dict(outcomes)}", flush=True)
            os._exit(int(outcomes["findings"] > 0))

    # Its own limits are for a hang or a crash in native code, and end the run.
    options = ["-max_len=4096", "-timeout=120", "-rss_limit_mb=2048", f"-artifact_prefix={findings}{os.sep}"]
    atheris.Setup([sys.argv[0], str(corpus), *options], one_input)
    atheris.Fuzz()


def keep(findings, data, error):
    ours = [frame for frame in traceback.extract_tb(error.__traceback__) if "kitchen_" in frame.filename]
    place = (ours or traceback.extract_tb(error.__traceback__))[-1]
    name = (
        f"{type(error).__name__}-{hashlib.sha256(f'{place.filename}{place.lineno}'.encode()).hexdigest()[:8]}"
    )
    if not (findings / f"{name}.input").exists():
        (findings / f"{name}.input").write_bytes(data)
        (findings / f"{name}.txt").write_text("".join(traceback.format_exception(error)), errors="replace")


if __name__ == "__main__":
    main()
