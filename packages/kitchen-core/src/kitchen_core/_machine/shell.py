"""Commands for the user to copy, spelt for this system's shell.

A program cannot tell Windows' two shells apart. Where they differ there is a line for each, which names its
shell in a comment, so that either can be copied whole.
"""

import re
import shlex
import sys
from collections.abc import Sequence

# What both of Windows' shells take as it is.
_PLAIN = re.compile(r"[\w.:/\\=+-]+")


def command(words: Sequence[str]) -> str:
    if sys.platform != "win32":
        return shlex.join(words)
    cmd = " ".join(word if _PLAIN.fullmatch(word) else f'"{word}"' for word in words)
    if _PLAIN.fullmatch(words[0]) and not re.search("[$`]", cmd):
        return cmd
    # PowerShell prints a quoted program's name unless & calls it, and expands $ in double quotes.
    powershell = " ".join(word if _PLAIN.fullmatch(word) else _literal(word) for word in words)
    return _for_each(f"& {powershell}", cmd)


def set_variable(name: str, value: str) -> str:
    if sys.platform != "win32":
        return f"export {name}={shlex.quote(value)}"
    return _for_each(f"$env:{name} = {_literal(value)}", f'set "{name}={value}"')


def unset_variable(name: str) -> str:
    if sys.platform != "win32":
        return f"unset {name}"
    return _for_each(f"Remove-Item Env:{name}", f'set "{name}="')


def _literal(word: str) -> str:
    return "'" + word.replace("'", "''") + "'"


def _for_each(powershell: str, cmd: str) -> str:
    return f"{powershell}  # PowerShell\n{cmd} & rem Command Prompt"
