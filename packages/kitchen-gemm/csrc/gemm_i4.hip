// GEMM on signed nibbles. A family without that instruction widens them, and multiplies INT8.
// Needs: i4
#include "gemm_kernel.h"

KITCHEN_GEMM_KERNEL(gemm_i4, 0, kitchen::GemmArgs, kitchen::Element::i4, kitchen::Verbatim)
KITCHEN_GEMM_KERNEL(gemm_i4, 2, kitchen::GemmArgs, kitchen::Element::i4, kitchen::Verbatim)
