"""`kitchen inspect`."""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

import kitchen_core as ck
from kitchen_core._sdk import Subparsers, add_device, chosen_device, platform
from kitchen_models._checkpoint import policy, writer
from kitchen_models._checkpoint.convert import label_of
from kitchen_models._checkpoint.reader import Contents
from kitchen_models._cli import output
from kitchen_models._errors import CheckpointError
from kitchen_models._formats import QuantizedWeight, describe, format_of

_DEQUANTIZED = "PyTorch, on the dequantized weight"
_TOKENS = 256
# The ops' results are allocated, and PyTorch's own steps run.
_ACTIVATION_ELEMENTS = 1 << 22


def register(subparsers: Subparsers) -> None:
    summary = "show a checkpoint's formats and sizes, and what would run it here"
    parser = subparsers.add_parser("inspect", help=summary, description=f"{summary.capitalize()}.")
    parser.add_argument("file", metavar="FILE", type=Path, help=output.PATH_HELP)
    parser.add_argument("--layers", action="store_true", help="list every layer")
    add_device(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    try:
        with Contents(arguments.file) as contents:
            return _report(contents, arguments)
    except (CheckpointError, OSError) as error:
        return output.failure("inspect", error)


def _report(contents: Contents, arguments: argparse.Namespace) -> int:
    outlines, refused = {}, dict(contents.refused)
    for key in sorted(contents.entries, key=policy.natural_order):
        try:
            outlines[key] = contents.outline(key)
        except CheckpointError as error:
            refused[key.removesuffix(".weight")] = str(error)

    files = contents.container.files
    total = output.size(sum(file.stat().st_size for file in files))
    shards = f" in {len(files)} shards" if len(files) > 1 else ""
    output.line(
        f"{arguments.file}: {total}{shards}, {output.counted(len(contents.container.tensors), 'tensor')}"
    )
    if contents.container.metadata:
        output.line(f"metadata: {', '.join(sorted(contents.container.metadata))}")
    gpu = chosen_device(arguments.device)
    output.line(
        f"device: {gpu.name} ({gpu.target}, {output.size(gpu.memory_bytes)})" if gpu else "device: CPU"
    )
    device = platform.current.torch_device(gpu) if gpu else torch.device("cpu")

    explained: dict[tuple[str, tuple[int, ...]], str] = {}
    groups: dict[tuple[str, str], list[int]] = defaultdict(list)
    rows = []
    for key, value in outlines.items():
        nbytes = sum(tensor.nbytes for tensor in writer.flatten(key, value).values())
        shape = contents.entries[key].shape
        if isinstance(value, Tensor):
            runs = "PyTorch"
        elif value.full_precision or len(shape) != 2 or 0 in shape:
            runs = _DEQUANTIZED
        else:
            kind = describe(value), shape
            runs = explained[kind] = explained.get(kind) or _explain(device, value)
        groups[label_of(value), runs].append(nbytes)
        if isinstance(value, QuantizedWeight) or (key.endswith(".weight") and len(shape) > 1):
            rows.append(
                (key.removesuffix(".weight"), output.shape(shape), label_of(value), output.size(nbytes))
            )
    if arguments.layers:
        output.line()
        output.table(("layer", "shape", "format", "size"), rows)
    output.line()
    output.table(
        ("format", "tensors", "size", "runs on"),
        [
            (name, str(len(sizes)), output.size(sum(sizes)), runs)
            for (name, runs), sizes in sorted(groups.items(), key=lambda group: -sum(group[1]))
        ],
    )
    if refused:
        output.line()
        output.line(f"Kitchen cannot read {output.counted(len(refused), 'layer')}:")
        _list_refused(refused, arguments.layers)
    return 1 if refused else 0


def _list_refused(refused: dict[str, str], every: bool) -> None:
    by_cause = defaultdict(list)
    for name in sorted(refused, key=policy.natural_order):
        by_cause[refused[name]].append(name)
    for cause, names in by_cause.items():
        shown = names if every or len(names) == 1 else [f"{names[0]} and {len(names) - 1} more"]
        for name in shown:
            output.line(f"  {name}: {cause}")


def _explain(device: torch.device, outline: QuantizedWeight) -> str:
    """Asks the dispatcher about a linear layer like this one. No kernel runs."""

    def stand_in(dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        return torch.empty((), dtype=dtype, device=device).expand(shape)

    format = format_of(outline)
    tensors = {part: stand_in(tensor.dtype, tensor.shape) for part, tensor in format.pack(outline).items()}
    weight = replace(outline, **format.unpack(tensors))
    tokens = max(1, min(_TOKENS, _ACTIVATION_ELEMENTS // max(outline.shape)))
    x = stand_in(torch.bfloat16, (tokens, outline.shape[1]))
    steps = ck.explain(lambda: format.linear(weight, x, None, x.dtype, None)).steps
    if not steps:
        return _DEQUANTIZED
    slow = [step for step in steps if step.backend == "eager"]
    if not slow:
        return f"Kitchen's {steps[0].backend} kernels"
    part = "partly " if len(slow) < len(steps) else ""
    return f"{part}the slower references: {'; '.join(dict.fromkeys(step.reason for step in slow))}"
