// FP8 conversion: out = fp8(x / scale), out = x * scale, and stochastic rounding.
#include "flat.h"
#include "kitchen/formats/fp8.h"

namespace kitchen {

namespace {

// x / scale as fp32 division rounds it, in half the instructions: the product with the reciprocal, corrected
// by its remainder. Only quotients that FP8 saturates or rounds to zero are left inexact.
class Divisor {
 public:
  KITCHEN_DEVICE explicit Divisor(float scale) {
    // An all-zero tensor has the automatic scale 0, and must give zeros, not 0 / 0.
    if (scale == 0.0f) scale = kInfinity;
    // Both sides are multiplied by a power of two that makes the divisor positive and of ordinary size.
    const float power = fabs(scale) > 0x1p60f ? 0x1p-90f : fabs(scale) < 0x1p-60f ? 0x1p90f : 1.0f;
    factor_ = scale < 0.0f ? -power : power;
    reciprocal_ = 1.0f / (scale * factor_);
    divisor_ = reciprocal_ == 0.0f ? 0.0f : scale * factor_;
  }

  KITCHEN_DEVICE float divide(float x) const {
    const float dividend = x * factor_, estimate = dividend * reciprocal_;
    const float excess = fma(estimate, divisor_, -dividend);
    return fabs(estimate) < 0x1p17f ? fma(-excess, reciprocal_, estimate) : estimate;
  }

 private:
  float factor_, divisor_, reciprocal_;
};

template <Dtype Format>
KITCHEN_DEVICE void quantize(const Fp8Args& args) {
  const float scale = *static_cast<const float*>(args.operand);
  with_flat_share(args.grid, [&](auto share) KITCHEN_INLINE {
    auto x = share.read(args.dtype, args.x);
    const Divisor divisor(scale);
    typename decltype(share)::Bytes codes;
#pragma unroll
    for (int quad = 0; quad < share.kQuads; ++quad) {
#pragma unroll
      for (int i = 0; i < 4; ++i) x[quad][i] = divisor.divide(x[quad][i]);
      codes[quad] = Fp8<Format>::encode(x[quad]);
    }
    share.write_bytes(args.out, codes);
  });
}

template <Dtype Format>
KITCHEN_DEVICE void dequantize(const Fp8Args& args) {
  const float scale = *static_cast<const float*>(args.operand);
  with_flat_share(args.grid, [&](auto share) KITCHEN_INLINE {
    const auto codes = share.read_bytes(args.x);
    typename decltype(share)::Floats values;
#pragma unroll
    for (int quad = 0; quad < share.kQuads; ++quad) {
      values[quad] = Fp8<Format>::decode(codes[quad]);
#pragma unroll
      for (int i = 0; i < 4; ++i) values[quad][i] *= scale;
    }
    share.write(args.dtype, args.out, values);
  });
}

template <Dtype Format>
KITCHEN_DEVICE void round_stochastically(const Fp8Args& args) {
  with_flat_share(args.grid, [&](auto share) KITCHEN_INLINE {
    auto bytes = share.read_bytes(args.operand);
    const auto x = share.read(args.dtype, args.x);
#pragma unroll
    for (int quad = 0; quad < share.kQuads; ++quad) {
      bytes[quad] = Fp8<Format>::encode_stochastically(x[quad], bytes[quad]);
    }
    share.write_bytes(args.out, bytes);
  });
}

}  // namespace

KITCHEN_KERNEL(quantize_e4m3, kFlatThreads, 6, Fp8Args) { quantize<Dtype::e4m3>(args); }
KITCHEN_KERNEL(quantize_e5m2, kFlatThreads, 6, Fp8Args) { quantize<Dtype::e5m2>(args); }
KITCHEN_KERNEL(dequantize_e4m3, kFlatThreads, 6, Fp8Args) { dequantize<Dtype::e4m3>(args); }
KITCHEN_KERNEL(dequantize_e5m2, kFlatThreads, 6, Fp8Args) { dequantize<Dtype::e5m2>(args); }
KITCHEN_KERNEL(stochastic_e4m3, kFlatThreads, 6, Fp8Args) { round_stochastically<Dtype::e4m3>(args); }
KITCHEN_KERNEL(stochastic_e5m2, kFlatThreads, 6, Fp8Args) { round_stochastically<Dtype::e5m2>(args); }

}  // namespace kitchen
