// Loads one wheel's code objects on one device, and launches their kernels on a stream.
//
// Python's global lock is held throughout a launch, and guards the caches.
#pragma once

#include <functional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "kitchen/host/driver.h"
#include "kitchen/host/hardware.h"

namespace kitchen {

struct Grid {
  i64 x = 1, y = 1, z = 1;
};

struct Launch {
  std::string image;   // the stem of the .hip file
  std::string kernel;  // the name in KITCHEN_KERNEL
  Grid grid;
  int threads;
  int large_shared_bytes = 0;  // the size of what the kernel takes from large_shared<T>()
};

class Context {
 public:
  using ImageReader = std::function<std::string(const std::string& image)>;

  Context(const std::string& runtime, bool is_cuda, int device, Hardware hardware, ImageReader read_image)
      : hardware(hardware), driver(runtime, is_cuda, device), read_image_(std::move(read_image)) {}

  void* function(const Launch& launch) {
    const auto cached = functions_.find(launch.kernel);
    if (cached != functions_.end()) return cached->second;
    void* function = nullptr;
    driver.check(driver.modules().get_function(&function, module(launch.image), launch.kernel.c_str()),
                 "finding kernel ", launch.kernel.c_str());
    if (driver.is_cuda() && launch.large_shared_bytes) {
      driver.allow_shared_bytes(function, launch.large_shared_bytes);
    }
    return functions_[launch.kernel] = function;
  }

  std::vector<std::string> loaded_kernels() const {
    std::vector<std::string> names;
    for (const auto& [name, function] : functions_) names.push_back(name);
    return names;
  }

  Hardware hardware;
  const Driver driver;

 private:
  // Never unloaded, since a captured graph may outlive us. A runtime may read `bytes` late, so they stay too.
  struct Module {
    std::string bytes;
    void* handle = nullptr;
  };

  void* module(const std::string& image) {
    Module& module = modules_[image];
    if (module.handle) return module.handle;
    std::string bytes = read_image_(image);
    if (module.handle) return module.handle;  // Reading runs Python, so another thread may have got here.
    module.bytes = std::move(bytes);
    void* handle = nullptr;
    driver.check(driver.modules().load_module(&handle, module.bytes.data()), "loading code object ",
                 image.c_str());
    return module.handle = handle;
  }

  ImageReader read_image_;
  std::unordered_map<std::string, Module> modules_;
  std::unordered_map<std::string, void*> functions_;
};

// What a launcher is handed: its device is current for as long as this lives.
class Queue {
 public:
  Queue(Context& context, void* stream) : context_(context), scope_(context.driver), stream_(stream) {}

  const Hardware& hardware() const { return context_.hardware; }
  const Driver& driver() const { return context_.driver; }

  // An empty grid launches nothing.
  template <class Arguments>
  void launch(const Launch& launch, const Arguments& arguments) const {
    const auto [x, y, z] = launch.grid;
    if (x == 0 || y == 0 || z == 0) return;
    // HIP counts a grid's threads in 32 bits; both vendors allow 65535 blocks along y and z.
    if (x * launch.threads >= 1LL << 32 || y > 65535 || z > 65535) {
      throw std::length_error(launch.kernel + ": a grid of " + std::to_string(x) + " x " + std::to_string(y) +
                              " x " + std::to_string(z) + " blocks is more than one launch can take");
    }
    void* parameters[] = {const_cast<Arguments*>(&arguments)};
    const unsigned shared_bytes = driver().is_cuda() ? launch.large_shared_bytes : 0;
    driver().check(
        driver().modules().launch(context_.function(launch), unsigned(x), unsigned(y), unsigned(z),
                                  launch.threads, 1, 1, shared_bytes, stream_, parameters, nullptr),
        "launching ", launch.kernel.c_str());
  }

 private:
  Context& context_;
  Driver::Scope scope_;
  void* stream_;
};

}  // namespace kitchen
