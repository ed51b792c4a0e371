#include "lane_ops.h"

namespace sim {
namespace {

template <class T>
T least(T a, T b) {
  return a < b ? a : b;
}
template <class T>
T most(T a, T b) {
  return a > b ? a : b;
}
template <class T>
T median(T a, T b, T c) {
  return most(least(a, b), least(most(a, b), c));
}

i32 saturate_i32(i64 x) { return i32(median<i64>(x, INT32_MIN, INT32_MAX)); }
u32 saturate_u32(i64 x) { return u32(median<i64>(x, 0, UINT32_MAX)); }
u32 distance(u32 a, u32 b) { return most(a, b) - least(a, b); }
u32 u24(u32 x) { return x & 0xffffff; }
i64 i24(u32 x) { return sign_extend(x, 24); }
Carrying<u32> with_carry(u64 x) { return {u32(x), x >> 32 != 0}; }

Carrying<u64> add_unsigned(u64 a, u64 b) { return {a + b, a + b < a}; }

// The carry is bit 64 of the true sum: its sign.
Carrying<u64> add_signed(i64 a, i64 b) { return {u64(a) + u64(b), (a >> 1) + (b >> 1) + (a & b & 1) < 0}; }

[[gnu::always_inline]] inline u32 select_byte(u32 high, u32 low, u32 selector) {
  const u32 word = selector & (selector < 8 ? 4 : 2) ? high : low;
  const u32 byte = word >> 8 * (selector & 3), sign = i32(word << (~selector & 1) * 16) >> 31;
  const u32 taken = selector < 8 ? byte : sign;
  return (selector < 12 ? taken : -u32(selector > 12)) & 0xff;
}

[[gnu::always_inline]] inline u32 permute_bytes(u32 a, u32 b, u32 c) {
  return select_byte(a, b, c & 0xff) | select_byte(a, b, c >> 8 & 0xff) << 8 |
         select_byte(a, b, c >> 16 & 0xff) << 16 | select_byte(a, b, c >> 24) << 24;
}

template <int kBits, bool kSignedA, bool kSignedB, class Sum = i32>
[[gnu::always_inline]] inline Sum dot(u32 a, u32 b) {
  Sum sum = 0;
#pragma GCC unroll 8
  for (int at = 0; at < 32; at += kBits) {
    const i32 x = kSignedA ? sign_extend(a >> at, kBits) : low_bits(a >> at, kBits);
    const i32 y = kSignedB ? sign_extend(b >> at, kBits) : low_bits(b >> at, kBits);
    sum += Sum(x) * y;
  }
  return sum;
}

u32 byte_distances(u32 a, u32 b) {
  u32 sum = 0;
  for (int at = 0; at < 32; at += 8) sum += distance(a >> at & 0xff, b >> at & 0xff);
  return sum;
}

#define OP LANE_OP
#define ORDERING(suffix, t, T)                                                               \
  OP("min_" suffix, t ":" t t, T, least(a, b)), OP("max_" suffix, t ":" t t, T, most(a, b)), \
      OP("min3_" suffix, t ":" t t t, T, least(least(a, b), c)),                             \
      OP("max3_" suffix, t ":" t t t, T, most(most(a, b), c)),                               \
      OP("med3_" suffix, t ":" t t t, T, median(a, b, c)), OP("cmp_" suffix, "m:" t t, T, compare(a, b, c))
#define DOT(name, ...)                                \
  OP(name, "u:uuu", u32, dot<__VA_ARGS__>(a, b) + c), \
      OP(name " clamp", "u:uuu", i32, saturate_i32(i64(dot<__VA_ARGS__>(a, b)) + c))

constexpr LaneOp kOps[] = {
    OP("mov_b32", "u:u", u32, a),
    OP("mov_b16", "w:w", u32, a),
    OP("cndmask_b32", "u:uum", u32, c ? b : a),
    OP("cndmask_b16", "w:wwm", u32, c ? b : a),

    OP("add_nc_u32", "u:uu", u32, a + b),
    OP("sub_nc_u32", "u:uu", u32, a - b),
    OP("subrev_nc_u32", "u:uu", u32, b - a),
    OP("add_nc_i32", "u:uu", u32, a + b),
    OP("sub_nc_i32", "u:uu", u32, a - b),
    OP("add_nc_u32 clamp", "u:uu", u32, a + least(b, ~a)),
    OP("sub_nc_u32 clamp", "u:uu", u32, a - least(a, b)),
    OP("subrev_nc_u32 clamp", "u:uu", u32, b - least(a, b)),
    OP("add_nc_i32 clamp", "u:uu", i32, saturate_i32(i64(a) + b)),
    OP("sub_nc_i32 clamp", "u:uu", i32, saturate_i32(i64(a) - b)),
    OP("add_co_u32", "uc:uu", u32, Carrying<u32>{a + b, a + b < a}),
    OP("sub_co_u32", "uc:uu", u32, Carrying<u32>{a - b, a < b}),
    OP("subrev_co_u32", "uc:uu", u32, Carrying<u32>{b - a, b < a}),
    OP("add_co_ci_u32", "uc:uum", u32, with_carry(u64(a) + b + c)),
    OP("sub_co_ci_u32", "uc:uum", u32, with_carry(u64(a) - b - c)),
    OP("subrev_co_ci_u32", "uc:uum", u32, with_carry(u64(b) - a - c)),
    OP("add3_u32", "u:uuu", u32, a + b + c),
    OP("xad_u32", "u:uuu", u32, (a ^ b) + c),
    OP("lshl_add_u32", "u:uuu", u32, (a << (b & 31)) + c),
    OP("add_lshl_u32", "u:uuu", u32, (a + b) << (c & 31)),
    OP("sad_u8", "u:uuu", u32, byte_distances(a, b) + c),
    OP("sad_u32", "u:uuu", u32, distance(a, b) + c),

    OP("mul_lo_u32", "u:uu", u32, a* b),
    OP("mul_hi_u32", "u:uu", u32, u32(u64(a) * b >> 32)),
    OP("mul_hi_i32", "u:uu", i32, u32(i64(a) * b >> 32)),
    OP("mul_u32_u24", "u:uu", u32, u24(a) * u24(b)),
    OP("mul_i32_i24", "u:uu", u32, u32(i24(a) * i24(b))),
    OP("mul_hi_u32_u24", "u:uu", u32, u32(u64(u24(a)) * u24(b) >> 32)),
    OP("mul_hi_i32_i24", "u:uu", u32, u32(i24(a) * i24(b) >> 32)),
    OP("mad_u32_u24", "u:uuu", u32, u24(a) * u24(b) + c),
    OP("mad_i32_i24", "u:uuu", u32, u32(i24(a) * i24(b)) + c),
    OP("mad_u32_u16", "u:wwu", u32, a* b + c),
    OP("mad_i32_i16", "u:ssu", u32, a* b + c),
    OP("mad_u64_u32", "qc:uuq", u32, add_unsigned(u64(a) * b, in.get<u64>(2, lane))),
    OP("mad_i64_i32", "qc:uuQ", i32, add_signed(i64(a) * b, in.get<i64>(2, lane))),

    OP("add_u16", "w:ww", u32, a + b),
    OP("sub_u16", "w:ww", u32, a - b),
    OP("add_i16", "s:ss", u32, a + b),
    OP("sub_i16", "s:ss", u32, a - b),
    OP("mul_lo_u16", "w:ww", u32, a * b & 0xffff),
    OP("mad_u16", "w:www", u32, a* b + c),
    OP("mad_u16 clamp", "w:www", u32, least(a* b + c, 0xffffu)),
    OP("mad_i16", "s:sss", u32, a* b + c),

    OP("not_b32", "u:u", u32, ~a),
    OP("and_b32", "u:uu", u32, a& b),
    OP("or_b32", "u:uu", u32, a | b),
    OP("xor_b32", "u:uu", u32, a ^ b),
    OP("xnor_b32", "u:uu", u32, ~(a ^ b)),
    OP("not_b16", "w:w", u32, ~a),
    OP("and_b16", "w:ww", u32, a& b),
    OP("or_b16", "w:ww", u32, a | b),
    OP("xor_b16", "w:ww", u32, a ^ b),
    OP("or3_b32", "u:uuu", u32, a | b | c),
    OP("xor3_b32", "u:uuu", u32, a ^ b ^ c),
    OP("and_or_b32", "u:uuu", u32, (a & b) | c),
    OP("lshl_or_b32", "u:uuu", u32, a << (b & 31) | c),
    OP("lshlrev_b32", "u:uu", u32, b << (a & 31)),
    OP("lshrrev_b32", "u:uu", u32, b >> (a & 31)),
    OP("ashrrev_i32", "u:uu", i32, b >> (a & 31)),
    OP("lshlrev_b16", "w:ww", u32, b << (a & 15)),
    OP("lshrrev_b16", "w:ww", u32, b >> (a & 15)),
    OP("ashrrev_i16", "s:ws", i32, b >> (a & 15)),
    OP("lshlrev_b64", "q:uq", u32, in.get<u64>(1, lane) << (a & 63)),
    OP("lshrrev_b64", "q:uq", u32, in.get<u64>(1, lane) >> (a & 63)),
    OP("ashrrev_i64", "q:uQ", u32, in.get<i64>(1, lane) >> (a & 63)),
    OP("bfe_u32", "u:uuu", u32, a >> (b & 31) & ~(~0u << (c & 31))),
    OP("bfe_i32", "u:uuu", i32, sign_extend(a >> (b & 31), c & 31)),
    OP("bfi_b32", "u:uuu", u32, (a & b) | (~a & c)),
    OP("bfm_b32", "u:uu", u32, ~(~0u << (a & 31)) << (b & 31)),
    OP("bfrev_b32", "u:u", u32, reverse_bits(a)),
    OP("alignbit_b32", "u:uuu", u32, u32((u64(a) << 32 | b) >> (c & 31))),
    OP("alignbyte_b32", "u:uuu", u32, u32((u64(a) << 32 | b) >> 8 * (c & 3))),
    OP("perm_b32", "u:uuu", u32, permute_bytes(a, b, c)),
    OP("bcnt_u32_b32", "u:uu", u32, std::popcount(a) + b),
    OP("mbcnt_lo_u32_b32", "u:uu", u32, std::popcount(low_bits(a, lane)) + b),
    OP("mbcnt_hi_u32_b32", "u:uu", u32, b),
    OP("clz_i32_u32", "u:u", u32, leading_zeros(a)),
    OP("ctz_i32_b32", "u:u", u32, trailing_zeros(a)),
    OP("cls_i32", "u:u", i32, leading_signs(a)),

    OP("cvt_u32_u16", "u:w", u32, a),
    OP("cvt_i32_i16", "u:s", u32, a),
    OP("pack_b32_f16", "u:ww", u32, a | b << 16),
    OP("cvt_pk_u16_u32", "u:uu", u32, least(a, 0xffffu) | least(b, 0xffffu) << 16),
    OP("cvt_pk_i16_i32", "u:uu", i32, (median(a, -32768, 32767) & 0xffff) | median(b, -32768, 32767) << 16),
    OP("sat_pk_u8_i16", "w:u", i32, median<i32>(i16(a), 0, 255) | median(a >> 16, 0, 255) << 8),

    ORDERING("u32", "u", u32),
    ORDERING("i32", "u", i32),
    ORDERING("u16", "w", u32),
    ORDERING("i16", "s", i32),
    OP("minmax_u32", "u:uuu", u32, most(least(a, b), c)),
    OP("minmax_i32", "u:uuu", i32, most(least(a, b), c)),
    OP("maxmin_u32", "u:uuu", u32, least(most(a, b), c)),
    OP("maxmin_i32", "u:uuu", i32, least(most(a, b), c)),
    OP("cmp_u64", "m:qq", u64, compare(a, b, u32(c))),
    OP("cmp_i64", "m:QQ", i64, compare(a, b, u32(c))),

    // The digit after `iu8` has a bit for each signed source.
    DOT("dot4_i32_iu8/0", 8, false, false),
    DOT("dot4_i32_iu8/1", 8, true, false),
    DOT("dot4_i32_iu8/2", 8, false, true),
    DOT("dot4_i32_iu8/3", 8, true, true),
    DOT("dot8_i32_iu4/3", 4, true, true),
    OP("dot4_u32_u8", "u:uuu", u32, dot<8, false, false>(a, b) + c),
    OP("dot4_u32_u8 clamp", "u:uuu", u32, saturate_u32(i64(dot<8, false, false>(a, b)) + c)),
    OP("dot2_i32_i16", "u:uuu", u32, dot<16, true, true, u32>(a, b) + c),
    OP("dot2_u32_u16", "u:uuu", u32, dot<16, false, false, u32>(a, b) + c),
};

}  // namespace

std::span<const LaneOp> integer_ops() { return kOps; }

}  // namespace sim
