// Views and masks as kitchen_attn/_views.py describes them to a launcher.
#pragma once

#include <optional>
#include <tuple>

#include "common/views.h"
#include "kitchen/host/bindings.h"

namespace kitchen::attention {

// The tensor, its strides along batch, row and head, and its dtype.
using ViewArgument = std::optional<std::tuple<Address, i64, i64, i64, Dtype>>;

inline View to_view(const ViewArgument& argument) {
  if (!argument) return {};
  const auto& [data, batch, row, head, dtype] = *argument;
  return {data, batch, row, head, dtype};
}

// A view, and whether it holds bools.
using MaskArgument = std::optional<std::tuple<Address, i64, i64, i64, Dtype, bool>>;

inline Mask to_mask(const MaskArgument& argument) {
  if (!argument) return {};
  const auto& [data, batch, row, head, dtype, is_bool] = *argument;
  return {data, batch, head, row, dtype, is_bool};
}

}  // namespace kitchen::attention
