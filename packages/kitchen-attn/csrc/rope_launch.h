// The launcher of the RoPE kernels.
#pragma once

#include <array>
#include <optional>
#include <tuple>

#include "kitchen/host/bindings.h"
#include "rope_args.h"

namespace kitchen::rope {

using Axes = std::array<i64, 4>;
// x, its shape and strides, out, its strides, the scale and its dtype.
using Tensors = std::tuple<Address, Axes, Axes, Address, Axes, Address, Dtype>;

// `head_axis` is one of x's leading axes along which the matrices repeat, or -1. The two operands agree in
// dtype and along every other axis.
inline void launch(const Queue& queue, Tensors q, std::optional<Tensors> k, Dtype dtype, Address freqs,
                   std::array<i64, 6> freqs_strides, std::array<i64, 6> freqs_shape, Dtype freqs_dtype,
                   int head_axis, bool wide, bool split_half, float epsilon) {
  const auto strides_of = [&](const auto& strides) {
    return Strides{{strides[0], strides[1], strides[2]}, head_axis < 0 ? 0 : strides[head_axis]};
  };
  const auto operand_of = [&](const Tensors& tensors) {
    const auto& [x, shape, x_strides, out, out_strides, scale, scale_dtype] = tensors;
    const u32 heads = head_axis < 0 ? 1 : u32(shape[head_axis]);
    return Operand{x, out, scale, strides_of(x_strides), strides_of(out_strides), scale_dtype, heads};
  };

  Arguments args{.freqs = freqs, .dtype = dtype, .freqs_dtype = freqs_dtype};
  auto& [first, second] = args.operands;
  first = operand_of(q);
  second = k ? operand_of(*k) : first;
  if (!k) {  // The later half of the heads stands in for k.
    second.heads = first.heads / 2;
    first.heads -= second.heads;
    second.x = std::get<0>(q) + first.heads * first.x_strides.head * size_of(dtype);
    second.out = std::get<3>(q) + first.heads * first.out_strides.head * size_of(dtype);
  }
  args.groups = ceil_div<u32>(greater(first.heads, second.heads), kHeadsEach);

  const Axes& shape = std::get<1>(q);
  i64 teams = args.groups;
  for (int axis = 0; axis < 3; ++axis) {
    const i64 extent = axis == head_axis ? 1 : shape[axis];
    teams *= extent;
    args.extents[axis] = u32(extent);
    args.freqs_strides.position[axis] = freqs_shape[axis] == 1 ? 0 : freqs_strides[axis];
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
