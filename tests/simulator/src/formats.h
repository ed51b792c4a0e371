// Small floating-point formats, written without branches so that lane loops vectorise.
#pragma once

#include "base.h"

namespace sim {

inline float as_float(u32 bits) { return bit_cast<float>(bits); }
inline u32 as_bits(float x) { return bit_cast<u32>(x); }

// The magnitude of a finite number with this many fraction bits and this exponent bias.
template <int kFraction, int kBias>
inline u32 widen_magnitude(u32 code) {
  const u32 normal = (code << (23 - kFraction)) + ((127 - kBias) << 23);
  const u32 subnormal = as_bits(float(i32(code)) * as_float((128 - kBias - kFraction) << 23));
  return code < (1u << kFraction) ? subnormal : normal;
}

// Rounds to nearest even. Magnitudes too large for the format give codes past its largest.
template <int kFraction, int kBias>
inline u32 narrow_magnitude(u32 bits) {
  constexpr int kDropped = 23 - kFraction;
  constexpr u32 kUnit = (128 - kBias + kDropped) << 23;  // its last bit is one subnormal step
  const u32 subnormal = as_bits(as_float(bits) + as_float(kUnit)) - kUnit;
  const u32 rounded = bits + (1u << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
  return bits < ((128 - kBias) << 23) ? subnormal : (rounded - ((127 - kBias) << 23)) >> kDropped;
}

inline float from_f16(u32 code) {
  const u32 magnitude = code & 0x7fff;
  const u32 finite = widen_magnitude<10, 15>(magnitude);
  const u32 bits = magnitude >= 0x7c00 ? 0x7f800000 | magnitude << 13 : finite;
  return as_float(bits | (code & 0x8000) << 16);
}

inline u32 to_f16(float x) {
  const u32 bits = as_bits(x) & 0x7fffffff;
  const u32 code = narrow_magnitude<10, 15>(bits);
  const u32 nan = 0x7e00 | (bits >> 13 & 0x3ff);
  return (bits > 0x7f800000 ? nan : code > 0x7c00 ? 0x7c00 : code) | (as_bits(x) >> 16 & 0x8000);
}

inline u32 to_f16_toward_zero(float x) {
  const u32 code = to_f16(x);
  const u32 magnitude = as_bits(x) & 0x7fffffff;
  return code - (magnitude < 0x7f800000 && as_bits(from_f16(code & 0x7fff)) > magnitude);
}

inline float from_bf16(u32 code) { return as_float(code << 16); }

inline u32 to_bf16(float x) {
  const u32 bits = as_bits(x);
  return (x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float from_e4m3(u32 code) {
  const u32 magnitude = code & 0x7f;
  const u32 finite = widen_magnitude<3, 7>(magnitude);
  return as_float((magnitude == 0x7f ? 0x7fc00000 : finite) | (code & 0x80) << 24);
}

// The hardware does not saturate: what is too large becomes NaN.
inline u32 to_e4m3(float x) {
  const u32 code = narrow_magnitude<3, 7>(as_bits(x) & 0x7fffffff);
  return (code > 0x7f ? 0x7f : code) | (as_bits(x) >> 24 & 0x80);
}

inline float from_e5m2(u32 code) { return from_f16((code & 0xff) << 8); }

inline u32 to_e5m2(float x) {
  const u32 code = narrow_magnitude<2, 15>(as_bits(x) & 0x7fffffff);
  return (x != x ? 0x7e : code > 0x7c ? 0x7c : code) | (as_bits(x) >> 24 & 0x80);
}

inline float flush_subnormal(float x) {
  return as_float(as_bits(x) & 0x7f800000 ? as_bits(x) : as_bits(x) & 0x80000000);
}

}  // namespace sim
