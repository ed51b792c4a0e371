// The few driver calls that launchers make, taken from the runtime that torch has already loaded.
//
// HIP's module API and the CUDA driver's agree in signature, so one table serves both. No vendor header is
// included: handles are opaque pointers and results are ints, 0 for success.
#pragma once

#include <stdexcept>
#include <string>

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#define NOMINMAX
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace kitchen {

// A library that is in the process already. It is never loaded from here, and never closed.
class LoadedLibrary {
 public:
  explicit LoadedLibrary(const std::string& name) : name_(name) {
#ifdef _WIN32
    handle_ = GetModuleHandleA(name.c_str());
#else
    handle_ = dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD);
#endif
    if (!handle_) throw std::runtime_error(name + " is not loaded in this process");
  }

  template <class Function>
  void resolve(Function*& function, const char* symbol) const {
#ifdef _WIN32
    function = reinterpret_cast<Function*>(GetProcAddress(static_cast<HMODULE>(handle_), symbol));
#else
    function = reinterpret_cast<Function*>(dlsym(handle_, symbol));
#endif
    if (!function) throw std::runtime_error(name_ + " has no " + symbol);
  }

 private:
  std::string name_;
  void* handle_;
};

struct ModuleApi {
  int (*load_module)(void** module, const void* image);
  int (*get_function)(void** function, void* module, const char* name);
  int (*launch)(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** parameters,
                void** extra);
};

struct HipApi {
  int (*get_device_count)(int* count);
  int (*get_device)(int* device);
  int (*set_device)(int device);
  int (*get_last_error)();
  const char* (*get_error_string)(int status);
};

struct CudaApi {
  int (*get_device)(int* device, int ordinal);
  int (*retain_primary_context)(void** context, int device);
  int (*get_context)(void** context);
  int (*set_context)(void* context);
  int (*set_function_attribute)(void* function, int attribute, int value);
  int (*get_error_string)(int status, const char** text);
};

// One device of one runtime.
class Driver {
 public:
  Driver(const std::string& library_name, bool is_cuda, int device)
      : library_(library_name), is_cuda_(is_cuda), device_(device) {
    is_cuda ? open_cuda() : open_hip();
  }

  bool is_cuda() const { return is_cuda_; }
  const LoadedLibrary& library() const { return library_; }
  const ModuleApi& modules() const { return modules_; }

  // Throws if a call failed, and leaves no error pending for torch's next check to find.
  void check(int status, const char* action, const char* subject = "") const {
    if (status == 0) return;
    const char* text = nullptr;
    if (is_cuda_) {
      cuda_.get_error_string(status, &text);
    } else {
      text = hip_.get_error_string(status);
    }
    std::string message = std::string(action) + subject + " failed: " + (text ? text : "unknown error") +
                          " (" + std::to_string(status) + ")";
    if (!is_cuda_) hip_.get_last_error();
    throw std::runtime_error(message);
  }

  // On NVIDIA a kernel must ask for more than 48 KiB of shared memory.
  void allow_shared_bytes(void* function, int bytes) const {
    constexpr int kMaxDynamicSharedBytes = 8;
    check(cuda_.set_function_attribute(function, kMaxDynamicSharedBytes, bytes), "reserving shared memory");
  }

  // Makes the device current in this thread, and puts back the one that was.
  class Scope {
   public:
    explicit Scope(const Driver& driver) : driver_(driver) {
      if (driver.is_cuda_) {
        driver.check(driver.cuda_.get_context(&context_), "reading the current context");
        switched_ = context_ != driver.context_;
        if (switched_) driver.check(driver.cuda_.set_context(driver.context_), "selecting the device");
      } else {
        driver.check(driver.hip_.get_device(&device_), "reading the current device");
        switched_ = device_ != driver.device_;
        if (switched_) driver.check(driver.hip_.set_device(driver.device_), "selecting the device");
      }
    }
    Scope(const Scope&) = delete;
    ~Scope() {
      if (switched_)
        driver_.is_cuda_ ? driver_.cuda_.set_context(context_) : driver_.hip_.set_device(device_);
    }

   private:
    const Driver& driver_;
    void* context_ = nullptr;
    int device_ = 0;
    bool switched_ = false;
  };

 private:
  void open_hip() {
    library_.resolve(modules_.load_module, "hipModuleLoadData");
    library_.resolve(modules_.get_function, "hipModuleGetFunction");
    library_.resolve(modules_.launch, "hipModuleLaunchKernel");
    library_.resolve(hip_.get_device_count, "hipGetDeviceCount");
    library_.resolve(hip_.get_device, "hipGetDevice");
    library_.resolve(hip_.set_device, "hipSetDevice");
    library_.resolve(hip_.get_last_error, "hipGetLastError");
    library_.resolve(hip_.get_error_string, "hipGetErrorString");
    int count = 0;
    check(hip_.get_device_count(&count), "counting the devices");
    if (device_ >= count) throw std::runtime_error("the runtime has no device " + std::to_string(device_));
  }

  void open_cuda() {
    library_.resolve(modules_.load_module, "cuModuleLoadData");
    library_.resolve(modules_.get_function, "cuModuleGetFunction");
    library_.resolve(modules_.launch, "cuLaunchKernel");
    library_.resolve(cuda_.get_device, "cuDeviceGet");
    library_.resolve(cuda_.retain_primary_context, "cuDevicePrimaryCtxRetain");
    library_.resolve(cuda_.get_context, "cuCtxGetCurrent");
    library_.resolve(cuda_.set_context, "cuCtxSetCurrent");
    library_.resolve(cuda_.set_function_attribute, "cuFuncSetAttribute");
    library_.resolve(cuda_.get_error_string, "cuGetErrorString");
    int handle = 0;
    check(cuda_.get_device(&handle, device_), "finding the device");
    check(cuda_.retain_primary_context(&context_, handle), "opening the device");
  }

  LoadedLibrary library_;
  bool is_cuda_;
  int device_;
  void* context_ = nullptr;
  ModuleApi modules_{};
  HipApi hip_{};
  CudaApi cuda_{};
};

}  // namespace kitchen
