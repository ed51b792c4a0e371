"""Finds the layers whose `weight` another module reads. It would meet codes there, so they stay in floats.

A trial run would need the model's inputs, and would miss the branches that it did not take. So this reads the
source of each module's `forward`, and of the methods that it calls, for expressions such as `self.fc.weight`.
"""

import ast
import inspect
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from torch import nn

from kitchen_models._formats import Format

# By the parent's class: the layers whose weights code outside the model computes with.
READ_FROM_OUTSIDE = {"FluxTransformer2DModel": {"x_embedder": "a Control LoRA widens its weight"}}

_ENTRIES = ("forward", "__call__", "encode", "decode")
# These are the same of codes.
_HARMLESS = ("device", "ndim", "dim", "is_cuda", "is_meta", "requires_grad")
_SIZES = ("shape", "size", "numel")
# In a path: any child, and the module's first parameter.
_ANY, _FIRST = "*", "<first>"

Path = tuple[str, ...]


class _Read(NamedTuple):
    # From the module to the tensor.
    path: Path
    # The tensor's attribute, if that is all that is read.
    use: str | None
    # The code looks out for integers, as T5's does before it casts its activations to the weight's dtype.
    expects_integers: bool

    def describe(self) -> str:
        if self.use in _SIZES:
            return "reads its weight's shape"
        return "casts to its weight's dtype" if self.use == "dtype" else "computes with its weight"

    def works_with(self, format: Format) -> bool:
        if self.use in _SIZES:
            return format.keeps_shape
        return self.use == "dtype" and self.expects_integers and format.has_int8_codes


class Readers:
    def __init__(self, model: nn.Module) -> None:
        # By the id of the weight: each read, and the reason that it gives.
        self._reads: dict[int, list[tuple[_Read, str]]] = {}
        for module in model.modules():
            # PEFT's wrappers know of quantized layers.
            if module._modules and not hasattr(type(module), "get_base_layer"):
                self._add(module)

    def _add(self, module: nn.Module) -> None:
        for child, reason in READ_FROM_OUTSIDE.get(type(module).__name__, {}).items():
            self._note(module, _Read((child, "weight"), None, False), reason)
        # diffusers gives an attention module to its processor, as the first argument after `self`.
        for code, position in ((module, 0), (getattr(module, "processor", None), 1)):
            for read in _reads_of(type(code), position):  # type: ignore[arg-type]
                self._note(module, read, f"{type(code).__name__} {read.describe()}")

    def _note(self, module: nn.Module, read: _Read, reason: str) -> None:
        for weight in _weights_at(module, read.path):
            self._reads.setdefault(id(weight), []).append((read, reason))

    def obstacle(self, layer: nn.Module, format: Format) -> str | None:
        """Why the layer's weight cannot hold codes of this format."""
        reads = self._reads.get(id(getattr(layer, "weight", None)), ())
        return next((reason for read, reason in reads if not read.works_with(format)), None)


def _weights_at(module: nn.Module, path: Path) -> Iterator[object]:
    step, rest = path[0], path[1:]
    if step == _FIRST:
        # A quantized layer's bias comes before its weight.
        owner = next((part for part in module.modules() if list(part.parameters(recurse=False))), None)
        if isinstance(owner, nn.Linear) and owner.bias is None:
            yield owner.weight
    elif not rest:
        # An adapter gives its base layer's.
        if isinstance(weight := getattr(module, step, None), nn.Parameter):
            yield weight
    else:
        children = list(module._modules.values())
        if step.lstrip("-").isdigit() and -len(children) <= int(step) < len(children):
            children = [children[int(step)]]
        elif step != _ANY:
            children = [module._modules.get(step)]
        for child in children:
            if child is not None:
                yield from _weights_at(child, rest)


@cache
def _reads_of(cls: type, position: int) -> tuple[_Read, ...]:
    """`position` is that of the module among the methods' parameters."""
    reads: list[_Read] = []
    pending, seen = list(_ENTRIES), set(_ENTRIES)
    while pending:
        name = pending.pop()
        # Each base's too, for the sake of `super()`.
        for member in (vars(base).get(name) for base in cls.__mro__ if base is not nn.Module):
            if function := _parsed(member.fget if isinstance(member, property) else member):
                reads += _reads_in(function, position)
                called = _attributes_of_self(function) - seen
                seen |= called
                pending += sorted(called)
    return tuple(reads)


def _parsed(member: Any) -> ast.FunctionDef | None:
    if not inspect.isfunction(member):
        return None
    try:
        source = inspect.getsource(member)
        # A method is indented, and its strings may not be.
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, TypeError, SyntaxError):
        return None
    return next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), None)


def _parameter(function: ast.FunctionDef, position: int) -> str | None:
    parameters = [*function.args.posonlyargs, *function.args.args]
    return parameters[position].arg if position < len(parameters) else None


def _attributes_of_self(function: ast.FunctionDef) -> set[str]:
    own = _parameter(function, 0)
    return {
        node.attr
        for node in ast.walk(function)
        if isinstance(node, ast.Attribute)
        and (_name_of(node.value) == own or _name_of(getattr(node.value, "func", None)) == "super")
    }


def _name_of(node: object) -> str:
    return node.id if isinstance(node, ast.Name) else ""


def _reads_in(function: ast.FunctionDef, position: int) -> Iterator[_Read]:
    nodes = sorted(
        ast.walk(function),
        key=lambda node: getattr(node.target if isinstance(node, ast.comprehension) else node, "lineno", 0),
    )
    paths = _Paths(_parameter(function, position))
    for node in nodes:
        paths.note(node)
    words = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    expects_integers = bool(words & {"int8", "is_floating_point"})
    for parent in nodes:
        # These look at the tensor and no further, or only give it a name, whose uses count in turn.
        is_test = isinstance(parent, ast.Compare) or _name_of(getattr(parent, "func", None)) == "isinstance"
        is_alias = isinstance(parent, ast.Assign) and all(map(_name_of, parent.targets))
        use = parent.attr if isinstance(parent, ast.Attribute) else None
        if is_test or is_alias or use in (*_HARMLESS, "data"):
            continue
        for node in ast.iter_child_nodes(parent):
            if not isinstance(getattr(node, "ctx", None), ast.Store):
                for path in paths.of(node):
                    if path[-1:] == ("weight",) or (path[-1:] == (_FIRST,) and use == "dtype"):
                        yield _Read(path, use, expects_integers)


class _Paths:
    """What each expression may be, as a path from the module."""

    def __init__(self, own: str | None) -> None:
        self._names: dict[str, set[Path]] = {own: {()}} if own else {}

    def note(self, node: ast.AST) -> None:
        if isinstance(node, ast.Assign):
            for target in node.targets:
                self._bind(target, node.value)
        elif isinstance(node, (ast.For, ast.comprehension)):
            self._bind_items(node.target, node.iter)

    def _bind(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for pair in zip(target.elts, value.elts, strict=False):
                self._bind(*pair)
        elif isinstance(target, ast.Name):
            self._extend(target.id, self.of(value))

    def _bind_items(self, target: ast.expr, items: ast.expr) -> None:
        if isinstance(items, (ast.Tuple, ast.List)):
            for item in items.elts:
                self._bind(target, item)
        elif not isinstance(items, ast.Call):
            self._extend(_name_of(target), {(*path, _ANY) for path in self.of(items)})
        elif isinstance(items.func, ast.Attribute):  # values(), items(), children()
            self._bind_items(target.elts[-1] if isinstance(target, ast.Tuple) else target, items.func.value)
        elif isinstance(target, ast.Tuple):  # enumerate(), zip()
            for pair in zip(reversed(target.elts), reversed(items.args), strict=False):
                self._bind_items(*pair)

    def _extend(self, name: str, paths: set[Path]) -> None:
        self._names[name] = self._names.get(name, set()) | paths

    def of(self, node: ast.AST) -> set[Path]:
        if isinstance(node, ast.Name):
            return self._names.get(node.id, set())
        if isinstance(node, ast.Attribute):
            return {path if node.attr == "data" else (*path, node.attr) for path in self.of(node.value)}
        if isinstance(node, ast.Subscript):
            return {(*path, *_steps(node.slice)) for path in self.of(node.value) if path[-1:] != ("weight",)}
        if isinstance(node, ast.Call) and _name_of(node.func) == "next" and node.args:
            source = getattr(node.args[0], "func", None)
            if isinstance(source, ast.Attribute) and source.attr == "parameters":
                return {(*path, _FIRST) for path in self.of(source.value)}
        return set()


def _steps(index: ast.expr) -> Path:
    if isinstance(index, ast.Slice):
        return ()
    try:
        return (str(ast.literal_eval(index)),)
    except ValueError:
        return (_ANY,)
