"""Runs a script with its CPU tensors sent to the installed wheels' code objects, in the simulator.

    python tests/simulator/run.py TARGET[,TARGET...] SCRIPT [ARGS]
    python tests/simulator/run.py TARGET[,TARGET...] -m MODULE [ARGS]

The exit status is the script's. The last line on standard error is `launches: N`, of this process.
"""

import atexit
import runpy
import sys
from pathlib import Path


def main(arguments: list[str]) -> None:
    as_module = arguments[1:2] == ["-m"]
    if len(arguments) < 2 + as_module or arguments[0].startswith("-"):
        print(__doc__, file=sys.stderr)
        raise SystemExit(0 if arguments[:1] in (["-h"], ["--help"]) else 2)
    targets, program = arguments[0].split(","), arguments[1 + as_module]
    if not all(target.startswith("gfx") for target in targets):
        raise SystemExit(f"TARGET is {arguments[0]}, and must name AMD targets such as gfx1201,gfx1036")
    if not as_module and not Path(program).exists():
        raise SystemExit(f"there is no script {program}")

    # It stays on the path, for the processes in which `kitchen selftest` checks each of several GPUs.
    sys.path.append(str(Path(__file__).resolve().parents[1]))
    sys.path[0] = sys.path[-1]
    import simulator

    sys.path[0] = str(Path.cwd() if as_module else Path(program).resolve().parent)
    sys.argv = arguments[1 + as_module :]
    with simulator.simulate(*targets) as machine:
        # At exit, so that it follows a traceback or the message of a SystemExit.
        atexit.register(lambda: print(f"launches: {len(machine.launches)}", file=sys.stderr))
        if as_module:
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(program, run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
