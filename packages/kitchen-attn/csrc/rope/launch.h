// The launcher of the RoPE kernels.
#pragma once

#include <array>

#include "kitchen/host/bindings.h"
#include "rope/args.h"
#include "rope/tokens_args.h"

namespace kitchen::rope {

using Axes = std::array<i64, 4>;

// The axis along which q and k differ, or else the longest one along which the matrices repeat, or else -1.
inline int find_head_axis(const Axes& q, const Axes& k, const std::array<i64, 6>& freqs_strides) {
  int best = -1;
  for (int axis = 2; axis >= 0; --axis) {
    if (q[axis] != k[axis]) return axis;
    if (freqs_strides[axis] == 0 && (best < 0 || q[axis] > q[best])) best = axis;
  }
  return best;
}

// k may be null. If not, it has q's dtype, and differs at most along one axis, where the matrices repeat.
inline void launch(const Queue& queue, Address q, Axes shape, Axes q_strides, Address q_out,
                   Axes q_out_strides, Address q_scale, Dtype q_scale_dtype, Address k, Axes k_shape,
                   Axes k_strides, Address k_out, Axes k_out_strides, Address k_scale, Dtype k_scale_dtype,
                   Dtype dtype, Address freqs, std::array<i64, 6> freqs_strides,
                   std::array<i64, 6> freqs_shape, Dtype freqs_dtype, bool wide, bool split_half,
                   float epsilon) {
  for (int axis = 0; axis < 3; ++axis) freqs_strides[axis] *= freqs_shape[axis] > 1;
  const int head_axis = find_head_axis(shape, k ? k_shape : shape, freqs_strides);
  const int first_axis = head_axis < 0 ? 2 : head_axis;
  const int axes[] = {first_axis, first_axis == 2 ? 1 : 2, first_axis == 0 ? 1 : 0};

  // Without k, the later half of the heads stands in for it.
  const bool halved = !k && head_axis >= 0;
  const i64 q_heads = halved ? ceil_div<i64>(shape[first_axis], 2) : shape[first_axis];
  const i64 k_heads = k ? k_shape[first_axis] : shape[first_axis] - q_heads;
  const i64 groups = ceil_div<i64>(greater(q_heads, k_heads), head_axis < 0 ? 1 : kHeadsEach);
  const i64 teams = groups * shape[axes[1]] * shape[axes[2]];

  if (teams >> 31) throw std::length_error("rope: 2^31 rows are more than one launch can take");

  const auto rows_of = [&](Address data, const auto& strides, Dtype type, i64 first_head = 0) {
    const auto bytes = [&](int index) { return strides[axes[index]] * size_of(type); };
    return Rows{data + first_head * bytes(0), {bytes(0), bytes(1), bytes(2)}, groups * bytes(0)};
  };
  Arguments args{
      .operands = {{rows_of(q, q_strides, dtype), rows_of(q_out, q_out_strides, dtype), q_scale,
                    q_scale_dtype, int(q_heads)},
                   {rows_of(k, k_strides, dtype), rows_of(k_out, k_out_strides, dtype), k_scale,
                    k_scale_dtype, int(k_heads)}},
      .freqs = rows_of(freqs, freqs_strides, freqs_dtype),
      .dtype = dtype,
      .freqs_dtype = freqs_dtype,
      .groups = Divisor::of(groups),
      .middle = Divisor::of(shape[axes[1]]),
      .teams = u32(teams),
  };
  if (halved) {
    args.operands[1] = {rows_of(q, q_strides, dtype, q_heads), rows_of(q_out, q_out_strides, dtype, q_heads),
                        q_scale, q_scale_dtype, int(k_heads)};
  }
  args.channels = int(shape[3]);
  args.pairs = int(freqs_shape[3]);
  args.split_half = split_half;
  args.epsilon = epsilon;

  const int slots = ceil_div(args.channels, wide ? 2 * kWideRun : 2);
  while (1 << args.lanes_log2 < lesser(slots, kWaveSize)) ++args.lanes_log2;
  const Grid grid{ceil_div<i64>(teams << args.lanes_log2, kThreads), wide ? ceil_div(slots, kWaveSize) : 1};
  const char* const wide_kernels[] = {"rope_wide_f32", "rope_wide_f16", "rope_wide_bf16"};
  queue.launch({"rope", wide ? wide_kernels[int(dtype)] : "rope_any", grid, kThreads}, args);
}

using RowsArgument = std::tuple<Address, i64, i64, Dtype>;

// `firsts` are the rows of `out` and of the tables that belong to x's first.
inline void launch_tokens(const Queue& queue, RowsArgument x, RowsArgument out, RowsArgument cos,
                          RowsArgument sin, std::array<i64, 2> firsts, Address weight, Dtype weight_dtype,
                          i64 batch, std::array<u32, 5> sizes, bool split_half, float epsilon) {
  const auto rows_of = [](const RowsArgument& rows, i64 first) {
    const auto [data, batch_stride, row_stride, dtype] = rows;
    return TokenRows{data + first * row_stride * size_of(dtype), batch_stride, row_stride, dtype};
  };
  const auto [rows, width, head_dim, weight_width, table_width] = sizes;
  const int threads = round_up<int>(ceil_div<int>(width, kTokenRuns * kTokenRun), kWaveSize);
  queue.launch(
      {"rope_tokens", "rope_tokens", {batch * rows}, threads},
      TokenArgs{rows_of(x, 0), rows_of(out, firsts[0]), rows_of(cos, firsts[1]), rows_of(sin, firsts[1]),
                weight, weight_dtype, rows, width, head_dim, weight_width, table_width, split_half, epsilon});
}

}  // namespace kitchen::rope
