// platform.h on RDNA, from compiler builtins alone.
#pragma once

#include "kitchen/types.h"

#define KITCHEN_DEVICE __attribute__((device, always_inline)) inline
// After a lambda's parameters: one that is left out of line puts its captures in scratch memory.
#define KITCHEN_INLINE __attribute__((always_inline))
#define KITCHEN_SHARED __attribute__((shared))
// KITCHEN_KERNEL(name, threads, blocks, Arguments) { ... } defines a kernel with the parameter `args`.
// NVIDIA's compiler limits registers so that `blocks` of them fit on a multiprocessor.
#define KITCHEN_KERNEL(name, threads, blocks, ...)                                             \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void name( \
      const __VA_ARGS__ args)
// The same for a launcher that chooses the block size, up to `threads`. NVIDIA's compiler keeps to
// `registers`.
#define KITCHEN_KERNEL_UP_TO(name, threads, registers, ...)                               \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(32, threads))) void name( \
      const __VA_ARGS__ args)

namespace kitchen {

namespace detail {

template <class T, int N>
using Vector = T __attribute__((ext_vector_type(N)));

template <int Bytes>
struct Word {
  typedef u32 Type __attribute__((ext_vector_type(Bytes / 4), may_alias));
};
template <>
struct Word<4> {
  typedef u32 Type __attribute__((may_alias));
};
template <>
struct Word<2> {
  typedef u16 Type __attribute__((may_alias));
};
template <>
struct Word<1> {
  using Type = u8;
};

template <int Mask>
KITCHEN_DEVICE u32 shuffle_xor(u32 value) {
  if constexpr (Mask < 16) {
    constexpr int kRowXmask = 0x160;
    return __builtin_amdgcn_update_dpp(0u, value, kRowXmask | Mask, 0xf, 0xf, true);
  } else {
    constexpr u32 kFlip = (Mask - 16) * 0x11111111u;
    return __builtin_amdgcn_permlanex16(value, value, 0x76543210u ^ kFlip, 0xfedcba98u ^ kFlip, true, false);
  }
}

}  // namespace detail

KITCHEN_DEVICE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
KITCHEN_DEVICE int block_x() { return __builtin_amdgcn_workgroup_id_x(); }
KITCHEN_DEVICE int block_y() { return __builtin_amdgcn_workgroup_id_y(); }
KITCHEN_DEVICE int block_z() { return __builtin_amdgcn_workgroup_id_z(); }

// Marks a value that is the same in every lane, so that it can live in a scalar register.
KITCHEN_DEVICE int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

// Bit i is lane i's vote.
KITCHEN_DEVICE u32 ballot(bool vote) { return __builtin_amdgcn_ballot_w32(vote); }

// The value of lane `source`.
KITCHEN_DEVICE u32 shuffle(u32 value, int source) { return __builtin_amdgcn_ds_bpermute(source * 4, value); }

// Orders shared memory, and only that, among the block's threads. Global loads stay in flight across it.
KITCHEN_DEVICE void block_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}

// The same among the lanes of one wave.
KITCHEN_DEVICE void wave_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// Keeps the compiler from moving instructions across this point.
KITCHEN_DEVICE void schedule_barrier() { __builtin_amdgcn_sched_barrier(0); }

// Hides how a lane's value was made, so that the compiler neither rebuilds nor widens it inside a loop.
KITCHEN_DEVICE u32 opaque(u32 value) {
  asm volatile("" : "+v"(value));
  return value;
}

// Has x computed here. A compiler would put that off until its use, and keep the operands meanwhile.
KITCHEN_DEVICE float settled(float x) {
  asm volatile("" : "+v"(x));
  return x;
}

// The kernel's `args`, read afresh. The compiler would load them all at the start, and run out of scalar
// registers.
template <class Arguments>
KITCHEN_DEVICE const Arguments& reread(const Arguments&) {
  auto address = __builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(address));
  return *(const Arguments*)address;
}

// Makes the compiler finish a value here. It would otherwise put that off until its first use.
KITCHEN_DEVICE void needed(u32 value) { asm volatile("" ::"v"(value)); }

// The block's shared memory, where it may exceed NVIDIA's 48 KiB for KITCHEN_SHARED variables. A kernel has
// one such T, and its launcher states the size.
template <class T>
KITCHEN_DEVICE T& large_shared() {
  static_assert(sizeof(T) <= 64 * 1024);
  static KITCHEN_SHARED T storage;
  return storage;
}

// On global or shared memory. They order nothing.
KITCHEN_DEVICE u32 atomic_add(u32* address, u32 value) {
  return __hip_atomic_fetch_add(address, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
KITCHEN_DEVICE u32 atomic_max(u32* address, u32 value) {
  return __hip_atomic_fetch_max(address, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

// Result byte i is byte Bi of the eight in (high, low).
template <int B0, int B1, int B2, int B3>
KITCHEN_DEVICE u32 pick_bytes(u32 low, u32 high) {
  return __builtin_amdgcn_perm(high, low, B0 | B1 << 8 | B2 << 16 | B3 << 24);
}

// sum + a . b, on four signed bytes.
KITCHEN_DEVICE i32 dot4(u32 a, u32 b, i32 sum) {
#ifdef KITCHEN_GFX10_3
  return __builtin_amdgcn_sdot4(a, b, sum, false);
#else
  return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#endif
}

KITCHEN_DEVICE int count_bits(u32 bits) { return __builtin_popcount(bits); }
KITCHEN_DEVICE int lowest_bit(u32 bits) { return __builtin_ctz(bits); }

KITCHEN_DEVICE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
KITCHEN_DEVICE float fmax(float a, float b) { return __builtin_fmaxf(a, b); }
KITCHEN_DEVICE float fmin(float a, float b) { return __builtin_fminf(a, b); }
// The greater of `largest`, which is not negative, and |x|. It keeps a NaN.
KITCHEN_DEVICE float max_magnitude(float largest, float x) {
  return __builtin_bit_cast(
      float, greater(__builtin_bit_cast(u32, largest), __builtin_bit_cast(u32, x) & 0x7fffffffu));
}
KITCHEN_DEVICE float fabs(float x) { return __builtin_fabsf(x); }
KITCHEN_DEVICE float floor(float x) { return __builtin_floorf(x); }
KITCHEN_DEVICE float round_even(float x) { return __builtin_rintf(x); }

// One instruction each: within about an ulp, with subnormals flushed, and not the same on every family.
KITCHEN_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
KITCHEN_DEVICE float fast_log2(float x) { return __builtin_amdgcn_logf(x); }
KITCHEN_DEVICE float fast_rcp(float x) { return __builtin_amdgcn_rcpf(x); }
KITCHEN_DEVICE float fast_rsqrt(float x) { return __builtin_amdgcn_rsqf(x); }
KITCHEN_DEVICE float fast_sqrt(float x) { return __builtin_amdgcn_sqrtf(x); }

KITCHEN_DEVICE float f16_to_float(u16 bits) { return __builtin_bit_cast(_Float16, bits); }

// Two floats as 16-bit numbers, rounded to nearest even; `low` goes in the low half.
KITCHEN_DEVICE u32 pack_f16(float low, float high) {
  return __builtin_bit_cast(u32, detail::Vector<_Float16, 2>{_Float16(low), _Float16(high)});
}

KITCHEN_DEVICE u32 pack_bf16(float low, float high) {
  const auto round = [](float x) KITCHEN_INLINE {
    const u32 bits = __builtin_bit_cast(u32, x);
    return x != x ? 0x7fff0000u : bits + 0x7fff + (bits >> 16 & 1);
  };
  return pick_bytes<2, 3, 6, 7>(round(low), round(high));
}

// The same in five instructions, where any NaN is one that bf16 holds exactly.
KITCHEN_DEVICE u32 pack_bf16_tame(float low, float high) {
  const u32 a = __builtin_bit_cast(u32, low), b = __builtin_bit_cast(u32, high);
  return pick_bytes<2, 3, 6, 7>(a + 0x7fff + (a >> 16 & 1), b + 0x7fff + (b >> 16 & 1));
}

// The same in three instructions, for numbers: a tie may go either way, and a NaN may be lost.
KITCHEN_DEVICE u32 pack_bf16_quickly(float low, float high) {
  return pick_bytes<2, 3, 6, 7>(__builtin_bit_cast(u32, low) + 0x8000,
                                __builtin_bit_cast(u32, high) + 0x8000);
}

// Two floats as FP8 codes, where an instruction gives exactly those of formats/fp8.h. RDNA has none.
constexpr bool kPacksFp8 = false;
template <Dtype Format>
__attribute__((device)) u32 pack_fp8_pair(float low, float high);

// `sum` plus the four unsigned bytes of `word`.
KITCHEN_DEVICE u32 add_bytes(u32 word, u32 sum) {
  return __builtin_amdgcn_udot4(word, 0x01010101u, sum, false);
}

// Four floats as the nearest whole numbers, from 0 to 255, of a unit that suits the instructions.
constexpr float kLog2ByteUnit = -15.9999779861f;  // 1 / 65535
KITCHEN_DEVICE u32 round_to_bytes(float a, float b, float c, float d) {
  return pick_bytes<0, 2, 4, 6>(__builtin_bit_cast(u32, __builtin_amdgcn_cvt_pknorm_u16(a, b)),
                                __builtin_bit_cast(u32, __builtin_amdgcn_cvt_pknorm_u16(c, d)));
}

// The product of two pairs of fp16 numbers.
KITCHEN_DEVICE u32 multiply_f16x2(u32 a, u32 b) {
  using Pair = detail::Vector<_Float16, 2>;
  return __builtin_bit_cast(u32, __builtin_bit_cast(Pair, a) * __builtin_bit_cast(Pair, b));
}

}  // namespace kitchen
