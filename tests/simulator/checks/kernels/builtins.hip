// Instructions that plain C++ does not reach. Each kernel is one wave, with three words in and one out a
// lane.
#include "common.h"

#define CASE(name, ...)                                               \
  KERNEL name(const u32* in, u32* out) {                              \
    const u32 lane = thread(), i = block() * 32 + lane;               \
    const u32 a = in[3 * i], b = in[3 * i + 1], c = in[3 * i + 2];    \
    const float x = as<float>(a), y = as<float>(b), z = as<float>(c); \
    out[i] = as<u32>(__VA_ARGS__);                                    \
  }

#define DPP(control, rows, banks, zero) __builtin_amdgcn_update_dpp(b, a, control, rows, banks, zero)
CASE(quad_perm, DPP(0b01'11'00'10, 15, 15, true))
CASE(row_shl, DPP(0x103, 15, 15, true))
CASE(row_shr, DPP(0x112, 15, 15, false))
CASE(row_ror, DPP(0x125, 15, 15, true))
CASE(row_mirror, DPP(0x140, 15, 15, true))
CASE(row_half_mirror, DPP(0x141, 15, 15, true))
CASE(row_share, DPP(0x159, 15, 15, true))
CASE(row_xmask, DPP(0x166, 15, 15, true))
CASE(masked_rows, DPP(0x161, 2, 5, true))
CASE(folded_dpp, c - __builtin_amdgcn_update_dpp(0u, a, 0x161, 15, 15, true))
CASE(inactive_source, lane % 4 ? DPP(0x161, 15, 15, false) : c)
CASE(dpp8, __builtin_amdgcn_mov_dpp8(a, 001234567))
CASE(permlane16, __builtin_amdgcn_permlane16(b, a, 0x87654321, 0x0fedcba9, false, false))
CASE(permlanex16, __builtin_amdgcn_permlanex16(b, a, 0x87654321, 0x0fedcba9, false, false))
CASE(swizzle_bits, __builtin_amdgcn_ds_swizzle(a, 16 << 10 | 1 << 5 | 0x1d))
CASE(swizzle_quads, __builtin_amdgcn_ds_swizzle(a, 0x8000 | 0b01'11'00'10))
CASE(bpermute, __builtin_amdgcn_ds_bpermute(4 * (b % 32), a))
CASE(permute, __builtin_amdgcn_ds_permute(4 * ((lane + 5) % 32), a))
CASE(readlane, __builtin_amdgcn_readlane(a, 19))
CASE(readfirstlane, lane > 6 ? __builtin_amdgcn_readfirstlane(a) : b)
CASE(ballot, __builtin_amdgcn_ballot_w32(a & 1))
CASE(mbcnt, __builtin_amdgcn_mbcnt_lo(0xaaaaaaaa, a))

CASE(perm, __builtin_amdgcn_perm(a, b, c & 0x0f0f0f0f))
CASE(udot4, __builtin_amdgcn_udot4(a, b, c, false))
#ifdef __GFX10__
CASE(sdot4, __builtin_amdgcn_sdot4(a, b, c, false))
#else
CASE(sdot4, __builtin_amdgcn_sudot4(true, a, true, b, c, false))
CASE(sudot4, __builtin_amdgcn_sudot4(true, a, false, b, c, false))
#endif
CASE(fdot2, __builtin_amdgcn_fdot2(as<Vector<f16, 2>>(a), as<Vector<f16, 2>>(b), z, false))
CASE(exp2, __builtin_amdgcn_exp2f(x))
CASE(log2, __builtin_amdgcn_logf(x))
CASE(rcp, __builtin_amdgcn_rcpf(x))
CASE(rsq, __builtin_amdgcn_rsqf(x))
CASE(sqrt, __builtin_amdgcn_sqrtf(x))
CASE(pack_toward_zero, __builtin_amdgcn_cvt_pkrtz(x, y))
CASE(pack_unorm, __builtin_amdgcn_cvt_pknorm_u16(x, y))
CASE(pack_byte, __builtin_amdgcn_cvt_pk_u8_f32(x, 2, b))
#ifdef __GFX12__
CASE(to_e4m3, __builtin_amdgcn_cvt_pk_fp8_f32(x, y, c, true))
CASE(to_e5m2, __builtin_amdgcn_cvt_pk_bf8_f32(x, y, c, true))
CASE(from_e4m3, __builtin_amdgcn_cvt_f32_fp8(a, 2))
CASE(from_e5m2, __builtin_amdgcn_cvt_f32_bf8(a, 2))
CASE(pair_from_e4m3, float(__builtin_amdgcn_cvt_pk_f32_fp8(a, true)[0]))
CASE(pair_from_e5m2, float(__builtin_amdgcn_cvt_pk_f32_bf8(a, true)[0]))
#endif

#define UPDATE(place, scope)                                                                             \
  __hip_atomic_fetch_add(place + 0, a, __ATOMIC_RELAXED, scope);                                         \
  __hip_atomic_fetch_max(place + 1, a, __ATOMIC_RELAXED, scope);                                         \
  __hip_atomic_fetch_min(reinterpret_cast<i32*>(place + 2), i32(a), __ATOMIC_RELAXED, scope);            \
  __hip_atomic_fetch_xor(place + 3, a, __ATOMIC_RELAXED, scope);                                         \
  for (u32 seen = 0; !__hip_atomic_compare_exchange_strong(place + 4, &seen, seen + 3, __ATOMIC_RELAXED, \
                                                           __ATOMIC_RELAXED, scope);) {                  \
  }                                                                                                      \
  tickets[thread()] = __hip_atomic_fetch_add(place + 5 + a % 2, 1, __ATOMIC_RELAXED, scope)

KERNEL global_atomics(const u32* in, u32* totals, u32* tickets) {
  const u32 a = in[thread()];
  UPDATE(totals, __HIP_MEMORY_SCOPE_AGENT);
}

KERNEL lds_atomics(const u32* in, u32* totals, u32* tickets) {
  SHARED u32 cells[7];
  const u32 a = in[thread()];
  if (thread() < 7) cells[thread()] = 0;
  barrier();
  UPDATE(cells, __HIP_MEMORY_SCOPE_WORKGROUP);
  barrier();
  if (thread() < 7) totals[thread()] = cells[thread()];
}

// One WMMA on whole registers: a, b and c are [lane][register].
#define WMMA(name, Operand, Sum, ...)                                                 \
  KERNEL name(const Operand* a_lanes, const Operand* b_lanes, Vector<Sum, 8>* sums) { \
    const Operand a = a_lanes[thread()], b = b_lanes[thread()];                       \
    const Vector<Sum, 8> c = sums[thread()];                                          \
    sums[thread()] = __VA_ARGS__;                                                     \
  }

#if defined(__GFX11__)
#define BUILTIN(name) __builtin_amdgcn_wmma_##name##_w32
#define BUILTIN_IU4 BUILTIN(i32_16x16x16_iu4)
constexpr int kElements = 16;
#elif defined(__GFX12__)
#define BUILTIN(name) __builtin_amdgcn_wmma_##name##_w32_gfx12
#define BUILTIN_IU4 BUILTIN(i32_16x16x32_iu4)
constexpr int kElements = 8;
#endif
#ifdef BUILTIN
using Halves = Vector<f16, kElements>;
using Shorts = Vector<i16, kElements>;
using Bytes = Vector<i32, kElements / 4>;
WMMA(wmma_f16, Halves, float, BUILTIN(f32_16x16x16_f16)(a, b, c))
WMMA(wmma_bf16, Shorts, float, BUILTIN(f32_16x16x16_bf16)(a, b, c))
WMMA(wmma_i8_i8, Bytes, i32, BUILTIN(i32_16x16x16_iu8)(true, a, true, b, c, false))
WMMA(wmma_i8_u8, Bytes, i32, BUILTIN(i32_16x16x16_iu8)(true, a, false, b, c, false))
WMMA(wmma_u8_i8, Bytes, i32, BUILTIN(i32_16x16x16_iu8)(false, a, true, b, c, false))
WMMA(wmma_u8_u8, Bytes, i32, BUILTIN(i32_16x16x16_iu8)(false, a, false, b, c, false))
using Nibbles = Vector<i32, 2>;
WMMA(wmma_i4_i4, Nibbles, i32, BUILTIN_IU4(true, a, true, b, c, false))
WMMA(wmma_u4_i4, Nibbles, i32, BUILTIN_IU4(false, a, true, b, c, false))
WMMA(wmma_i4_u4, Nibbles, i32, BUILTIN_IU4(true, a, false, b, c, false))
#endif
#ifdef __GFX12__
WMMA(wmma_fp8_fp8, Bytes, float, BUILTIN(f32_16x16x16_fp8_fp8)(a, b, c))
WMMA(wmma_fp8_bf8, Bytes, float, BUILTIN(f32_16x16x16_fp8_bf8)(a, b, c))
WMMA(wmma_bf8_fp8, Bytes, float, BUILTIN(f32_16x16x16_bf8_fp8)(a, b, c))
WMMA(wmma_bf8_bf8, Bytes, float, BUILTIN(f32_16x16x16_bf8_bf8)(a, b, c))
#endif
