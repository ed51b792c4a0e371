"""Runs nox sessions, needing only Python: `python dev.py demo`, `python dev.py tests`, and so on."""

import subprocess
import sys

if sys.version_info < (3, 10):  # noqa: UP036
    raise SystemExit("Kitchen needs Python 3.10 or later")

from tools import environment

arguments = sys.argv[1:] or ["--list"]
sessions = [] if arguments[0].startswith("-") else ["--sessions"]
env = environment.shared()
env.install_groups("nox")
raise SystemExit(subprocess.call([env.python, "-m", "nox", *sessions, *arguments], cwd=environment.ROOT))
