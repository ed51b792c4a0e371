// WMMA: D = A B + C on 16 x 16 tiles.
//
// A lane holds row lane % 16 of A, and column lane % 16 of B, C and D. With h = lane / 16 and e
// counting the elements of a lane:
//
//            k of A and B                                    row of C and D
//   gfx11    e, and both halves must hold the same           2e + h
//   gfx12    16-bit: 8(e / 4) + 4h + e % 4; 8-bit: 8h + e    8h + e
//            4-bit, with 32 values of k: 16h + e
//
// Products are exact in fp32, and are added in the order of k.
#include "formats.h"
#include "syntax.h"
#include "wave.h"

namespace sim {
namespace {

enum class Element : u8 { f16, bf16, e4m3, e5m2, u8, i8, u4, i4, f32, i32 };

using Row = float __attribute__((vector_size(64)));

// `immediate` holds this.
struct Shape {
  Element a, b, d;
  bool gfx12;
};

float from_u8(u32 x) { return float(i32(x & 0xff)); }
float from_i8(u32 x) { return float(i32(x << 24) >> 24); }

float from_u4(u32 x) { return float(i32(x & 0xf)); }
float from_i4(u32 x) { return float(i32(x << 28) >> 28); }

// Fills tile[k][lane % 16].
template <float (*kWiden)(u32), int kBits>
void unpack_as(const Wave& wave, const Operand& operand, bool gfx12, float (&tile)[16][16]) {
  constexpr int kPerRegister = 32 / kBits;
  for (int half = 0; half <= gfx12; ++half) {
    for (int e = 0; e < (gfx12 ? 8 : 16); ++e) {
      const int k = !gfx12 ? e : kBits == 16 ? 8 * (e / 4) + 4 * half + e % 4 : 8 * half + e;
      const u32* __restrict words = wave.v[operand.index + e / kPerRegister] + 16 * half;
      const int shift = kBits * (e % kPerRegister);
      float* __restrict row = tile[k];
#pragma GCC unroll 1
      for (int l = 0; l < 16; ++l) row[l] = kWiden(words[l] >> shift);
    }
  }
}

// Fills the tile with the 16 values of k that one half of the wave holds.
template <float (*kWiden)(u32)>
void unpack_nibbles(const Wave& wave, const Operand& operand, int half, float (&tile)[16][16]) {
  for (int k = 0; k < 16; ++k) {
    const u32* __restrict words = wave.v[operand.index + k / 8] + 16 * half;
    for (int l = 0; l < 16; ++l) tile[k][l] = kWiden(words[l] >> 4 * (k % 8));
  }
}

void unpack(const Wave& wave, const Operand& operand, Element element, bool gfx12, float (&tile)[16][16],
            int half = 0) {
  for (int r = operand.index; !gfx12 && r < operand.index + operand.count; ++r) {
    if (std::memcmp(wave.v[r], wave.v[r] + 16, 16 * sizeof(u32)) == 0) continue;
    int lane = 0;
    while (wave.v[r][lane] == wave.v[r][lane + 16]) ++lane;
    fault(
        "WMMA operand differs between the half-waves: v%d has 0x%08x in lane %d and 0x%08x in "
        "lane %d",
        r, wave.v[r][lane], lane, wave.v[r][lane + 16], lane + 16);
  }
  switch (element) {
    case Element::f16:
      return unpack_as<from_f16, 16>(wave, operand, gfx12, tile);
    case Element::bf16:
      return unpack_as<from_bf16, 16>(wave, operand, gfx12, tile);
    case Element::e4m3:
      return unpack_as<from_e4m3, 8>(wave, operand, gfx12, tile);
    case Element::e5m2:
      return unpack_as<from_e5m2, 8>(wave, operand, gfx12, tile);
    case Element::u8:
      return unpack_as<from_u8, 8>(wave, operand, gfx12, tile);
    case Element::u4:
      return unpack_nibbles<from_u4>(wave, operand, half, tile);
    case Element::i4:
      return unpack_nibbles<from_i4>(wave, operand, half, tile);
    default:
      return unpack_as<from_i8, 8>(wave, operand, gfx12, tile);
  }
}

// Adds the product to sums[e][lane].
void accumulate(const float (&a)[16][16], const float (&b)[16][16], bool gfx12, float (&sums)[8][kLanes]) {
  const int step = gfx12 ? 1 : 2;
  for (int half = 0; half < 2; ++half) {
    Row rows[8];
#pragma GCC unroll 8
    for (int e = 0; e < 8; ++e) std::memcpy(&rows[e], sums[e] + 16 * half, sizeof(Row));
    for (int k = 0; k < 16; ++k) {
      Row columns;
      std::memcpy(&columns, b[k], sizeof columns);
      const float* factors = a[k] + (gfx12 ? 8 * half : half);
#pragma GCC unroll 8
      for (int e = 0; e < 8; ++e) rows[e] += factors[step * e] * columns;
    }
#pragma GCC unroll 8
    for (int e = 0; e < 8; ++e) std::memcpy(sums[e] + 16 * half, &rows[e], sizeof(Row));
  }
}

void multiply(Wave& wave, const Instruction& instruction) {
  if (!wave.exec()) return;
  if (wave.exec() != kAllLanes) fault("WMMA with inactive lanes: EXEC is 0x%08x", wave.exec());
  const auto shape = bit_cast<Shape>(instruction.immediate);
  alignas(64) float a[16][16], b[16][16], sums[8][kLanes];
  alignas(64) u32 c[8][kLanes];
  unpack(wave, instruction.src[0], shape.a, shape.gfx12, a);
  unpack(wave, instruction.src[1], shape.b, shape.gfx12, b);
  const Operand& addend = instruction.src[2];
  if (addend.file == File::vector) {
    std::memcpy(c, wave.v[addend.index], sizeof c);
  } else {
    for (auto& row : c) {
      for (u32& x : row) x = u32(addend.value);
    }
  }

  if (shape.d == Element::f32) {
    std::memcpy(sums, c, sizeof sums);
    accumulate(a, b, shape.gfx12, sums);
    std::memcpy(wave.v[instruction.dst.index], sums, sizeof sums);
    return;
  }
  // Sixteen products of bytes sum to less than 2^24, so fp32 holds them exactly.
  std::memset(sums, 0, sizeof sums);
  accumulate(a, b, shape.gfx12, sums);
  if (shape.gfx12 && shape.a >= Element::u4) {
    unpack(wave, instruction.src[0], shape.a, true, a, 1);
    unpack(wave, instruction.src[1], shape.b, true, b, 1);
    accumulate(a, b, true, sums);
  }
  const bool clamp = instruction.alu.clamp;
  for (int e = 0; e < 8; ++e) {
    u32* __restrict d = wave.v[instruction.dst.index + e];
    for (int l = 0; l < kLanes; ++l) {
      const u32 product = i32(sums[e][l]), sum = c[e][l] + product;
      const bool overflow = i32((sum ^ product) & (sum ^ c[e][l])) < 0;
      d[l] = (clamp & overflow) ? 0x7fffffff + (product >> 31) : sum;
    }
  }
}

constexpr struct {
  std::string_view name;
  Element a, b, d;
} kProducts[] = {{"v_wmma_f32_16x16x16_f16", Element::f16, Element::f16, Element::f32},
                 {"v_wmma_f32_16x16x16_bf16", Element::bf16, Element::bf16, Element::f32},
                 {"v_wmma_f32_16x16x16_fp8_fp8", Element::e4m3, Element::e4m3, Element::f32},
                 {"v_wmma_f32_16x16x16_fp8_bf8", Element::e4m3, Element::e5m2, Element::f32},
                 {"v_wmma_f32_16x16x16_bf8_fp8", Element::e5m2, Element::e4m3, Element::f32},
                 {"v_wmma_f32_16x16x16_bf8_bf8", Element::e5m2, Element::e5m2, Element::f32},
                 {"v_wmma_i32_16x16x16_iu8", Element::u8, Element::u8, Element::i32},
                 {"v_wmma_i32_16x16x16_iu4", Element::u4, Element::u4, Element::i32},
                 {"v_wmma_i32_16x16x32_iu4", Element::u4, Element::u4, Element::i32}};

}  // namespace

bool bind_matrix(Syntax& syntax, Instruction& instruction) {
  for (const auto& product : kProducts) {
    if (product.name != syntax.name) continue;
    Shape shape{product.a, product.b, product.d, syntax.family == Family::gfx12};
    // gfx12 has the short 4-bit form too, in another layout.
    if (shape.gfx12 && product.name.ends_with("x16_iu4")) return false;
    if (shape.d == Element::i32) {
      const Element signed_type = product.a == Element::u4 ? Element::i4 : Element::i8;
      const u32 is_signed = syntax.bits("neg_lo");
      if (is_signed & 1) shape.a = signed_type;
      if (is_signed & 2) shape.b = signed_type;
      instruction.alu.clamp = syntax.flag("clamp");
    }
    instruction.dst = syntax.operand(0);
    for (int i = 0; i < 3; ++i) instruction.src[i] = syntax.operand(i + 1);
    instruction.immediate = bit_cast<u32>(shape);
    instruction.kind = Kind::matrix;
    instruction.run = multiply;
    return true;
  }
  return false;
}

}  // namespace sim
