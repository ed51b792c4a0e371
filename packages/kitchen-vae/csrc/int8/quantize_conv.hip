// The INT8 convolution's operands: codes = round(rotate(values) / scale), with one scale for a patch or a
// filter.
//
// A block computes its values twice, for the largest and then for the codes, since they do not fit in LDS.
// The second reading finds them in the cache.
#include "common/fold.h"
#include "int8/quantizer.h"
#include "norm/affine.h"

namespace kitchen::vae {
namespace {

// values = silu(norm(x)). A thread keeps its channels, so their weights stay in registers.
KITCHEN_DEVICE void quantize_image(const ImageArgs& args, Dtype dtype) {
  const PatchGrid& grid = args.grid;
  u32 patch = args.first_block + block_x(), row = thread_index();
  const int part = args.parts.take(patch), channel = args.runs.take(row) * kQuantizerRun;
  u32 item = patch;
  const int left = grid.across.take(item) * grid.patch_width - 1,
            top = grid.down.take(item) * grid.patch_height - 1;
  const int begin = part * args.part_pixels, end = lesser(begin + args.part_pixels, args.pixels);
  const int first = begin + row,
            rounds = uniform(greater(end - int(shuffle(first, 0)) + args.rows - 1, 0) / args.rows);
  const u8* source = args.x.at(item, 0, 0, 0) + channel * size_of(dtype);

  // In place of a pixel outside the image it reads the nearest inside, which the patch holds anyway.
  RawRun<kQuantizerRun> raw;
  bool inside;
  const auto fetch = [&](int pixel) KITCHEN_INLINE {
    u32 rest = lesser(greater(pixel, begin), end - 1);
    const int x = left + args.padded_width.take(rest), y = top + rest;
    const u32 near_x = lesser(greater(x, 0), grid.width - 1), near_y = lesser(greater(y, 0), grid.height - 1);
    inside = near_x == u32(x) && near_y == u32(y);
    raw.read(dtype, source + (near_y * args.x.row_bytes + near_x * args.x.pixel_bytes));
  };
  fetch(first);
  const Affine<kQuantizerRun> affine(args.affine, args.affine.stats, item, 0, channel);
  // The values of the pixel that was fetched, while the next is on its way.
  const auto take = [&](int next) KITCHEN_INLINE {
    QuantizerRun values = affine(raw.widen(dtype));
    fetch(next);
    if (args.silu) {
#pragma unroll
      for (float& value : values.values) value = silu(value);
    }
    return rotated(values);
  };

  // The codes go backwards, from what was read last.
  const int last = first + (rounds - 1) * args.rows;
  float largest = 0;
  if (args.measure) {
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
      largest = largest_of(largest, take(lesser(first + (round + 1) * args.rows, last)));
    }
    largest = largest_in_block<kImageThreads>(largest);
  } else {
    fetch(last);
    if (lane_index() < int(args.parts.value)) largest = args.maxima[patch * args.parts.value + lane_index()];
    largest = reduce_lanes(largest, MaxMagnitude{});
  }
  if (!args.encode) {
    if (thread_index() == 0) args.maxima[patch * args.parts.value + part] = largest;
    return;
  }

  const float scale = scale_for(largest), inverse = 1 / scale;
  if (part == 0 && thread_index() == 0) args.scales[patch] = scale;
  const u32 channels = args.runs.value * kQuantizerRun;
  u8* codes = args.codes + i64(patch) * args.pixels * channels;
#pragma unroll 1
  for (int round = 0, pixel = last; round < rounds; ++round, pixel -= args.rows) {
    const float factor = inside ? inverse : 0;
    const Chunk run = encoded(take(pixel - args.rows), factor);
    if (int(row) < args.rows && pixel < end)
      store(codes + (pixel * channels + rotated_channel(channel)), run);
  }
}

// One tap of 16 channels, the first of which starts at element `first`.
KITCHEN_DEVICE QuantizerRun read_run(const FilterArgs& args, Dtype dtype, i64 first, int tap) {
  Filters weight = args.weight;
  weight.dtype = dtype;
  QuantizerRun values;
  if (args.upsample) {
#pragma unroll
    for (int i = 0; i < kQuantizerRun; ++i) {
      values[i] = folded_tap(weight, first + i * weight.channel_step, block_y(), tap / 2, tap % 2);
    }
  } else {
    first += tap / 3 * weight.row_step + tap % 3 * weight.column_step;
#pragma unroll
    for (int i = 0; i < kQuantizerRun; ++i)
      values[i] = load_float(weight.dtype, weight.data, first + i * weight.channel_step);
  }
  return values;
}

}  // namespace

KITCHEN_KERNEL(quantize_image_f32, kImageThreads, 2, ImageArgs) { quantize_image(args, Dtype::f32); }
KITCHEN_KERNEL(quantize_image_f16, kImageThreads, 2, ImageArgs) { quantize_image(args, Dtype::f16); }
KITCHEN_KERNEL(quantize_image_bf16, kImageThreads, 2, ImageArgs) { quantize_image(args, Dtype::bf16); }

// Block (x, y) owns phase y of filter x. Neighbouring teams of four lanes take neighbouring taps, which are
// neighbours in a contiguous weight too.
KITCHEN_KERNEL(quantize_filters, kFilterThreads, 1, FilterArgs) {
  const Filters& weight = args.weight;
  const int taps = args.upsample ? 4 : 9, runs = taps * args.channels / kQuantizerRun;
  const i64 filter = i64(block_y()) * args.filters + block_x();
  float largest = 0, inverse = 0;
  QuantizerRun values = {};
#pragma unroll 1
  for (int pass = 0; pass < 2; ++pass) {
#pragma unroll 1
    for (int index = thread_index(); index - lane_index() < runs; index += kFilterThreads) {
      const int team = lesser(index, runs - 1) / 4, group = args.upsample ? team / 4 : team / 9;
      const int tap = team - group * taps, channel = (4 * group + index % 4) * kQuantizerRun;
      const i64 first = block_x() * weight.filter_step + channel * weight.channel_step;
      if (pass == 0 || runs > kFilterThreads) {
        // Under a branch on the dtype, each load would wait for the one before.
        values = rotated(weight.dtype == Dtype::f32   ? read_run(args, Dtype::f32, first, tap)
                         : weight.dtype == Dtype::f16 ? read_run(args, Dtype::f16, first, tap)
                                                      : read_run(args, Dtype::bf16, first, tap));
      }
      largest = largest_of(largest, values);
      u8* target = args.codes + (filter * taps + tap) * args.channels + rotated_channel(channel);
      if (pass == 1 && index < runs) store(target, encoded(values, inverse));
    }
    if (pass == 1) return;
    const float scale = scale_for(largest_in_block<kFilterThreads>(largest));
    if (thread_index() == 0) args.scales[filter] = scale;
    inverse = 1 / scale;
  }
}

}  // namespace kitchen::vae
