// A norm over each row, then out = norm * (1 + factor) + addend, or norm * factor * gate + addend.
#include "rows.h"

namespace kitchen {

namespace {

constexpr int kRun = kNormRun;
using Thread = RowThread<kRun>;

// The norm is (x - mean) * inverse.
struct Statistics {
  float mean, inverse;
};

class MeanSquare {
 public:
  KITCHEN_DEVICE void add(const RowGrid& grid, const Columns& columns, const Share<kRun>& x) {
    squares_ += sum_of_squares(x, columns, grid.width);
  }

  KITCHEN_DEVICE Statistics finish(const Thread& thread, float eps) const {
    static KITCHEN_SHARED Thread::Partials partials;
    thread.post(partials, squares_, Sum{});
    block_barrier();
    return {0.0f, inverse_root_mean(thread.gather(partials, Sum{}), thread.grid.true_width, eps)};
  }

 private:
  float squares_ = 0.0f;
};

// A thread sums the distances from the mean of its first run, so that a large mean cancels nothing.
template <bool MayBeRagged>
class MeanAndVariance {
 public:
  KITCHEN_DEVICE void add(const RowGrid& grid, const Columns& columns, const Share<kRun>& x) {
#pragma unroll
    for (int stripe = 0; stripe < kStripes; ++stripe) {
      const int live = lesser(greater(int(grid.true_width - columns[stripe]), 0), kRun);
      if (stripe == 0 && count_ == 0) {
        origin_ = sum_of(x[0]) * (MayBeRagged ? fast_rcp(float(greater(live, 1))) : 1.0f / kRun);
      }
      Packed<float, kRun> distances;
#pragma unroll
      for (int i = 0; i < kRun; ++i) distances[i] = MayBeRagged && i >= live ? 0.0f : x[stripe][i] - origin_;
      const float sum = settled(sum_of(distances)), squares = settled(sum_of_squares(distances));
      sum_ += live ? sum : 0.0f;
      squares_ += live ? squares : 0.0f;
      count_ += live;
    }
  }

  KITCHEN_DEVICE Statistics finish(const Thread& thread, float eps) const {
    static KITCHEN_SHARED Thread::Partials partials[2];
    const u32 width = thread.grid.true_width;
    const float count = float(count_);
    thread.post(partials[0], fma(count, origin_, sum_), Sum{});
    block_barrier();
    const float mean = thread.gather(partials[0], Sum{}) / float(width), offset = origin_ - mean;
    thread.post(partials[1], fma(offset, fma(count, offset, 2.0f * sum_), squares_), Sum{});
    block_barrier();
    return {mean, inverse_root_mean(thread.gather(partials[1], Sum{}), width, eps)};
  }

 private:
  float origin_ = 0.0f, sum_ = 0.0f, squares_ = 0.0f;
  int count_ = 0;
};

template <class Accumulator, bool Gated, bool ManySteps>
KITCHEN_DEVICE void normalize(const NormArgs& args) {
  const Thread thread(args.grid);
  const u8* const row = thread.start_of_row(args.x);
  Accumulator accumulator;
  Statistics statistics = {};

  thread.there_and_back<ManySteps>([&](u32 step, bool gathering, bool turning, bool storing) KITCHEN_INLINE {
    const Columns columns = thread.columns(step);
    // A residual comes from memory, so it is fetched beside x. A shift comes from the cache: on an H100,
    // fetching it early was up to 8% slower.
    Prefetched<kRun> residual;
    if (Gated && storing) residual.fetch(args.addend.dtype, thread.start_of_row(args.addend), columns);
    Share<kRun> x = read_share<kRun>(args.x.dtype, row, columns);
    if (gathering) accumulator.add(args.grid, columns, x);
    if (turning) statistics = accumulator.finish(thread, args.eps);
    if (!storing) return;

    combine_with(x, args.factor.dtype, thread.start_of_row(args.factor), columns,
                 [&](float value, float factor) KITCHEN_INLINE {
                   return (value - statistics.mean) * statistics.inverse * (Gated ? factor : 1.0f + factor);
                 });
    if constexpr (Gated) {
      combine_with(x, args.gate.dtype, thread.start_of_row(args.gate), columns,
                   [](float value, float gate) KITCHEN_INLINE { return value * gate; });
    }
    const u8* const addends = thread.start_of_row(args.addend);
    u8* const out = args.out + u64(thread.row) * args.grid.width * size_of(args.x.dtype);
#pragma unroll
    for (int stripe = 0; stripe < kStripes; ++stripe) {
      const auto addend = Gated ? residual.get(args.addend.dtype, addends, columns, stripe)
                                : load_floats<kRun>(args.addend.dtype, addends, columns.read[stripe]);
#pragma unroll
      for (int i = 0; i < kRun; ++i) x[stripe][i] += addend[i];
      if (thread.owns(columns[stripe])) store_floats(args.x.dtype, out, columns[stripe], x[stripe]);
    }
  });
}

}  // namespace

#define KITCHEN_NORM(name, registers, ...) \
  KITCHEN_KERNEL_UP_TO(name, kMostRowThreads, registers, NormArgs) { normalize<__VA_ARGS__>(args); }

KITCHEN_NORM(adaln, 64, MeanAndVariance<false>, false, false)
KITCHEN_NORM(rms_adaln, 64, MeanSquare, false, false)
KITCHEN_NORM(rms_gated_residual, 80, MeanSquare, true, false)
// For rows that are ragged, or take many steps.
KITCHEN_NORM(adaln_any, 128, MeanAndVariance<true>, false, true)
KITCHEN_NORM(rms_adaln_any, 128, MeanSquare, false, true)
KITCHEN_NORM(rms_gated_residual_any, 128, MeanSquare, true, true)

}  // namespace kitchen
