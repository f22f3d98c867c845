// uota_fast.ops._native: addresses, strides and a stream in, launches out. It knows nothing of torch, and trusts its
// callers, native.py and cpu_tiles.py, whose tuples mirror the structs of job.h and cpu/api.h.
#include <pybind11/pybind11.h>

#include <stdexcept>
#include <string>
#include <type_traits>

#include "cpu/api.h"
#include "cuda/api.h"

namespace py = pybind11;
using namespace uota;

namespace {

template <class T>
void read_into(py::handle source, T& target);

// None leaves every field zero.
template <class... Fields>
void read_fields(py::handle source, Fields&... fields) {
  if (source.is_none()) return;
  if (!PyTuple_Check(source.ptr()) || PyTuple_GET_SIZE(source.ptr()) != sizeof...(fields)) {
    throw py::type_error("expected a tuple of " + std::to_string(sizeof...(fields)));
  }
  Py_ssize_t i = 0;
  (read_into(PyTuple_GET_ITEM(source.ptr(), i++), fields), ...);
}

template <class T>
void read_into(py::handle source, T& target) {
  if constexpr (std::is_pointer_v<T>) {
    target = reinterpret_cast<T>(source.cast<uintptr_t>());
  } else if constexpr (std::is_enum_v<T>) {
    target = static_cast<T>(source.cast<int>());
  } else if constexpr (std::is_arithmetic_v<T>) {
    target = source.cast<T>();
  } else if constexpr (std::is_array_v<T>) {
    read_fields(source, target[kIn], target[kOut], target[kContrast]);
  } else if constexpr (std::is_same_v<T, Scalar>) {
    // A float is the value itself, and an integer its address.
    PyFloat_Check(source.ptr()) ? read_into(source, target.value) : read_into(source, target.address);
  } else if constexpr (std::is_same_v<T, Rows>) {
    read_fields(source, target.first, target.second, target.first_stride, target.second_stride, target.count,
                target.dtype);
  } else if constexpr (std::is_same_v<T, Problem>) {
    read_fields(source, target.rows, target.columns, target.features, target.cross, target.contrast, target.normalise,
                target.offset, target.scale, target.temperature, target.weight);
  } else if constexpr (std::is_same_v<T, Side>) {
    read_fields(source, target.threshold, target.delta, target.count, target.running);
  } else if constexpr (std::is_same_v<T, Rule>) {
    read_fields(source, target.in, target.out, target.anchors, target.keep, target.gamma);
  } else if constexpr (std::is_same_v<T, Results>) {
    read_fields(source, target.loss, target.part, target.label, target.confidence);
  } else if constexpr (std::is_same_v<T, Gradients>) {
    read_fields(source, target.upstream, target.rows, target.columns, target.scale, target.temperature);
  } else if constexpr (std::is_same_v<T, cpu::Strip>) {
    read_fields(source, target.values, target.start, target.rows, target.first_column, target.columns);
  } else if constexpr (std::is_same_v<T, cpu::Pairing>) {
    read_fields(source, target.contrast, target.both_ways, target.offset, target.matched, target.row_rest,
                target.column_rest, target.row_pull, target.column_pull);
  } else if constexpr (std::is_same_v<T, cpu::Units>) {
    read_fields(source, target.values, target.inverse, target.features, target.normalise);
  } else {
    static_assert(std::is_same_v<T, cpu::Finish>);
    read_fields(source, target.sums, target.pull_in, target.pull_out, target.upstream_in, target.upstream_out,
                target.scale, target.gradient);
  }
}

template <class T>
T parse(py::handle source) {
  T target{};
  read_into(source, target);
  return target;
}

#ifdef UOTA_CUDA
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

void require(const char* error) {
  if (error) throw std::runtime_error(std::string("uota_fast's CUDA kernels failed: ") + error);
}

int64_t workspace_floats(py::handle problem, int device) {
  return lay_out(parse<Problem>(problem), nullptr, device < 0).floats;
}

// On the CPU, `device` is negative and `queue` is the number of threads; on a GPU it is the stream.
void forward(py::handle problem, py::handle rule, py::handle results, uintptr_t memory, int device, uintptr_t queue) {
  const auto p = parse<Problem>(problem);
  const Workspace w = lay_out(p, reinterpret_cast<float*>(memory), device < 0);
  const Rule r = with_counts(parse<Rule>(rule), p, w);
  const auto out = parse<Results>(results);
  const py::gil_scoped_release release;
  if (device < 0) return cpu::kernels().forward(p, r, out, w, static_cast<int>(queue));
  require(cuda::forward(p, r, out, w, {device, reinterpret_cast<void*>(queue)}));
}

void backward(py::handle problem, py::handle gradients, uintptr_t memory, int device, uintptr_t queue) {
  const auto p = parse<Problem>(problem);
  const Workspace w = lay_out(p, reinterpret_cast<float*>(memory), device < 0);
  const auto g = parse<Gradients>(gradients);
  const py::gil_scoped_release release;
  if (device < 0) return cpu::kernels().backward(p, g, w, static_cast<int>(queue));
  require(cuda::backward(p, g, w, {device, reinterpret_cast<void*>(queue)}));
}

template <class>
using Handle = py::handle;

template <class... Parameters>
void bind_step(py::module_& module, const char* name, void (*cpu::Kernels::*step)(Parameters...)) {
  module.def(name, [step](Handle<Parameters>... arguments) {
    [step](const auto&... parsed) {
      const py::gil_scoped_release release;
      (cpu::kernels().*step)(parsed...);
    }(parse<std::decay_t<Parameters>>(arguments)...);
  });
}

}  // namespace

#ifndef UOTA_CUDA
namespace uota::cuda {
const char* check(int) { return "there was no nvcc when uota_fast was built"; }
const char* forward(const Problem&, const Rule&, const Results&, const Workspace&, Queue) { return check(0); }
const char* backward(const Problem&, const Gradients&, const Workspace&, Queue) { return check(0); }
}  // namespace uota::cuda
#endif

PYBIND11_MODULE(_native, module) {
  module.attr("has_cuda") = kHasCuda;
  module.def("cuda_problem", &cuda::check);
  module.def("instructions", [] { return cpu::kernels().name; });
  module.def("use_instructions", &cpu::use_instructions);
  module.def("padded", [](int64_t count) { return padded(count); });
  module.def("unit_stride", [](int features) { return unit_stride(features); });
  module.def("workspace_floats", &workspace_floats);
  module.def("forward", &forward);
  module.def("backward", &backward);
  bind_step(module, "prepare", &cpu::Kernels::prepare);
  bind_step(module, "classify_strip", &cpu::Kernels::classify_strip);
  bind_step(module, "open_set_strip", &cpu::Kernels::open_set_strip);
  bind_step(module, "rest_strip", &cpu::Kernels::rest_strip);
  bind_step(module, "weigh_strip", &cpu::Kernels::weigh_strip);
  bind_step(module, "finish", &cpu::Kernels::finish);
}
