// Stands in for libamdhip64, so that comfy-kitchen's own launchers run on the simulator.
#include <cstdint>
#include <cstring>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>

extern "C" {
int hipModuleLoadData(void** module, const void* image);
int hipModuleGetFunction(void** function, void* module, const char* name);
int hipModuleLaunchKernel(void* function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                          unsigned lds_bytes, void* stream, void** parameters, void** extra);
}

namespace {

constexpr int kInvalidValue = 1;

struct Dim3 {
  unsigned x, y, z;
};
struct Registered {
  const char* bundle;
  std::string name;
};

std::map<const void*, Registered> kernels;
std::string target;
int multiprocessors;
struct {
  Dim3 grid, block;
  std::size_t lds_bytes;
  void* stream;
} pushed;

// A clang offload bundle lists an offset, a size and a name for each target.
const char* image_in(const char* bundle) {
  std::uint64_t count, entry[3];
  const char* at = bundle + sizeof "__CLANG_OFFLOAD_BUNDLE__" - 1;
  std::memcpy(&count, at, sizeof count);
  for (at += sizeof count; count--; at += sizeof entry + entry[2]) {
    std::memcpy(entry, at, sizeof entry);
    if (std::string_view(at + sizeof entry, entry[2]).ends_with(target)) return bundle + entry[0];
  }
  return nullptr;
}

}  // namespace

extern "C" {

void peerDescribeDevice(const char* name, int wgps) { target = name, multiprocessors = wgps; }

const char* __hipRegisterFatBinary(const char* const* wrapper) { return wrapper[1]; }
void __hipUnregisterFatBinary(void*) {}

void __hipRegisterFunction(const char* bundle, const void* stub, const char*, const char* name) {
  kernels[stub] = {bundle, name};
}

int __hipPushCallConfiguration(Dim3 grid, Dim3 block, std::size_t lds_bytes, void* stream) {
  pushed = {grid, block, lds_bytes, stream};
  return 0;
}

int __hipPopCallConfiguration(Dim3* grid, Dim3* block, std::size_t* lds_bytes, void** stream) {
  *grid = pushed.grid, *block = pushed.block, *lds_bytes = pushed.lds_bytes, *stream = pushed.stream;
  return 0;
}

int hipLaunchKernel(const void* stub, Dim3 grid, Dim3 block, void** parameters, std::size_t lds_bytes,
                    void* stream) {
  const auto& [bundle, name] = kernels.at(stub);
  const char* image = image_in(bundle);
  void *module, *function;
  if (!image) return kInvalidValue;
  if (const int status = hipModuleLoadData(&module, image)) return status;
  if (const int status = hipModuleGetFunction(&function, module, name.c_str())) return status;
  return hipModuleLaunchKernel(function, grid.x, grid.y, grid.z, block.x, block.y, block.z, lds_bytes, stream,
                               parameters, nullptr);
}

int hipDeviceGetAttribute(int* value, int attribute, int) {
  constexpr int kMultiprocessorCount = 63, kMaxSharedMemoryPerBlock = 74;
  if (attribute != kMultiprocessorCount && attribute != kMaxSharedMemoryPerBlock) {
    throw std::runtime_error("the stand-in for HIP lacks attribute " + std::to_string(attribute));
  }
  *value = attribute == kMultiprocessorCount ? multiprocessors : 65536;
  return 0;
}

// The offsets are those of hipDeviceProp_t since ROCm 6.
int hipGetDevicePropertiesR0600(char* properties, int) {
  constexpr std::size_t kSize = 1472, kSharedMemPerBlock = 296, kMultiProcessorCount = 388,
                        kGcnArchName = 1160;
  const std::size_t lds_bytes = 65536;
  std::memset(properties, 0, kSize);
  std::memcpy(properties + kSharedMemPerBlock, &lds_bytes, sizeof lds_bytes);
  std::memcpy(properties + kMultiProcessorCount, &multiprocessors, sizeof multiprocessors);
  std::strcpy(properties + kGcnArchName, target.c_str());
  return 0;
}

// A traced launch reads no memory, so there is nothing to fill or wait for.
int hipFuncSetAttribute() { return 0; }
int hipMemsetAsync() { return 0; }
int hipMemcpyAsync() { return 0; }
int hipStreamSynchronize() { return 0; }
int hipOccupancyMaxActiveBlocksPerMultiprocessor() { return kInvalidValue; }
}
