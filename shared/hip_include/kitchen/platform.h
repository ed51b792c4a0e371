// The vocabulary of device code. With mma/policy.h, this is the only place that asks which vendor it is.
//
// The build defines a macro for the target's family in targets.json, such as KITCHEN_GFX10_3. Blocks are
// one-dimensional, and waves have 32 lanes. Floating-point contraction is off: write fma() to fuse.
#pragma once

#include "kitchen/types.h"

#ifdef KITCHEN_NVIDIA
#include "kitchen/platform/nvidia.h"
#elif defined(KITCHEN_GFX10_3) || defined(KITCHEN_GFX11) || defined(KITCHEN_GFX12)
#include "kitchen/platform/amd.h"
#else
#error "This GPU family has no platform header: add one to kitchen/platform.h"
#endif

namespace kitchen {

constexpr float kInfinity = __builtin_huge_valf();

template <class To, class From>
KITCHEN_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  return __builtin_bit_cast(To, from);
}

// N values that move as one access, or as several of 16 bytes.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Packed {
  T values[N];
  KITCHEN_DEVICE T& operator[](int i) { return values[i]; }
  KITCHEN_DEVICE const T& operator[](int i) const { return values[i]; }
};

// 16 bytes: the unit of every wide access.
using Chunk = Packed<u32, 4>;

// Reads a T from global or shared memory, in accesses as wide as its alignment.
template <class T>
KITCHEN_DEVICE T load(const void* address) {
  using Word = typename detail::Word<alignof(T)>::Type;
  struct Words {
    Word words[sizeof(T) / alignof(T)];
  } raw;
#pragma unroll
  for (int i = 0; i < int(sizeof(T) / alignof(T)); ++i) raw.words[i] = static_cast<const Word*>(address)[i];
  return bit_cast<T>(raw);
}

template <class T>
KITCHEN_DEVICE void store(void* address, const T& value) {
  using Word = typename detail::Word<alignof(T)>::Type;
  struct Words {
    Word words[sizeof(T) / alignof(T)];
  };
  const auto raw = bit_cast<Words>(value);
#pragma unroll
  for (int i = 0; i < int(sizeof(T) / alignof(T)); ++i) static_cast<Word*>(address)[i] = raw.words[i];
}

KITCHEN_DEVICE int lane_index() { return thread_index() % unsigned(kWaveSize); }
KITCHEN_DEVICE int wave_index() { return uniform(thread_index() / unsigned(kWaveSize)); }

// The value of lane `lane ^ Mask`. Every lane of the wave must take part.
template <int Mask, class T>
KITCHEN_DEVICE T shuffle_xor(T value) {
  return bit_cast<T>(detail::shuffle_xor<Mask>(bit_cast<u32>(value)));
}

// Combines the values of each aligned group of `Lanes` lanes, and gives all of them the result.
template <int Lanes = kWaveSize, class T, class Combine>
KITCHEN_DEVICE T reduce_lanes(T value, Combine combine) {
  if constexpr (Lanes == 1) {
    return value;
  } else {
    value = reduce_lanes<Lanes / 2>(value, combine);
    return combine(value, shuffle_xor<Lanes / 2>(value));
  }
}

struct Sum {
  template <class T>
  KITCHEN_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

// For floats it skips a NaN. To keep one, compare the bits of magnitudes as integers.
struct Max {
  KITCHEN_DEVICE float operator()(float a, float b) const { return fmax(a, b); }
  template <class T>
  KITCHEN_DEVICE T operator()(T a, T b) const {
    return greater(a, b);
  }
};

template <int Value>
struct Constant {
  KITCHEN_DEVICE constexpr operator int() const { return Value; }
  static constexpr int value = Value;
};

// Calls body(Constant<i>) for i from 0 to Count - 1, where a loop's index must be a template argument.
template <int Count, class Body>
KITCHEN_DEVICE void static_for(Body&& body) {
  if constexpr (Count > 0) {
    static_for<Count - 1>(body);
    body(Constant<Count - 1>{});
  }
}

}  // namespace kitchen
