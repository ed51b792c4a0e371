"""Several gloo processes on loopback match one process. With a GPU, they share it and run the kernels."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import kitchen_core as ck
import kitchen_models as km
from measures import nrmse
from models.ranks import exact_attention

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SPARSE = {"sparse": True, "tau": 0.5, "sink_blocks": (0, 1)}


class Case(NamedTuple):
    # Tokens on each of three ranks. With two ranks, the second takes the third's too.
    queries: tuple = (70, 41, 90)
    keys: tuple | None = None
    heads: tuple = (4, 4)
    dtype: torch.dtype = torch.float16
    masked: bool = False
    options: dict = {}  # noqa: RUF012


DENSE = {
    "even": Case((64, 32, 32)),
    "uneven": Case(dtype=torch.bfloat16, options={"scale": 0.2}),
    "cross": Case(keys=(5, 60, 1), dtype=torch.float32),
    "odd-heads": Case(heads=(5, 5)),
    "one-head": Case(heads=(1, 1)),
    "grouped": Case(heads=(12, 6)),
    "one-key-head": Case(heads=(4, 1)),
    "empty-rank": Case((0, 30, 9), (7, 0, 0)),
    "masked": Case(masked=True),
}
CASES = {
    **{f"{scheme}-{name}": case for scheme in ("ulysses", "ring") for name, case in DENSE.items()},
    "ulysses-sparse": Case((300, 201, 150), heads=(3, 3), options=SPARSE),
    "ulysses-sparse-masked-grouped": Case((130, 201, 150), heads=(4, 2), masked=True, options=SPARSE),
}
# What the last rank changes, or every rank; and the errors of the first rank and the last.
FAULTS = {
    "ring-rank": ({"q": torch.ones(2, 64)}, False, "was given bad arguments", "q is of shape"),
    "ulysses-mask": ({"key_mask": torch.ones(2, 8, dtype=torch.bool)}, False, *["no key_mask"] * 2),
    "ulysses-tau": ({"sparse": True, "tau": float("nan")}, True, *["tau is nan"] * 2),
    "ulysses-option": ({"tau": 1.0}, True, *["with sparse=True"] * 2),
    "ulysses-lone-option": ({"tua": 1.0}, False, "was given bad arguments", "tua is given"),
    "ulysses-scale": ({"scale": 0.5}, False, *["is 0.5; it must be like rank 0's: 0.125"] * 2),
    "ring-scale": ({"scale": 0.5}, False, *["scale on rank"] * 2),
    "ulysses-lone-sparse": ({"sparse": True}, False, *["sparse on rank"] * 2),
    "ulysses-function": ({"function": "ring_attention"}, False, *["the function on rank"] * 2),
}
# What the last rank changes in a sparse call.
DISAGREEMENTS = {
    "tau": 2.0, "sink_blocks": (0, 1), "sink_q": [0, 1], "topk_ratio": 0.5, "tail": False, "token_aug": 64,
    "key_order_from": 0,
}  # fmt: skip
FAULTS |= {
    f"ulysses-other-{name}": ({name: value}, False, *[f"{name} on rank"] * 2)
    for name, value in DISAGREEMENTS.items()
}


def whole(name):
    case, generator = CASES[name], torch.Generator().manual_seed(len(name))
    keys = sum(case.keys or case.queries)
    q = torch.randn(2, sum(case.queries), case.heads[0], 64, generator=generator)
    k, v = torch.randn(2, 2, keys, case.heads[1], 64, generator=generator)
    # Each rank's keys get their own mean, so that ring's parts merge only on the true log-sum-exp.
    k += torch.linspace(-1, 1, keys)[:, None, None]
    tensors = {name: x.to(case.dtype) for name, x in zip("qkv", (q, k, v), strict=True)}
    if case.masked:
        # One batch item has no key on the first rank, and the other none at all.
        tensors["key_mask"] = torch.stack(
            [torch.arange(keys) > case.queries[0] + 9, torch.zeros(keys).bool()]
        )
    return tensors


def shares(name, size):
    case, parts = CASES[name], {}
    for key, x in whole(name).items():
        lengths = case.queries if key == "q" else case.keys or case.queries
        parts[key] = x.split([*lengths[: size - 1], sum(lengths[size - 1 :])], 1)
    return [{key: part[rank] for key, part in parts.items()} | case.options for rank in range(size)]


def alone(name, attention):
    tensors, options = {key: x.to(DEVICE) for key, x in whole(name).items()}, dict(CASES[name].options)
    q, k, v, mask = (tensors.get(key) for key in ("q", "k", "v", "key_mask"))
    if options.pop("sparse", False):
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
        return ck.sol_attn(q, k, v, key_bias=mask, **options).cpu()
    mask = None if mask is None else mask[:, None, None]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = attention(q, k, v, scale=options.get("scale"), attn_mask=mask, return_lse=False)
    return out.transpose(1, 2).cpu()


@pytest.fixture(scope="module", params=[2, 3], ids="{}-ranks".format)
def results(request, tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("it names Linux's loopback interface")
    size, folder = request.param, tmp_path_factory.mktemp("ranks")
    calls = {}
    for name, (change, everywhere, *_) in FAULTS.items():
        good = dict.fromkeys("qkv", torch.ones(2, 8, 1, 64)) | ({"sparse": True} if "-other-" in name else {})
        calls[name] = [good | change if everywhere or rank == size - 1 else good for rank in range(size)]
    calls |= {name: shares(name, size) for name in CASES}
    # The same meaning in other words is no disagreement.
    calls["ulysses-sparse"][0] |= {"scale": 0.125, "sink_blocks": [0, 1], "topk_ratio": 0, "tail": True}
    torch.save(
        {name: (f"{name.split('-')[0]}_attention", c) for name, c in calls.items()}, folder / "cases.pt"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={size}", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={port}", Path(__file__).with_name("ranks.py"), folder, DEVICE]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, *command], env=environment, capture_output=True, text=True, timeout=180
    )
    assert done.returncode == 0, done.stderr
    return [torch.load(folder / f"{rank}.pt") for rank in range(size)]


@pytest.mark.parametrize("name", CASES)
def test_matches_one_process(results, name):
    outs, exact_outs, backends = zip(*(result[name] for result in results), strict=True)
    out, expected, exact = torch.cat(outs, 1), alone(name, ck.int8_attention), alone(name, exact_attention)
    assert (out.shape, out.dtype) == (expected.shape, expected.dtype)
    assert ("eager" in set().union(*backends)) == (DEVICE == "cpu")
    rounding = torch.finfo(out.dtype).eps + 1e-6
    assert nrmse(torch.cat(exact_outs, 1), exact) < rounding
    if name.startswith("ulysses"):
        assert nrmse(out, expected) < rounding
    else:
        # Each rank's keys are quantized apart, so the error is another one, of the same size.
        assert nrmse(out, exact) < 1.1 * nrmse(expected, exact) + rounding
    if CASES[name].masked:
        assert not out[1].any()


@pytest.mark.parametrize("name", FAULTS)
def test_a_bad_argument_raises_on_every_rank(results, name):
    *_, first, last = FAULTS[name]
    assert first in results[0][name]
    assert last in results[-1][name]


def test_a_whole_model_under_the_ulysses_of_diffusers(results):
    pytest.importorskip("diffusers")
    if len(results) != 2 or DEVICE != "cpu":
        pytest.skip("it runs on two CPU ranks")
    for result in results:
        alone, split, shapes = result["wan"]
        assert nrmse(split, alone) < 1e-3
        # In each block: every token, and one of the two heads.
        assert shapes == [(1, 300, 1, 64)] * 2


def test_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        km.ring_attention(*torch.ones(3, 1, 1, 1, 1))
