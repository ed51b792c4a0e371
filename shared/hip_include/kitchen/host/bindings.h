// Exposes launchers to Python. A launcher is a plain function: void name(const Queue&, arguments...).
// One that has many arguments takes them as the fields of a struct, which Python then gives by name.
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

// From its name.
template <>
struct type_caster<kitchen::Element> {
  PYBIND11_TYPE_CASTER(kitchen::Element, const_name("str"));
  bool load(handle source, bool) {
    if (!PyUnicode_Check(source.ptr())) return false;
    for (int i = 0; i < int(std::size(kitchen::kElementNames)); ++i) {
      value = kitchen::Element(i);
      if (PyUnicode_CompareWithASCIIString(source.ptr(), kitchen::kElementNames[i]) == 0) return true;
    }
    return false;
  }
};

// From its entry in targets.json.
template <>
struct type_caster<kitchen::Family> {
  PYBIND11_TYPE_CASTER(kitchen::Family, const_name("dict"));
  bool load(handle source, bool) {
    if (!isinstance<dict>(source)) return false;
    const dict rates = source["rates"];
    value = {.fragment_bytes = rates["fragment_bytes"].cast<double>(),
             .cache_bytes = rates["cache_bytes"].cast<double>(),
             .step_latency = rates["step_latency"].cast<double>(),
             .shared_bytes = rates["shared_bytes"].cast<int>(),
             .aliasing_bytes = rates["aliasing_bytes"].cast<int>(),
             .waves = rates["waves"].cast<int>()};
    for (const auto& [element, rate] : dict(source["multiplies"])) {
      value.multiply_adds[int(element.cast<kitchen::Element>())] = rate.cast<double>();
    }
    return true;
  }
};

}  // namespace pybind11::detail

namespace kitchen {

inline void bind_context(pybind11::module_& module) {
  namespace py = pybind11;
  py::class_<Context>(module, "Context", py::module_local())
      .def(py::init([](const std::string& runtime, bool is_cuda, int device, const Family& family,
                       int multiprocessors, py::function read_image) {
        return new Context(
            runtime, is_cuda, device, Hardware{family, multiprocessors},
            [read_image](const std::string& image) { return read_image(image).cast<std::string>(); });
      }))
      .def("loaded_kernels", &Context::loaded_kernels)
      .def_property(
          "hopper", [](const Context& context) { return context.hardware.hopper; },
          [](Context& context, bool hopper) { context.hardware.hopper = hopper; });
  module.attr("FIELDS") = py::dict();
}

template <class Result, class... Arguments>
void bind_launcher(pybind11::module_& module, const char* name,
                   Result (*launcher)(const Queue&, Arguments...)) {
  module.def(name, [launcher](Context& context, std::uintptr_t stream, Arguments... arguments) {
    return launcher(Queue(context, reinterpret_cast<void*>(stream)), arguments...);
  });
}

template <class Call, class Type>
struct Field {
  const char* name;
  Type Call::* member;
};

#define KITCHEN_FIELD(Call, name) \
  kitchen::Field<Call, decltype(Call::name)> { #name, &Call::name }

// The fields still cross by position, which is what a replay repeats. FIELDS tells `Gpu.launch` their order.
template <class Call, class First, class... Others>
void bind_launcher(pybind11::module_& module, const char* name, void (*launcher)(const Queue&, const Call&),
                   Field<Call, First> first, Field<Call, Others>... others) {
  module.attr("FIELDS")[name] = pybind11::make_tuple(first.name, others.name...);
  module.def(name, [=](Context& context, std::uintptr_t stream, First value, Others... values) {
    Call call{};
    call.*first.member = value;
    ((call.*others.member = values), ...);
    launcher(Queue(context, reinterpret_cast<void*>(stream)), call);
  });
}

}  // namespace kitchen
