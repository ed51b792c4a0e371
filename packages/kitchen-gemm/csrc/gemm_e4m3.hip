// GEMM on FP8 (e4m3fn) operands. Without an FP8 instruction, each tile is widened to fp16 on its way
// into shared memory.
// Needs: f16
#include "fp8_widening.h"
#include "gemm_kernel.h"

namespace kitchen {

template <bool Native>
struct Fp8Path : Verbatim {
  static constexpr Element kElement = Element::e4m3;
};

template <>
struct Fp8Path<false> : Widened<Dtype::e4m3> {
  static constexpr Element kElement = Element::f16;
};

using Fp8 = Fp8Path<multiplies(Element::e4m3)>;

}  // namespace kitchen

KITCHEN_GEMM_KERNELS(gemm_e4m3, kitchen::GemmArgs, kitchen::Fp8::kElement, kitchen::Fp8)
