"""What core and a kernel wheel must agree on. Run it to record a new `_sdk.INTERFACE`."""

import json
from pathlib import Path

import torch

from kitchen_core import _sdk
from kitchen_core._engine.declaration import declared
from kitchen_core._ops.attn import attention_plan
from kitchen_core._ops.quant.activation import ACTIVATIONS

RECORD = Path(__file__).with_name(f"interface-{_sdk.INTERFACE}.json")


def _outputs(op):
    """A kernel writes as much as it expects core to have allocated."""
    sample = next(iter(op.samples(torch.Generator().manual_seed(0))))
    results = op.results(op.outputs(*sample.args), sample.args)
    return " ".join(f"{result.dtype}{list(result.shape)}" for result in results)


def _plans():
    for dim in attention_plan.DENSE_DIMS:
        sizes = attention_plan.Sizes(2, 6, 1000, 6, 5000, dim, dim)
        for whole in (False, True):
            yield f"dense {dim} {whole}", attention_plan.dense_plan(sizes, whole)
        for tokens in (0, 128):
            yield f"sol {dim} {tokens}", attention_plan.sol_plan(sizes, tokens)


def describe():
    return {
        "names": " ".join(_sdk.__all__),
        "dtype codes": str(_sdk.DTYPE_CODES),
        "activations": " ".join(ACTIVATIONS),
        "slots": " ".join(attention_plan.SLOTS),
        **{f"plan of {name}": str(tuple(plan)) for name, plan in _plans()},
        **{f"schema of {name}": op.schema for name, op in sorted(declared.items())},
        **{f"outputs of {name}": _outputs(op) for name, op in sorted(declared.items())},
    }


if __name__ == "__main__":
    # It refuses to overwrite: a change needs a new number.
    with RECORD.open("x") as file:
        print(json.dumps(describe(), indent=1), file=file)
