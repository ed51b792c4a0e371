// GEMM on INT8 operands.
// Needs: i8
#include "gemm_kernel.h"

KITCHEN_GEMM_KERNELS(gemm_i8, kitchen::GemmArgs, kitchen::Element::i8, kitchen::Verbatim)
