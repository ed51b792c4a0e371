"""The problems of a named model, a checkpoint or a recorded run."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch

from kitchen_core._base.dtypes import FLOATS, dtype_name
from kitchen_core._base.problem import Problem
from kitchen_core._cli.shapes import MODELS, Model
from kitchen_core._cli.tuner.cases import case_of
from kitchen_core._machine import discovery

_RECORD_SUFFIX = ".jsonl"
_DTYPES = {dtype_name(dtype) for dtype in FLOATS}


def problems_of(source: str, tokens: int | None, dtype: torch.dtype) -> list[Problem]:
    """Raises OSError or ValueError."""
    path = Path(source)
    if source.lower() in MODELS:
        return list(_of_model(MODELS[source.lower()], tokens, dtype))
    if not path.exists():
        raise ValueError(f"it is neither a file nor one of {', '.join(MODELS)}")
    if path.suffix.lower() == _RECORD_SUFFIX:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        return [_recorded(number, line, dtype) for number, line in enumerate(lines, 1) if line.strip()]
    readers = discovery.load_all(discovery.BENCHMARKS)
    if not readers:
        raise ValueError(f"a recorded run ends in {_RECORD_SUFFIX}, and a checkpoint needs kitchen-models")
    return [
        problem for reader in readers for problem in reader.problems_in(path, tokens or MODELS["flux"].tokens)
    ]


def _of_model(model: Model, tokens: int | None, dtype: torch.dtype) -> Iterator[Problem]:
    tokens = tokens or model.tokens
    for sizes in model.linears:
        yield Problem("int8_gemm", sizes, (tokens,))
    for op in ("int8_attention", "attention"):
        yield Problem(op, (model.head_dim, dtype_name(dtype)), (model.heads, tokens, tokens))


def _recorded(number: int, line: str, dtype: torch.dtype) -> Problem:
    try:
        fields = json.loads(line)
        problem = Problem(fields["op"], tuple(fields["sizes"]), tuple(fields["amounts"]))
        counts = [*(size for size in problem.sizes if size not in _DTYPES), *problem.amounts]
        if all(type(count) is int and 0 <= count < 2**31 for count in counts):
            case_of(problem, dtype)
            return problem
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    raise ValueError(f"line {number} is not one that KITCHEN_RECORD writes")
