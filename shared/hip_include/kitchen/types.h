// What launchers and kernels share. It includes nothing, since device code has no standard library.
#pragma once

#if defined(__HIP__) || defined(__CUDACC__)
#define KITCHEN_SHARED_CODE __attribute__((host)) __attribute__((device)) constexpr
#else
#define KITCHEN_SHARED_CODE constexpr
#endif

namespace kitchen {

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

constexpr int kWaveSize = 32;

// The element types of a matrix product.
enum class Element : int { i8, u8, i4, e4m3, f16, bf16 };

KITCHEN_SHARED_CODE bool is_integer(Element element) { return element <= Element::i4; }

// Of i4, a pair's.
KITCHEN_SHARED_CODE int size_of(Element element) { return element >= Element::f16 ? 2 : 1; }

// The values of DTYPE_CODES in kitchen_core._sdk.
enum class Dtype : int { f32 = 0, f16 = 1, bf16 = 2, e4m3 = 5, e5m2 = 6 };

KITCHEN_SHARED_CODE int size_of(Dtype dtype) {
  return dtype == Dtype::f32 ? 4 : dtype <= Dtype::bf16 ? 2 : 1;
}

template <class T>
KITCHEN_SHARED_CODE T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
KITCHEN_SHARED_CODE T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

template <class T>
KITCHEN_SHARED_CODE T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
KITCHEN_SHARED_CODE T greater(T a, T b) {
  return a < b ? b : a;
}

}  // namespace kitchen
