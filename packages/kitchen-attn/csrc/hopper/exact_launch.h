// The launcher of Hopper's exact attention, which has no masks and packs nothing.
#pragma once

#include "common/pacing.h"
#include "common/view_arguments.h"
#include "half/plan.h"
#include "hopper/exact_args.h"
#include "kitchen/hopper/make_tensor_map.h"

namespace kitchen::attention::exact {

// `sizes` are the batch, the heads and rows of q, those of k, and the channels. `most_items` is for tests.
inline void attend_on_hopper(const Queue& queue, Element element, std::array<ViewArgument, 4> tensors,
                             Address lse, std::array<int, 6> sizes, float scale, int most_items) {
  const auto [batch, heads, rows, key_heads, key_rows, given_channels] = sizes;
  const int channels = round_up(given_channels, 8), items_in_batch = batch;
  const HopperShape shape = hopper_shape_for(channels);
  const auto map = [&](const ViewArgument& argument, int own_heads, int own_rows, int box) {
    const View view = to_view(argument);
    return hopper::make_tensor_map(queue.driver(), view.data, 2 * channels, HopperShape::kPanelBytes,
                                   {{own_rows, 2 * view.row_stride, box},
                                    {own_heads, 2 * view.head_stride, 1},
                                    {items_in_batch, 2 * view.batch_stride, 1}});
  };
  HopperArgs args = {.q = map(tensors[0], heads, rows, shape.rows()),
                     .k = map(tensors[1], key_heads, key_rows, shape.keys),
                     .v = map(tensors[2], key_heads, key_rows, shape.keys),
                     .out = to_view(tensors[3]),
                     .lse = lse,
                     .heads = heads,
                     .key_heads = key_heads,
                     .rows = rows,
                     .key_rows = key_rows,
                     .channels = channels,
                     .scale = scale};
  const Hardware& hardware = queue.hardware();
  const std::string kernel =
      std::string("exact_hopper_") + kElementNames[int(element)] + "_" + std::to_string(shape.dim);
  const i64 most =
      most_items ? most_items
                 : blocks_per_launch(hardware.family, hardware.multiprocessors, element, channels, key_rows);
  in_launches(0, i64(batch) * heads * ceil_div(rows, shape.rows()), most, [&](i64 first, i64 count) {
    args.first_item = int(first), args.end_item = int(first + count);
    args.blocks = int(lesser<i64>(count, hardware.multiprocessors));
    queue.launch({"exact_hopper", kernel, {args.blocks}, shape.threads(), shape.shared_bytes()}, args);
  });
}

}  // namespace kitchen::attention::exact
