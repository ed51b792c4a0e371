// GEMM on bf16 operands.
// Needs: bf16
#include "gemm_kernel.h"

KITCHEN_GEMM_KERNELS(gemm_bf16, kitchen::GemmArgs, kitchen::Element::bf16, kitchen::Verbatim)
