// The private module hmstunet_kernels._native. Addresses arrive as integers, already validated.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <utility>

#include "aggregate.h"
#include "attention.h"
#include "depthwise.h"
#include "sinkhorn.h"

namespace py = pybind11;
using namespace hmstunet;

namespace {

using Address = uintptr_t;
using AddressAnd = std::pair<Address, int64_t>;  // With a pitch, or with a dtype.
using DeviceAndStream = std::pair<int, Address>;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

template <class T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}
Rows rows(AddressAnd x) { return {pointer(x.first), x.second}; }
Typed typed(AddressAnd x) { return {pointer(x.first), DType(x.second)}; }
Queue queue(DeviceAndStream x) { return {x.first, pointer(x.second)}; }

void bind_attention(py::module_& m) {
  py::class_<AttentionProblem>(m, "AttentionProblem", py::module_local())
      .def(py::init([](int64_t batch, int64_t height, int64_t width, int heads, int head_size,
                       int kernel_size, std::vector<int> dilations, float scale, bool masked,
                       int dtype, int threads) {
        return AttentionProblem{batch,     height, width,  heads,        head_size, kernel_size,
                                dilations, scale,  masked, DType(dtype), threads};
      }));
  m.def("attention_workspace", attention_workspace);
  m.def(
      "attention_forward_cpu",
      [](const AttentionProblem& p, AddressAnd q, AddressAnd k, AddressAnd v, AddressAnd out) {
        attention_forward_cpu(p, {rows(q), rows(k), rows(v), rows(out)});
      },
      WithoutGil());
  m.def(
      "attention_backward_cpu",
      [](const AttentionProblem& p, std::array<AddressAnd, 7> x, Address workspace) {
        attention_backward_cpu(p, {rows(x[0]), rows(x[1]), rows(x[2]), rows(x[3]), rows(x[4]),
                                   rows(x[5]), rows(x[6]), nullptr, pointer<float>(workspace)});
      },
      WithoutGil());
}

void bind_aggregation(py::module_& m) {
  py::class_<AggregateProblem>(m, "AggregateProblem", py::module_local())
      .def(py::init([](int64_t batch, int kernels, int out_channels, int in_channels, int taps,
                       std::array<AddressAnd, 5> x, int out_dtype) {
        return AggregateProblem{batch,       kernels,     out_channels,    in_channels,
                                taps,        typed(x[0]), typed(x[1]),     typed(x[2]),
                                typed(x[3]), typed(x[4]), DType(out_dtype)};
      }));
  m.def("aggregate_workspace", aggregate_workspace);
  m.def(
      "aggregate_forward",
      [](const AggregateProblem& p, Address out, DeviceAndStream where) {
        aggregate_forward(p, pointer(out), queue(where));
      },
      WithoutGil());
  m.def(
      "aggregate_backward",
      [](const AggregateProblem& p, Address grad_out, std::array<Address, 5> x, Address workspace,
         DeviceAndStream where) {
        const AggregateGradients grads{pointer(x[0]), pointer(x[1]), pointer(x[2]), pointer(x[3]),
                                       pointer(x[4])};
        aggregate_backward(p, pointer(grad_out), grads, pointer<float>(workspace), queue(where));
      },
      WithoutGil());
}

void bind_sinkhorn(py::module_& m) {
  py::class_<SinkhornProblem>(m, "SinkhornProblem", py::module_local())
      .def(py::init([](int batch, int height, int width, int capacity, int stride, double reg,
                       int iterations, Address density, Address points, Address offsets,
                       Address beta, Address cost) {
        return SinkhornProblem{batch,
                               height,
                               width,
                               capacity,
                               stride,
                               reg,
                               iterations,
                               pointer<float>(density),
                               pointer<float>(points),
                               pointer<int64_t>(offsets),
                               pointer<float>(beta),
                               pointer<float>(cost)};
      }));
  m.def("sinkhorn_cpu", sinkhorn_cpu, WithoutGil());
  m.def("sinkhorn_workspace", sinkhorn_workspace);
  m.def(
      "sinkhorn_keys",
      [](const SinkhornProblem& p, Address keys, DeviceAndStream where) {
        sinkhorn_keys(p, pointer<int>(keys), queue(where));
      },
      WithoutGil());
  m.def(
      "sinkhorn_solve",
      [](const SinkhornProblem& p, Address keys, Address order, Address workspace, bool one_block,
         DeviceAndStream where) {
        sinkhorn_solve(p, pointer<int>(keys), pointer<int64_t>(order), pointer<float>(workspace),
                       one_block, queue(where));
      },
      WithoutGil());
}

void bind_depthwise(py::module_& m) {
  py::class_<DepthwiseProblem>(m, "DepthwiseProblem", py::module_local())
      .def(py::init([](int64_t batch, int64_t height, int64_t width, int channels, int kernel_size,
                       float eps, int dtype, int threads) {
        return DepthwiseProblem{batch,       height, width,        channels,
                                kernel_size, eps,    DType(dtype), threads};
      }));
  m.def("depthwise_parts", depthwise_parts);
  m.def(
      "depthwise_forward_cpu",
      [](const DepthwiseProblem& p, Address table, Address x, Address out) {
        depthwise_forward_cpu(p, {pointer<float>(table), pointer(x), pointer(out)});
      },
      WithoutGil());
  m.def(
      "depthwise_backward_cpu",
      [](const DepthwiseProblem& p, std::array<Address, 6> x, bool weight_grad) {
        depthwise_backward_cpu(
            p, {pointer<float>(x[0]), pointer(x[1]), pointer(x[2]), pointer(x[3]), pointer(x[4]),
                pointer<float>(x[5]), weight_grad});
      },
      WithoutGil());
}

}  // namespace

PYBIND11_MODULE(_native, m) {
  m.def("cuda_problem", cuda_problem, WithoutGil());
  bind_attention(m);
  bind_aggregation(m);
  bind_sinkhorn(m);
  bind_depthwise(m);
}
