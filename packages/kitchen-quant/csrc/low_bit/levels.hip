// The quantizer of W3A8 to W6A8: kitchen_core/_ops/quant/levels_reference.py, operation for operation.
//
// A wave goes along its row twice, a run to a lane. The first pass fits each group's span, and the largest
// value of them all gives the row's scale. The second rounds the spans to steps, and chooses the codes.
#include "codes.h"
#include "kitchen/formats/fp8.h"
#include "low_bit/args.h"
#include "rotation.h"

namespace kitchen {
namespace {

using Run = Packed<float, kPackedRun>;
constexpr float kFloor = 1e-8f;

template <class Make>
KITCHEN_DEVICE Run run_of(Make make) {
  Run run;
#pragma unroll
  for (int i = 0; i < kPackedRun; ++i) run[i] = make(i);
  return run;
}

// Neighbours first, as a balanced tree.
template <class Term, class Combine>
KITCHEN_DEVICE float over_group(const LevelArgs& args, Term term, Combine combine) {
  Run run = run_of(term);
#pragma unroll
  for (int i = 0; i < kPackedRun - 1; ++i)
    run[i] = combine(run[2 * i % kPackedRun], run[2 * i % kPackedRun + 1]);
  float total = run[kPackedRun - 2];
  static_for<4>([&](auto level) KITCHEN_INLINE {
    constexpr int kApart = 1 << decltype(level)::value;
    if (args.group_runs > kApart) total = combine(total, shuffle_xor<kApart>(total));
  });
  return total;
}

class Row {
 public:
  KITCHEN_DEVICE Row(const LevelArgs& args, u32 row) : args_(args), row_(row) {}

  // The row's scale. It is a NaN if any value is not finite.
  KITCHEN_DEVICE float fit_spans() const {
    float peak = 0.0f;
#pragma unroll 1
    for (u32 first = 0; first < args_.runs; first += kWaveSize) {
      const u32 run = own_run(first);
      const Run v = read(run);
      const float largest =
          over_group(args_, [&](int i) KITCHEN_INLINE { return fabs(v[i]); }, MaxMagnitude{});
      float span = fmax(args_.codebook ? largest : largest / top(), kFloor);
#pragma unroll 1
      for (int round = is_plain() ? 2 : 0;; ++round) {
        const Run t = nearest_levels(v, 1.0f / span);
        if (round == 2) {
#pragma unroll
          for (float level : t.values) peak = max_magnitude(peak, span * level);
          break;
        }
        const float squares = over_group(args_, [&](int i) KITCHEN_INLINE { return t[i] * t[i]; }, Sum{});
        const float products = over_group(args_, [&](int i) KITCHEN_INLINE { return v[i] * t[i]; }, Sum{});
        span = fmax(products / fmax(squares, kFloor), kFloor);
      }
      peak = is_finite(largest) ? peak : kNan;
      if (first + lane_index() < args_.runs) args_.spans[index(run)] = span;
    }
    peak = reduce_lanes(peak, MaxMagnitude{});
    return is_finite(peak) ? fmax(peak / 127.0f, kFloor) : kNan;
  }

  KITCHEN_DEVICE void write_codes(float row_scale) const {
    const bool finite = row_scale == row_scale;
    const Noise noise(args_.seed, row_);
#pragma unroll 1
    for (u32 first = 0; first < args_.runs; first += kWaveSize) {
      const u32 run = own_run(first), place = rotated_column(run * kPackedRun, args_.group_size) / kPackedRun;
      const bool owns = first + lane_index() < args_.runs;
      const float span = finite && owns ? args_.spans[index(run)] : 1.0f;
      const float inverse = 1.0f / (is_plain() ? span : row_scale);
      const Run v = read(run);
      const Run y = run_of([&](int i) KITCHEN_INLINE { return finite ? v[i] * inverse : 0.0f; });
      const u32 stored = stored_step(finite ? span / row_scale : 1.0f);

      u32 best = stored;
      float least = kInfinity;
      Run codes;
#pragma unroll 1
      for (int attempt = args_.searches ? 0 : 3; attempt <= 3; ++attempt) {
        const u32 tried = attempt == 3 ? best : attempt == 0 ? stored : neighbour(stored, attempt == 2);
        const bool stochastic = attempt == 3 && args_.seed;
        Run bars = run_of([](int) KITCHEN_INLINE { return 0.5f; });
        if (stochastic) bars = run_of([&](int i) KITCHEN_INLINE { return noise(place * kPackedRun + i); });
        const Run decoded = choose(codes, y, value_of(tried), bars, stochastic);
        const float error = over_group(
            args_, [&](int i) KITCHEN_INLINE { return (y[i] - decoded[i]) * (y[i] - decoded[i]); }, Sum{});
        if (error < least) least = error, best = tried;
      }
      if (owns) write(place, pack_run(codes), best);
    }
  }

 private:
  KITCHEN_DEVICE bool is_plain() const { return args_.bits == 4 && !args_.codebook; }
  KITCHEN_DEVICE float top() const { return float((1 << (args_.bits - 1)) - 1); }
  KITCHEN_DEVICE u64 index(u32 run) const { return u64(row_) * args_.runs + run; }

  // Beyond the row's end, a lane has a copy from its first groups.
  KITCHEN_DEVICE u32 own_run(u32 first) const {
    const u32 run = first + lane_index();
    return run < args_.runs ? run : run & (greater(args_.group_size / kPackedRun, args_.group_runs) - 1);
  }

  KITCHEN_DEVICE Run read(u32 run) const {
    Run values = load_floats<kPackedRun>(args_.dtype, args_.x, index(run) * kPackedRun);
    rotate_across_lanes(values, args_.group_size);
    return values;
  }

  KITCHEN_DEVICE Run nearest_levels(const Run& v, float inverse) const {
    const Run y = run_of([&](int i) KITCHEN_INLINE { return v[i] * inverse; });
    if (!args_.codebook)
      return run_of([&](int i) KITCHEN_INLINE { return clamp_code(round_even(y[i]), top()); });
    Run levels = run_of([&](int) KITCHEN_INLINE { return args_.codebook[0]; });
#pragma unroll 1
    for (int code = 1; code < 1 << args_.bits; ++code) {
      const float level = args_.codebook[code], bar = (args_.codebook[code - 1] + level) * 0.5f;
      levels = run_of([&](int i) KITCHEN_INLINE { return y[i] > bar ? level : levels[i]; });
    }
    return levels;
  }

  // A step is handled as the bits that are stored.
  KITCHEN_DEVICE u32 stored_step(float step) const {
    return args_.narrow_steps ? Fp8<Dtype::e4m3>::encode({{step}}) : bit_cast<u32>(step);
  }

  KITCHEN_DEVICE float value_of(u32 stored) const {
    return args_.narrow_steps ? Fp8<Dtype::e4m3>::decode(stored)[0] : bit_cast<float>(stored);
  }

  KITCHEN_DEVICE u32 neighbour(u32 stored, bool higher) const {
    if (args_.narrow_steps) return lesser(greater(int(stored) + (higher ? 1 : -1), 1), 126);
    return bit_cast<u32>(bit_cast<float>(stored) * (higher ? 1.03f : 0.97f));
  }

  // Of the decoded values on either side, y takes the upper if it is more than `bars` of the way there.
  KITCHEN_DEVICE Run choose(Run& codes, const Run& y, float step, const Run& bars, bool stochastic) const {
    const auto decode = [&](float level) KITCHEN_INLINE { return clamp_code(round_even(level * step)); };
    Run decoded = {};
    if (is_plain()) {
      codes = run_of([&](int i) KITCHEN_INLINE {
        return 8.0f + clamp_code(stochastic ? floor(y[i] + bars[i]) : round_even(y[i]), 7.0f);
      });
    } else if (args_.codebook) {
      float lower = decode(args_.codebook[0]);
      codes = {}, decoded = run_of([&](int) KITCHEN_INLINE { return lower; });
#pragma unroll 1
      for (int code = 1; code < 1 << args_.bits; ++code) {
        const float upper = decode(args_.codebook[code]);
#pragma unroll
        for (int i = 0; i < kPackedRun; ++i) {
          if (y[i] > lower + (upper - lower) * bars[i]) codes[i] = float(code), decoded[i] = upper;
        }
        lower = upper;
      }
    } else {
      const float inverse = step > 0.0f ? 1.0f / step : 0.0f;
#pragma unroll
      for (int i = 0; i < kPackedRun; ++i) {
        // Below 1, several levels decode alike, and every whole number is among them.
        const float wanted = stochastic && step < 1.0f ? floor(y[i] + bars[i]) : y[i];
        float level = floor(wanted * inverse);
        level += float(int(wanted > decode(level + 1.0f)) - int(wanted < decode(level)));
        level = fmin(fmax(level, -top()), top() - 1.0f);
        const float lower = decode(level), upper = decode(level + 1.0f);
        const bool rises = wanted > lower + (upper - lower) * bars[i];
        codes[i] = level + top() + (rises ? 2.0f : 1.0f), decoded[i] = rises ? upper : lower;
      }
    }
    return decoded;
  }

  // `Bits` of each code, from bit `first` on.
  template <int Bits>
  static KITCHEN_DEVICE u32 plane(const Chunk& codes, int first) {
    u32 word = 0;
#pragma unroll
    for (int i = 0; i < kPackedRun; ++i)
      word |= (codes[i / 4] >> first >> i % 4 * 8 & ((1 << Bits) - 1)) << Bits * i;
    return word;
  }

  KITCHEN_DEVICE void write(u32 run, const Chunk& codes, u32 step) const {
    u8* const row = args_.codes + index(0) * (2 * args_.bits);
    const int low_bits = args_.bits == 3 ? 2 : 4;
    if (low_bits == 4) store(row + 8 * run, pack_nibbles(codes));
    u8* const high = row + 2 * low_bits * args_.runs;
    if (args_.bits % 3 == 0) store((low_bits == 2 ? row : high) + 4 * run, plane<2>(codes, low_bits & 4));
    if (args_.bits % 2) store(high + 2 * run, u16(plane<1>(codes, low_bits)));
    if (run & (args_.group_runs - 1)) return;
    const u64 group = index(run) >> lowest_bit(args_.group_runs);
    if (args_.narrow_steps) {
      static_cast<u8*>(args_.steps)[group] = u8(step);
    } else {
      static_cast<u32*>(args_.steps)[group] = step;
    }
  }

  const LevelArgs& args_;
  const u32 row_;
};

}  // namespace

KITCHEN_KERNEL(quantize_levels, kLevelRows* kWaveSize, 3, LevelArgs) {
  const u32 index = block_x() * kLevelRows + wave_index();
  if (index >= args.rows) return;
  const Row row(args, index);
  const float scale = row.fit_spans();
  if (lane_index() == 0) args.row_scales[index] = scale;
  row.write_codes(scale);
}

}  // namespace kitchen
