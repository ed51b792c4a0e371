// The epilogue of Hopper's convolution, with the arithmetic of conv/epilogue.h and int8/epilogue.h.
//
// It has few waves to hide behind. So it starts its loads before the multiplies, and keeps to few
// instructions without branches. A lane holds two rows of each product of 64 pixels, and in each row runs of
// kRun filters.
#pragma once

#include "hopper/args.h"
#include "kitchen/hopper/copy.h"
#include "kitchen/hopper/wgmma.h"
#include "kitchen/tile/runs.h"
#include "norm/sweep.h"

namespace kitchen::vae::hopper {

// A tile's first filter and first output pixel.
struct Origin {
  int filter, x, y, frame, item;
};

// What a group shares for one tile.
template <int Filters>
struct FilterTerms {
  Packed<float, Filters> scales, biases;
};

// Under an `if`, the compiler would branch around each store and its arithmetic.
KITCHEN_DEVICE void store_if(bool wanted, void* address, const Chunk& words) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %0, 0; @wanted st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::
          "r"(int(wanted)),
      "l"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

template <PatchTile Tile, Element E, Dtype Out, bool WithResidual>
class PatchEpilogue {
  static constexpr int kRun = Tile.shuffled() ? 8 : 2, kRuns = Tile.filters / (4 * kRun);
  static constexpr int kRows = Tile.pixels / 64, kRunsAhead = lesser(kRuns, 2);
  using Span = RunSpan<kRun>;

 public:
  KITCHEN_DEVICE PatchEpilogue(const PatchArgs& args, Origin origin, int first_pixel) : args_(args) {
    const ConvOutput& output = args.output;
    int height = args.out_height, width = args.out_width;
    const int filter = lesser(origin.filter + member(), output.filters - 1);
    if constexpr (E == Element::i8) {
      const PatchGrid& grid = args.scaling.grid;
      patch_scale_ = args.scaling.patch_scales[origin.item],
      filter_scale_ = args.scaling.filter_scales[filter];
      u32 item = origin.item;
      origin.x = grid.across.take(item) * width, origin.y = grid.down.take(item) * height, origin.item = item;
      height = lesser(origin.y + height, grid.height), width = lesser(origin.x + width, grid.width);
    }
    if (output.bias)
      bias_.read(output.bias_dtype,
                 static_cast<const u8*>(output.bias) + filter * size_of(output.bias_dtype));

    const int pixel = first_pixel + wave_index() % 4 * 16 + lane_index() / 4;
    const int y = origin.y + (pixel >> args.width_log2),
              x = origin.x + (pixel & ((1 << args.width_log2) - 1));
    const int first_filter = origin.filter + lane_index() % 4 * kRun;
    filters_left_ = output.filters - first_filter;
    const auto locate = [&](u8*(&rows)[kRows], const Volume& volume) KITCHEN_INLINE {
      u8* first = volume.at(origin.item, origin.frame, y, x) + 2 * first_filter;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        rows[r] = first + (down(r) * volume.row_bytes + across(r) * volume.pixel_bytes);
        // The compiler would work the address out again at each use.
        asm volatile("" : "+l"(rows[r]));
        __builtin_assume(__isGlobal(rows[r]));
      }
    };
#pragma unroll
    for (int r = 0; r < kRows; ++r) exists_[r] = y + down(r) < height && x + across(r) < width;
    locate(out_, output.out);
    if constexpr (WithResidual) {
      locate(residual_, output.residual);
#pragma unroll
      for (int run = 0; run < kRunsAhead; ++run) fetch(run);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (kRunsAhead < kRuns && wanted(r, kRunsAhead)) prefetch(residual_[r] + run_bytes(kRunsAhead));
      }
    }
  }

  // The group must have finished with `terms` before its last call.
  template <int Sums>
  KITCHEN_DEVICE void finish(const SumOf<E> (&sums)[kRows / 2][Sums], FilterTerms<Tile.filters>& terms,
                             int group) {
    if (member() < Tile.filters) {
      terms.biases[member()] = bias_.widen(args_.output.bias_dtype)[0];
      if constexpr (E == Element::i8) terms.scales[member()] = patch_scale_ * filter_scale_;
    }
    group_barrier(group);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int column = (4 * run + lane_index() % 4) * kRun;
      const auto biases = load<Packed<float, kRun>>(&terms.biases[column]);
      const auto scales = E == Element::i8 ? load<Packed<float, kRun>>(&terms.scales[column]) : biases;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        Packed<float, kRun> values;
#pragma unroll
        for (int c = 0; c < kRun; ++c) {
          const float sum = sums[r / 2][2 * kRun * run + c / 2 * 4 + r % 2 * 2 + c % 2];
          values[c] = E == Element::i8 ? fma(sum, scales[c], biases[c]) : sum + biases[c];
          if constexpr (WithResidual) values[c] += unpack(Out, residuals_[run][r][c / 2], c % 2);
        }
        u8* target = out_[r] + run_bytes(run);
        if constexpr (Tile.shuffled()) {
          store_if(wanted(r, run), target, pack_all(Out, values));
        } else if (wanted(r, run)) {
          span(run).write(Out, target, values);
        }
      }
      if (WithResidual && run + kRunsAhead < kRuns) fetch(run + kRunsAhead);
    }
  }

 private:
  static KITCHEN_DEVICE int member() { return thread_index() % unsigned(kGroupThreads); }
  static KITCHEN_DEVICE int run_bytes(int run) { return run * 4 * kRun * 2; }

  // From a lane's first row to its r-th.
  KITCHEN_DEVICE int down(int r) const { return (r / 2 * 64 + r % 2 * 8) >> args_.width_log2; }
  KITCHEN_DEVICE int across(int r) const { return r % 2 * 8 & ((1 << args_.width_log2) - 1); }

  KITCHEN_DEVICE bool wanted(int r, int run) const { return exists_[r] & run * 4 * kRun < filters_left_; }

  KITCHEN_DEVICE Span span(int run) const {
    if constexpr (Tile.shuffled()) return {0, kRun, true};
    return {0, lesser(filters_left_ - run * 4 * kRun, +kRun), args_.output.filters % 8 == 0};
  }

  // A lane reads only what it will write, since the residual may be the output.
  KITCHEN_DEVICE void fetch(int run) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (wanted(r, run)) residuals_[run][r] = span(run).fetch(Out, residual_[r] + run_bytes(run));
    }
  }

  const PatchArgs& args_;
  bool exists_[kRows];
  int filters_left_;  // from the lane's first
  u8 *out_[kRows], *residual_[kRows];
  typename Span::Raw residuals_[kRuns][kRows] = {};
  RawRun<1> bias_;
  float patch_scale_, filter_scale_;
};

}  // namespace kitchen::vae::hopper
