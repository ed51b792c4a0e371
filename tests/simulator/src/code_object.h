// An AMDGPU ELF file, loaded as the runtime would load it.
#pragma once

#include <string_view>
#include <vector>

#include "decoder.h"

namespace sim {

// The 64 bytes that tell the hardware how to start a kernel.
struct KernelDescriptor {
  u32 lds_bytes, scratch_bytes, kernarg_bytes, reserved0;
  i64 entry_offset;
  u32 reserved1[5];
  u32 resources3, resources1, resources2;
  u16 properties, kernarg_preload;
  u32 reserved2;
};

struct Kernel {
  struct Argument {
    std::string kind;
    u32 offset, size;
  };
  std::string name;
  KernelDescriptor descriptor;
  u32 entry = 0, vgprs = 0, sgprs = 0, max_threads = 0;
  std::vector<Argument> arguments;
};

class CodeObject {
 public:
  // The length of the file that starts here: the module API is not told it.
  static std::string_view measure(const void* file);

  explicit CodeObject(std::string_view file);

  std::string target;
  Family family;
  std::vector<Kernel> kernels;
  std::vector<u8> image;

  // Instructions are decoded when first reached, and kept.
  const Instruction& at(u32 address) {
    const u32 slot = (address - text_begin_) / 4;
    return slot < decoded_.size() && decoded_[slot] ? *decoded_[slot] : decode(address);
  }

  // One line for each instruction of any function that could not be executed.
  std::string unknown_instructions();

 private:
  struct Function {
    u32 begin, end;
  };
  const Instruction& decode(u32 address);

  u32 text_begin_ = 0;
  std::vector<Function> functions_;
  std::unique_ptr<Decoder> decoder_;
  std::vector<std::unique_ptr<Instruction>> decoded_;
};

// Whether the runtime would load code built for `code` on a device of target `device`.
bool runs_on(const std::string& code, const std::string& device);

}  // namespace sim
