// Hopper's asynchronous matrix instruction. Four waves, a "group", multiply 64 rows by N columns.
//
// Wave w holds rows 16 w to 16 w + 15. Of those, lane l's element i is at row l / 4 + 8 * (i / 2 % 2) and
// column 8 * (i / 4) + 2 * (l % 4) + i % 2.
#pragma once

#include "kitchen/mma/elements.h"

namespace kitchen::hopper {

constexpr int kGroupThreads = 4 * kWaveSize;

// block_barrier() among the threads of one group.
KITCHEN_DEVICE void group_barrier(int group) {
  asm volatile("bar.sync %0, %1;" ::"r"(group + 1), "n"(kGroupThreads) : "memory");
}

// Describes 32 bytes, from byte 32 * slice on, of each row of a SharedTile whose rows are 32, 64 or 128
// bytes. The tile is aligned to eight rows.
template <int RowBytes>
KITCHEN_DEVICE u64 describe(const void* first_row, int slice) {
  static_assert(RowBytes == 32 || RowBytes == 64 || RowBytes == 128);
  constexpr u64 kSwizzle = RowBytes == 128 ? 1 : RowBytes == 64 ? 2 : 3;
  constexpr u64 kFixed = kSwizzle << 62 | u64(8 * RowBytes / 16) << 32 | 1 << 16;
  return kFixed | ((detail::shared_address(first_row) & 0x3ffff) / 16 + 2 * slice);
}

// Describes 16 rows of 16-bit numbers as the depth, for multiply_transposed. The columns come in SharedTiles
// with rows of 128 bytes, `panel_bytes` apart.
KITCHEN_DEVICE u64 describe_transposed(const void* first_row, u32 panel_bytes) {
  return describe<128>(first_row, 0) + ((panel_bytes / 16 - 1) << 16);
}

// Before the first multiply, and after other instructions have touched its registers.
KITCHEN_DEVICE void begin_multiplies() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
KITCHEN_DEVICE void commit_multiplies() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int StillPending>
KITCHEN_DEVICE void wait_for_multiplies() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(StillPending) : "memory");
}

// Keeps the compiler from using the sums before this point: it cannot see that a wait writes them.
template <int Count>
KITCHEN_DEVICE void pin(i32 (&sums)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(sums[i])::"memory");
}

template <int Count>
KITCHEN_DEVICE void pin(float (&sums)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// A group that only copies hands its registers to those that multiply.
template <int Registers>
KITCHEN_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
KITCHEN_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// clang-format off
#define KITCHEN_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define KITCHEN_NAMES_32 KITCHEN_NAMES_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define KITCHEN_NAMES_48 KITCHEN_NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define KITCHEN_NAMES_64 KITCHEN_NAMES_48 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define KITCHEN_NAMES_128 KITCHEN_NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define KITCHEN_SUMS_4(c, i) c(sums[i]), c(sums[i + 1]), c(sums[i + 2]), c(sums[i + 3])
#define KITCHEN_SUMS_16(c, i) \
  KITCHEN_SUMS_4(c, i), KITCHEN_SUMS_4(c, i + 4), KITCHEN_SUMS_4(c, i + 8), KITCHEN_SUMS_4(c, i + 12)
#define KITCHEN_SUMS_32(c, i) KITCHEN_SUMS_16(c, i), KITCHEN_SUMS_16(c, i + 16)
#define KITCHEN_SUMS_48(c, i) KITCHEN_SUMS_32(c, i), KITCHEN_SUMS_16(c, i + 32)
#define KITCHEN_SUMS_64(c, i) KITCHEN_SUMS_32(c, i), KITCHEN_SUMS_32(c, i + 32)
#define KITCHEN_SUMS_128(c, i) KITCHEN_SUMS_64(c, i), KITCHEN_SUMS_64(c, i + 64)

// `keep` and `operands` spell the inputs, whose numbers start after the sums'.
#define KITCHEN_WGMMA(count, columns, keep, operands, types, modifiers, c, ...)                  \
  if constexpr (Count == count)                                                                  \
    asm volatile("{ .reg .pred keep; setp.ne.b32 keep, " keep ", 0;"                             \
                 "wgmma.mma_async.sync.aligned.m64n" #columns types " {" KITCHEN_NAMES_##count   \
                 "}, " operands ", keep" modifiers "; }"                                         \
                 : KITCHEN_SUMS_##count(c, 0) : "r"(int(accumulate)), __VA_ARGS__)

#define KITCHEN_FROM_SHARED(element, types, modifiers, c)                                        \
  if constexpr (E == Element::element) {                                                         \
    KITCHEN_WGMMA(16, 32, "%16", "%17, %18", types, modifiers, c, "l"(left), "l"(right));        \
    KITCHEN_WGMMA(32, 64, "%32", "%33, %34", types, modifiers, c, "l"(left), "l"(right));        \
    KITCHEN_WGMMA(48, 96, "%48", "%49, %50", types, modifiers, c, "l"(left), "l"(right));        \
    KITCHEN_WGMMA(64, 128, "%64", "%65, %66", types, modifiers, c, "l"(left), "l"(right));       \
    KITCHEN_WGMMA(128, 256, "%128", "%129, %130", types, modifiers, c, "l"(left), "l"(right));   \
  }

#define KITCHEN_LEFT_AND_RIGHT "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right)
#define KITCHEN_FROM_REGISTERS(element, types, modifiers, c)                                                   \
  if constexpr (E == Element::element) {                                                                       \
    KITCHEN_WGMMA(32, 64, "%32", "{%33, %34, %35, %36}, %37", types, modifiers, c, KITCHEN_LEFT_AND_RIGHT);    \
    KITCHEN_WGMMA(48, 96, "%48", "{%49, %50, %51, %52}, %53", types, modifiers, c, KITCHEN_LEFT_AND_RIGHT);    \
    KITCHEN_WGMMA(64, 128, "%64", "{%65, %66, %67, %68}, %69", types, modifiers, c, KITCHEN_LEFT_AND_RIGHT);   \
    KITCHEN_WGMMA(128, 256, "%128", "{%129, %130, %131, %132}, %133", types, modifiers, c,                     \
                  KITCHEN_LEFT_AND_RIGHT);                                                                     \
  }

// Starts sums = left . right, plus the old sums if `accumulate`, over 32 bytes of depth and 2 * Count columns.
// FP8 keeps only about 14 bits of a sum: add short runs up in ordinary registers.
template <Element E, int Count>
KITCHEN_DEVICE void multiply(SumOf<E> (&sums)[Count], u64 left, u64 right, bool accumulate) {
  static_assert((Count == 16 || Count == 32 || Count == 48 || Count == 64 || Count == 128) && E != Element::u8);
  KITCHEN_FROM_SHARED(i8, "k32.s32.s8.s8", "", "+r")
  KITCHEN_FROM_SHARED(e4m3, "k32.f32.e4m3.e4m3", ", 1, 1", "+f")
  KITCHEN_FROM_SHARED(f16, "k16.f32.f16.f16", ", 1, 1, 0, 0", "+f")
  KITCHEN_FROM_SHARED(bf16, "k16.f32.bf16.bf16", ", 1, 1, 0, 0", "+f")
}

// The same with each wave's left operand in registers, as an Mma::Left.
template <Element E, int Count>
KITCHEN_DEVICE void multiply(SumOf<E> (&sums)[Count], const Chunk& left, u64 right, bool accumulate) {
  static_assert(Count == 32 || Count == 48 || Count == 64 || Count == 128);
  KITCHEN_FROM_REGISTERS(i8, "k32.s32.s8.s8", "", "+r")
  KITCHEN_FROM_REGISTERS(u8, "k32.s32.u8.u8", "", "+r")
  KITCHEN_FROM_REGISTERS(e4m3, "k32.f32.e4m3.e4m3", ", 1, 1", "+f")
  KITCHEN_FROM_REGISTERS(f16, "k16.f32.f16.f16", ", 1, 1, 0", "+f")
  KITCHEN_FROM_REGISTERS(bf16, "k16.f32.bf16.bf16", ", 1, 1, 0", "+f")
}

// sums += left . right, where the right operand has a row for each step of depth.
template <Element E, int Count>
KITCHEN_DEVICE void multiply_transposed(float (&sums)[Count], const Chunk& left, u64 right) {
  constexpr bool accumulate = true;
  KITCHEN_FROM_REGISTERS(f16, "k16.f32.f16.f16", ", 1, 1, 1", "+f")
  KITCHEN_FROM_REGISTERS(bf16, "k16.f32.bf16.bf16", ", 1, 1, 1", "+f")
}
// clang-format on

}  // namespace kitchen::hopper
