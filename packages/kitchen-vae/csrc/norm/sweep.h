// A thread's part of a Sweep, and its loads and stores.
#pragma once

#include "kitchen/floats.h"
#include "norm/args.h"

namespace kitchen::vae {

template <int N>
struct Walker {
  int item, frame, block;  // of the block
  int run, row;            // of the thread, in the block
  int channel;
  bool live;
  int pixel, end;  // the next pixel, and the end of the block's
  int y, x;

  KITCHEN_DEVICE Walker(const Sweep& sweep, u32 index) : step_(sweep.rows), width_(sweep.width.value) {
    block = sweep.frame_blocks.take(index);
    frame = sweep.frames.take(index);
    item = index;
    u32 rest = thread_index();
    run = sweep.runs.take(rest);
    row = rest;
    channel = (block_y() * kNormThreads + run) * N;
    live = row < sweep.rows && channel < sweep.channels;
    channel = lesser(channel, sweep.channels - N);
    end = lesser((block + 1) * sweep.block_pixels, sweep.pixels);
    rest = pixel = block * sweep.block_pixels + row;
    x = sweep.width.take(rest);
    y = rest;
    rest = step_;
    x_step_ = sweep.width.take(rest);
    y_step_ = rest;
  }

  KITCHEN_DEVICE bool here() const { return live && pixel < end; }
  // The same in every thread of the block.
  KITCHEN_DEVICE bool block_has_more() const { return uniform(pixel - row) < end; }

  KITCHEN_DEVICE void advance() {
    pixel += step_, x += x_step_, y += y_step_;
    if (x >= width_) x -= width_, ++y;
  }

 private:
  int step_, width_, x_step_, y_step_;
};

// N channels as they lie in memory. Widening them later lets several loads be in flight together.
template <int N>
struct RawRun {
  Packed<u32, N> words = {};

  KITCHEN_DEVICE void read(Dtype dtype, const u8* address) {
    if (dtype == Dtype::f32) {
      words = load<Packed<u32, N>>(address);
    } else if constexpr (N == 1) {
      words[0] = load<u16>(address);
    } else {
      const auto pairs = load<Packed<u32, N / 2>>(address);
#pragma unroll
      for (int i = 0; i < N / 2; ++i) words[i] = pairs[i];
    }
  }

  KITCHEN_DEVICE Packed<float, N> widen(Dtype dtype) const {
    if (dtype == Dtype::f32) return bit_cast<Packed<float, N>>(words);
    if constexpr (N == 1) {
      return {unpack(dtype, words[0], 0)};
    } else {
      Packed<u32, N / 2> pairs;
#pragma unroll
      for (int i = 0; i < N / 2; ++i) pairs[i] = words[i];
      return unpack_all<N>(dtype, pairs);
    }
  }
};

template <int N>
KITCHEN_DEVICE void write_run(Dtype dtype, u8* address, const Packed<float, N>& values) {
  if constexpr (N == 1) {
    store_float(dtype, address, 0, values[0]);
  } else {
    store_floats(dtype, address, 0, values);
  }
}

}  // namespace kitchen::vae

// One wide kernel for each dtype, and one for any number of channels. Each calls body<N>(args, dtype).
#define KITCHEN_SWEEP_KERNELS(name, body, Arguments)                                             \
  KITCHEN_KERNEL(name##_f32, kNormThreads, 2, Arguments) { body<kWideRun>(args, Dtype::f32); }   \
  KITCHEN_KERNEL(name##_f16, kNormThreads, 3, Arguments) { body<kWideRun>(args, Dtype::f16); }   \
  KITCHEN_KERNEL(name##_bf16, kNormThreads, 3, Arguments) { body<kWideRun>(args, Dtype::bf16); } \
  KITCHEN_KERNEL(name##_any, kNormThreads, 3, Arguments) { body<1>(args, args.dtype); }
