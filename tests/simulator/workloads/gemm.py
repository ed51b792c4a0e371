import torch

import kitchen_core as ck
from simulator.workloads import WITH_MATRIX_UNIT, Workload

M, N, K = 512, 512, 3072


def int8():
    weight = torch.randint(-127, 128, (N, K), dtype=torch.int8)
    ck.int8_linear(torch.randn(M, K).bfloat16(), weight, torch.rand(N, 1), convrot=True)


def fp8():
    a, b = (torch.randn(rows, K).to(torch.float8_e4m3fn) for rows in (M, N))
    ck.scaled_mm_fp8(a, b.t(), torch.tensor(1.0), torch.tensor(1.0), out_dtype=torch.bfloat16)


def fp16():
    ck.fp16_linear(torch.randn(M, K).half(), torch.randn(N, K).half())


WORKLOADS = [
    Workload("int8", int8),
    Workload("fp8", fp8, WITH_MATRIX_UNIT),
    Workload("fp16", fp16, WITH_MATRIX_UNIT),
]
