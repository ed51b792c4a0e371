// LLVM's text of one instruction, and the binders that turn it into something to execute.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "instruction.h"

namespace sim {

class Syntax {
 public:
  Syntax(std::string_view text, Family family, std::span<const u8> encoding);

  Family family;
  u32 word;          // the first 32 bits of the encoding
  std::string name;  // without the encoding's suffix
  std::vector<std::string> operands;

  Operand operand(std::size_t position, char type = 'u') const;

  // A binder takes the modifiers that it implements. Any that are left stop the run.
  bool has(std::string_view key) const;
  bool flag(std::string_view key);
  std::string text(std::string_view key);
  i64 number(std::string_view key, i64 otherwise = 0);
  std::vector<int> list(std::string_view key);
  u32 bits(std::string_view key, u32 otherwise = 0);  // [1,0,1] is 0b101
  void ignore_the_rest() { modifiers_.clear(); }
  void refuse_the_rest() const;

 private:
  struct Modifier {
    std::string key, value;
  };
  std::vector<Modifier> modifiers_;
  u32 last_word_;  // the literal, if there is one
};

Operand scalar_register(int index, char type = 'u');
Operand constant(u64 value);

bool replace(std::string& text, std::string_view from, std::string_view to);
bool remove_prefix(std::string& text, std::string_view prefix);
bool remove_suffix(std::string& text, std::string_view suffix);

// Each answers false if the instruction is not one of its own.
bool bind_control(Syntax&, Instruction&);
bool bind_scalar(Syntax&, Instruction&);
bool bind_vector(Syntax&, Instruction&);
bool bind_cross_lane(Syntax&, Instruction&);
bool bind_matrix(Syntax&, Instruction&);
bool bind_global(Syntax&, Instruction&);
bool bind_lds(Syntax&, Instruction&);
void bind_dual(Syntax& first, Syntax& second, Instruction&);

}  // namespace sim
