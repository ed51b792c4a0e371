// GEMM on fp16 operands.
// Needs: f16
#include "gemm_kernel.h"

KITCHEN_GEMM_KERNELS(gemm_f16, kitchen::GemmArgs, kitchen::Element::f16, kitchen::Verbatim)
