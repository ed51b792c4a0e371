#include "syntax.h"

#include <cstdio>
#include <cstdlib>

#include "formats.h"
#include "wave.h"

namespace sim {
namespace {

bool unwrap(std::string& text, std::string_view open, std::string_view close) {
  return text.ends_with(close) && remove_prefix(text, open) && remove_suffix(text, close);
}

// Reads `v3` or `v[4:7]`.
bool parse_registers(std::string text, const char* prefix, File file, int base, Operand& operand) {
  int first = 0, last = 0;
  if (!remove_prefix(text, prefix)) return false;
  if (std::sscanf(text.c_str(), "[%d:%d]", &first, &last) != 2) {
    if (std::sscanf(text.c_str(), "%d", &first) != 1) return false;
    last = first;
  }
  operand.file = file;
  operand.index = base + first;
  operand.count = last - first + 1;
  return true;
}

bool parse_named_register(const std::string& text, Operand& operand) {
  static constexpr struct {
    const char* name;
    int index, count;
  } kNames[] = {{"vcc_lo", kVcc, 1},       {"vcc_hi", kVcc + 1, 1}, {"vcc", kVcc, 2}, {"exec_lo", kExec, 1},
                {"exec_hi", kExec + 1, 1}, {"exec", kExec, 2},      {"m0", kM0, 1},   {"src_scc", kScc, 1}};
  for (const auto& entry : kNames) {
    if (text != entry.name) continue;
    operand.file = File::scalar;
    operand.index = entry.index;
    operand.count = entry.count;
    return true;
  }
  return false;
}

// An inline constant such as 0.5 takes the format of the operand that it stands for.
u64 float_constant(double value, char type) {
  switch (type) {
    case 'q':
    case 'Q':
    case 'd':
      return bit_cast<u64>(value);
    case 'h':
    case 'w':
    case 's':
    case 'H':
      return to_f16(float(value));
    case 'B':
      return to_bf16(float(value));
    default:
      return as_bits(float(value));
  }
}

bool parse_constant(const std::string& text, Operand& operand) {
  char* end = nullptr;
  operand.file = File::constant;
  if (text == "src_shared_base") {
    operand.value = kLdsAperture;
    return operand.wide();
  }
  if (text.find('.') != text.npos) {
    operand.value = float_constant(std::strtod(text.c_str(), &end), operand.type);
    return !*end;
  }
  operand.value = std::strtoull(text.c_str(), &end, 0);
  const bool literal = text.starts_with("0x") && operand.value >> 32 == 0;
  if (literal && operand.type == 'd') operand.value <<= 32;
  if (literal && operand.type == 'Q') operand.value = i64(i32(operand.value));
  if (!operand.wide()) operand.value = u32(operand.value);
  return !*end;
}

}  // namespace

Syntax::Syntax(std::string_view text, Family family, std::span<const u8> encoding)
    : family(family), word(read_at<u32>(encoding.data())), last_word_(read_at<u32>(encoding.last(4).data())) {
  // Operands are separated by commas, and the modifiers after them by spaces.
  bool expect_operand = true;
  for (std::size_t at = 0; at < text.size();) {
    std::size_t end = at;
    for (int depth = 0; end < text.size() && (depth || (text[end] != ' ' && text[end] != ',')); ++end) {
      depth += (text[end] == '[' || text[end] == '(') - (text[end] == ']' || text[end] == ')');
    }
    const std::string token(text.substr(at, end - at));
    at = end + 1;
    if (token.empty()) continue;
    if (name.empty()) {
      name = token;
    } else if (expect_operand) {
      operands.push_back(token);
      expect_operand = end < text.size() && text[end] == ',';
    } else {
      const auto colon = token.find(':');
      modifiers_.push_back({token.substr(0, colon), colon == token.npos ? "" : token.substr(colon + 1)});
    }
  }
  for (const char* suffix : {"_dpp", "_sdwa", "_e32", "_e64"}) remove_suffix(name, suffix);
}

Operand Syntax::operand(std::size_t position, char type) const {
  if (position >= operands.size()) fault("unknown form of instruction: too few operands");
  std::string text = operands[position];
  Operand operand{.type = type};
  if (operand.narrow()) operand.width = 16;
  operand.neg = unwrap(text, "neg(", ")");
  if (text.size() > 1 && text[0] == '-' && (text[1] < '0' || text[1] > '9')) {
    operand.neg = remove_prefix(text, "-");
  }
  operand.abs = unwrap(text, "|", "|");
  operand.sext = unwrap(text, "sext(", ")");
  if (remove_suffix(text, ".h")) operand.shift = 16, operand.width = 16;
  if (remove_suffix(text, ".l")) operand.width = 16;

  if (text == "off" || text == "null") {
    operand.index = kNull;
  } else if (!parse_named_register(text, operand) && !parse_registers(text, "v", File::vector, 0, operand) &&
             !parse_registers(text, "s", File::scalar, 0, operand) &&
             !parse_registers(text, "ttmp", File::scalar, kTtmp, operand) && !parse_constant(text, operand)) {
    fault("unknown operand %s", operands[position].c_str());
  }
  // LLVM prints the inline constant 1.0 of a 16-bit integer as 0x3c00, which the hardware need not supply.
  if ((type == 'w' || type == 's') && text.starts_with("0x") && u16(operand.value) != u16(last_word_)) {
    fault("unknown operand %s, an inline floating-point constant for an integer", text.c_str());
  }
  return operand;
}

bool Syntax::has(std::string_view key) const {
  for (const Modifier& modifier : modifiers_) {
    if (modifier.key == key) return true;
  }
  return false;
}

std::string Syntax::text(std::string_view key) {
  for (auto at = modifiers_.begin(); at != modifiers_.end(); ++at) {
    if (at->key != key) continue;
    std::string value = at->value;
    modifiers_.erase(at);
    return value;
  }
  return {};
}

bool Syntax::flag(std::string_view key) {
  const bool present = has(key);
  text(key);
  return present;
}

i64 Syntax::number(std::string_view key, i64 otherwise) {
  return has(key) ? std::strtoll(text(key).c_str(), nullptr, 0) : otherwise;
}

std::vector<int> Syntax::list(std::string_view key) {
  std::vector<int> digits;
  for (char c : text(key)) {
    if (c >= '0' && c <= '9') digits.push_back(c - '0');
  }
  return digits;
}

u32 Syntax::bits(std::string_view key, u32 otherwise) {
  if (!has(key)) return otherwise;
  u32 mask = 0, position = 0;
  for (int bit : list(key)) mask |= bit << position++;
  return mask;
}

void Syntax::refuse_the_rest() const {
  if (!modifiers_.empty()) fault("unknown modifier %s", modifiers_[0].key.c_str());
}

Operand scalar_register(int index, char type) {
  return {.file = File::scalar, .type = type, .index = u16(index)};
}

Operand constant(u64 value) { return {.file = File::constant, .value = value}; }

bool replace(std::string& text, std::string_view from, std::string_view to) {
  const auto at = text.find(from);
  if (at != text.npos) text.replace(at, from.size(), to);
  return at != text.npos;
}

bool remove_prefix(std::string& text, std::string_view prefix) {
  return text.starts_with(prefix) && replace(text, prefix, "");
}

bool remove_suffix(std::string& text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return false;
  text.resize(text.size() - suffix.size());
  return true;
}

}  // namespace sim
