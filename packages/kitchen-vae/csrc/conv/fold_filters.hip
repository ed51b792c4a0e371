// The four phases' filters of an upsampling convolution, rounded once. A thread owns one 3 x 3 filter.
#include "common/fold.h"
#include "conv/args.h"

namespace kitchen::vae {

KITCHEN_KERNEL(fold_filters, kFoldThreads, 1, FoldArgs) {
  const Filters& weight = args.weight;
  u32 index = block_x() * kFoldThreads + thread_index();
  if (index >= u32(args.count)) return;
  const int channel = args.channels.take(index);
  const i64 target = i64(index) * 4 * args.channels.value + channel;
  const int frame = args.frames.take(index);
  const i64 first = index * weight.filter_step + channel * weight.channel_step + frame * weight.frame_step;
  float taps[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) taps[i] = folded_tap(weight, first, i / 4, i / 2 % 2, i % 2);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    args.folded[target + i64(i / 4 * 4) * args.count + i % 4 * args.channels.value] =
        u16(pack(weight.dtype, taps[i], 0));
  }
}

}  // namespace kitchen::vae
