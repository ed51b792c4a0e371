// A tiled INT8 GEMM, C = A B^T, and copies of it with one fault each.
//
// Four waves make a 32 x 32 tile of C, a fragment each. Every step stages 32 bytes of K through LDS.
#include "common.h"

enum class Fault {
  none,
  no_barrier_after_stores,
  no_barrier_after_loads,
  read_past_the_end,
  write_past_the_end,
  past_the_lds,
  unstaged_row,
  other_familys_operands,
  other_familys_results,
};

#ifdef __GFX12__
constexpr bool kGfx12 = true;
#define WMMA __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12
#else
constexpr bool kGfx12 = false;
#define WMMA __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32
#endif

using Chunk = Vector<i32, 4>;
using Fragment = Vector<i32, kGfx12 ? 2 : 4>;

template <Fault kFault>
DEVICE Fragment load_fragment(const i8* row) {
  const u32 half = thread() / 16 % 2;
  const bool halves_split_k = kGfx12 != (kFault == Fault::other_familys_operands);
  Fragment fragment;
  const i32* words =
      reinterpret_cast<const i32*>(__builtin_assume_aligned(row, 16)) + 2 * half * halves_split_k;
  for (u32 i = 0; i < sizeof fragment / 4; ++i) fragment[i] = words[kGfx12 || !halves_split_k ? i : i % 2];
  return fragment;
}

template <Fault kFault>
DEVICE void gemm(const i8* a, const i8* b, i32* c, int n, int k) {
  alignas(16) SHARED i8 tiles[64][32];  // 32 rows of A, then 32 of B
  const u32 t = thread(), lane = t % 32, wave = t / 32;
  const u32 first_row = 32 * __builtin_amdgcn_workgroup_id_y(), first_column = 32 * block();
  const i8* source = (t < 64 ? a + first_row * k : b + first_column * k) + t / 2 % 32 * k + t % 2 * 16;

  Vector<i32, 8> sums{};
  for (int step = 0; step < k; step += 32) {
    Chunk chunk;
    __builtin_memcpy(&chunk, source + step + (kFault == Fault::read_past_the_end), sizeof chunk);
    if (kFault != Fault::unstaged_row || t < 126) {
      reinterpret_cast<Chunk*>(tiles)[t + (kFault == Fault::past_the_lds)] = chunk;
    }
    if (kFault != Fault::no_barrier_after_stores) barrier();
    for (int part = 0; part < 32; part += 16) {
      sums = WMMA(true, load_fragment<kFault>(&tiles[wave / 2 * 16 + lane % 16][part]), true,
                  load_fragment<kFault>(&tiles[32 + wave % 2 * 16 + lane % 16][part]), sums, false);
    }
    if (kFault != Fault::no_barrier_after_loads) barrier();
  }
  for (int e = 0; e < 8; ++e) {
    const u32 row =
        kGfx12 != (kFault == Fault::other_familys_results) ? lane / 16 * 8 + e : 2 * e + lane / 16;
    const u32 column = first_column + wave % 2 * 16 + lane % 16 + (kFault == Fault::write_past_the_end);
    c[(first_row + wave / 2 * 16 + row) * n + column] = sums[e];
  }
}

#define VARIANT(fault) \
  KERNEL fault(const i8* a, const i8* b, i32* c, int n, int k) { gemm<Fault::fault>(a, b, c, n, k); }

VARIANT(none)
VARIANT(no_barrier_after_stores)
VARIANT(no_barrier_after_loads)
VARIANT(read_past_the_end)
VARIANT(write_past_the_end)
VARIANT(past_the_lds)
VARIANT(unstaged_row)
VARIANT(other_familys_operands)
VARIANT(other_familys_results)
