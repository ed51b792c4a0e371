// The launcher of exact attention: it packs K and V, and attends.
#pragma once

#include "common/pacing.h"
#include "common/view_arguments.h"
#include "half/plan.h"

namespace kitchen::attention::exact {

struct Call {
  Element element;
  ViewArgument q, k, v, out;
  MaskArgument mask;
  int mask_keys;  // as in AttendArgs
  Address lse;
  Address workspace;  // twice packed_bytes() for each key head
  int batch, heads, rows, key_heads, key_rows, channels;
  float scale;
  bool causal;
  int most_blocks;  // in a launch, for tests; 0 to choose
};

inline void pack(const Queue& queue, const Call& call, Address keys, Address values) {
  const Shape shape = shape_for(call.channels);
  PackArgs args = {.k = to_view(call.k),
                   .v = to_view(call.v),
                   .keys = keys,
                   .values = values,
                   .heads = call.key_heads,
                   .rows = call.key_rows,
                   .channels = round_up(call.channels, 8),
                   .groups = round_up(call.key_rows, shape.keys) / 16,
                   .steps = shape.dim / 16,
                   .hidden_keys = call.causal || call.mask};
  args.items = i64(call.batch) * args.heads * args.groups * 2 * args.steps;
  // A block packs 32 KiB, so a launch reads at most 1 GiB.
  in_launches(0, ceil_div<i64>(args.items, kPackThreads), call.most_blocks ? call.most_blocks : 1 << 15,
              [&](i64 first, i64 count) {
                args.first_item = first * kPackThreads;
                queue.launch({"half_pack", "half_pack", {count}, kPackThreads}, args);
              });
}

inline void attend(const Queue& queue, const Call& call) {
  const Address values =
      call.workspace + i64(call.batch) * call.key_heads * packed_bytes(call.key_rows, call.channels);
  pack(queue, call, call.workspace, values);

  AttendArgs args = {.q = to_view(call.q),
                     .out = to_view(call.out),
                     .keys = call.workspace,
                     .values = values,
                     .mask = to_mask(call.mask),
                     .mask_keys = call.mask_keys,
                     .lse = call.lse,
                     .heads = call.heads,
                     .key_heads = call.key_heads,
                     .rows = call.rows,
                     .key_rows = call.key_rows,
                     .channels = round_up(call.channels, 8),
                     .scale = call.scale,
                     .causal = call.causal};
  const Shape shape = shape_for(call.channels);
  const Hardware& hardware = queue.hardware();
  const std::string kernel =
      std::string("half_attend_") + kElementNames[int(call.element)] + "_" + std::to_string(shape.dim);
  const i64 most = call.most_blocks ? call.most_blocks
                                    : blocks_per_launch(hardware.family, hardware.multiprocessors,
                                                        call.element, call.channels, call.key_rows);
  in_launches(0, i64(call.batch) * call.heads * ceil_div(call.rows, shape.rows), most,
              [&](i64 first, i64 count) {
                args.first_block = first;
                queue.launch({"half_attention", kernel, {count}, shape.threads()}, args);
              });
}

inline void bind(pybind11::module_& module) {
#define KITCHEN_OWN(name) KITCHEN_FIELD(Call, name)
  bind_launcher(module, "attend_exactly", attend, KITCHEN_OWN(element), KITCHEN_OWN(q), KITCHEN_OWN(k),
                KITCHEN_OWN(v), KITCHEN_OWN(out), KITCHEN_OWN(mask), KITCHEN_OWN(mask_keys), KITCHEN_OWN(lse),
                KITCHEN_OWN(workspace), KITCHEN_OWN(batch), KITCHEN_OWN(heads), KITCHEN_OWN(rows),
                KITCHEN_OWN(key_heads), KITCHEN_OWN(key_rows), KITCHEN_OWN(channels), KITCHEN_OWN(scale),
                KITCHEN_OWN(causal), KITCHEN_OWN(most_blocks));
#undef KITCHEN_OWN
  module.def("exact_packed_bytes", packed_bytes);
  module.def("exact_most_keys", most_keys);
  module.def("exact_blocks_per_launch", blocks_per_launch);
}

}  // namespace kitchen::attention::exact
