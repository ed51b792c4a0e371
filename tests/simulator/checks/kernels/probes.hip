// Small kernels that each meet one rule of the simulator.
#include "common.h"

KERNEL copy(const u32* in, u32* out, int stride) { out[thread()] = in[thread() * stride]; }

KERNEL coordinates(u32* out) {
  const u32 y = __builtin_amdgcn_workgroup_id_y(), z = __builtin_amdgcn_workgroup_id_z();
  const u32 group = (z * 3 + y) * 2 + block();
  out[group * __builtin_amdgcn_workgroup_size_x() + thread()] = 1000 * group + thread();
}

__attribute__((amdgpu_flat_work_group_size(64, 64))) KERNEL reverse_in_dynamic_lds(u32* words) {
  extern SHARED u32 staged[];
  staged[thread()] = words[thread()];
  barrier();
  words[thread()] = staged[63 - thread()];
}

KERNEL spin(volatile u32* flag) {
  while (!*flag) {
  }
}

KERNEL unwritten_register(float* out) {
  float x;
  asm volatile("v_mov_b32 %0, v7" : "=v"(x) : : "v7");
  out[thread()] = x;
}

KERNEL uniform_load(const u32* __restrict in, u32* __restrict out) { out[thread()] = *in; }
KERNEL add_one(u32* total) { __hip_atomic_fetch_add(total, 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); }

template <class Word>
DEVICE void gather_from_lds(Word* out, int stride, int twist = 0) {
  SHARED Word words[1024];
  for (u32 i = thread(); i < 1024; i += 32) words[i] = Word(i);
  barrier();
  out[thread()] = words[thread() * stride ^ thread() / 16 * twist];
}
KERNEL gather_words(u32* out, int stride) { gather_from_lds(out, stride); }
KERNEL gather_chunks(Vector<u32, 4>* out, int stride) { gather_from_lds(out, stride); }
KERNEL gather_twisted_chunks(Vector<u32, 4>* out, int twist) { gather_from_lds(out, 1, twist); }

// Each wave stores its own number, or the same one, at a place that depends on `step`.
KERNEL store_bytes(u8* out, int step, int differ) {
  SHARED u8 bytes[256];
  const u32 wave = thread() / 32;
  bytes[thread() % 32 * 4 + wave * step] = 1 + wave * differ;
  barrier();
  out[thread()] = bytes[thread() % 32 * 4];
}

KERNEL hand_over(u32* words, u32* out) {
  words[thread()] = thread();
  barrier();
  out[thread()] = words[63 - thread()];
}

// Each workgroup has 32 words. It reads them `from` words further on, and stores them in place.
KERNEL shift(u32* words, int from) {
  u32* own = words + 32 * (block() + 1) + thread();
  *own = own[from] + 1;
}

KERNEL store_block_number(u32* out, u32 factor) { out[thread()] = factor * block(); }

KERNEL nested_loops(float* values, int outer, int inner) {
  float x = values[thread()];
#pragma nounroll
  for (int i = 0; i < outer; ++i) {
#pragma nounroll
    for (int j = 0; j < inner; ++j) x = __builtin_amdgcn_exp2f(x);
    for (int j = 0; j < 20; ++j) x = __builtin_amdgcn_logf(x);
  }
  values[thread()] = x;
}

#ifdef __GFX12__
#define WAIT_FOR_SCALARS(count) "s_wait_kmcnt " #count
#else
#define WAIT_FOR_SCALARS(count) "s_waitcnt lgkmcnt(" #count ")"
#endif

KERNEL scalar_loads_in_any_order(const u32* in) {
  asm volatile(
      "s_load_dword s20, %0, 0\n s_load_dword s21, %0, 4\n" WAIT_FOR_SCALARS(1) "\n s_mov_b32 s22, s20"
      :
      : "s"(in)
      : "s20", "s21", "s22");
}

KERNEL overwrite_a_pending_load(const u32* in) {
  asm volatile("global_load_dword v7, %0, off\n v_mov_b32 v7, 0" : : "v"(in) : "v7");
}

KERNEL unknown_instruction() { asm volatile("v_cubeid_f32 v7, 0, 0, 0" : : : "v7"); }
KERNEL unknown_modifier() { asm volatile("v_mad_u32_u24 v7, 0, 0, 0 clamp" : : : "v7"); }

#ifdef __GFX12__
// v_add_nc_u16 v7, v7, 1.0
KERNEL ambiguous_constant() { asm volatile(".long 0xd7030007, 0x0001e507" : : : "v7"); }
#endif

KERNEL spills(u32* out) {
  volatile u32 local[64];
  local[thread()] = 1;
  out[0] = local[0];
}
