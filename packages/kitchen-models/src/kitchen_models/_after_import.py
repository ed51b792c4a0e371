"""Runs a function once a module has been imported. Importing diffusers ourselves would take seconds."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

Action = Callable[[Any], None]


def after_import(name: str, action: Action) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    def __init__(self, name: str, action: Action) -> None:
        self.name, self.action = name, action

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == self.name else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, self.action)
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, action: Action) -> None:
        super().__init__(name, path)
        self.action = action

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        self.action(module)
