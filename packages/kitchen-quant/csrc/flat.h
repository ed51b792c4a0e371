// Elementwise work on contiguous tensors.
//
// The first waves take a run of 16 elements a thread, in 16-byte accesses. The rest take one element a
// thread: the tail, or all of a misaligned tensor. One body serves both, on quads, so that their results are
// the same.
#pragma once

#include "arguments.h"
#include "kitchen/floats.h"

namespace kitchen {

using Quad = Packed<float, 4>;

struct FlatRun {
  static constexpr int kQuads = kFlatRun / 4;
  using Floats = Packed<Quad, kQuads>;
  using Bytes = Packed<u32, kQuads>;
  i64 wave_run;  // the wave's first
  u32 runs;      // the wave's: lanes beyond them read the last one again, and write nothing
  i64 first;

  KITCHEN_DEVICE FlatRun(i64 wave_run, i64 all_runs)
      : wave_run(wave_run),
        runs(u32(lesser<i64>(all_runs - wave_run, kWaveSize))),
        first(wave_run * kFlatRun + lesser<u32>(lane_index(), runs - 1) * kFlatRun) {}

  KITCHEN_DEVICE Floats read(Dtype dtype, const void* base) const {
    return bit_cast<Floats>(load_floats<kFlatRun>(dtype, base, first));
  }
  KITCHEN_DEVICE Bytes read_bytes(const void* base) const {
    return load<Bytes>(static_cast<const u8*>(base) + first);
  }
  KITCHEN_DEVICE void write_bytes(void* base, const Bytes& bytes) const {
    if (u32(lane_index()) < runs) store(static_cast<u8*>(base) + first, bytes);
  }

  // The values belong to the run of lane `lane ^ flip`.
  KITCHEN_DEVICE void write(Dtype dtype, void* base, const Floats& values, u32 flip = 0) const {
    static KITCHEN_SHARED Chunk staging[kFlatThreads / kWaveSize][kWaveSize * kQuads];
    const auto floats = bit_cast<Packed<float, kFlatRun>>(values);
    if (dtype == Dtype::f32) {
      write_in_order(base, bit_cast<Packed<Chunk, 4>>(floats), staging[wave_index()], flip);
    } else {
      write_in_order(base, bit_cast<Packed<Chunk, 2>>(pack_all(dtype, floats)), staging[wave_index()], flip);
    }
  }

 private:
  // Passes through LDS so that each store fills whole cache lines. On an H100, lanes that stored their own
  // chunks reached 54% of the copy rate in fp32.
  template <int Chunks>
  KITCHEN_DEVICE void write_in_order(void* base, const Packed<Chunk, Chunks>& own, Chunk* staging,
                                     u32 flip) const {
    const auto without_conflicts = [](u32 chunk) KITCHEN_INLINE { return chunk ^ (chunk / 8 % Chunks); };
    const u32 lane = lane_index();
#pragma unroll
    for (int i = 0; i < Chunks; ++i) store(staging + without_conflicts((lane ^ flip) * Chunks + i), own[i]);
    wave_barrier();
    Chunk* const out = static_cast<Chunk*>(base) + wave_run * Chunks;
#pragma unroll
    for (int i = 0; i < Chunks; ++i) {
      const u32 chunk = i * kWaveSize + lane;
      const auto value = load<Chunk>(staging + without_conflicts(chunk));
      if (chunk < runs * Chunks) store(out + chunk, value);
    }
  }
};

// One element, in a quad that is otherwise zero.
struct FlatElement {
  static constexpr int kQuads = 1;
  using Floats = Packed<Quad, 1>;
  using Bytes = Packed<u32, 1>;
  i64 first;

  KITCHEN_DEVICE Floats read(Dtype dtype, const void* base) const {
    return {{{{load_float(dtype, base, first)}}}};
  }
  KITCHEN_DEVICE Bytes read_bytes(const void* base) const { return {{static_cast<const u8*>(base)[first]}}; }
  KITCHEN_DEVICE void write(Dtype dtype, void* base, const Floats& values) const {
    store_float(dtype, base, first, values[0][0]);
  }
  KITCHEN_DEVICE void write_bytes(void* base, const Bytes& bytes) const {
    static_cast<u8*>(base)[first] = u8(bytes[0]);
  }
};

KITCHEN_DEVICE i64 first_thread_of_wave(const FlatGrid& grid) {
  return grid.first_thread + (u32(block_x()) * kFlatThreads + wave_index() * kWaveSize);
}

// Calls body(FlatRun), body(FlatElement) or neither.
template <class Body>
KITCHEN_DEVICE void with_flat_share(const FlatGrid& grid, Body body) {
  const i64 wave = first_thread_of_wave(grid);
  if (wave < grid.runs) {
    body(FlatRun(wave, grid.runs));
    return;
  }
  const i64 element = grid.runs * kFlatRun + wave - round_up<u64>(grid.runs, kWaveSize) + lane_index();
  if (element < grid.elements) body(FlatElement{element});
}

}  // namespace kitchen
