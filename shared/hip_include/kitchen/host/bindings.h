// Exposes launchers to Python. A launcher is a plain function: void name(const Queue&, arguments...).
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>

#include "kitchen/host/queue.h"

namespace kitchen {

// The address of a tensor's first element. Python passes the tensor, or None for a null pointer.
struct Address {
  std::uintptr_t value = 0;

  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(value);
  }
  explicit operator bool() const { return value != 0; }
  bool aligned(std::uintptr_t bytes) const { return value % bytes == 0; }
  Address operator+(i64 bytes) const { return {value + static_cast<std::uintptr_t>(bytes)}; }
};

template <class Enum>
struct EnumFromInt {
  PYBIND11_TYPE_CASTER(Enum, pybind11::detail::const_name("int"));
  bool load(pybind11::handle source, bool) {
    if (!PyLong_Check(source.ptr())) return false;
    value = static_cast<Enum>(PyLong_AsLong(source.ptr()));
    return true;
  }
};

}  // namespace kitchen

namespace pybind11::detail {

template <>
struct type_caster<kitchen::Address> {
  PYBIND11_TYPE_CASTER(kitchen::Address, const_name("Tensor | None"));
  bool load(handle source, bool) {
    if (source.is_none()) return true;
    static PyObject* const method = PyUnicode_InternFromString("data_ptr");
    const auto address = reinterpret_steal<object>(PyObject_CallMethodNoArgs(source.ptr(), method));
    if (!address) throw error_already_set();
    value.value = reinterpret_cast<std::uintptr_t>(PyLong_AsVoidPtr(address.ptr()));
    return true;
  }
};

template <>
struct type_caster<kitchen::Dtype> : kitchen::EnumFromInt<kitchen::Dtype> {};
template <>
struct type_caster<kitchen::Isa> : kitchen::EnumFromInt<kitchen::Isa> {};

}  // namespace pybind11::detail

namespace kitchen {

inline void bind_context(pybind11::module_& module) {
  namespace py = pybind11;
  py::class_<Context>(module, "Context", py::module_local())
      .def(py::init([](const std::string& runtime, int device, Isa isa, const std::string& target,
                       int multiprocessors, py::function read_image) {
        return new Context(
            runtime, device, Hardware{isa, multiprocessors, target == "sm_90a"},
            [read_image](const std::string& image) { return read_image(image).cast<std::string>(); });
      }));
}

template <class Result, class... Arguments>
void bind_launcher(pybind11::module_& module, const char* name,
                   Result (*launcher)(const Queue&, Arguments...)) {
  module.def(name, [launcher](Context& context, std::uintptr_t stream, Arguments... arguments) {
    return launcher(Queue(context, reinterpret_cast<void*>(stream)), arguments...);
  });
}

}  // namespace kitchen
