// Scalar integer instructions. Scalar floating point borrows the vector unit's operations.
#include "syntax.h"
#include "wave.h"

namespace sim {
namespace {

struct ScalarOp {
  std::string_view name;
  std::string_view types;  // destination, then sources
  u64 (*apply)(u64, u64, u32&);
};

u64 test(u64 result, u32& scc) { return scc = result != 0, result; }
u64 carry(u64 result, u32& scc) { return scc = result >> 32 != 0, result; }
u64 overflow(i64 result, u32& scc) { return scc = result != i32(result), result; }
u64 choose(bool first, u64 a, u64 b, u32& scc) { return scc = first, first ? a : b; }

template <class Unsigned, class Signed>
Unsigned extract_field(Unsigned x, u32 field) {
  constexpr u32 kBits = 8 * sizeof x;
  const u32 width = field >> 16 & 127;
  const Signed shifted = Signed(x) >> (field & (kBits - 1));
  if (width == 0 || width >= kBits) return width ? shifted : 0;
  return Signed(Unsigned(shifted) << (kBits - width)) >> (kBits - width);
}

#define OP(name, types, T, expression)                               \
  {name, types, [](u64 x, u64 y, [[maybe_unused]] u32& scc) -> u64 { \
     [[maybe_unused]] const T a = T(x), b = T(y);                    \
     return expression;                                              \
   }}
#define BITWISE(name, expression) \
  OP(name "_b32", "uuu", u32, test(u32(expression), scc)), OP(name "_b64", "qqq", u64, test(expression, scc))

constexpr ScalarOp kOps[] = {
    OP("mov_b32", "uu", u32, a),
    OP("mov_b64", "qq", u64, a),
    OP("cmov_b32", "uuu", u32, scc ? a : b),
    OP("cselect_b32", "uuu", u32, scc ? a : b),
    OP("cselect_b64", "qqq", u64, scc ? a : b),
    OP("add_u32", "uuu", u64, carry(a + b, scc)),
    OP("sub_u32", "uuu", u64, carry(a - b, scc)),
    OP("addc_u32", "uuu", u64, carry(a + b + scc, scc)),
    OP("subb_u32", "uuu", u64, carry(a - b - scc, scc)),
    OP("add_i32", "uuu", i32, overflow(i64(a) + b, scc)),
    OP("sub_i32", "uuu", i32, overflow(i64(a) - b, scc)),
    OP("add_nc_u64", "qqq", u64, a + b),
    OP("sub_nc_u64", "qqq", u64, a - b),
    OP("mul_u64", "qqq", u64, a* b),
    OP("mul_i32", "uuu", u32, a* b),
    OP("mul_hi_u32", "uuu", u64, a* b >> 32),
    OP("mul_hi_i32", "uuu", i32, i64(a) * b >> 32),
    OP("lshl1_add_u32", "uuu", u64, carry((a << 1) + b, scc)),
    OP("lshl2_add_u32", "uuu", u64, carry((a << 2) + b, scc)),
    OP("lshl3_add_u32", "uuu", u64, carry((a << 3) + b, scc)),
    OP("lshl4_add_u32", "uuu", u64, carry((a << 4) + b, scc)),
    OP("min_i32", "uuu", i32, choose(a < b, a, b, scc)),
    OP("min_u32", "uuu", u32, choose(a < b, a, b, scc)),
    OP("max_i32", "uuu", i32, choose(a >= b, a, b, scc)),
    OP("max_u32", "uuu", u32, choose(a >= b, a, b, scc)),
    OP("abs_i32", "uu", u32, test(i32(a) < 0 ? -a : a, scc)),
    OP("absdiff_i32", "uuu", u32, test(i32(a - b) < 0 ? b - a : a - b, scc)),
    BITWISE("and", a& b),
    BITWISE("or", a | b),
    BITWISE("xor", a ^ b),
    BITWISE("nand", ~(a& b)),
    BITWISE("nor", ~(a | b)),
    BITWISE("xnor", ~(a ^ b)),
    BITWISE("and_not1", a & ~b),
    BITWISE("or_not1", a | ~b),
    BITWISE("and_not0", ~a& b),
    BITWISE("or_not0", ~a | b),
    OP("not_b32", "uu", u32, test(~a, scc)),
    OP("not_b64", "qq", u64, test(~a, scc)),
    OP("lshl_b32", "uuu", u32, test(a << (b & 31), scc)),
    OP("lshr_b32", "uuu", u32, test(a >> (b & 31), scc)),
    OP("ashr_i32", "uuu", i32, test(a >> (b & 31), scc)),
    OP("lshl_b64", "qqu", u64, test(a << (b & 63), scc)),
    OP("lshr_b64", "qqu", u64, test(a >> (b & 63), scc)),
    OP("ashr_i64", "qQu", i64, test(a >> (b & 63), scc)),
    OP("bfe_u32", "uuu", u32, test(extract_field<u32, u32>(a, b), scc)),
    OP("bfe_i32", "uuu", u32, test(extract_field<u32, i32>(a, b), scc)),
    OP("bfe_u64", "qqu", u64, test(extract_field<u64, u64>(a, b), scc)),
    OP("bfe_i64", "qQu", u64, test(extract_field<u64, i64>(a, b), scc)),
    OP("bfm_b32", "uuu", u32, low_bits(~0u, a & 31) << (b & 31)),
    OP("bfm_b64", "quu", u64, ((u64(1) << (a & 63)) - 1) << (b & 63)),
    OP("brev_b32", "uu", u32, reverse_bits(a)),
    OP("brev_b64", "qq", u64, u64(reverse_bits(a)) << 32 | reverse_bits(a >> 32)),
    OP("bcnt1_i32_b32", "uu", u32, test(std::popcount(a), scc)),
    OP("bcnt1_i32_b64", "uq", u64, test(std::popcount(a), scc)),
    OP("bcnt0_i32_b32", "uu", u32, test(std::popcount(~a), scc)),
    OP("ctz_i32_b32", "uu", u32, trailing_zeros(a)),
    OP("ctz_i32_b64", "uq", u64, trailing_zeros(a)),
    OP("clz_i32_u32", "uu", u32, leading_zeros(a)),
    OP("clz_i32_u64", "uq", u64, leading_zeros(a)),
    OP("cls_i32", "uu", i32, leading_signs(a)),
    OP("sext_i32_i8", "uu", i8, a),
    OP("sext_i32_i16", "uu", i16, a),
    OP("bitset0_b32", "uuu", u32, b & ~(1u << (a & 31))),
    OP("bitset1_b32", "uuu", u32, b | 1u << (a & 31)),
    OP("pack_ll_b32_b16", "uuu", u32, (a & 0xffff) | b << 16),
    OP("pack_lh_b32_b16", "uuu", u32, (a & 0xffff) | (b & 0xffff0000)),
    OP("pack_hl_b32_b16", "uuu", u32, a >> 16 | b << 16),
    OP("pack_hh_b32_b16", "uuu", u32, a >> 16 | (b & 0xffff0000)),
    OP("bitcmp0_b32", "-uu", u32, scc = !(a >> (b & 31) & 1)),
    OP("bitcmp1_b32", "-uu", u32, scc = a >> (b & 31) & 1),
    OP("bitcmp0_b64", "-qu", u64, scc = !(a >> (b & 63) & 1)),
    OP("bitcmp1_b64", "-qu", u64, scc = a >> (b & 63) & 1),
    OP("cmp_eq_i32", "-uu", i32, scc = a == b),
    OP("cmp_lg_i32", "-uu", i32, scc = a != b),
    OP("cmp_lt_i32", "-uu", i32, scc = a < b),
    OP("cmp_le_i32", "-uu", i32, scc = a <= b),
    OP("cmp_gt_i32", "-uu", i32, scc = a > b),
    OP("cmp_ge_i32", "-uu", i32, scc = a >= b),
    OP("cmp_eq_u32", "-uu", u32, scc = a == b),
    OP("cmp_lg_u32", "-uu", u32, scc = a != b),
    OP("cmp_lt_u32", "-uu", u32, scc = a < b),
    OP("cmp_le_u32", "-uu", u32, scc = a <= b),
    OP("cmp_gt_u32", "-uu", u32, scc = a > b),
    OP("cmp_ge_u32", "-uu", u32, scc = a >= b),
    OP("cmp_eq_u64", "-qq", u64, scc = a == b),
    OP("cmp_lg_u64", "-qq", u64, scc = a != b),
};

// The table uses gfx11's names.
constexpr std::string_view kOtherNames[][2] = {{"add_co_ci", "addc"},
                                               {"sub_co_ci", "subb"},
                                               {"_co_", "_"},
                                               {"n2_", "_not1_"},
                                               {"n1_", "_not0_"},
                                               {"ff1_", "ctz_"},
                                               {"flbit_i32_b", "clz_i32_u"},
                                               {"flbit_", "cls_"}};

void compute(Wave& wave, const Instruction& instruction) {
  const u64 a = wave.scalar(instruction.src[0]), b = wave.scalar(instruction.src[1]);
  wave.set_scalar(instruction.dst, instruction.alu.scalar(a, b, wave.s[kScc]));
}

void compute_exec(Wave& wave, const Instruction& instruction) {
  const u32 before = wave.exec();
  wave.s[kExec] = instruction.alu.scalar(wave.scalar(instruction.src[0]), before, wave.s[kScc]);
  wave.set_scalar(instruction.dst, before);
}

}  // namespace

bool bind_scalar(Syntax& syntax, Instruction& instruction) {
  std::string name = syntax.name;
  if (!remove_prefix(name, "s_")) return false;
  for (const auto& [from, to] : kOtherNames) replace(name, from, to);
  const bool saves_exec = replace(name, "_saveexec_b32", "_b32");
  const bool short_constant = replace(name, "movk_i32", "mov_b32") || replace(name, "cmpk", "cmp") ||
                              replace(name, "addk", "add") || replace(name, "mulk", "mul");
  for (const ScalarOp& op : kOps) {
    if (op.name != name) continue;
    std::size_t next = 0;
    instruction.dst = op.types[0] == '-' ? scalar_register(kNull) : syntax.operand(next++, op.types[0]);
    for (std::size_t i = 0; i + 1 < op.types.size(); ++i, ++next) {
      // A source that the text leaves out is the destination's old value.
      Operand& source = instruction.src[i];
      source = syntax.operand(next < syntax.operands.size() ? next : 0, op.types[i + 1]);
      if (short_constant && source.file == File::constant) {
        source.value = name.ends_with("u32") ? u32(u16(syntax.word)) : u32(i16(syntax.word));
      }
    }
    instruction.kind = Kind::scalar;
    instruction.alu.scalar = op.apply;
    instruction.run = saves_exec ? compute_exec : compute;
    return true;
  }
  return false;
}

}  // namespace sim
