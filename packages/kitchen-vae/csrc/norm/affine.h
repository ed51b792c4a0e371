// What follows a norm's statistics, for a thread's run of channels.
#pragma once

#include "norm/sweep.h"

namespace kitchen::vae {

KITCHEN_DEVICE float silu(float x) { return x * fast_rcp(1 + fast_exp2(x * -1.44269504f)); }

// y = (x - mean) * scale + bias. It issues all of its loads before it uses one.
template <int N>
struct Affine {
  Packed<float, N> mean, scale, bias;

  KITCHEN_DEVICE Affine(const AffineArgs& args, bool with_stats, int item, int frame, int channel) {
    const auto fetch = [&](const ChannelVector& vector) KITCHEN_INLINE {
      RawRun<N> raw;
      const i64 index = i64(item) * vector.item_elements + channel;
      if (vector.data) raw.read(vector.dtype, vector.data + index * size_of(vector.dtype));
      return raw;
    };
    const RawRun<N> weights = fetch(args.weight), biases = fetch(args.bias);
#pragma unroll
    for (int i = 0; i < N; ++i) mean[i] = 0, scale[i] = 1;
    if (with_stats) {
      const float* stats = args.stats + 2 * (i64(item) * args.item_stats + i64(frame) * args.frame_stats);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        u32 group = channel + i;
        args.group_channels.take(group);
        const auto pair = load<Packed<float, 2>>(stats + 2 * group);
        mean[i] = pair[0], scale[i] = pair[1];
      }
    }
    bias = biases.widen(args.bias.dtype);
    if (!args.weight.data) return;
    const auto weight = weights.widen(args.weight.dtype);
#pragma unroll
    for (int i = 0; i < N; ++i) scale[i] *= weight[i];
  }

  KITCHEN_DEVICE Packed<float, N> operator()(Packed<float, N> x) const {
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = fma(x[i] - mean[i], scale[i], bias[i]);
    return x;
  }
};

}  // namespace kitchen::vae
