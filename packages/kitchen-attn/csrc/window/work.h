// The `Work` of attention in windows: a box of one head's queries, against the tiles that any of them sees.
//
// Each lane keeps the window of one of the wave's queries, and makes of it a bit for each key of a tile. A
// wave passes over a tile in which no bit is set.
#pragma once

#include "half/softmax.h"
#include "kitchen/platform/select.h"
#include "window/args.h"
#include "window/family.h"

namespace kitchen::attention::exact {

template <int D>
class WindowWork {
 public:
  KITCHEN_DEVICE WindowWork(const WindowArgs& args, int wave_row) : args_(args), wave_row_(wave_row) {
    const KeyTiles& tiles = args.tiles;
    const Point box = block_extent(tiles.flat);
    u32 item = args.first_block + block_x();
    const auto take = [&](u32 count) KITCHEN_INLINE {
      const u32 index = item % count;
      item /= count;
      return uniform(index);
    };
    corner_.w = take(args.blocks.w) * box.w, corner_.h = take(args.blocks.h) * box.h;
    corner_.t = args.first_plane + take(args.blocks.t) * box.t;
    const u32 group = args.heads / args.key_heads, head = tiles.first_head * group + item;
    batch_ = uniform(head / args.heads), head_ = uniform(head % args.heads);

    constexpr int kRows = kWavesApart ? shape_for(D).wave_rows : shape_for(D).rows;
    const int first_row = kWavesApart ? wave_row : 0;
    const Window first = window_at(inside(place_of(first_row)));
    const Window last = window_at(inside(place_of(first_row + kRows - 1)));
    first_ = tiles.tile_of({first.t.first, first.h.first, first.w.first});
    const Point end = tiles.tile_of({last.t.end - 1, last.h.end - 1, last.w.end - 1});
    along_w_ = Steps(end.w + 1 - first_.w), along_h_ = Steps(end.h + 1 - first_.h);
    count_ = (end.t + 1 - first_.t) * along_h_.count * along_w_.count;
    first_plane_ = uniform(item / group) * tiles.across.t - tiles.first_plane;
    own_ = window_at(own_query());
  }

  KITCHEN_DEVICE bool exists() const { return output(wave_row_); }
  KITCHEN_DEVICE int channels() const { return args_.channels; }
  KITCHEN_DEVICE float scale() const { return args_.scale; }
  KITCHEN_DEVICE int count() const { return count_; }
  KITCHEN_DEVICE const u8* keys(int tile) const { return args_.keys + tile_offset(tile); }
  KITCHEN_DEVICE const u8* values(int tile) const { return args_.values + tile_offset(tile); }

  KITCHEN_DEVICE const u8* values_beside(const u8* keys) const { return args_.values + (keys - args_.keys); }

  // A row outside the grid repeats the nearest.
  KITCHEN_DEVICE const u16* query(int row) const { return args_.q.row(batch_, head_, inside(place_of(row))); }

  KITCHEN_DEVICE u16* output(int row) const {
    const WindowArgs& args = reread(args_);
    const Point at = place_of(row), extent = {args.planes, args.tiles.extent.h, args.tiles.extent.w};
    return at.is_inside(extent) ? args.out.row(batch_, head_, at) : nullptr;
  }

  static KITCHEN_DEVICE void store_lse(int, float) {}

  KITCHEN_DEVICE void prepare(int tile) {
    const Point at = tile_at(tile);
    prepare_line(at);
    prepare_in_line(at.w - first_.w);
  }

  // The same in two steps, for a loop that takes a line of tiles at a time. They are packed end to end.
  KITCHEN_DEVICE int line_length() const { return along_w_.count; }
  KITCHEN_DEVICE void prepare_line(int first_tile) { prepare_line(tile_at(first_tile)); }

  KITCHEN_DEVICE void prepare_in_line(int index) {
    const int bits = tile_bits(args_.tiles.flat).w;
    visible_ =
        line_starts_ * run_of_bits(own_.w, ((first_.w + index) << bits) - args_.tiles.shift.w, bits, 0);
  }

  KITCHEN_DEVICE bool sees_any() const { return ballot(visible_); }
  static KITCHEN_DEVICE constexpr bool is_plain(int) { return true; }

  // A hidden product is replaced and not lowered, since it may be a NaN.
  KITCHEN_DEVICE void hide(Fragment* fragments, int first_row) const {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const u32 bits = shuffle(visible_, first_row - wave_row_ + Mma::row(r)) >> Mma::first_column();
#pragma unroll
      for (int i = 0; i < 2 * kLaneColumns; ++i) {
        float& score = fragments[i / kLaneColumns][r * kLaneColumns + i % kLaneColumns];
        score = kept_if_bit(score, -kInfinity, bits, i / kLaneColumns * 16 + i % kLaneColumns);
      }
    }
  }

  // A scale that is not positive has undone `hide`.
  KITCHEN_DEVICE void add_mask(Fragment* fragments, int, int first_row) const { hide(fragments, first_row); }

 private:
  static_assert(shape_for(D).rows == 128 && shape_for(D).keys == 32);

  struct Window {
    Span t, h, w;
  };

  // Divides a tile's number by a multiplication: RDNA's scalar unit cannot divide.
  struct Steps {
    u32 count, multiplier;

    Steps() = default;
    KITCHEN_DEVICE explicit Steps(u32 count) : count(count), multiplier(uniform(0x7fffffffu / count + 1)) {}

    KITCHEN_DEVICE int take(u32& number) const {
      const u32 quotient = u64(2 * number) * multiplier >> 32, remainder = number - quotient * count;
      number = quotient;
      return remainder;
    }
  };

  // 2^`each` bits for each of the 2^`bits` places from `first` on that lie in the span. At most 16 in all.
  static KITCHEN_DEVICE u32 run_of_bits(const Span& span, int first, int bits, int each) {
    const auto before = [&](int place) KITCHEN_INLINE {
      return 1u << (lesser(greater(place - first, 0), 1 << bits) << each);
    };
    return before(span.end) - before(span.first);
  }

  KITCHEN_DEVICE void prepare_line(const Point& tile) {
    const bool flat = args_.tiles.flat;
    const Point corner = args_.tiles.corner_of(tile), bits = tile_bits(flat);
    if (args_.listed) {
      const WindowArgs& args = reread(args_);
      const Point at = own_query();
      own_.h = window_of(at.h, args.rule_h, args.heights[corner.t], args.tiles.extent.h);
      own_.w = window_of(at.w, args.rule_w, args.widths[corner.t], args.tiles.extent.w);
    }
    const u32 planes = run_of_bits(own_.t, corner.t, bits.t, 0);
    if (flat) {
      line_starts_ = planes ? run_of_bits(own_.h, corner.h, bits.h, 0) * 0x204081u & 0x01010101u : 0;
    } else {
      line_starts_ = (run_of_bits(own_.h, corner.h, bits.h, 2) & 0x1111u) * (planes * 0x8001u & 0x10001u);
    }
  }

  KITCHEN_DEVICE Point place_of(int row) const { return corner_ + query_in_block(row, args_.tiles.flat); }

  KITCHEN_DEVICE Point inside(const Point& at) const {
    const Point& extent = args_.tiles.extent;
    return {lesser(at.t, args_.planes - 1), lesser(at.h, extent.h - 1), lesser(at.w, extent.w - 1)};
  }

  KITCHEN_DEVICE Point own_query() const {
    return inside(place_of(wave_row_ + opaque(lane_index()) % shape_for(D).wave_rows));
  }

  KITCHEN_DEVICE Window window_at(const Point& at) const {
    const Point &extent = args_.tiles.extent, &size = args_.size;
    return {window_of(at.t + extent.t - args_.planes, args_.rule_t, size.t, extent.t),
            window_of(at.h, args_.rule_h, size.h, extent.h), window_of(at.w, args_.rule_w, size.w, extent.w)};
  }

  KITCHEN_DEVICE Point tile_at(u32 tile) const {
    const int w = along_w_.take(tile), h = along_h_.take(tile);
    return first_ + Point{int(tile), h, w};
  }

  KITCHEN_DEVICE i64 tile_offset(int tile) const {
    const Point at = tile_at(tile), &across = args_.tiles.across;
    return u32(((first_plane_ + at.t) * across.h + at.h) * across.w + at.w) * i64(shape_for(D).tile_bytes());
  }

  const WindowArgs& args_;
  const int wave_row_;
  Point corner_, first_;  // the block's first query, and its first tile
  Steps along_h_, along_w_;
  u32 batch_, head_;
  int count_, first_plane_;  // the last is where the head's plane 0 would be packed
  Window own_;
  // A bit for each key of the tile that the lane's query sees, and for the first of each such row of keys.
  u32 visible_ = 0, line_starts_ = 0;
};

}  // namespace kitchen::attention::exact
