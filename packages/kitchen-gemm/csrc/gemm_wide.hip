// The widest INT8 tile. It reads a third less from the cache than the next, which counts only at the rates
// of a family that also multiplies FP8.
// Needs: i8 e4m3
#include "gemm_kernel.h"

static_assert(kitchen::kWideTile == 5);
KITCHEN_GEMM_KERNEL(gemm_i8, 5, kitchen::GemmArgs, kitchen::Element::i8, kitchen::Verbatim)
