#include "decoder.h"

#include <dlfcn.h>

#include "syntax.h"

namespace sim {
namespace {

struct {
  void* (*create)(const char* triple, const char* cpu, const char* features, void*, int, void*, void*);
  std::size_t (*disassemble)(void*, const u8* code, u64 size, u64 pc, char* text, std::size_t);
  void (*dispose)(void*);
} llvm;

void bind(Family family, std::span<const u8> encoding, Instruction& instruction) {
  const std::string_view text = instruction.text;
  const auto split = text.find(" :: ");
  Syntax syntax(text.substr(0, split), family, encoding);
  if (split != text.npos) {
    Syntax second(text.substr(split + 4), family, encoding);
    bind_dual(syntax, second, instruction);
    second.refuse_the_rest();
  } else if (!bind_control(syntax, instruction) && !bind_scalar(syntax, instruction) &&
             !bind_cross_lane(syntax, instruction) && !bind_matrix(syntax, instruction) &&
             !bind_global(syntax, instruction) && !bind_lds(syntax, instruction) &&
             !bind_vector(syntax, instruction)) {
    fault("unknown instruction");
  }
  syntax.refuse_the_rest();

  for (const Instruction* part = &instruction; part; part = part->partner.get()) {
    for (const Operand& source : part->src) instruction.read.add(source);
    instruction.written.add(part->dst);
    instruction.written.add(part->carry);
  }
  instruction.touched = instruction.read;
  instruction.touched |= instruction.written;
}

}  // namespace

void load_llvm(const char* library_path) {
  void* library = dlopen(library_path, RTLD_LAZY | RTLD_LOCAL);
  if (!library) fault("cannot load LLVM: %s", dlerror());
  const auto find = [&]<class Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    if (!function) fault("%s lacks %s", library_path, name);
  };
  for (const char* name : {"LLVMInitializeAMDGPUTargetInfo", "LLVMInitializeAMDGPUTargetMC",
                           "LLVMInitializeAMDGPUDisassembler"}) {
    void (*initialize)();
    find(initialize, name);
    initialize();
  }
  find(llvm.create, "LLVMCreateDisasmCPUFeatures");
  find(llvm.disassemble, "LLVMDisasmInstruction");
  find(llvm.dispose, "LLVMDisasmDispose");
}

Decoder::Decoder(const std::string& target, Family family) : family_(family) {
  if (!llvm.create) fault("LLVM has not been loaded");
  // Without this feature LLVM prints the upper half of v0 as v128.
  const char* features = family == Family::gfx10 ? "" : "+real-true16";
  context_ = llvm.create("amdgcn-amd-amdhsa", target.c_str(), features, nullptr, 0, nullptr, nullptr);
  if (!context_) fault("LLVM cannot disassemble %s", target.c_str());
}

Decoder::~Decoder() { llvm.dispose(context_); }

std::unique_ptr<Instruction> Decoder::decode(const u8* code, u64 available, u32 address) const {
  char text[512];
  const u32 size = llvm.disassemble(context_, code, available, address, text, sizeof text);
  auto instruction = std::make_unique<Instruction>();
  instruction->address = address;
  instruction->size = size ? size : 4;
  instruction->text = size ? text + std::strspn(text, " \t") : format(".long 0x%08x", read_at<u32>(code));
  try {
    bind(family_, {code, instruction->size}, *instruction);
  } catch (const Fault& error) {
    instruction->problem = error.message;
    instruction->run = [](Wave&, const Instruction& self) { throw Fault{self.problem}; };
  }
  return instruction;
}

}  // namespace sim
