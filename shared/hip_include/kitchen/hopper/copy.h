// Hopper's copy engine (TMA), and the barriers in shared memory that report its progress.
#pragma once

#include "kitchen/hopper/tensor_map.h"
#include "kitchen/platform.h"

// KITCHEN_KERNEL whose blocks start in clusters of `cluster`, which can reach each other's shared memory.
#define KITCHEN_CLUSTER_KERNEL(name, threads, cluster, ...) \
  extern "C" __global__ __launch_bounds__(threads, 1)       \
      __cluster_dims__(cluster, 1, 1) void name(const __grid_constant__ __VA_ARGS__ args)

namespace kitchen::hopper {

// Its phase flips once the given number of arrivals, and all announced bytes, have come.
class Barrier {
 public:
  // One thread initializes, then calls publish_barriers(); all meet before the first use.
  KITCHEN_DEVICE void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  KITCHEN_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives at this barrier's twin in another block of the cluster, or in this one.
  KITCHEN_DEVICE void arrive_in_block(int rank) {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address()),
        "r"(rank)
        : "memory");
  }

  KITCHEN_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Returns once the phase of this parity is over. On a new barrier, parity 1 returns at once.
  KITCHEN_DEVICE void wait(int parity) {
    int over;
    do {
      asm volatile(
          "{ .reg .pred over; mbarrier.try_wait.parity.shared::cta.b64 over, [%1], %2;"
          "selp.b32 %0, 1, 0, over; }"
          : "=r"(over)
          : "r"(address()), "r"(parity)
          : "memory");
    } while (!over);
  }

  KITCHEN_DEVICE u32 address() const { return detail::shared_address(&state_); }

 private:
  u64 state_;
};

// A place in a ring of stages.
template <int Stages>
struct Cursor {
  int stage = 0, parity = 0;

  KITCHEN_DEVICE void advance() {
    if (++stage == Stages) stage = 0, parity ^= 1;
  }
};

KITCHEN_DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

KITCHEN_DEVICE void cluster_barrier() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Contiguous bytes; the size and both addresses are multiples of 16.
KITCHEN_DEVICE void copy_bytes(void* to, const void* from, int bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          detail::shared_address(to)),
      "l"(from), "r"(bytes), "r"(done.address())
      : "memory");
}

// The box that starts at these coordinates, innermost first. With `Blocks` above 1 it lands at the same place
// in that many blocks of the cluster, and counts on each one's barrier.
template <int Blocks = 1, int Rank>
KITCHEN_DEVICE void copy_box(void* to, const TensorMap& map, const int (&at)[Rank], Barrier& done) {
  const auto c = [&](int axis) KITCHEN_INLINE { return axis < Rank ? at[axis % Rank] : 0; };
#define KITCHEN_COPY_AS(rank, coordinates, multicast, mask)                                                  \
  asm volatile("cp.async.bulk.tensor." #rank                                                                 \
               "d.shared::cluster.global.mbarrier::complete_tx::bytes" multicast " [%0], [%1, {" coordinates \
               "}], [%2]" mask ";" ::"r"(detail::shared_address(to)),                                        \
               "l"(&map), "r"(done.address()), "h"(u16((1 << Blocks) - 1)), "r"(c(0)), "r"(c(1)), "r"(c(2)), \
               "r"(c(3)), "r"(c(4))                                                                          \
               : "memory")
#define KITCHEN_COPY(rank, coordinates)                                                  \
  if constexpr (Rank == rank && Blocks == 1) KITCHEN_COPY_AS(rank, coordinates, "", ""); \
  if constexpr (Rank == rank && Blocks > 1) KITCHEN_COPY_AS(rank, coordinates, ".multicast::cluster", ", %3")
  static_assert(Rank >= 2 && Rank <= 5);
  KITCHEN_COPY(2, "%4, %5");
  KITCHEN_COPY(3, "%4, %5, %6");
  KITCHEN_COPY(4, "%4, %5, %6, %7");
  KITCHEN_COPY(5, "%4, %5, %6, %7, %8");
#undef KITCHEN_COPY
#undef KITCHEN_COPY_AS
}

KITCHEN_DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

}  // namespace kitchen::hopper
