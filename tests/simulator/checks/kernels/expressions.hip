// Plain C++ expressions of three words, for the GPU and for the host. The compiler chooses the instructions.
// `lanes_NAME` gives each lane its own words; `uniform_NAME` gives each wave one set, for the scalar unit.
#include "common.h"

using f16x2 = f16 __attribute__((vector_size(4)));
using u16x2 = u16 __attribute__((vector_size(4)));
using i16x2 = i16 __attribute__((vector_size(4)));

DEVICE float F(u32 x) { return as<float>(x); }
DEVICE f16 H(u32 x) { return as<f16>(u16(x)); }
DEVICE u64 Q(u32 high, u32 low) { return u64(high) << 32 | low; }
DEVICE double D(u32 high, u32 low) { return as<double>(Q(high, low)); }
DEVICE f16x2 HH(u32 x) { return as<f16x2>(x); }
DEVICE u16x2 UU(u32 x) { return as<u16x2>(x); }
DEVICE i16x2 II(u32 x) { return as<i16x2>(x); }

// Languages leave a NaN's bits open, and the sign of a zero that comes from fmin or fmax.
DEVICE u64 bits(float x) { return x != x ? 1 << 31 | 1 : as<u32>(x); }
DEVICE u64 bits(double x) { return x != x ? 1 : as<u64>(x); }
DEVICE u64 bits(f16 x) { return x != x ? 1 << 16 : as<u16>(x); }
DEVICE u64 bits(f16x2 x) { return bits(x[0]) | bits(x[1]) << 32; }
DEVICE u64 bits(u16x2 x) { return as<u32>(x); }
DEVICE u64 bits(i16x2 x) { return as<u32>(x); }
template <class Integer>
DEVICE u64 bits(Integer x) {
  return x;
}
DEVICE float quiet(u32 x) { return F(x) != F(x) ? __builtin_nanf("") : F(x); }
DEVICE float least(float a, float b) { return __builtin_fminf(a, b); }
DEVICE float most(float a, float b) { return __builtin_fmaxf(a, b); }
DEVICE float within(u32 x, float low, float high) { return least(most(quiet(x), low), high); }

template <class T>
DEVICE T lesser(T a, T b) {
  return a < b ? a : b;
}
template <class T>
DEVICE T greater(T a, T b) {
  return a > b ? a : b;
}
template <class T>
DEVICE u32 relations(T a, T b) {
  return (a < b) | (a <= b) << 1 | (a == b) << 2 | (a != b) << 3 | (a > b) << 4 | (a >= b) << 5;
}
template <class T>
DEVICE u32 negations(T a, T b, u32 c) {
  return (!(a < b) ? c : 1) + (!(a <= b) ? c * 3 : 2) + (!(a > b) ? c * 5 : 4) + (!(a >= b) ? c * 7 : 8);
}
DEVICE u32 collatz_steps(u32 x) {
  u32 steps = 0;
  for (x = x % 97 + 1; x != 1; ++steps) x = x % 2 ? 3 * x + 1 : x / 2;
  return steps;
}
DEVICE u32 pick(u32 a, u32 b, u32 c) {
  u32 table[16];
  for (u32 i = 0; i < 16; ++i) table[i] = a * i + (b >> i);
  return table[c % 16];
}

#ifdef __HIP__
#define CASE(name, ...)                                                  \
  DEVICE u64 name(u32 a, u32 b, u32 c) { return bits(__VA_ARGS__); }     \
  KERNEL lanes_##name(const u32* __restrict in, u64* __restrict out) {   \
    const u32 i = block() * 32 + thread();                               \
    out[i] = name(in[3 * i], in[3 * i + 1], in[3 * i + 2]);              \
  }                                                                      \
  KERNEL uniform_##name(const u32* __restrict in, u64* __restrict out) { \
    const u32 i = block();                                               \
    out[i] = name(in[3 * i], in[3 * i + 1], in[3 * i + 2]);              \
  }
#else
#define CASE(name, ...)                                              \
  extern "C" void host_##name(const u32* in, u64* out, int count) {  \
    for (int i = 0; i < count; ++i) {                                \
      const u32 a = in[3 * i], b = in[3 * i + 1], c = in[3 * i + 2]; \
      out[i] = bits(__VA_ARGS__);                                    \
    }                                                                \
  }
#endif

// clang-format off
CASE(sums, (a + b + c) ^ (a - b) ^ (0x1234 - c) ^ (a + 0xffff8123))
CASE(shift_and_add, ((a << 3) + b) ^ ((a + c) << 5) ^ ((b << 7) | c) ^ ((a ^ b) + c))
CASE(logic, ((a & b) | c) + (a | b | c) + (a ^ b ^ c) + ~(a ^ c) + (a & ~b) + (b | ~c) + ~(a & c) + ~(b | c))
CASE(blend, (a & c) | (b & ~c))
CASE(shifts, (a << b % 32) ^ (a >> c % 32) ^ u32(i32(b) >> a % 32))
CASE(rotation, a >> b % 32 | a << (32 - b % 32) % 32)
CASE(fields, (a >> 5 & 0x7ff) + u32(i32(b << 9) >> 20) + u32(i8(c)) + u32(i16(a)) + (((1u << b % 32) - 1) << c % 32))
CASE(single_bits, (a | 1u << b % 32) + (c & ~(1u << a % 32)) + (b >> c % 32 & 1 ? 77 : a))
CASE(byte_order, __builtin_bswap32(a) ^ ((b & 0xff00) << 16 | (c >> 24) << 16 | (b & 0xff) << 8 | (c >> 8 & 0xff)))
CASE(bit_counts, __builtin_popcount(a) + 64 * (b ? __builtin_clz(b) : 32) + 4096 * (c ? __builtin_ctz(c) : 32))
CASE(bit_counts_64, __builtin_popcountll(Q(a, b)) + 128 * __builtin_clzll(Q(b, c) | 1) + 16384 * __builtin_ctzll(Q(a | 1 << 31, c)))
CASE(products, Q(a * b, c * 0x7001) ^ (u64(a) * c) ^ u64(i64(i32(b)) * i32(c)))
CASE(products_24, (a & 0xffffff) * (b & 0xffffff) + c + u32(i32(a << 8) >> 8) * u32(i32(c << 8) >> 8))
CASE(wide_products_24, u64(a & 0xffffff) * (b & 0xffffff) ^ u64(i64(i32(a << 8) >> 8) * (i32(c << 8) >> 8)))
CASE(multiply_add_64, (u64(a) * b + Q(c, a)) ^ (u64(i64(i32(a)) * i32(c)) + Q(b, c)))
CASE(quotients, Q(a / (b | 1), c % (a | 1)) ^ (b / 7) ^ u32(i32(a) / i32(c >> 9 | 1)))
CASE(quotients_64, Q(a, b) / (Q(c >> a % 32, a) | 1) + u64(i64(Q(c, b)) % i64(a | 1)))
CASE(arithmetic_64, (Q(a, b) + Q(b, c)) ^ (Q(c, a) - Q(a, b)) ^ (Q(a, c) * Q(b, a)) ^ (Q(b, a) - 1000))
CASE(shifts_64, (Q(a, b) << c % 64) ^ (Q(b, c) >> a % 64) ^ u64(i64(Q(c, a)) >> b % 64))
CASE(extremes, lesser(a, b) + 3 * greater(b, c) + 5 * u32(lesser<i32>(a, c)) + 7 * u32(greater<i32>(a, b)))
CASE(extremes_of_three, Q(lesser(lesser(a, b), c), greater<i32>(greater<i32>(a, b), c)))
CASE(mixed_extremes, Q(lesser(greater(a, b), c), greater<i32>(lesser<i32>(a, b), c)))
CASE(clamps, Q(lesser(greater<i32>(a, -127), 127), lesser(greater(b, 5u), 70000u)))
CASE(saturation, Q(a + b < a ? ~0u : a + b, b > c ? b - c : 0))
CASE(magnitudes, Q(i32(a) < 0 ? -a : a, greater(b, c) - lesser(b, c)))
CASE(comparisons, relations(a, b) | relations<i32>(a, c) << 8 | relations<i32>(b, -300) << 16 | relations(c, 40000u) << 24)
CASE(comparisons_64, relations(Q(a, b), Q(c, b)) | relations<i64>(Q(a, b), Q(a, c)) << 8 | relations<i64>(Q(a, c), -1000) << 16)
CASE(comparisons_16, relations<u16>(a, b >> 16) | relations<i16>(a >> 16, c) << 8 | relations<i8>(b, c >> 8) << 16)
CASE(arithmetic_16, Q(u16(u16(a) + u16(b >> 16)), u16(u32(u16(a >> 16)) * u16(c) - u16(b))))
CASE(shifts_16, Q(u16(u16(a) >> b % 16), u16(i16(a >> 16) >> c % 16)) ^ u16(u16(b) << a % 16))
CASE(extremes_16, Q(lesser<u16>(a, b >> 16), u16(greater<i16>(a >> 16, c))))
CASE(bytes, u8(a) * u8(b >> 8) + i8(a >> 16) * i8(c >> 24) + (u8(b >> 16) ^ u8(c)) + (u8(a >> 8) + u8(c >> 16)) * 256)
CASE(byte_dot, i8(a) * i8(b) + i8(a >> 8) * i8(b >> 8) + i8(a >> 16) * i8(b >> 16) + i8(a >> 24) * i8(b >> 24) + c)
CASE(packed_integers, (UU(a) + UU(b)) * UU(c) - (UU(b) >> (UU(a) & 15)) + (UU(c) << 3) + 0x3c00)
CASE(packed_signed, (II(a) > II(b) ? II(a) : II(b)) ^ (II(c) >> 5) ^ (II(a) < -3 ? II(a) : -3))
CASE(halves, Q((a & 0xffff) | b << 16, a >> 16 | (c & 0xffff0000)) ^ (b >> 16 | c << 16))
CASE(divergent_loop, collatz_steps(a) + (b % 3 ? collatz_steps(c) : 1000))
CASE(indexed_registers, pick(a, b, c))

CASE(float_sums, (F(a) + F(b)) - (0.5f - F(c)))
CASE(float_modifiers, -__builtin_fabsf(F(a)) * F(b) + __builtin_fabsf(F(c)) * -4.0f)
CASE(float_fma, __builtin_fmaf(F(a), -F(b), F(c)))
CASE(float_constants, __builtin_fmaf(__builtin_fmaf(F(a), 1.234f, F(b)), F(c), 5.678f) * 0.15915494f)
CASE(float_pairs, bits(F(a) * F(b) + F(c)) << 32 | bits(F(b) * F(c) - F(a)))
CASE(float_division, F(a) / F(b))
CASE(float_root, __builtin_sqrtf(F(a)))
CASE(float_extremes, most(least(quiet(a), quiet(b)), quiet(c)) + 0.0f)
CASE(float_three, bits(most(most(quiet(a), quiet(b)), quiet(c)) + 0.0f) << 32 | bits(least(least(quiet(a), quiet(b)), quiet(c)) + 0.0f))
CASE(float_clamps, bits(within(a, -448, 448)) << 32 | bits(least(most(F(b) * F(c), 0), 1) + 0.0f))
CASE(float_rounding, bits(__builtin_rintf(F(a))) << 32 | (bits(__builtin_floorf(F(b))) ^ bits(__builtin_ceilf(F(c))) ^ bits(__builtin_truncf(F(a)))))
CASE(float_scaling, __builtin_ldexpf(F(a), i32(b) % 300))
CASE(float_sign, __builtin_copysignf(F(a), F(b)))
CASE(float_comparisons, Q(relations(F(a), F(b)), negations(F(b), F(c), a)))
CASE(float_classes, !!__builtin_isinf(F(a)) | !!__builtin_isnan(F(b)) << 1 | !!__builtin_isnormal(F(c)) << 2 | !!__builtin_isfinite(F(b)) << 3)
CASE(float_selection, F(a) < F(b) ? -F(c) : __builtin_fabsf(F(a)))
CASE(from_integers, bits(float(a)) << 32 | bits(float(i32(b)) + float(u8(c >> 8)) + float(i8(c >> 16)) + float(u8(c >> 24))))
CASE(from_wide_integers, bits(float(Q(a, b))) << 32 | bits(float(i64(Q(b, c)))))
CASE(to_integers, Q(i32(within(a, -2e9f, 2e9f)), u32(within(b, 0, 4e9f))) ^ u64(i64(within(c, -1e18f, 1e18f))))
CASE(doubles, __builtin_fma(D(a, b), D(b, c), -1.0) * 1024.0 + double(F(c)) + double(i32(a)))
CASE(double_division, bits(D(a, b) / D(c, a)) ^ bits(float(D(b, a))) ^ relations(D(a, b), D(c, b)))

CASE(to_half, bits(f16(F(a))) | bits(f16(F(b))) << 32)
CASE(from_half, bits(float(H(a))) << 32 | bits(float(H(b >> 16))))
CASE(half_sums, bits(f16(H(a) + H(b >> 16))) | bits(f16(H(c >> 16) - H(b))) << 32)
CASE(half_products, bits(f16(H(a >> 16) * -H(b))) | bits(f16(H(c) * f16(0.5f))) << 32)
CASE(half_division, f16(H(a) / H(b >> 16)))
CASE(half_comparisons, Q(relations(H(a), H(b >> 16)), negations(H(b), H(c), a)))
CASE(half_selection, a % 2 ? H(b >> 16) : f16(-H(c)))
CASE(half_integers, bits(f16(float(i16(a)))) | bits(f16(float(u8(b)))) << 32)
CASE(mixed_precision, __builtin_fmaf(float(H(a >> 16)), F(b), -float(H(c))))
CASE(mixed_to_half, f16(__builtin_fmaf(float(H(a)), float(H(b >> 16)), F(c))))
CASE(packed_sums, HH(a) - HH(b))
CASE(packed_products, HH(a) * f16x2{H(b >> 16), H(b)})
CASE(packed_constants, HH(a) * f16x2{f16(2.0f), f16(2.0f)})
CASE(packed_literals, HH(a) + f16x2{f16(1.0f), f16(-3.25f)})
// clang-format on
