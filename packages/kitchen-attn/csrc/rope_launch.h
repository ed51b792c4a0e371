// The launcher of the RoPE kernels.
#pragma once

#include <array>

#include "kitchen/host/bindings.h"
#include "rope_args.h"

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
  const auto strides_of = [&](const auto& strides) {
    return Strides{{strides[0], strides[1], strides[2]}, head_axis < 0 ? 0 : strides[head_axis]};
  };
  const auto heads_of = [&](const Axes& extents) { return head_axis < 0 ? 1 : u32(extents[head_axis]); };

  Arguments args{
      .operands = {{q, q_out, q_scale, strides_of(q_strides), strides_of(q_out_strides), q_scale_dtype,
                    heads_of(shape)},
                   {k, k_out, k_scale, strides_of(k_strides), strides_of(k_out_strides), k_scale_dtype,
                    heads_of(k_shape)}},
      .freqs = freqs,
      .freqs_strides = strides_of(freqs_strides),
      .dtype = dtype,
      .freqs_dtype = freqs_dtype,
  };
  auto& [first, second] = args.operands;
  if (!k) {  // The later half of the heads stands in for k.
    second = first;
    second.heads = first.heads / 2;
    first.heads -= second.heads;
    second.x = q + first.heads * first.x_strides.head * size_of(dtype);
    second.out = q_out + first.heads * first.out_strides.head * size_of(dtype);
  }
  args.groups = ceil_div<u32>(greater(first.heads, second.heads), kHeadsEach);

  i64 teams = args.groups;
  for (int axis = 0; axis < 3; ++axis) {
    const i64 extent = axis == head_axis ? 1 : shape[axis];
    teams *= extent;
    args.extents[axis] = u32(extent);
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

}  // namespace kitchen::rope
