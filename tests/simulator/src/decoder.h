// Machine code to instructions, through LLVM's disassembler.
#pragma once

#include "instruction.h"

namespace sim {

void load_llvm(const char* library_path);

class Decoder {
 public:
  Decoder(const std::string& target, Family family);
  Decoder(const Decoder&) = delete;
  ~Decoder();

  // An instruction that is not understood decodes to one that faults, saying why, if it is run.
  std::unique_ptr<Instruction> decode(const u8* code, u64 available, u32 address) const;

 private:
  Family family_;
  void* context_;
};

}  // namespace sim
