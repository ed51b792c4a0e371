// The `Work` of dense attention: a block of one head's queries, against all keys or the earlier ones.
#pragma once

#include "half/args.h"
#include "half/softmax.h"

namespace kitchen::attention::exact {

template <int D>
class DenseWork {
 public:
  // This wave's rows start at `wave_row` of the block's.
  KITCHEN_DEVICE DenseWork(const AttendArgs& args, int wave_row) : args_(args) {
    const u32 blocks = ceil_div(args.rows, kRows), item = args.first_block + block_x();
    const u32 head = item / blocks, key_head = head / (args.heads / args.key_heads);
    batch_ = uniform(head / args.heads), head_ = uniform(head % args.heads);
    // The last rows go first: under a causal mask they take longest.
    first_row_ = uniform((blocks - 1 - item % blocks) * kRows);
    first_tile_ = uniform(key_head * ceil_div(args.key_rows, kKeys));
    count_ = ceil_div(seen_by(first_row_ + kRows - 1), kKeys);
    whole_tiles_ = seen_by(first_row_ + wave_row) / kKeys;
    plain_tiles_ = args.mask.data ? 0 : whole_tiles_;
    probed_tiles_ = args.mask.row_stride ? 0 : lesser(whole_tiles_, args.mask_keys / kKeys);
    key_mask_ = args.mask.data ? mask_row(args.mask, 0) : nullptr;
  }

  KITCHEN_DEVICE int channels() const { return args_.channels; }
  KITCHEN_DEVICE float scale() const { return args_.scale; }
  KITCHEN_DEVICE int count() const { return count_; }
  KITCHEN_DEVICE const u8* keys(int tile) const { return args_.keys + tile_offset(tile); }
  KITCHEN_DEVICE const u8* values(int tile) const { return args_.values + tile_offset(tile); }

  // A row past the end repeats the last.
  KITCHEN_DEVICE const u16* query(int row) const {
    return row_of(args_.q, lesser(first_row_ + row, args_.rows - 1));
  }

  KITCHEN_DEVICE u16* output(int row) const {
    const AttendArgs& args = reread(args_);
    return first_row_ + row < args.rows ? row_of(args.out, first_row_ + row) : nullptr;
  }

  KITCHEN_DEVICE void store_lse(int row, float lse) const {
    const AttendArgs& args = reread(args_);
    if (args.lse) args.lse[(i64(batch_) * args.heads + head_) * args.rows + first_row_ + row] = lse;
  }

  // A mask that all rows share leaves most tiles as they are. The wave reads a tile's part, a word to a lane.
  KITCHEN_DEVICE void prepare(int tile) {
    if (tile >= probed_tiles_) return;
    const u32 bytes = kKeys * element_bytes(args_.mask);
    probe_ = load<u32>(key_mask_ + i64(tile) * bytes + (4 * opaque(thread_index()) & (bytes - 1)));
  }

  static KITCHEN_DEVICE constexpr bool sees_any() { return true; }
  static KITCHEN_DEVICE void hide(Fragment*, int) {}

  KITCHEN_DEVICE bool is_plain(int tile) const {
    if (tile < plain_tiles_) return true;
    // Not the very test of prepare(): RDNA's compiler would keep its outcome in a vector register.
    if (tile >= probed_tiles_ + plain_tiles_) return false;
    const Mask& mask = args_.mask;
    const u32 magnitudes = mask.dtype == Dtype::f32 ? 0x7fffffff : 0x7fff7fff;
    return !ballot((opaque(probe_) & magnitudes) != (mask.is_bool ? 0x01010101 : 0));
  }

  template <int Groups>
  KITCHEN_DEVICE void add_mask(Fragment (&fragments)[Groups], int tile, int first_row) const {
    const AttendArgs& args = reread(args_);
    // This is the rare path: keep its addresses out of the loop.
    const int first_key = tile * kKeys + opaque(Mma::first_column());
    int rows[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) rows[r] = first_row_ + first_row + opaque(Mma::row(r));
    // Calls change(r, key, scores) on each run of four.
    const auto for_each_run = [&](auto change) KITCHEN_INLINE {
#pragma unroll
      for (int run = 0; run < 2 * Groups; ++run) {
        const int first = run % 2 * 4;
        Four scores;
#pragma unroll
        for (int i = 0; i < 4; ++i) scores[i] = fragments[run / 2][first + i];
        change(first / kLaneColumns, first_key + run / 2 * 16 + first % kLaneColumns, scores);
#pragma unroll
        for (int i = 0; i < 4; ++i) fragments[run / 2][first + i] = scores[i];
      }
    };

    if (key_mask_) add_given(args, rows, for_each_run);
    if (tile >= whole_tiles_) {
      for_each_run([&](int r, int key, Four& scores) KITCHEN_INLINE {
#pragma unroll
        for (int i = 0; i < 4; ++i) scores[i] = i < seen_by(rows[r]) - key ? scores[i] : -kInfinity;
      });
    }
  }

 private:
  static constexpr int kRows = shape_for(D).rows, kKeys = shape_for(D).keys;
  static constexpr i64 kTileBytes = shape_for(D).tile_bytes();
  static_assert(kKeys <= kWaveSize);

  // A masked score is replaced and not lowered, since it may be a NaN.
  template <class ForEachRun>
  KITCHEN_DEVICE void add_given(const AttendArgs& args, const int (&rows)[kLaneRows],
                                ForEachRun for_each_run) const {
    const Mask& mask = args.mask;
    const u8* starts[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) starts[r] = mask_row(mask, lesser(rows[r], args.rows - 1));
    const u32 last = (args.mask_keys - 1) & ~3;
    if (mask.is_bool) {
      for_each_run([&](int r, u32 key, Four& scores) KITCHEN_INLINE {
        const u32 bytes = load<u32>(starts[r] + lesser(key, last));
#pragma unroll
        for (int i = 0; i < 4; ++i) scores[i] = bytes & 0xffu << 8 * i ? scores[i] : -kInfinity;
      });
    }
    with_dtype(mask.is_bool ? Dtype(-1) : mask.dtype, [&](Dtype dtype) KITCHEN_INLINE {
      for_each_run([&](int r, u32 key, Four& scores) KITCHEN_INLINE {
        const Four bias = load_floats<4>(dtype, starts[r], lesser(key, last));
#pragma unroll
        for (int i = 0; i < 4; ++i) scores[i] = bias[i] == -kInfinity ? bias[i] : scores[i] + bias[i];
      });
    });
  }

  static KITCHEN_DEVICE int element_bytes(const Mask& mask) { return mask.is_bool ? 1 : size_of(mask.dtype); }

  KITCHEN_DEVICE const u8* mask_row(const Mask& mask, int row) const {
    const i64 start = batch_ * mask.batch_stride + head_ * mask.head_stride + row * mask.row_stride;
    return static_cast<const u8*>(mask.data) + start * element_bytes(mask);
  }

  KITCHEN_DEVICE u16* row_of(const View& view, int row) const {
    return static_cast<u16*>(view.data) + batch_ * view.batch_stride + head_ * view.head_stride +
           row * view.row_stride;
  }

  // How many keys, from the first, a row may see.
  KITCHEN_DEVICE int seen_by(int row) const {
    return args_.causal ? lesser(row + 1, args_.key_rows) : args_.key_rows;
  }
  KITCHEN_DEVICE i64 tile_offset(int tile) const { return (first_tile_ + tile) * kTileBytes; }

  const AttendArgs& args_;
  const u8* key_mask_;  // the mask's first row for this head, or null
  u32 batch_, head_, first_tile_, probe_ = 0;
  int first_row_, count_;
  int whole_tiles_;  // those before the first key that is absent, or later than one of the wave's rows
  int plain_tiles_, probed_tiles_;  // the same with no mask, and with one that all rows share; or else 0
};

}  // namespace kitchen::attention::exact
