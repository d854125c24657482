// The private module hmstunet_kernels._native. Addresses arrive as integers, already validated.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "common/entry.h"

namespace py = pybind11;
using namespace hmstunet;

PYBIND11_MODULE(_native, m) {
  m.def("cuda_problem", cuda_problem, py::call_guard<py::gil_scoped_release>());
  for (const auto& [name, entry] : entries()) {
    m.def(name.c_str(), [run = entry](const py::kwargs& named) {
      const Fields fields{named.cast<decltype(Fields::values)>()};
      const py::gil_scoped_release without_gil;
      return run(fields);
    });
  }
}
