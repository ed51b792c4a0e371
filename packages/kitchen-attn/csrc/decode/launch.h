// The launcher of decode attention. Nothing here depends on the cache's length, so a graph can hold it.
#pragma once

#include <algorithm>
#include <array>

#include "common/view_arguments.h"
#include "decode/args.h"

namespace kitchen::attention::decode {

// The batch, heads, steps, key heads, capacity and channels.
using Sizes = std::array<int, 6>;

inline int parts_for(const Sizes& sizes, int multiprocessors) {
  const auto [batch, heads, steps, key_heads, capacity, channels] = sizes;
  const i64 blocks = i64(batch) * key_heads * ceil_div(heads / key_heads * steps, kRows);
  return int(
      std::clamp<i64>(lesser<i64>(kBlocksEach * multiprocessors / blocks, capacity / 64), 1, kMostParts));
}

// The workspace has channels + 2 floats for each query and part.
inline void attend(const Queue& queue, Sizes sizes, ViewArgument q, ViewArgument k, ViewArgument v,
                   Address lengths, bool causal, float scale, Address workspace, Address out, Address lse) {
  const auto [batch, heads, steps, key_heads, capacity, channels] = sizes;
  const int parts = parts_for(sizes, queue.hardware().multiprocessors);
  const i64 queries = i64(batch) * heads * steps;
  const Args args = {.q = to_view(q),
                     .k = to_view(k),
                     .v = to_view(v),
                     .lengths = lengths,
                     .sums = workspace,
                     .weights = workspace + queries * parts * channels * 4,
                     .out = out,
                     .lse = lse,
                     .heads = heads,
                     .key_heads = key_heads,
                     .steps = steps,
                     .capacity = capacity,
                     .channels = channels,
                     .lane_bits = channels <= 64    ? 3
                                  : channels <= 128 ? 4
                                                    : 5,
                     .parts = parts,
                     .causal = causal,
                     .scale = scale};
  const Grid grid = {parts, ceil_div(heads / key_heads * steps, kRows), i64(batch) * key_heads};
  queue.launch(
      {"decode", args.q.dtype == Dtype::f16 ? "decode_parts_f16" : "decode_parts_bf16", grid, kThreads},
      args);
  queue.launch({"decode", "decode_join", {queries, ceil_div(channels, kWaveSize)}, kThreads}, args);
}

inline void bind(pybind11::module_& module) {
  bind_launcher(module, "decode", attend);
  module.def("decode_parts", parts_for);
}

}  // namespace kitchen::attention::decode
