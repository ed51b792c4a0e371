// platform.h on NVIDIA. platform/amd.h says what each function promises.
#pragma once

#include "kitchen/types.h"

#define KITCHEN_DEVICE __device__ __forceinline__
#define KITCHEN_INLINE __attribute__((always_inline))
#define KITCHEN_SHARED __shared__
#define KITCHEN_KERNEL(name, threads, blocks, ...) \
  extern "C" __global__ __launch_bounds__(threads, blocks) void name(const __grid_constant__ __VA_ARGS__ args)
// A block of that many threads has just that share of the 65536 registers. The limits were tuned on Hopper,
// and on other GPUs some would cause spills.
#define KITCHEN_KERNEL_UP_TO(name, threads, registers, ...) \
  static_assert((threads) * (registers) <= 65536);          \
  KITCHEN_KERNEL(name, (__CUDA_ARCH__ == 900 ? 65536 / (registers) / 128 * 128 : threads), 1, __VA_ARGS__)

namespace kitchen {

namespace detail {

constexpr u32 kAllLanes = 0xffffffffu;

template <int Bytes>
struct Word {
  using Type = uint4;
};
template <>
struct Word<8> {
  using Type = uint2;
};
template <>
struct Word<4> {
  using Type = u32;
};
template <>
struct Word<2> {
  using Type = u16;
};
template <>
struct Word<1> {
  using Type = u8;
};

template <int Mask>
KITCHEN_DEVICE u32 shuffle_xor(u32 value) {
  return __shfl_xor_sync(kAllLanes, value, Mask);
}

KITCHEN_DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

}  // namespace detail

KITCHEN_DEVICE int thread_index() { return threadIdx.x; }
KITCHEN_DEVICE int block_x() { return blockIdx.x; }
KITCHEN_DEVICE int block_y() { return blockIdx.y; }
KITCHEN_DEVICE int block_z() { return blockIdx.z; }

KITCHEN_DEVICE int uniform(int value) { return value; }
KITCHEN_DEVICE u32 ballot(bool vote) { return __ballot_sync(detail::kAllLanes, vote); }
KITCHEN_DEVICE u32 shuffle(u32 value, int source) { return __shfl_sync(detail::kAllLanes, value, source); }

KITCHEN_DEVICE void block_barrier() { __syncthreads(); }
KITCHEN_DEVICE void wave_barrier() { __syncwarp(); }
KITCHEN_DEVICE void schedule_barrier() {}
KITCHEN_DEVICE u32 opaque(u32 value) { return value; }
KITCHEN_DEVICE void needed(u32) {}
template <class Arguments>
KITCHEN_DEVICE const Arguments& reread(const Arguments& args) {
  return args;
}
KITCHEN_DEVICE float settled(float x) {
  asm volatile("" : "+f"(x));
  return x;
}

template <class T>
KITCHEN_DEVICE T& large_shared() {
  extern __shared__ __align__(1024) u8 large_shared_bytes[];
  return *reinterpret_cast<T*>(large_shared_bytes);
}

KITCHEN_DEVICE u32 atomic_add(u32* address, u32 value) { return atomicAdd(address, value); }
KITCHEN_DEVICE u32 atomic_max(u32* address, u32 value) { return atomicMax(address, value); }

template <int B0, int B1, int B2, int B3>
KITCHEN_DEVICE u32 pick_bytes(u32 low, u32 high) {
  return __byte_perm(low, high, B0 | B1 << 4 | B2 << 8 | B3 << 12);
}

KITCHEN_DEVICE i32 dot4(u32 a, u32 b, i32 sum) { return __dp4a(i32(a), i32(b), sum); }

KITCHEN_DEVICE int count_bits(u32 bits) { return __popc(bits); }
KITCHEN_DEVICE int lowest_bit(u32 bits) { return __ffs(bits) - 1; }

KITCHEN_DEVICE float fma(float a, float b, float c) { return fmaf(a, b, c); }
KITCHEN_DEVICE float fmax(float a, float b) { return fmaxf(a, b); }
KITCHEN_DEVICE float fmin(float a, float b) { return fminf(a, b); }
KITCHEN_DEVICE float max_magnitude(float largest, float x) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(x)));
  return largest;
}
KITCHEN_DEVICE float fabs(float x) { return fabsf(x); }
KITCHEN_DEVICE float floor(float x) { return floorf(x); }
KITCHEN_DEVICE float round_even(float x) { return rintf(x); }

#define KITCHEN_APPROXIMATE(name, instruction)            \
  KITCHEN_DEVICE float name(float x) {                    \
    asm(instruction ".approx.ftz.f32 %0, %0;" : "+f"(x)); \
    return x;                                             \
  }
KITCHEN_APPROXIMATE(fast_exp2, "ex2")
KITCHEN_APPROXIMATE(fast_log2, "lg2")
KITCHEN_APPROXIMATE(fast_rcp, "rcp")
KITCHEN_APPROXIMATE(fast_rsqrt, "rsqrt")
KITCHEN_APPROXIMATE(fast_sqrt, "sqrt")
#undef KITCHEN_APPROXIMATE

KITCHEN_DEVICE float f16_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

KITCHEN_DEVICE u32 pack_f16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

KITCHEN_DEVICE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

KITCHEN_DEVICE u32 pack_bf16_tame(float low, float high) { return pack_bf16(low, high); }
KITCHEN_DEVICE u32 pack_bf16_quickly(float low, float high) { return pack_bf16(low, high); }

constexpr bool kPacksFp8 = __CUDA_ARCH__ >= 890;
template <Dtype Format>
KITCHEN_DEVICE u32 pack_fp8_pair(float low, float high) {
  u16 pair;
  if constexpr (Format == Dtype::e4m3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

KITCHEN_DEVICE u32 add_bytes(u32 word, u32 sum) { return __dp4a(word, 0x01010101u, sum); }

constexpr float kLog2ByteUnit = -24;  // the least subnormal of fp16
KITCHEN_DEVICE u32 round_to_bytes(float a, float b, float c, float d) {
  return pick_bytes<0, 2, 4, 6>(pack_f16(a, b), pack_f16(c, d));
}

KITCHEN_DEVICE u32 multiply_f16x2(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

}  // namespace kitchen
