// How Python hands tensors to this wheel's launchers.
#pragma once

#include <array>
#include <tuple>

#include "common/filters.h"
#include "common/volume.h"
#include "kitchen/host/bindings.h"

namespace kitchen::vae {

using Axes = std::array<i64, 5>;  // (N, C, D, H, W)

// A tensor and its strides, or None.
using Strided = std::tuple<Address, Axes>;
// A vector and its dtype, or None.
using Typed = std::tuple<Address, Dtype>;

inline Volume volume_of(const Strided& tensor, Dtype dtype) {
  const auto& [data, strides] = tensor;
  const i64 size = size_of(dtype);
  return {data, strides[0] * size, strides[2] * size, strides[3] * size, strides[4] * size};
}

inline Filters filters_of(const Strided& tensor, Dtype dtype) {
  const auto& [data, strides] = tensor;
  return {data, dtype, strides[0], strides[1], strides[2], strides[3], strides[4]};
}

inline std::string suffix_of(Dtype dtype) {
  return dtype == Dtype::f32 ? "_f32" : dtype == Dtype::f16 ? "_f16" : "_bf16";
}

}  // namespace kitchen::vae
