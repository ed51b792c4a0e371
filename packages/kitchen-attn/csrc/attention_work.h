// What one block of an attention kernel does besides the loop: which tiles it visits, their biases, and its
// output. The portable loop and Hopper's share it.
#pragma once

#include "attention_softmax.h"

namespace kitchen::attention {

using Columns = Packed<float, kLaneColumns>;

// How much higher a row's scores are against the quantized keys than against keys centred on `mu`.
template <int D>
KITCHEN_DEVICE float drift_of_row(const i8* tile, int row, float scale, const float* drift) {
  float sum = 0;
#pragma unroll 2
  for (int channel = Mma::first_column(); channel < D; channel += 16) {
    const auto codes = load<Packed<i8, kLaneColumns>>(tile + patch_offset(row, channel, D));
    const Columns along = load<Columns>(drift + channel);
#pragma unroll
    for (int c = 0; c < kLaneColumns; ++c) sum = fma(codes[c], along[c], sum);
  }
  return Mma::reduce_row(sum, Sum()) * scale;
}

// A block takes `Rows` query rows of one head. Only blocks of 64 rows can be routed.
template <int D, int Rows>
class BlockWork {
 public:
  // This wave's rows start at `wave_row` of the block's.
  KITCHEN_DEVICE BlockWork(const AttendArgs& args, int wave_row) : args_(args) {
    const u32 blocks = ceil_div(args.q_extent.rows, Rows), block = args.first_block + block_x();
    head_ = block / blocks;
    batch_ = head_ / args.q_extent.heads;
    key_head_ = head_ / (args.q_extent.heads / args.k_extent.heads);
    first_row_ = block % blocks * Rows;
    // A wave past the last tile repeats work, and stores nothing.
    row_ = first_row_ + wave_row;
    stored_row_ = wave_row < rows() ? row_ : first_row_;
    listed_ = count_ = tiles();
    if (routed()) {
      listed_ = count_ = uniform(args.routes.counts[block]);
      extra_ = head_ * args.extra_tiles;
      if (args.token_counts) {
        const u32 pair = head_ * ((blocks + 1) / 2) + block % blocks / 2;
        extra_ = (pair - args.first_pair) * args.extra_tiles;
        count_ += ceil_div<int>(uniform(args.token_counts[pair]), kTile);
      } else {
        count_ += args.extra_tiles;
      }
    }
  }

  KITCHEN_DEVICE const i8* queries() const { return args_.queries.codes + (padded_head() + first_row_) * D; }
  KITCHEN_DEVICE int rows() const { return lesser(args_.q_extent.tiles() * kTile - first_row_, Rows); }
  KITCHEN_DEVICE Weigher weigher() const {
    return Weigher(args_.queries.scales + padded_head() + stored_row_);
  }

  // The extra tiles are numbered after the head's own.
  KITCHEN_DEVICE int count() const { return count_; }
  KITCHEN_DEVICE int tile(int position) const {
    if (!routed()) return position;
    return position < listed_ ? args_.routes.lists[query_block() * tiles() + position]
                              : position - listed_ + tiles();
  }
  KITCHEN_DEVICE const i8* keys(int tile) const { return owner(tile).codes + index(tile) * (kTile * D); }
  KITCHEN_DEVICE const u8* values(int tile) const { return owner(tile).values + index(tile) * (kTile * D); }
  KITCHEN_DEVICE const float* scales(int tile) const {
    return owner(tile).scales + index(tile) * kScalesPerTile;
  }

  // tile_of(i) names the step's tiles, for the few steps that need more than their scales.
  template <int Tiles, class TileOf>
  KITCHEN_DEVICE Weights<Tiles> weigh(const Weigher& weigher, IntegerSums* sums,
                                      const LaneScales (&scales)[Tiles], TileOf tile_of) const {
    if (__builtin_expect(!args_.mask.data && weigher.is_plain(scales), 1)) return weigher.plain(sums, scales);
    int numbers[Tiles];
#pragma unroll
    for (int i = 0; i < Tiles; ++i) numbers[i] = tile_of(i);
    weigher.to_scores(sums, scales, [&](int i, int, int key, Four& scores) KITCHEN_INLINE {
      const int tile = numbers[i];
      const i64 at = is_extra(tile) ? index(tile) : i64(batch_) * tiles() + tile;
      add(scores, load<Four>(owner(tile).bias + at * kTile + key));
    });
    if (args_.mask.data) {
      adjust_scores<Tiles>(sums, [&](int i, int r, int key, Four& scores) KITCHEN_INLINE {
        const Mask& mask = args_.mask;
        const int row = lesser(row_ + Mma::row(r), args_.q_extent.rows - 1);
        const int column = lesser(numbers[i] * kTile + key, (args_.k_extent.rows - 1) & ~3);
        add(scores, load_biases(mask, batch_ * mask.batch_stride + own_head() * mask.head_stride +
                                          row * mask.row_stride + column));
      });
    } else if (routed() && args_.order) {
      // A pooled key stands for a block, unless that block is attended exactly.
      adjust_scores<Tiles>(sums, [&](int i, int, int key, Four& scores) KITCHEN_INLINE {
        if (!is_extra(numbers[i])) return;
        const i64 words = (query_block() * args_.extra_tiles + numbers[i] - tiles()) * 2;
        const u32 exact = args_.routes.bitmap[words + key / 32] >> key % 32;
#pragma unroll
        for (int c = 0; c < 4; ++c) scores[c] = exact >> c & 1 ? -kInfinity : scores[c];
      });
    }
    return Weigher::general<Tiles>(sums);
  }

  // Joins the exact average with the tail, and stores the wave's rows from `first_channel` on.
  template <int Channels>
  KITCHEN_DEVICE void finish(Average<Channels>& average, const Weigher& weigher, int first_channel) const {
    const bool has_tail = routed() && args_.tail.values;
    PerRow exact_share, tail_share;
    int source[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const float exact = average.finish(r) + (weigher.scale[r] - weigher.scale[r]);
      float tail = has_tail ? args_.tail.weights[query_block()] : -kInfinity;
      if (has_tail && args_.statistics.drift) {
        tail += drift_of_row<D>(queries(), row_ - first_row_ + Mma::row(r), weigher.scale[r],
                                args_.statistics.drift + i64(key_head_) * D);
      }
      const float top = fmax(fmax(exact, tail), kLowest);
      const float of_exact = fast_exp2(exact - top), of_tail = fast_exp2(tail - top),
                  total = of_exact + of_tail;
      const float inverse = total == 0 ? 0 : fast_rcp(total);
      exact_share[r] = of_exact * inverse, tail_share[r] = of_tail * inverse;

      const i64 head_row = i64(head_) * args_.q_extent.rows;
      source[r] = row_ + Mma::row(r) < args_.q_extent.rows ? row_ + Mma::row(r) : -1;
      if (source[r] < 0) continue;
      if (routed() && args_.order) source[r] = args_.order[head_row + source[r]];
      if (args_.lse && first_channel + Mma::first_column() == 0) {
        const float shift = args_.queries.shifts[head_row + source[r]];
        args_.lse[head_row + source[r]] = (top + fast_log2(total) + shift) * (1 / kLog2E);
      }
    }

    const float* scale = args_.statistics.value_scale + i64(key_head_) * 2 * D;
#pragma unroll
    for (int f = 0; f < Channels / 16; ++f) {
      const int channel = first_channel + 16 * f + Mma::first_column();
      const Columns middle = load<Columns>(scale + channel), step = load<Columns>(scale + D + channel);
      const Columns tail =
          has_tail ? load<Columns>(args_.tail.values + query_block() * D + channel) : Columns{};
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        Columns out;
#pragma unroll
        for (int c = 0; c < kLaneColumns; ++c) {
          out[c] =
              fma(fma(average.code(f, r, c), step[c], middle[c]), exact_share[r], tail[c] * tail_share[r]);
        }
        if (source[r] < 0 || channel >= args_.channels) continue;
        if (routed() && args_.coarse) {
          const View& gate = args_.gate;
          const Columns open =
              load_floats<kLaneColumns>(gate.dtype, gate.data, start(gate, source[r]) + channel);
          const Columns coarse = load<Columns>(args_.coarse + query_block() * D + channel);
#pragma unroll
          for (int c = 0; c < kLaneColumns; ++c) out[c] = fma(open[c], coarse[c], out[c]);
        }
        store_floats(args_.out.dtype, args_.out.data, start(args_.out, source[r]) + channel, out);
      }
    }
  }

 private:
  static KITCHEN_DEVICE void add(Four& scores, const Four& bias) {
#pragma unroll
    for (int c = 0; c < 4; ++c) scores[c] += bias[c];
  }

  KITCHEN_DEVICE bool routed() const { return Rows == kTile && args_.routes.lists; }
  KITCHEN_DEVICE int tiles() const { return args_.k_extent.tiles(); }
  KITCHEN_DEVICE int own_head() const { return head_ - batch_ * args_.q_extent.heads; }
  KITCHEN_DEVICE i64 query_block() const { return args_.first_block + block_x(); }
  KITCHEN_DEVICE i64 padded_head() const { return i64(head_) * args_.q_extent.tiles() * kTile; }
  KITCHEN_DEVICE bool is_extra(int tile) const { return Rows == kTile && tile >= tiles(); }
  KITCHEN_DEVICE Keys owner(int tile) const {
    const Keys own = args_.keys, extra = args_.extra;
    const bool other = is_extra(tile);
    return {other ? extra.codes : own.codes, other ? extra.values : own.values,
            other ? extra.scales : own.scales, other ? extra.bias : own.bias};
  }
  KITCHEN_DEVICE i64 index(int tile) const {
    return u32(tile + (is_extra(tile) ? extra_ - tiles() : key_head_ * tiles()));
  }
  KITCHEN_DEVICE i64 start(const View& view, int row) const {
    return batch_ * view.batch_stride + own_head() * view.head_stride + row * view.row_stride;
  }

  const AttendArgs& args_;
  u32 head_, key_head_, batch_, extra_ = 0;  // heads are counted through the batch
  int first_row_, row_, stored_row_, listed_, count_;
};

}  // namespace kitchen::attention
