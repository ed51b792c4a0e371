// A PackedMatrix as Python hands it to a launcher: `for_launcher` in kitchen_core/_ops/quant/packing.py.
#pragma once

#include <tuple>

#include "kitchen/host/bindings.h"
#include "kitchen/packed/matrix.h"

namespace kitchen {

using PackedArgument =
    std::tuple<int, Address, u32, u32, u32, Address, Dtype, u32, u32, Address, Address, Dtype>;

inline PackedMatrix to_matrix(const PackedArgument& argument) {
  const auto& [packing, data, rows, depth, row_bytes, scales, scale_dtype, scale_pitch, group, extra, columns,
               columns_dtype] = argument;
  return {.data = data,
          .scales = scales,
          .extra = extra,
          .columns = columns,
          .row_bytes = row_bytes,
          .scale_pitch = scale_pitch,
          .rows = rows,
          .runs = depth / kPackedRun,
          .group_runs = Divisor::of(greater<u32>(group / kPackedRun, 1)),
          .packing = Packing(packing),
          .scale_dtype = scale_dtype,
          .columns_dtype = columns_dtype};
}

}  // namespace kitchen
