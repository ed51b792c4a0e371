// The INT8 GEMM with a low-rank term: a LoRA, or SVDQuant's branch.
// Needs: i8 bf16
#include "gemm_kernel.h"

KITCHEN_GEMM_KERNELS(gemm_low_rank, kitchen::LowRankGemmArgs, kitchen::Element::i8, kitchen::Verbatim)
