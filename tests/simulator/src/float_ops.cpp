#include <cmath>

#include "lane_ops.h"

namespace sim {
namespace {

// These prefer a number to a NaN, and order -0 below +0.
float least(float a, float b) {
  const float tie = as_float(as_bits(a) | as_bits(b));
  return a == b ? tie : ((a < b) | (b != b)) ? a : b;
}
float most(float a, float b) {
  const float tie = as_float(as_bits(a) & as_bits(b));
  return a == b ? tie : ((a > b) | (b != b)) ? a : b;
}

// These prefer the NaN.
float minimum(float a, float b) { return std::isunordered(a, b) ? a + b : least(a, b); }
float maximum(float a, float b) { return std::isunordered(a, b) ? a + b : most(a, b); }

[[gnu::always_inline]] inline float median(float a, float b, float c) {
  const float lowest = least(least(a, b), c), middle = most(least(a, b), least(most(a, b), c));
  return ((a != a) | (b != b) | (c != c)) ? lowest : middle;
}

// Rounds to odd, so that the later rounding to fp16 gives what one rounding would.
float fma_for_f16(float a, float b, float c) {
  const double exact = std::fma(double(a), double(b), double(c));
  const float nearest = float(exact);
  if (nearest == exact || !std::isfinite(nearest)) return nearest;
  return as_float((as_bits(nearest) - (std::fabs(nearest) > std::fabs(exact))) | 1);
}

// Truncates and saturates; a NaN gives zero.
template <class T>
T to_integer(double x, double lowest, double highest) {
  return T(x != x ? 0 : x < lowest ? lowest : x > highest ? highest : x);
}
i32 to_i32(double x) { return to_integer<i32>(x, INT32_MIN, INT32_MAX); }
u32 to_u32(double x) { return to_integer<u32>(x, 0, UINT32_MAX); }
u32 to_i16(float x) { return to_integer<i32>(x, -32768, 32767) & 0xffff; }
u32 to_u16(float x) { return to_integer<i32>(x, 0, 65535); }

u32 to_unorm16(float x) {
  return to_integer<i32>(truncates_unorm ? std::trunc(65535.0 * x) : std::nearbyint(65535.0 * x), 0, 65535);
}
u32 to_snorm16(float x) { return to_integer<i32>(std::nearbyint(32767.0 * x), -32767, 32767) & 0xffff; }

u32 insert_u8(float x, u32 position, u32 word, bool active) {
  if (values_matter && active && x > 0 && x < 255 && x != std::trunc(x)) {
    fault("undocumented rounding: v_cvt_pk_u8_f32 was given %g, which is not an integer", x);
  }
  const u32 shift = 8 * (position & 3);
  return (word & ~(0xffu << shift)) | to_integer<u32>(x, 0, 255) << shift;
}

template <class T>
u32 has_class(T x, T smallest_normal, u32 classes) {
  if (x != x) return classes & 3 ? 1 : 0;
  const T size = std::fabs(x);
  const int rank = size == 0 ? 0 : size < smallest_normal ? 1 : std::isinf(x) ? 3 : 2;
  return classes >> (std::signbit(x) ? 5 - rank : 6 + rank) & 1;
}

template <class T>
T mantissa(T x) {
  int exponent;
  return std::frexp(x, &exponent);
}

i32 exponent(double x) { return x != 0 && std::isfinite(x) ? std::ilogb(x) + 1 : 0; }
float fraction(float x) { return minimum(x - std::floor(x), 0x1.fffffep-1f); }
float turns(double (*function)(double), float x) {
  return float(function(6.283185307179586 * (double(x) - std::nearbyint(x))));
}

template <float (*kWiden)(u32), int kBits>
[[gnu::always_inline]] inline float dot(u32 a, u32 b, float sum) {
#pragma GCC unroll 4
  for (int at = 0; at < 32; at += kBits) sum += kWiden(a >> at) * kWiden(b >> at);
  return sum;
}

u64 pair(float low, float high) { return u64(as_bits(high)) << 32 | as_bits(low); }

// The transcendental unit promises only to be within an ulp, and has no fp32 subnormals in any mode. So that
// no kernel passes by counting on the nearest result, half of all arguments get the other neighbour.
float approximate(double (*function)(double), float x) {
  const double exact = function(flush_subnormal(x));
  const float nearest = float(exact);
  const bool other = as_bits(x) * 0x9e3779b9 >> 31 && nearest != exact && std::isfinite(nearest);
  const int toward_exact = std::fabs(exact) > std::fabs(nearest) ? 1 : -1;
  return flush_subnormal(as_float(as_bits(nearest) + (other ? toward_exact : 0)));
}

#define OP LANE_OP
#define TRANSCENDENTAL(name, expression) \
  OP(name, "f:f", float, approximate([](double x) { return expression; }, a))

// An `f16` instruction that is not listed is its `f32` twin between conversions.
constexpr LaneOp kOps[] = {
    OP("add_f32", "f:ff", float, a + b),
    OP("sub_f32", "f:ff", float, a - b),
    OP("subrev_f32", "f:ff", float, b - a),
    OP("mul_f32", "f:ff", float, a* b),
    OP("mul_dx9_zero_f32", "f:ff", float, a == 0 || b == 0 ? 0.0f : a * b),
    OP("fma_f32", "f:fff", float, std::fma(a, b, c)),
    OP("fma_f16", "h:hhh", float, fma_for_f16(a, b, c)),
    OP("min_f32", "f:ff", float, least(a, b)),
    OP("max_f32", "f:ff", float, most(a, b)),
    OP("min3_f32", "f:fff", float, least(least(a, b), c)),
    OP("max3_f32", "f:fff", float, most(most(a, b), c)),
    OP("med3_f32", "f:fff", float, median(a, b, c)),
    OP("minmax_f32", "f:fff", float, most(least(a, b), c)),
    OP("maxmin_f32", "f:fff", float, least(most(a, b), c)),
    OP("minimum_f32", "f:ff", float, minimum(a, b)),
    OP("maximum_f32", "f:ff", float, maximum(a, b)),
    OP("minimum3_f32", "f:fff", float, minimum(minimum(a, b), c)),
    OP("maximum3_f32", "f:fff", float, maximum(maximum(a, b), c)),
    OP("minimummaximum_f32", "f:fff", float, maximum(minimum(a, b), c)),
    OP("maximumminimum_f32", "f:fff", float, minimum(maximum(a, b), c)),
    OP("floor_f32", "f:f", float, std::floor(a)),
    OP("ceil_f32", "f:f", float, std::ceil(a)),
    OP("trunc_f32", "f:f", float, std::trunc(a)),
    OP("rndne_f32", "f:f", float, std::nearbyint(a)),
    OP("fract_f32", "f:f", float, fraction(a)),
    OP("ldexp_f32", "f:fu", float, std::ldexp(a, bit_cast<i32>(b))),
    OP("ldexp_f16", "h:hs", float, std::ldexp(a, bit_cast<i32>(b))),
    OP("frexp_mant_f32", "f:f", float, mantissa(a)),
    OP("frexp_exp_i32_f32", "u:f", float, exponent(a)),
    OP("cmp_f32", "m:ff", float, compare(a, b, as_bits(c))),
    OP("cmp_class_f32", "m:fu", float, has_class(a, 0x1p-126f, as_bits(b))),
    OP("cmp_class_f16", "m:hw", float, has_class(a, 0x1p-14f, as_bits(b))),

    TRANSCENDENTAL("exp_f32", std::exp2(x)),
    TRANSCENDENTAL("log_f32", std::log2(x)),
    TRANSCENDENTAL("rcp_f32", 1 / x),
    TRANSCENDENTAL("rcp_iflag_f32", 1 / x),
    TRANSCENDENTAL("sqrt_f32", std::sqrt(x)),
    TRANSCENDENTAL("rsq_f32", 1 / std::sqrt(x)),
    OP("sin_f32", "f:f", float, turns(std::sin, a)),
    OP("cos_f32", "f:f", float, turns(std::cos, a)),

    // These three occur only in the compiler's correctly rounded division. The last is given the
    // numerator and the denominator again, so it gives the quotient and the others need not scale.
    OP("div_scale_f32", "fc:fff", float, Carrying<float>{a, false}),
    OP("div_fmas_f32", "f:fff", float, std::fma(a, b, c)),
    OP("div_fixup_f32", "f:fff", float, c / b),
    OP("div_scale_f64", "dc:ddd", double, Carrying<double>{a, false}),
    OP("div_fmas_f64", "d:ddd", double, std::fma(a, b, c)),
    OP("div_fixup_f64", "d:ddd", double, c / b),

    OP("add_f64", "d:dd", double, a + b),
    OP("mul_f64", "d:dd", double, a* b),
    OP("fma_f64", "d:ddd", double, std::fma(a, b, c)),
    OP("min_f64", "d:dd", double, std::fmin(a, b)),
    OP("max_f64", "d:dd", double, std::fmax(a, b)),
    OP("rcp_f64", "d:d", double, 1 / a),
    OP("rsq_f64", "d:d", double, 1 / std::sqrt(a)),
    OP("floor_f64", "d:d", double, std::floor(a)),
    OP("ceil_f64", "d:d", double, std::ceil(a)),
    OP("trunc_f64", "d:d", double, std::trunc(a)),
    OP("rndne_f64", "d:d", double, std::nearbyint(a)),
    OP("ldexp_f64", "d:du", double, std::ldexp(a, in.get<i32>(1, lane))),
    OP("frexp_mant_f64", "d:d", double, mantissa(a)),
    OP("frexp_exp_i32_f64", "u:d", double, exponent(a)),
    OP("cmp_f64", "m:dd", double, compare(a, b, in.get<u32>(2, lane))),
    OP("cmp_class_f64", "m:du", double, has_class(a, 0x1p-1022, in.get<u32>(1, lane))),

    OP("cvt_f32_i32", "f:u", i32, float(a)),
    OP("cvt_f32_u32", "f:u", u32, float(a)),
    OP("cvt_i32_f32", "u:f", float, to_i32(a)),
    OP("cvt_u32_f32", "u:f", float, to_u32(a)),
    OP("cvt_floor_i32_f32", "u:f", float, to_i32(std::floor(a))),
    OP("cvt_nearest_i32_f32", "u:f", float, to_i32(std::floor(a + 0.5))),
    OP("cvt_f32_ubyte0", "f:u", i32, float(a & 0xff)),
    OP("cvt_f32_ubyte1", "f:u", i32, float(a >> 8 & 0xff)),
    OP("cvt_f32_ubyte2", "f:u", i32, float(a >> 16 & 0xff)),
    OP("cvt_f32_ubyte3", "f:u", i32, float(a >> 24 & 0xff)),
    OP("cvt_f16_f32", "h:f", u32, a),
    OP("cvt_f32_f16", "f:h", u32, a),
    OP("cvt_hi_f32_f16", "f:u", u32, from_f16(a >> 16)),
    OP("cvt_f16_i16", "h:s", i32, float(a)),
    OP("cvt_f16_u16", "h:w", i32, float(a)),
    OP("cvt_i16_f16", "w:h", float, to_i16(a)),
    OP("cvt_u16_f16", "w:h", float, to_u16(a)),
    OP("cvt_f64_f32", "d:f", float, double(a)),
    OP("cvt_f32_f64", "f:d", double, float(a)),
    OP("cvt_f64_i32", "d:u", i32, double(a)),
    OP("cvt_f64_u32", "d:u", u32, double(a)),
    OP("cvt_i32_f64", "u:d", double, to_i32(a)),
    OP("cvt_u32_f64", "u:d", double, to_u32(a)),
    OP("cvt_pk_rtz_f16_f32", "u:ff", float, to_f16_toward_zero(a) | to_f16_toward_zero(b) << 16),
    OP("cvt_pk_i16_f32", "u:ff", float, to_i16(a) | to_i16(b) << 16),
    OP("cvt_pk_u16_f32", "u:ff", float, to_u16(a) | to_u16(b) << 16),
    OP("cvt_pk_norm_u16_f32", "u:ff", float, to_unorm16(a) | to_unorm16(b) << 16),
    OP("cvt_pk_norm_i16_f32", "u:ff", float, to_snorm16(a) | to_snorm16(b) << 16),
    OP("cvt_pk_u8_f32", "u:fuu", u32, insert_u8(as_float(a), b, c, in.exec >> lane & 1)),
    OP("cvt_f32_fp8", "f:u", u32, from_e4m3(a)),
    OP("cvt_f32_bf8", "f:u", u32, from_e5m2(a)),
    OP("cvt_pk_f32_fp8", "q:w", u32, pair(from_e4m3(a), from_e4m3(a >> 8))),
    OP("cvt_pk_f32_bf8", "q:w", u32, pair(from_e5m2(a), from_e5m2(a >> 8))),
    OP("cvt_pk_fp8_f32", "w:ff", float, to_e4m3(a) | to_e4m3(b) << 8),
    OP("cvt_pk_bf8_f32", "w:ff", float, to_e5m2(a) | to_e5m2(b) << 8),

    OP("dot2_f32_f16", "f:HHf", u32, dot<from_f16, 16>(a, b, as_float(c))),
    OP("dot2_f32_bf16", "f:BBf", u32, dot<from_bf16, 16>(a, b, as_float(c))),
    OP("dot4_f32_fp8_fp8", "f:uuf", u32, dot<from_e4m3, 8>(a, b, as_float(c))),
    OP("dot4_f32_bf8_bf8", "f:uuf", u32, dot<from_e5m2, 8>(a, b, as_float(c))),
};

}  // namespace

std::span<const LaneOp> float_ops() { return kOps; }

}  // namespace sim
