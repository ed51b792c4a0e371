"""One rank of test_distributed.py, started by torchrun. It saves what each case returned or raised."""

import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import torch
from torch import distributed as dist

import kitchen_core as ck
import kitchen_models as km
from kitchen_core._engine.recorder import recording


def exact_attention(q, k, v, *, scale, attn_mask, return_lse):
    """`int8_attention` with no rounding, which would hide a small fault in merging."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).double() for x in (k, v))
    scores = q.double() @ k.mT * (scale or q.shape[3] ** -0.5)
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -torch.inf)
    out = (scores.softmax(3).nan_to_num() @ v).to(q.dtype)
    return (out, scores.logsumexp(3).float()) if return_lse else out


def split_wan():
    """An optimized model's result alone and under diffusers' Ulysses, and the shapes of its attention."""
    from tiny import denoise, diffusers, wan, wan_inputs

    torch.manual_seed(0)
    model, inputs = wan(), wan_inputs(frames=12)
    km.optimize(model, attention=km.Attention(tau=1.0, sparse_from=300))
    alone = denoise(model, inputs)
    with (
        mock.patch("torch._C._get_accelerator", return_value=torch.device("cpu")),
        mock.patch("torch.accelerator.device_count", return_value=1),
    ):
        model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=2))
    with recording() as calls:
        split = denoise(model, inputs)
    return alone, split, [tuple(call.args[0].shape) for call in calls if call.op.name == "sol_attn"]


def main(folder, device):
    dist.init_process_group("gloo")
    results = {}
    for name, (usual, calls) in torch.load(folder / "cases.pt").items():
        arguments = calls[dist.get_rank()]
        arguments = {key: x.to(device) if torch.is_tensor(x) else x for key, x in arguments.items()}
        function = arguments.pop("function", usual)
        try:
            with recording() as ran:
                out = getattr(km, function)(**arguments)
            with mock.patch.object(ck, "int8_attention", exact_attention):
                exact = getattr(km, function)(**arguments)
            results[name] = out.cpu(), exact.cpu(), {call.choice.backend for call in ran}
        except ck.ArgumentError as error:
            results[name] = str(error)
    if dist.get_world_size() == 2 and device == "cpu" and find_spec("diffusers"):
        results["wan"] = split_wan()
    torch.save(results, folder / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
