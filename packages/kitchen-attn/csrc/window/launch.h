// The launcher of attention in windows. It goes in passes, each of which packs only the keys that it needs.
#pragma once

#include <algorithm>
#include <array>
#include <tuple>
#include <vector>

#include "common/pacing.h"
#include "half/plan.h"
#include "kitchen/host/bindings.h"
#include "window/args.h"

namespace kitchen::attention::exact {

// The batch, the planes of queries and of keys, the height and width, both counts of heads, and the channels.
// Then the three rules; the window in time; its heights and widths; and the bytes that a pass may pack.
using WindowProblem =
    std::tuple<std::array<int, 8>, std::array<int, 3>, int, std::vector<int>, std::vector<int>, i64>;
// The tensor, its five strides, and its dtype.
using VolumeArgument = std::tuple<Address, i64, i64, i64, i64, i64, Dtype>;

class WindowPlan {
 public:
  explicit WindowPlan(const WindowProblem& problem) {
    const auto& [sizes, rules, span, heights, widths, most_bytes] = problem;
    const auto [batch, planes, key_planes, height, width, heads, key_heads, channels] = sizes;
    args = {.planes = planes,
            .rule_t = Rule(rules[0]),
            .rule_h = Rule(rules[1]),
            .rule_w = Rule(rules[2]),
            .size = {span, std::ranges::max(heights), std::ranges::max(widths)},
            .heads = heads,
            .key_heads = key_heads,
            .channels = round_up(channels, 8),
            .listed = heights.size() > 1};
    std::ranges::copy(heights, args.heights), std::ranges::copy(widths, args.widths);

    KeyTiles& tiles = args.tiles;
    tiles.flat = args.listed || scores_when(true, height, width) <= scores_when(false, height, width);
    tiles.extent = {key_planes, height, width};
    const Point bits = tile_bits(tiles.flat), box = block_extent(tiles.flat);
    const auto within = [](int back, int bits) { return back & ((1 << bits) - 1); };
    tiles.shift = {within(reach(args.rule_t, span) + planes - key_planes, bits.t),
                   within(reach(args.rule_h, args.size.h), bits.h),
                   within(reach(args.rule_w, args.size.w), bits.w)};
    tiles.across = tiles.tile_of({key_planes - 1, height - 1, width - 1}) + Point{1, 1, 1};
    args.blocks = {0, ceil_div(height, box.h), ceil_div(width, box.w)};

    plane_bytes_ = i64(tiles.across.h) * tiles.across.w * shape_for(channels).tile_bytes();
    all_heads = i64(batch) * key_heads;
    const i64 fit = most_bytes / (2 * plane_bytes_);
    heads_each = std::clamp<i64>(fit / tiles.across.t, 1, all_heads);
    // Each pass packs a window's worth of planes again, so none takes less than that.
    const i64 room = greater<i64>((fit << bits.t) - span - 2, span);
    planes_each =
        int(fit >= tiles.across.t ? planes : lesser<i64>(greater<i64>(room / box.t, 1) * box.t, planes));
  }

  // The planes of tiles that the pass from this plane of queries needs.
  Span tile_planes(int first) const {
    const KeyTiles& tiles = args.tiles;
    const auto window = [&](int plane) {
      return window_of(plane + tiles.extent.t - args.planes, args.rule_t, args.size.t, tiles.extent.t);
    };
    const int last = lesser(first + planes_each, args.planes) - 1;
    return {tiles.tile_of({window(first).first}).t, tiles.tile_of({window(last).end - 1}).t + 1};
  }

  // Of K, or of V.
  i64 packed_bytes() const {
    int most = 0;
    for (int first = 0; first < args.planes; first += planes_each) {
      most = greater(most, tile_planes(first).end - tile_planes(first).first);
    }
    return heads_each * most * plane_bytes_;
  }

  // At most.
  i64 keys_of_block() const {
    const Point box = block_extent(args.tiles.flat), &extent = args.tiles.extent;
    return i64(lesser(args.size.t + box.t, extent.t) + 2) * (lesser(args.size.h + box.h, extent.h) + 4) *
           (lesser(args.size.w + box.w, extent.w) + 8);
  }

  WindowArgs args;
  i64 all_heads, heads_each;  // of keys
  int planes_each;            // of queries

 private:
  // About how many a head takes, with whole boxes of queries and whole tiles of keys.
  double scores_when(bool flat, int height, int width) const {
    const Point box = block_extent(flat), bits = tile_bits(flat);
    const auto along = [](int queries, int box, int window, int bits) {
      return double(round_up(queries, box)) * round_up(lesser(queries, box) + window - 1, 1 << bits);
    };
    return along(args.planes, box.t, args.size.t, bits.t) * along(height, box.h, args.size.h, bits.h) *
           along(width, box.w, args.size.w, bits.w);
  }

  i64 plane_bytes_;
};

inline Volume to_volume(const VolumeArgument& argument) {
  const auto& [data, batch, t, h, w, head, dtype] = argument;
  return {data, batch, t, h, w, head, dtype};
}

inline void attend_in_windows(const Queue& queue, const WindowProblem& problem, Element element,
                              std::array<VolumeArgument, 4> tensors, Address workspace, float scale) {
  const WindowPlan plan(problem);
  WindowArgs args = plan.args;
  const Shape shape = shape_for(args.channels);
  const Address values = workspace + plan.packed_bytes();
  args.q = to_volume(tensors[0]), args.out = to_volume(tensors[3]);
  args.keys = workspace, args.values = values, args.scale = scale;
  WindowPackArgs pack = {.k = to_volume(tensors[1]),
                         .v = to_volume(tensors[2]),
                         .keys = workspace,
                         .values = values,
                         .heads = args.key_heads,
                         .channels = args.channels,
                         .steps = shape.dim / 16};
  const std::string kernel =
      std::string("window_attend_") + kElementNames[int(element)] + "_" + std::to_string(shape.dim);
  const i64 most = blocks_per_launch(queue.hardware().family, queue.hardware().multiprocessors, element,
                                     args.channels, plan.keys_of_block());
  KeyTiles& tiles = args.tiles;
  for (i64 head = 0; head < plan.all_heads; head += plan.heads_each) {
    const i64 heads = lesser(plan.heads_each, plan.all_heads - head);
    for (args.first_plane = 0; args.first_plane < args.planes; args.first_plane += plan.planes_each) {
      const auto [first, end] = plan.tile_planes(args.first_plane);
      tiles.first_head = u32(head), tiles.first_plane = first, tiles.across.t = end - first;
      pack.tiles = tiles;
      pack.groups = 2 * tiles.across.t * tiles.across.h * tiles.across.w;
      pack.items = heads * pack.groups * 2 * pack.steps;
      in_launches(0, ceil_div<i64>(pack.items, kPackThreads), 1 << 16, [&](i64 from, i64 count) {
        pack.first_item = from * kPackThreads;
        queue.launch({"half_pack", "window_pack", {count}, kPackThreads}, pack);
      });
      args.blocks.t =
          ceil_div(lesser(plan.planes_each, args.planes - args.first_plane), block_extent(tiles.flat).t);
      const i64 blocks =
          heads * (args.heads / args.key_heads) * args.blocks.t * args.blocks.h * args.blocks.w;
      in_launches(0, blocks, most, [&](i64 from, i64 count) {
        args.first_block = from;
        queue.launch({"window_attention", kernel, {count}, shape.threads()}, args);
      });
    }
  }
}

inline void bind_windows(pybind11::module_& module) {
  bind_launcher(module, "attend_in_windows", attend_in_windows);
  module.def("window_workspace",
             [](const WindowProblem& problem) { return 2 * WindowPlan(problem).packed_bytes(); });
  module.def("window_keys", [](const WindowProblem& problem) { return WindowPlan(problem).keys_of_block(); });
  module.attr("MOST_WINDOWS") = kMostWindows;
}

}  // namespace kitchen::attention::exact
