// Binds the forms of a lane operation: plain, compare, packed, mixed, dual, DPP, SDWA and scalar.
#include "lane_ops.h"
#include "syntax.h"
#include "vector.h"

namespace sim {
namespace {

// The tables use one name for each operation. These are replaced in order.
constexpr std::string_view kOtherNames[][2] = {{"_num_", "_"},
                                               {"mad_co_", "mad_"},
                                               {"fmac_", "fma_"},
                                               {"fmaak_", "fma_"},
                                               {"fmamk_", "fma_"},
                                               {"ffbh_u32", "clz_i32_u32"},
                                               {"ffbh_i32", "cls_i32"},
                                               {"ffbl_b32", "ctz_i32_b32"},
                                               {"cvt_flr_", "cvt_floor_"},
                                               {"cvt_rpi_", "cvt_nearest_"},
                                               {"pkrtz", "pk_rtz"},
                                               {"pknorm", "pk_norm"},
                                               {"mul_legacy", "mul_dx9_zero"},
                                               {"_nc_u16", "_u16"},
                                               {"_nc_i16", "_i16"},
                                               {"dot2c_", "dot2_"},
                                               {"dot2acc_", "dot2_"},
                                               {"dot4c_", "dot4_"},
                                               {"dot4_i32_i8", "dot4_i32_iu8/3"},
                                               {"dot8_i32_i4", "dot8_i32_iu4/3"}};

constexpr struct {
  std::string_view name;
  u32 accepted;
} kConditions[] = {{"f", 0},
                   {"lt", kLess},
                   {"eq", kEqual},
                   {"le", kLess | kEqual},
                   {"gt", kGreater},
                   {"lg", kLess | kGreater},
                   {"ne", kLess | kGreater},
                   {"ge", kGreater | kEqual},
                   {"o", ~kUnordered},
                   {"u", kUnordered},
                   {"nge", ~(kGreater | kEqual)},
                   {"nlg", ~(kLess | kGreater)},
                   {"ngt", ~kGreater},
                   {"nle", ~(kLess | kEqual)},
                   {"neq", ~kEqual},
                   {"nlt", ~kLess},
                   {"t", ~0u}};

const LaneOp* find_op(const std::string& name) {
  for (const auto& table : {integer_ops(), float_ops()}) {
    for (const LaneOp& op : table) {
      if (op.name == name) return &op;
    }
  }
  return nullptr;
}

// Sets the operation, and returns its types; nothing if there is no such operation.
std::string choose_op(std::string name, bool clamp, Instruction& instruction) {
  const LaneOp* op = clamp ? find_op(name + " clamp") : nullptr;
  instruction.alu.clamp = clamp && !op;
  if (!op) op = find_op(name);
  const bool borrowed = !op && !name.starts_with("dot") && remove_suffix(name, "_f16");
  if (borrowed) op = find_op(name + "_f32");
  if (!op) return {};
  std::string types(op->types);
  while (borrowed && replace(types, "f", "h")) {
  }
  if (instruction.alu.clamp && !std::strchr("fhdws", types[0])) fault("unknown modifier clamp");
  instruction.alu.lanes = op->apply;
  return types;
}

void select_half(Operand& operand, bool high) { operand.width = 16, operand.shift = 16 * high; }

void read_operands(const Syntax& syntax, const std::string& types, int implicit_dst,
                   Instruction& instruction) {
  std::size_t next = 0;
  instruction.dst = implicit_dst ? scalar_register(implicit_dst, 'm') : syntax.operand(next++, types[0]);
  if (types[1] == 'c') instruction.carry = syntax.operand(next++);
  for (char type : types.substr(types.find(':') + 1)) {
    // A source that the text leaves out is VCC if a mask, and otherwise the destination.
    const bool written_out = next < syntax.operands.size();
    instruction.src[instruction.sources++] = written_out   ? syntax.operand(next++, type)
                                             : type == 'm' ? scalar_register(kVcc, 'm')
                                                           : syntax.operand(0, type);
  }
  if (next != syntax.operands.size()) fault("unknown form of instruction: too many operands");
}

void read_op_sel(Syntax& syntax, Instruction& instruction) {
  const std::vector<int> high = syntax.list("op_sel");
  for (std::size_t i = 0; i < high.size(); ++i) {
    if (!high[i]) continue;
    const bool is_dst = i + 1 == high.size() && instruction.dst.narrow();
    if (!is_dst && int(i) >= instruction.sources) fault("unknown modifier op_sel");
    Operand& operand = is_dst ? instruction.dst : instruction.src[i];
    if (operand.width != 16) fault("unknown modifier op_sel");
    select_half(operand, true);
  }
}

void read_field(Syntax& syntax, const char* key, Operand& operand) {
  if (!syntax.has(key)) return;
  const std::string field = syntax.text(key);
  operand.width = field == "DWORD" ? 32 : field.starts_with("WORD") ? 16 : 8;
  operand.shift = field == "DWORD" ? 0 : operand.width * (field.back() - '0');
}

void read_sdwa(Syntax& syntax, Instruction& instruction) {
  read_field(syntax, "src0_sel", instruction.src[0]);
  read_field(syntax, "src1_sel", instruction.src[1]);
  if (!syntax.has("dst_sel")) return;
  Operand& dst = instruction.dst;
  read_field(syntax, "dst_sel", dst);
  const std::string rest = syntax.text("dst_unused");
  instruction.alu.rest = rest == "UNUSED_PRESERVE" ? Arithmetic::Rest::keep
                         : rest == "UNUSED_SEXT"   ? Arithmetic::Rest::sign
                                                   : Arithmetic::Rest::zero;
  if (dst.narrow() && dst.width == 32) dst.width = 16;
}

void read_dpp(Syntax& syntax, Instruction& instruction) {
  LaneShuffle shuffle;
  const auto within_rows = [&](auto from) {
    for (int l = 0; l < kLanes; ++l) {
      const int lane = from(l & 15);
      shuffle.from[l] = lane < 0 || lane > 15 ? LaneShuffle::kNowhere : (l & 16) | lane;
    }
  };
  const auto by_amount = [&](const char* key, int (*from)(int, int)) {
    if (!syntax.has(key)) return false;
    within_rows([from, n = int(syntax.number(key))](int l) { return from(l, n); });
    return true;
  };
  if (syntax.has("dpp8")) {
    within_rows([picks = syntax.list("dpp8")](int l) { return (l & 8) | picks[l & 7]; });
    shuffle.zero_if_missing = true;
  } else if (syntax.has("quad_perm")) {
    within_rows([picks = syntax.list("quad_perm")](int l) { return (l & 12) | picks[l & 3]; });
  } else if (!by_amount("row_shl", [](int l, int n) { return l + n; }) &&
             !by_amount("row_shr", [](int l, int n) { return l - n; }) &&
             !by_amount("row_ror", [](int l, int n) { return (l - n) & 15; }) &&
             !by_amount("row_share", [](int, int n) { return n; }) &&
             !by_amount("row_xmask", [](int l, int n) { return l ^ n; }) &&
             !by_amount("row_mirror", [](int l, int) { return l ^ 15; }) &&
             !by_amount("row_half_mirror", [](int l, int) { return l ^ 7; })) {
    return;
  }
  const u32 rows = syntax.number("row_mask", 15), banks = syntax.number("bank_mask", 15);
  for (int l = 0; l < kLanes; ++l) {
    if (!(rows >> l / 16 & banks >> l / 4 % 4 & 1)) shuffle.enabled &= ~(1u << l);
  }
  shuffle.zero_if_missing |= syntax.flag("bound_ctrl");
  shuffle.fetch_inactive = syntax.number("fi");
  instruction.alu.shuffle = std::make_unique<LaneShuffle>(shuffle);
}

void mark_plain_sources(Instruction& instruction) {
  for (int i = 0; i < instruction.sources; ++i) {
    Operand& source = instruction.src[i];
    source.plain = source.file == File::vector && source.width == 32 && !source.narrow() && !source.neg &&
                   !source.abs && !(i == 0 && instruction.alu.shuffle);
  }
}

// Two 16-bit operations, each free to take either half of each source.
bool bind_packed(const std::string& name, Syntax& syntax, Instruction& instruction) {
  const bool clamp = syntax.flag("clamp");
  const u32 high[] = {syntax.bits("op_sel"), syntax.bits("op_sel_hi", 7) | 4 * (syntax.operands.size() < 4)};
  const u32 negated[] = {syntax.bits("neg_lo"), syntax.bits("neg_hi")};
  instruction.partner = std::make_unique<Instruction>();
  for (int half : {0, 1}) {
    Instruction& part = half ? *instruction.partner : instruction;
    const std::string types = choose_op(name, clamp, part);
    if (types.empty()) return false;
    if (types[0] != 'h' && negated[half]) fault("unknown modifier neg_lo or neg_hi");
    read_operands(syntax, types, 0, part);
    select_half(part.dst, half);
    for (int i = 0; i < part.sources; ++i) {
      // For integer pairs, an inline constant such as 1.0 is its fp32 pattern.
      if (types[0] != 'h') part.src[i].value = syntax.operand(i + 1).value;
      select_half(part.src[i], high[half] >> i & 1);
      part.src[i].neg = negated[half] >> i & 1;
    }
  }
  instruction.run = run_pair;
  return true;
}

// An fp32 multiply-add whose sources are each fp32 or either half of a register.
bool bind_mixed(const std::string& name, Syntax& syntax, Instruction& instruction) {
  const u32 is_f16 = syntax.bits("op_sel_hi"), high = syntax.bits("op_sel");
  choose_op("fma_f32", syntax.flag("clamp"), instruction);
  std::string types = name == "fma_mix_f32" ? "f:" : "h:";
  for (int i = 0; i < 3; ++i) types += is_f16 >> i & 1 ? 'h' : 'f';
  read_operands(syntax, types, 0, instruction);
  if (name == "fma_mixhi_f16") select_half(instruction.dst, true);
  for (int i = 0; i < 3; ++i) {
    if (is_f16 >> i & 1) select_half(instruction.src[i], high >> i & 1);
  }
  read_dpp(syntax, instruction);
  mark_plain_sources(instruction);
  instruction.run = run_vector;
  return true;
}

bool bind_plain(std::string name, bool uniform, Syntax& syntax, Instruction& instruction) {
  int implicit_dst = replace(name, "cmpx_", "cmp_") ? kExec : 0;
  Operand condition;
  if (name.starts_with("cmp_")) {
    if (uniform) implicit_dst = kScc;
    for (const auto& [word, accepted] : kConditions) {
      if (replace(name, "_" + std::string(word) + "_", "_")) condition = constant(accepted);
    }
  }
  if (name.ends_with("_iu8") || name.ends_with("_iu4")) name += format("/%u", syntax.bits("neg_lo"));

  const std::string types = choose_op(name, syntax.flag("clamp"), instruction);
  if (types.empty()) return false;
  read_operands(syntax, types, implicit_dst, instruction);
  if (condition.file == File::constant) instruction.src[instruction.sources++] = condition;
  if (std::strchr("fhd", types[0])) {
    instruction.alu.scale = float(syntax.number("mul", 1)) / float(syntax.number("div", 1));
  }
  if (name == "cvt_f32_fp8" || name == "cvt_f32_bf8") {
    instruction.src[0].width = 8;
    instruction.src[0].shift = 8 * syntax.number("byte_sel");
  }
  read_op_sel(syntax, instruction);
  read_sdwa(syntax, instruction);
  const bool shares_a_lane = syntax.has("row_share");
  read_dpp(syntax, instruction);
  mark_plain_sources(instruction);
  const Operand* src = instruction.src;
  const bool row_product = instruction.kind == Kind::matrix && shares_a_lane &&
                           instruction.alu.shuffle->enabled == kAllLanes && !src[0].neg && !src[0].abs &&
                           src[1].plain && src[2].plain;
  instruction.run = uniform ? run_uniform : row_product ? run_row_product : run_vector;
  return true;
}

}  // namespace

bool bind_vector(Syntax& syntax, Instruction& instruction) {
  std::string name = syntax.name;
  const bool scalar_unit = name.starts_with("s_");
  if (scalar_unit ? !name.ends_with("f32") && !name.ends_with("f16") && !name.starts_with("s_cvt")
                  : !remove_prefix(name, "v_")) {
    return false;
  }
  const bool uniform = remove_prefix(name, "s_");
  remove_prefix(name, "dual_");
  for (const auto& [from, to] : kOtherNames) replace(name, from, to);

  // On gfx10.3 the dot products do the work of a matrix unit, as do multiply-adds with a row's shared lane.
  const bool matrix = syntax.family == Family::gfx10 &&
                      (name.starts_with("dot") || (name.starts_with("fma_f32") && syntax.has("row_share")));
  instruction.kind = scalar_unit ? Kind::scalar : matrix ? Kind::matrix : Kind::vector;
  if (remove_prefix(name, "pk_")) return bind_packed(name, syntax, instruction);
  if (name.starts_with("fma_mix")) return bind_mixed(name, syntax, instruction);
  return bind_plain(name, uniform, syntax, instruction);
}

void bind_dual(Syntax& first, Syntax& second, Instruction& instruction) {
  instruction.partner = std::make_unique<Instruction>();
  if (!bind_vector(first, instruction) || !bind_vector(second, *instruction.partner)) {
    fault("unknown instruction");
  }
  instruction.run = run_pair;
}

}  // namespace sim
