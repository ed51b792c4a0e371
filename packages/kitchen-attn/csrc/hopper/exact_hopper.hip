// Exact attention with Hopper's wgmma, on Q, K and V as they lie in memory. The softmax is the portable one.
//
// Blocks are persistent, and one thread copies. The groups that multiply have 64 queries each, and take
// turns: one runs its products with a tile of K and the last tile of V while the others make their weights.
// Without the turns it is a fifth slower. The widest heads' sums take two groups, which both make the scores.
#include "half/softmax.h"
#include "hopper/exact_args.h"
#include "hopper/fragments.h"
#include "kitchen/hopper/copy.h"

namespace kitchen::attention::exact {

using namespace hopper;

template <Element E, int D>
class HopperLoop {
 public:
  static KITCHEN_DEVICE void run(const HopperArgs& args) {
    Shared& shared = large_shared<Shared>();
    static_assert(sizeof(Shared) <= hopper_shape_for(D).shared_bytes());
    if (thread_index() == 0) {
      shared.q.initialize(), shared.k.initialize(), shared.v.initialize();
      publish_barriers();
    }
    block_barrier();
    if (thread_index() >= kGroups * kGroupThreads) {
      shrink_registers<kGroups == 2 ? 24 : 32>();
      if (thread_index() == kGroups * kGroupThreads) copy_tiles(args, shared);
    } else {
      grow_registers<kGroups == 2 ? 240 : 160>();
      attend(args, shared);
    }
  }

 private:
  static constexpr int kGroups = hopper_shape_for(D).groups, kRows = hopper_shape_for(D).rows();
  static constexpr int kStages = hopper_shape_for(D).stages, kQueryStages = hopper_shape_for(D).query_stages;
  static constexpr int kKeys = hopper_shape_for(D).keys, kSlices = hopper_shape_for(D).slices,
                       kPanelBytes = HopperShape::kPanelBytes;
  static constexpr int kPanels = 2 * D / kPanelBytes, kKeyGroups = kKeys / 16, kSteps = D / 16 / kSlices;

  using Rows = Softmax<E, kKeyGroups, kSteps, true>;

  template <int Stages>
  struct Ring {
    Barrier full[Stages], empty[Stages];

    KITCHEN_DEVICE void initialize() {
      for (int i = 0; i < Stages; ++i) full[i].initialize(1), empty[i].initialize(4 * kGroups);
    }

    KITCHEN_DEVICE void await(const Cursor<Stages>& cursor) { full[cursor.stage].wait(cursor.parity); }

    KITCHEN_DEVICE void release(Cursor<Stages>& cursor) {
      if (lane_index() == 0) empty[cursor.stage].arrive();
      cursor.advance();
    }
  };

  struct Shared {
    u8 queries[kQueryStages][kPanels][kRows][kPanelBytes];
    u8 keys[kStages][kPanels][kKeys][kPanelBytes], values[kStages][kPanels][kKeys][kPanelBytes];
    Ring<kQueryStages> q;
    Ring<kStages> k, v;
  };

  // Calls body(batch, head, first row).
  template <class Body>
  static KITCHEN_DEVICE void for_each_item(const HopperArgs& args, Body body) {
    const u32 each = ceil_div(args.rows, kRows);
#pragma unroll 1
    for (u32 item = args.first_item + block_x(); item < args.end_item; item += args.blocks) {
      body(int(item / each / args.heads), int(item / each % args.heads), int(item % each * kRows));
    }
  }

  static KITCHEN_DEVICE void copy_tiles(const HopperArgs& args, Shared& shared) {
    Cursor<kQueryStages> q;
    Cursor<kStages> k, v;
    for_each_item(args, [&](int batch, int head, int first_row) KITCHEN_INLINE {
      const auto copy = [&](auto& tiles, auto& ring, auto& cursor, const TensorMap& map,
                            int row) KITCHEN_INLINE {
        Barrier& full = ring.full[cursor.stage];
        ring.empty[cursor.stage].wait(cursor.parity ^ 1);
        full.arrive_expecting(sizeof(tiles[0]));
#pragma unroll
        for (int i = 0; i < kPanels; ++i) {
          copy_box(tiles[cursor.stage][i], map, {i * kPanelBytes, row, head, batch}, full);
        }
        cursor.advance();
      };
      copy(shared.queries, shared.q, q, args.q, first_row);
      head /= args.heads / args.key_heads;
      copy(shared.keys, shared.k, k, args.k, 0);
#pragma unroll 1
      for (int key = 0; key < args.key_rows; key += kKeys) {
        if (key + kKeys < args.key_rows) copy(shared.keys, shared.k, k, args.k, key + kKeys);
        copy(shared.values, shared.v, v, args.v, key);
      }
    });
  }

  static KITCHEN_DEVICE void take_turn(int group) {
    asm volatile("bar.sync %0, %1;" ::"r"(group + 1), "n"(2 * kGroupThreads) : "memory");
  }

  static KITCHEN_DEVICE void pass_turn(int group) {
    asm volatile("bar.arrive %0, %1;" ::"r"((group + 1) % kGroups + 1), "n"(2 * kGroupThreads) : "memory");
  }

  static KITCHEN_DEVICE void attend(const HopperArgs& args, Shared& shared) {
    const int group = shuffle(thread_index() / kGroupThreads, 0);
    const int own_row = group / kSlices * 64, slice = group % kSlices;
    const Scale scale(args.scale);
    Cursor<kQueryStages> q;
    Cursor<kStages> k, v;
    if (group == kGroups - 1) pass_turn(group);
    for_each_item(args, [&](int batch, int head, int first_row) KITCHEN_INLINE {
      Rows rows;
      SumHalves weights[kKeyGroups];
      Fragment products[kKeyGroups];

      const auto turn = [&](auto with_keys, auto with_values) KITCHEN_INLINE {
        float scores[8 * kKeyGroups], sums[8 * kSteps];
        if constexpr (with_keys) shared.k.await(k);
        if constexpr (with_values) shared.v.await(v), from_fragments(sums, rows.sums), pin(sums);
        take_turn(group);
        begin_multiplies();
        if constexpr (with_keys) {
#pragma unroll
          for (int i = 0; i < D / 16; ++i) {
            multiply<E>(scores, describe<kPanelBytes>(shared.queries[q.stage][i / 4][own_row], i % 4),
                        describe<kPanelBytes>(shared.keys[k.stage][i / 4], i % 4), i > 0);
          }
        }
        if constexpr (with_values) {
#pragma unroll
          for (int i = 0; i < kKeyGroups; ++i) {
            multiply_transposed<E>(
                sums, Mma::halves_to_left(weights[i]),
                describe_transposed(shared.values[v.stage][slice * kPanels / kSlices][16 * i],
                                    kKeys * kPanelBytes));
          }
        }
        commit_multiplies();
        pass_turn(group);
        wait_for_multiplies<0>();
        if constexpr (with_keys) pin(scores), to_fragments(products, scores), shared.k.release(k);
        if constexpr (with_values) pin(sums), to_fragments(rows.sums, sums), shared.v.release(v);
      };
      const auto weigh = [&](int first_key, bool plain) KITCHEN_INLINE {
        rows.weigh(weights, products, scale, plain, [&](auto& scores) KITCHEN_INLINE {
          const int left = args.key_rows - first_key - lane_index() % 4 * 2;
#pragma unroll
          for (int i = 0; i < 8 * kKeyGroups; ++i) {
            float& score = scores[i / 8][i % 8];
            score = column_of(i / 8, i % 8) < left ? fma(score, 0.0f, score) : -kInfinity;
          }
        });
      };

      shared.q.await(q);
      turn(Constant<true>{}, Constant<false>{});
#pragma unroll 1
      for (int key = 0;; key += kKeys) {
        weigh(key, key > 0 && key + kKeys <= args.key_rows);
        if (key + kKeys >= args.key_rows) break;
        turn(Constant<true>{}, Constant<true>{});
      }
      shared.q.release(q);
      turn(Constant<false>{}, Constant<true>{});
      write_rows(args, rows, batch, head, first_row + own_row + wave_index() % 4 * 16, 16 * kSteps * slice);
    });
  }

  static KITCHEN_DEVICE void write_rows(const HopperArgs& args, const Rows& rows, int batch, int head,
                                        int first_row, int first_channel) {
    const View& out = args.out;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const auto [factor, lse] = rows.finish(r);
      const int row = first_row + Mma::row(r);
      if (args.lse && row < args.rows && first_channel + lane_index() % 4 == 0) {
        args.lse[(i64(batch) * args.heads + head) * args.rows + row] = lse;
      }
      u16* const to = static_cast<u16*>(out.data) + batch * out.batch_stride + head * out.head_stride +
                      row * out.row_stride;
      // Neighbours swap pairs, so that a row's four lanes fill a 32-byte sector.
      const bool odd = lane_index() % 2;
      const int channel = first_channel + 8 * odd + (lane_index() & 2) * 2;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const float* sums = rows.sums[step].values + r * kLaneColumns;
        const u32 low = pack(dtype_of(E), sums[0] * factor, sums[1] * factor);
        const u32 high = pack(dtype_of(E), sums[2] * factor, sums[3] * factor);
        const u32 other = shuffle_xor<1>(odd ? low : high);
        if (row < args.rows && 16 * step + channel < args.channels) {
          store(to + 16 * step + channel, Packed<u32, 2>{{odd ? other : low, odd ? high : other}});
        }
      }
    }
  }
};

#define KITCHEN_DEFINE(element, D)                                                             \
  KITCHEN_KERNEL(exact_hopper_##element##_##D, hopper_shape_for(D).threads(), 1, HopperArgs) { \
    HopperLoop<Element::element, D>::run(args);                                                \
  }
KITCHEN_DEFINE(f16, 64)
KITCHEN_DEFINE(f16, 128)
KITCHEN_DEFINE(f16, 512)
KITCHEN_DEFINE(bf16, 64)
KITCHEN_DEFINE(bf16, 128)
KITCHEN_DEFINE(bf16, 512)

}  // namespace kitchen::attention::exact
