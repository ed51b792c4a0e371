// What one block of an attention kernel does besides the loop: which tiles it visits, their biases, and its
// output. The portable loop and Hopper's share it.
#pragma once

#include "int8/apart.h"
#include "int8/average.h"

namespace kitchen::attention {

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

// A block takes `Rows` query rows of one head. `Sparse` and `Masks` say what its kernel is compiled for.
template <int D, int Rows, bool Sparse, bool Masks>
class BlockWork {
  static_assert(Rows == kTile || !Sparse);

 public:
  // This wave's rows start at `wave_row` of the block's.
  KITCHEN_DEVICE BlockWork(const AttendArgs& args, int wave_row) : args_(args) {
    const u32 blocks = ceil_div(args.q_extent.rows, Rows), item = args.first_block + block_x();
    u32 block = item % blocks;
    head_ = item / blocks;
    if (routed()) {
      const Schedule::Entry entry = args.schedule.at(item / 2);
      head_ = entry.head, block = 2 * entry.pair + item % 2;
    }
    exists_ = block < blocks;
    block = lesser(block, blocks - 1);
    query_block_ = head_ * blocks + block;
    batch_ = head_ / args.q_extent.heads;
    key_head_ = head_ / (args.q_extent.heads / args.k_extent.heads);
    first_row_ = block * Rows;
    // A wave past the last tile repeats work, and stores nothing.
    row_ = first_row_ + wave_row;
    stored_row_ = wave_row < rows() ? row_ : first_row_;
    listed_ = count_ = tiles();
    if (routed()) {
      listed_ = count_ = uniform(args.routes.counts[query_block_]);
      extra_ = head_ * args.extra_tiles;
      if (args.token_counts) {
        const u32 pair = head_ * ((blocks + 1) / 2) + block / 2;
        extra_ = (item / 2 - args.first_pair) * args.extra_tiles;
        count_ += ceil_div<int>(uniform(args.token_counts[pair]), kTile);
      } else {
        count_ += args.extra_tiles;
      }
    }
  }

  // False for the partner of an odd last block, and for a block with no row to store.
  KITCHEN_DEVICE bool exists() const {
    if (!Masks || !args_.only_rows.data) return !Sparse || exists_;
    bool any = false;
#pragma unroll
    for (int row = 0; row < Rows; row += kWaveSize) any |= is_stored(args_, first_row_ + row + lane_index());
    return ballot(any);
  }
  KITCHEN_DEVICE const i8* queries() const { return args_.queries.codes + (padded_head() + first_row_) * D; }
  KITCHEN_DEVICE int rows() const { return lesser(args_.q_extent.tiles() * kTile - first_row_, Rows); }
  KITCHEN_DEVICE RowScales row_scales() const {
    return RowScales(args_.queries.scales + padded_head() + stored_row_, masked());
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
  KITCHEN_DEVICE Weights<Tiles> weigh(const RowScales& row_scales, IntegerSums* sums,
                                      const LaneScales (&scales)[Tiles], TileOf tile_of,
                                      bool last_is_padding = false) const {
    // No `else`: RDNA's compiler would lay the two branches end to end, and keep both sets of scores.
    Exponents<Tiles> exponents = row_scales.plain(sums, scales);
    if (__builtin_expect(!row_scales.is_plain(scales) || last_is_padding, 0)) {
      int numbers[Tiles];
#pragma unroll
      for (int i = 0; i < Tiles; ++i) numbers[i] = tile_of(i);
      row_scales.to_scores(sums, scales);
      if (has_bias(scales) || last_is_padding) {
        add_key_bias(sums, numbers);
        hide_unwanted(sums, numbers, last_is_padding);
      }
      if (masked()) add_mask(sums, numbers);
      exponents.fit(sums);
    }
    return exponents.apply(sums);
  }

  // Joins the exact average with the tail, and stores the wave's rows from `first_channel` on.
  template <int Channels>
  KITCHEN_DEVICE void finish(Average<Channels>& average, const RowScales& row_scales,
                             int first_channel) const {
    const AttendArgs& args = reread(args_);
    const bool has_tail = routed() && args.tail.values;
    average.finish(args.statistics, key_head_, D, first_channel);
    join_apart(average, row_scales, first_channel);
    OwnRows own;
    auto& [exact_share, tail_share, source] = own;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const float exact = average.weight(r) + (row_scales[r] - row_scales[r]);
      float tail = has_tail ? args.tail.weights[query_block()] : -kInfinity;
      if (has_tail && args.statistics.drift) {
        tail += drift_of_row<D>(queries(), row_ - first_row_ + Mma::row(r), row_scales[r],
                                args.statistics.drift + i64(key_head_) * D);
      }
      const float top = fmax(fmax(exact, tail), kLowest);
      const float of_exact = fast_exp2(exact - top), of_tail = fast_exp2(tail - top),
                  total = of_exact + of_tail;
      const float inverse = total == 0 ? 0 : fast_rcp(total);
      exact_share[r] = of_exact * inverse, tail_share[r] = of_tail * inverse;

      const i64 head_row = i64(head_) * args.q_extent.rows;
      source[r] = is_stored(args, row_ + Mma::row(r)) ? row_ + Mma::row(r) : -1;
      if (source[r] < 0) continue;
      if (routed() && args.order) source[r] = args.order[head_row + source[r]];
      if (args.lse && first_channel + Mma::first_column() == 0) {
        const float shift = args.queries.shifts[head_row + source[r]];
        args.lse[head_row + source[r]] = (top + fast_log2(total) + shift) * (1 / kLog2E);
      }
    }

    store_channels<0>(average, own, first_channel);
    if constexpr (Channels > 128) store_channels<128>(average, own, first_channel);
  }

 private:
  struct OwnRows {
    PerRow exact_share, tail_share;
    int source[kLaneRows];  // -1 if it is not stored
  };

  // Adds the keys that are set apart. A lane multiplies the channels that it has of the output.
  template <int Channels>
  KITCHEN_DEVICE void join_apart(Average<Channels>& average, const RowScales& row_scales,
                                 int first_channel) const {
    const AttendArgs& args = reread(args_);
    const ApartKeys apart(args.apart.keys, key_head_);
    u32 entries = routed() ? uniform(args.routes.apart[query_block()]) : apart.all();
    if (__builtin_expect(!entries, 1)) return;
    using Words = Packed<u32, kLaneColumns / 4>;
    const u32 column = patch_offset(0, opaque(Mma::first_column()), D);
    Words q[kLaneRows][D / 16];
#pragma unroll
    for (int i = 0; i < kLaneRows * D / 16; ++i) {
      const int r = i % kLaneRows, part = i / kLaneRows;
      q[r][part] = load<Words>(queries() +
                               patch_offset(stored_row_ - first_row_ + Mma::row(r), 16 * part, D) + column);
    }
    for (; entries; entries &= entries - 1) {
      const int entry = lowest_bit(entries), key = apart.key(entry);
      const i64 flat = i64(key_head_) * kMostApart + entry;
      const i8* codes = args.apart.codes + i64(key_head_) * (kTile * D) + patch_offset(entry, 0, D) + column;
      i32 coarse[kLaneRows] = {}, fine[kLaneRows] = {};
#pragma unroll
      for (int part = 0; part < D / 16; ++part) {
        if (part % 2 == 0) schedule_barrier();
        const Words high = load<Words>(codes + patch_offset(0, 16 * part, D)),
                    low = load<Words>(codes + patch_offset(kMostApart, 16 * part, D));
#pragma unroll
        for (int i = 0; i < kLaneRows * kLaneColumns / 4; ++i) {
          const int r = i % kLaneRows, word = i / kLaneRows;
          coarse[r] = opaque(dot4(q[r][part][word], high[word], coarse[r]));
          fine[r] = opaque(dot4(q[r][part][word], low[word], fine[r]));
        }
      }
      const float scale = args.apart.scales[flat], bias = args.keys.bias[i64(batch_) * tiles() * kTile + key];
      PerRow scores;
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        const float sum = Mma::reduce_row(fma(float(fine[r]), 1 / kFineCodes, float(coarse[r])), Sum());
        scores[r] = fma(sum, row_scales[r] * scale, bias);
        if (masked()) scores[r] += load_bias(args.mask, start(args, args.mask, row_ + Mma::row(r)) + key);
      }
      average.join(scores, args.apart.values + flat * D, first_channel);
    }
  }

  // At most 128 of the average's channels, from `First` on.
  template <int First, int Channels>
  KITCHEN_DEVICE void store_channels(const Average<Channels>& average, const OwnRows& own,
                                     int first_channel) const {
    constexpr int kCount = lesser(Channels, 128) / 16;
    const AttendArgs& args = reread(args_);
    // Each stage is a run of loads without a branch between them, so that they overlap.
    Columns out[kCount][kLaneRows];
    const u32 first = first_channel + First + Mma::first_column();
    const auto for_each_run = [&](auto body) KITCHEN_INLINE {
#pragma unroll
      for (int i = 0; i < kCount * kLaneRows; ++i) {
        if (i % 2 == 0) schedule_barrier();
        Columns& run = out[i / kLaneRows][i % kLaneRows];
        body(run, i / kLaneRows, i % kLaneRows, i64(first) + i / kLaneRows * 16);
#pragma unroll
        for (int c = 0; c < kLaneColumns; ++c) run[c] = settled(run[c]);
      }
    };
    for_each_run([&](Columns& run, int f, int r, i64) KITCHEN_INLINE {
#pragma unroll
      for (int c = 0; c < kLaneColumns; ++c)
        run[c] = average.value(First / 16 + f, r, c) * own.exact_share[r];
    });
    if (routed() && args.tail.values) {
      for_each_run([&](Columns& run, int, int r, i64 channel) KITCHEN_INLINE {
        const Columns tail = load<Columns>(args.tail.values + query_block() * D + channel);
#pragma unroll
        for (int c = 0; c < kLaneColumns; ++c) run[c] = fma(tail[c], own.tail_share[r], run[c]);
      });
    }
    if (routed() && args.coarse) {
      with_dtype(args.gate.dtype, [&](Dtype dtype) KITCHEN_INLINE {
        for_each_run([&](Columns& run, int, int r, i64 channel) KITCHEN_INLINE {
          const i64 at =
              start(args.gate, greater(own.source[r], 0)) + (int(channel) < args.channels ? channel : 0);
          const Columns gate = load_floats<kLaneColumns>(dtype, args.gate.data, at);
          const Columns coarse = load<Columns>(args.coarse + query_block() * D + channel);
#pragma unroll
          for (int c = 0; c < kLaneColumns; ++c) run[c] = fma(gate[c], coarse[c], run[c]);
        });
      });
    }
    i64 starts[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) starts[r] = start(args.out, own.source[r]);
    with_dtype(args.out.dtype, [&](Dtype dtype) KITCHEN_INLINE {
      for_each_run([&](Columns& run, int, int r, i64 channel) KITCHEN_INLINE {
        if (own.source[r] >= 0 && int(channel) < args.channels)
          store_floats(dtype, args.out.data, starts[r] + channel, run);
      });
    });
  }

  template <int Tiles>
  KITCHEN_DEVICE void add_key_bias(IntegerSums* scores, const int (&numbers)[Tiles]) const {
    adjust_scores<Tiles>(scores, [&](int i, int, i64 key, Four& four) KITCHEN_INLINE {
      const i64 at = is_extra(numbers[i]) ? index(numbers[i]) : batch_ * tiles() + numbers[i];
      add_to(four, load<Four>(owner(numbers[i]).bias + at * kTile + key));
    });
  }

  template <int Tiles>
  KITCHEN_DEVICE void add_mask(IntegerSums* scores, const int (&numbers)[Tiles]) const {
    const AttendArgs& args = reread(args_);
    const Mask& mask = args.mask;
    const u8* rows[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const i64 at = start(args, mask, row_ + opaque(Mma::row(r)));
      rows[r] = static_cast<const u8*>(mask.data) + at * (mask.is_bool ? 1 : size_of(mask.dtype));
    }
    const u32 last = (args.k_extent.rows - 1) & ~3;
    with_mask_reader(mask, [&](auto read) KITCHEN_INLINE {
      adjust_scores<Tiles>(scores, [&](int i, int r, u32 key, Four& four) KITCHEN_INLINE {
        add_to(four, read(rows[r], lesser(numbers[i] * kTile + key, last)));
      });
    });
  }

  // The keys that are set apart, and the pooled keys whose blocks are attended exactly.
  template <int Tiles>
  KITCHEN_DEVICE void hide_unwanted(IntegerSums* scores, const int (&numbers)[Tiles],
                                    bool all_of_last) const {
    const AttendArgs& args = reread(args_);
    const ApartKeys apart(args.apart.keys, key_head_);
    u64 hidden[Tiles];
#pragma unroll
    for (int i = 0; i < Tiles; ++i) {
      hidden[i] = apart.rows_of(numbers[i]);
      if (is_extra(numbers[i]) && args.order) {
        const int each = args.extra_tiles / 2, extra = numbers[i] - tiles();
        hidden[i] = load<u64>(args.routes.bitmap +
                              2 * (query_block() * each + (extra < each ? extra : extra - each)));
      }
    }
    if (all_of_last) hidden[Tiles - 1] = ~u64(0);
    hide_keys(scores, hidden);
  }

  KITCHEN_DEVICE bool routed() const { return Sparse && args_.routes.lists; }
  KITCHEN_DEVICE bool masked() const { return Masks && args_.mask.data; }
  KITCHEN_DEVICE int tiles() const { return args_.k_extent.tiles(); }
  KITCHEN_DEVICE int own_head() const { return head_ - batch_ * args_.q_extent.heads; }
  KITCHEN_DEVICE i64 query_block() const { return query_block_; }
  KITCHEN_DEVICE i64 padded_head() const { return i64(head_) * args_.q_extent.tiles() * kTile; }
  KITCHEN_DEVICE bool is_extra(int tile) const { return Sparse && tile >= tiles(); }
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
  // Rows past the end repeat the last.
  KITCHEN_DEVICE i64 start(const AttendArgs& args, const Mask& mask, int row) const {
    return batch_ * mask.batch_stride + own_head() * mask.head_stride +
           lesser(row, args.q_extent.rows - 1) * mask.row_stride;
  }
  KITCHEN_DEVICE bool is_stored(const AttendArgs& args, int row) const {
    const u8* wanted = Masks ? static_cast<const u8*>(args.only_rows.data) : nullptr;
    return row < args.q_extent.rows && (!wanted || wanted[start(args, args.only_rows, row)]);
  }

  const AttendArgs& args_;
  bool exists_;
  u32 head_, key_head_, query_block_, batch_, extra_ = 0;  // heads are counted through the batch
  int first_row_, row_, stored_row_, listed_, count_;
};

}  // namespace kitchen::attention
