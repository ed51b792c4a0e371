// The library's exports: HIP's module API, and the controls that the Python package uses.
#include <deque>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "dispatch.h"
#include "timing/replay.h"
#include "timing/tracer.h"

#define EXPORT extern "C" [[gnu::visibility("default")]]

namespace sim {
namespace {

enum Status {
  kSuccess = 0,
  kInvalidValue = 1,
  kInvalidConfiguration = 9,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kNoBinaryForGpu = 209,
  kInvalidHandle = 400,
  kNotFound = 500,
  kLaunchFailure = 719,
};

struct Refusal {
  Status status;
  std::string message;
};

struct Module;

struct Function {
  const Module* module;
  const Kernel* kernel;
};

struct Module {
  CodeObject* code;
  int device;
  bool loaded = true;
  std::vector<Function> functions;
};

// Code objects and modules are never freed: decoding is kept for the next load of the same bytes,
// and a stale handle gets an error instead of a crash.
struct Runtime {
  std::mutex mutex;
  std::vector<std::string> devices;
  std::unordered_map<std::string, std::unique_ptr<CodeObject>> code_objects;
  std::vector<std::unique_ptr<Module>> modules;
  std::vector<Extent> tensors;
  u64 instruction_limit = 0;
  bool profiling = false;
  std::optional<timing::Caches> tracing;
  std::deque<std::string> traces;
  std::string planned_failure, launches, answer;
};

Runtime& runtime = *new Runtime;  // launchers may unload modules while the process exits
thread_local int current_device = 0;
thread_local Status pending_status = kSuccess;
thread_local Refusal last_refusal{kSuccess, ""};

template <class Body>
int guarded(Status if_fault, Body body) {
  const std::lock_guard lock(runtime.mutex);
  try {
    body();
    return kSuccess;
  } catch (const Refusal& refusal) {
    last_refusal = refusal;
  } catch (const Fault& error) {
    last_refusal = {if_fault, error.message};
  }
  return pending_status = last_refusal.status;
}

void require(bool condition, Status status, const std::string& message) {
  if (!condition) throw Refusal{status, message};
}

void require_device(int device) {
  require(!runtime.devices.empty(), kNoDevice, "no ROCm-capable device is detected");
  require(std::size_t(device) < runtime.devices.size(), kInvalidDevice,
          format("invalid device ordinal %d", device));
}

void require_target(const CodeObject& code) {
  require_device(current_device);
  const std::string& target = runtime.devices[current_device];
  require(runs_on(code.target, target), kNoBinaryForGpu,
          format("the code object is for %s, and device %d is %s", code.target.c_str(), current_device,
                 target.c_str()));
}

CodeObject& load(const void* image) {
  const std::string_view file = CodeObject::measure(image);
  auto& code = runtime.code_objects[std::string(file)];
  if (!code) code = std::make_unique<CodeObject>(file);
  return *code;
}

void require_shape(const Kernel& kernel, const Dispatch& dispatch) {
  const u32 *grid = dispatch.grid, *block = dispatch.block;
  const std::string launch = format("kernel %s, grid (%u, %u, %u), block (%u, %u, %u): ", kernel.name.c_str(),
                                    grid[0], grid[1], grid[2], block[0], block[1], block[2]);
  const auto check = [&](bool condition, const std::string& rule) {
    require(condition, kInvalidConfiguration, launch + rule);
  };
  for (int axis = 0; axis < 3; ++axis) {
    check(grid[axis] && block[axis], "a dimension is zero");
    check(block[axis] <= 1024, "a block has at most 1024 threads");
    check(u64(grid[axis]) * block[axis] <= UINT32_MAX, "an axis has fewer than 2^32 threads");
  }
  check(grid[0] <= INT32_MAX && grid[1] <= 65535 && grid[2] <= 65535,
        "a grid is at most (2147483647, 65535, 65535)");
  check(dispatch.threads() <= kernel.max_threads,
        format("the kernel takes at most %u threads", kernel.max_threads));
  check(u64(kernel.descriptor.lds_bytes) + dispatch.dynamic_lds_bytes <= 65536,
        "a workgroup has at most 65536 bytes of LDS");
}

std::string tally_json(const Tally& t) {
  std::string text;
  for (u64 n : {t.executed, t.taken, t.bytes_read, t.bytes_written, t.conflicts, t.misaligned}) {
    text += (text.empty() ? "[" : ",") + std::to_string(n);
  }
  return text + "]";
}

// Appends one line of JSON.
void record(const Function& function, const Dispatch& dispatch, const void* stream,
            const std::vector<const Instruction*>& executed) {
  Tally totals[kKinds];
  std::string kinds, profile;
  for (const Instruction* instruction : executed) {
    const Tally& tally = instruction->tally;
    Tally& total = totals[int(instruction->kind)];
    total.executed += tally.executed;
    total.bytes_read += tally.bytes_read;
    total.bytes_written += tally.bytes_written;
    total.conflicts += tally.conflicts;
    total.misaligned += tally.misaligned;
    if (!runtime.profiling) continue;
    profile += format("%s[%u,%u,%u,\"%s\",%d,%s]", profile.empty() ? "" : ",", instruction->address,
                      instruction->size, instruction->target, instruction->text.c_str(),
                      int(instruction->kind), tally_json(tally).c_str());
  }
  for (const Tally& total : totals) kinds += (kinds.empty() ? "" : ",") + tally_json(total);
  const Kernel& kernel = *function.kernel;
  const u32 *grid = dispatch.grid, *block = dispatch.block;
  runtime.launches +=
      format(R"({"kernel":"%s","target":"%s","device":%d,"stream":%llu,"grid":[%u,%u,%u],)"
             R"("block":[%u,%u,%u],"vgprs":%u,"sgprs":%u,"lds_bytes":%u,"kinds":[%s],"profile":[%s]})"
             "\n",
             kernel.name.c_str(), function.module->code->target.c_str(), current_device,
             reinterpret_cast<unsigned long long>(stream), grid[0], grid[1], grid[2], block[0], block[1],
             block[2], kernel.vgprs, kernel.sgprs, kernel.descriptor.lds_bytes + dispatch.dynamic_lds_bytes,
             kinds.c_str(), profile.c_str());
}

void launch(const Function* function, const Dispatch& dispatch, const void* stream) {
  require(function && function->module->loaded, kInvalidHandle, "the module is not loaded");
  const Module& module = *function->module;
  require(module.device == current_device, kInvalidDevice,
          format("kernel %s was loaded on device %d, and the current device is %d",
                 function->kernel->name.c_str(), module.device, current_device));
  require_target(*module.code);
  require_shape(*function->kernel, dispatch);
  std::string failure;
  failure.swap(runtime.planned_failure);
  require(failure.empty(), kLaunchFailure, failure);

  struct Executed : std::vector<const Instruction*> {
    ~Executed() {
      for (const Instruction* instruction : *this) instruction->tally = {};
    }
  } executed;
  if (runtime.tracing) {
    runtime.traces.push_back(
        timing::trace(*module.code, *function->kernel, dispatch, *runtime.tracing, executed).packed());
  } else {
    run_grid(*module.code, *function->kernel, dispatch, executed);
  }
  record(*function, dispatch, stream, executed);
}

}  // namespace

EXPORT int hipRuntimeGetVersion(int* version) {
  *version = 70200000;
  return kSuccess;
}

EXPORT int hipGetDeviceCount(int* count) {
  return guarded(kInvalidValue, [&] {
    *count = runtime.devices.size();
    require_device(0);
  });
}

EXPORT int hipGetDevice(int* device) {
  return guarded(kInvalidValue, [&] {
    require_device(0);
    *device = current_device;
  });
}

EXPORT int hipSetDevice(int device) {
  return guarded(kInvalidValue, [&] {
    require_device(device);
    current_device = device;
  });
}

EXPORT int hipModuleLoadData(Module** handle, const void* image) {
  return guarded(kInvalidImage, [&] {
    CodeObject& code = load(image);
    require_target(code);
    Module& module = *runtime.modules.emplace_back(new Module{&code, current_device, true, {}});
    for (const Kernel& kernel : code.kernels) module.functions.push_back({&module, &kernel});
    *handle = &module;
  });
}

EXPORT int hipModuleUnload(Module* module) {
  return guarded(kInvalidValue, [&] {
    require(module && module->loaded, kInvalidHandle, "the module is not loaded");
    module->loaded = false;
  });
}

EXPORT int hipModuleGetFunction(Function** handle, Module* module, const char* name) {
  return guarded(kInvalidValue, [&] {
    require(module && module->loaded, kInvalidHandle, "the module is not loaded");
    for (Function& function : module->functions) {
      if (function.kernel->name == name) return void(*handle = &function);
    }
    throw Refusal{kNotFound, format("the code object has no kernel named %s", name)};
  });
}

EXPORT int hipModuleLaunchKernel(const Function* function, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x,
                                 u32 block_y, u32 block_z, u32 dynamic_lds_bytes, void* stream,
                                 void** parameters, void** extra) {
  return guarded(kLaunchFailure, [&] {
    require(!extra, kInvalidValue, "arguments must come through kernelParams");
    launch(function,
           {{grid_x, grid_y, grid_z},
            {block_x, block_y, block_z},
            dynamic_lds_bytes,
            parameters,
            runtime.tensors,
            runtime.instruction_limit},
           stream);
  });
}

EXPORT int hipGetLastError() {
  const Status status = pending_status;
  pending_status = kSuccess;
  return status;
}

EXPORT const char* hipGetErrorString(int status) {
  if (status == kSuccess) return "no error";
  return status == last_refusal.status ? last_refusal.message.c_str() : "unknown error";
}

EXPORT int simLoadLlvm(const char* path) {
  return guarded(kInvalidValue, [&] { load_llvm(path); });
}

EXPORT void simConfigure(int devices, const char** targets, u64 instruction_limit, int profiling) {
  runtime.devices.assign(targets, targets + devices);
  runtime.instruction_limit = instruction_limit;
  runtime.profiling = profiling;
  runtime.tracing.reset();
  sim::values_matter = true;
  runtime.traces.clear();
  runtime.planned_failure.clear();
  current_device = 0;
  pending_status = kSuccess;
}

EXPORT void simFailNextLaunch(const char* message) { runtime.planned_failure = message; }

EXPORT void simTruncateUnorm(int truncates) { sim::truncates_unorm = truncates; }

EXPORT void simForgetTensors() { runtime.tensors.clear(); }

// `axes` holds a size and a stride in bytes for each axis.
EXPORT void simDeclareTensor(const char* name, u64 base, u64 span, u64 run, int rank, const u64* axes) {
  Extent& extent = runtime.tensors.emplace_back(Extent{name, base, span, run, {}, true});
  for (int i = 0; i < rank; ++i) extent.axes.push_back({axes[2 * i], axes[2 * i + 1]});
}

// The launches since the last call. Like the next function's, the text lasts until either's next.
EXPORT const char* simTakeLaunches() {
  runtime.answer.clear();
  runtime.answer.swap(runtime.launches);
  return runtime.answer.c_str();
}

// Until the next simConfigure, launches are traced for the timing model and compute nothing.
EXPORT void simTrace(const timing::Caches* caches) {
  runtime.tracing = *caches;
  sim::values_matter = false;
}

// The oldest trace not yet taken. Answers its length, or 0 if there is none.
EXPORT u64 simTakeTrace(const char** bytes) {
  if (runtime.traces.empty()) return 0;
  runtime.answer = std::move(runtime.traces.front());
  runtime.traces.pop_front();
  *bytes = runtime.answer.data();
  return runtime.answer.size();
}

EXPORT double simReplay(const char* trace, const timing::Costs* costs, u32 resident, u32 workgroups) {
  return timing::replay(timing::Trace::unpacked(trace), *costs, resident, workgroups);
}

EXPORT int simUnknownInstructions(const void* image, const char** report) {
  return guarded(kInvalidImage, [&] {
    runtime.answer = CodeObject(CodeObject::measure(image)).unknown_instructions();
    *report = runtime.answer.c_str();
  });
}

}  // namespace sim
