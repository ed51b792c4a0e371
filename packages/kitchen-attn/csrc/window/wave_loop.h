// The loop of half/loop.h for waves that go their own ways.
//
// A wave sees only some of its block's keys, and would wait at the block's barriers for the others. Here it
// takes just its own tiles, straight from the cache into registers, some fragments ahead.
#pragma once

#include "half/output.h"
#include "half/queries.h"
#include "kitchen/platform/in_flight.h"

namespace kitchen::attention::exact {

template <Element E, int D, class Work>
KITCHEN_DEVICE void attend_apart(Work work, int wave_row) {
  constexpr int kRowGroups = shape_for(D).wave_rows / 16, kKeyGroups = shape_for(D).keys / 16;
  constexpr int kSteps = D / 16, kFragments = kKeyGroups * kSteps;
  constexpr int kRing = lesser(kFragments, kMostLoadsInFlight);
  if (!work.exists()) return;

  Mma::Right ring[kRing];
  // Fragments count through a tile's K and V, and on into the next tile's K.
  const u8* tiles[3] = {nullptr, nullptr, work.keys(0)};
  const auto fetch = [&](int turn) KITCHEN_INLINE {
    const int fragment = turn % kKeyGroups * kSteps + turn % kFragments / kKeyGroups;
    const u32 own = lane_index() * sizeof(Chunk);
    ring[turn % kRing] = load<Mma::Right>(tiles[turn / kFragments] + own + fragment * kFragmentBytes);
  };
  const auto for_each_fragment = [&](int first, auto body) KITCHEN_INLINE {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      body(i / kKeyGroups, i % kKeyGroups, ring[i % kRing]);
      fetch(first + i + kRing);
      schedule_barrier();
    }
  };
#pragma unroll
  for (int i = 0; i < kRing; ++i) fetch(2 * kFragments + i);

  const Scale scale(work.scale());
  Softmax<E, kKeyGroups, kSteps> rows[kRowGroups];
  Queries<E, kSteps, 0> q[kRowGroups];
#pragma unroll
  for (int g = 0; g < kRowGroups; ++g) {
    rows[g].total = q[g].read([&](int row) KITCHEN_INLINE { return work.query(wave_row + 16 * g + row); },
                              work.channels());
  }

#pragma unroll 1
  for (int tile = 0, in_line = 0; tile < work.count(); ++tile) {
    tiles[0] = tiles[2], tiles[1] = work.values_beside(tiles[0]), tiles[2] += shape_for(D).tile_bytes();
    if (in_line == 0) work.prepare_line(tile);
    work.prepare_in_line(in_line);
    if (++in_line == work.line_length())
      in_line = 0, tiles[2] = work.keys(lesser(tile + 1, work.count() - 1));
    Fragment products[kRowGroups][kKeyGroups] = {};
    for_each_fragment(0, [&](int step, int group, const Mma::Right& keys) KITCHEN_INLINE {
#pragma unroll
      for (int g = 0; g < kRowGroups; ++g) Mma::multiply<E>(products[g][group], q[g].operand(step), keys);
    });
    SumHalves weights[kRowGroups][kKeyGroups];
#pragma unroll
    for (int g = 0; g < kRowGroups; ++g) {
      work.hide(products[g], wave_row + 16 * g);
      rows[g].weigh(weights[g], products[g], scale, tile > 0,
                    [&](auto& scores) KITCHEN_INLINE { work.add_mask(scores, tile, wave_row + 16 * g); });
    }
    for_each_fragment(kFragments, [&](int step, int group, const Mma::Right& values) KITCHEN_INLINE {
#pragma unroll
      for (int g = 0; g < kRowGroups; ++g) {
        Mma::multiply<E>(rows[g].sums[step], Mma::halves_to_left(weights[g][group]), values);
      }
    });
  }
#pragma unroll
  for (int g = 0; g < kRowGroups; ++g) write_rows(rows[g], work, wave_row + 16 * g, 0, kSteps);
}

}  // namespace kitchen::attention::exact
