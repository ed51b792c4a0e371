"""What the docs show of the installed wheels: signatures and command lines. Run it to print a record."""

import argparse
import importlib
import inspect
import json
from dataclasses import is_dataclass
from unittest import mock

MODULES = [
    *(f"kitchen_{name}" for name in ("core", "quant", "gemm", "attn", "vae", "models")),
    "kitchen_core.registry",
    "kitchen_models.comfyui",
]


def _parameter(parameter):
    """`name=default`, with a dot before it if it is given by keyword alone."""
    mark = {parameter.KEYWORD_ONLY: ".", parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: ".**"}
    name, default = mark.get(parameter.kind, "") + parameter.name, parameter.default
    if default is parameter.empty:
        return name
    # A dataclass's own defaults are recorded with its class.
    return f"{name}={type(default).__name__ if is_dataclass(default) else repr(default).replace(' ', '')}"


def _parameters(function):
    return " ".join(map(_parameter, inspect.signature(function).parameters.values()))


def _members(name, owner):
    if inspect.isfunction(owner.__init__) or inspect.isfunction(owner.__new__):
        yield name, _parameters(owner)
    for base in reversed(owner.__mro__):
        for member in vars(base) if base.__module__.startswith("kitchen_") else ():
            if not member.startswith("_"):
                value = getattr(owner, member)
                yield f"{name}.{member}", _parameters(value) if inspect.isroutine(value) else None


def signatures():
    """By dotted name. None for what is not called."""
    found, core = {}, importlib.import_module("kitchen_core")
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, dotted = getattr(module, name), f"{module.__name__}.{name}"
            found[dotted] = None
            if module is not core and value is getattr(core, name, None):
                continue
            if inspect.isclass(value):
                found.update(_members(dotted, value))
            elif callable(value):
                found[dotted] = _parameters(value)
    return found


def commands():
    """By subcommand, its options, positional arguments and choices."""
    main = importlib.import_module("kitchen_core._cli").main
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        main([])
    (subparsers,) = parse.call_args.args[0]._subparsers._group_actions
    return {
        name: sorted(
            f"{word} {choice}".strip()
            for action in parser._actions
            for word in action.option_strings or [action.metavar or action.dest]
            for choice in action.choices or [""]
        )
        for name, parser in subparsers.choices.items()
    }


if __name__ == "__main__":
    print(json.dumps({"signatures": signatures(), "commands": commands()}, indent=1))
