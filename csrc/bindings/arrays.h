// How arrays cross from Python: without a copy.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "ops/ops.h"

namespace nb = nanobind;

namespace tailrace {

template <class T, int DIMENSIONS>
using Array = nb::ndarray<T, nb::ndim<DIMENSIONS>, nb::c_contig, nb::device::cpu>;
using Integers = Array<const int32_t, 1>;
using Vector = Array<const float, 1>;
using Input = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;
using Output = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;

template <class Values>
Tensor tensor_of(const Values& array) {
  require(array.shape(1) <= 1 || array.stride(1) == 1, "a row's floats must be next to each other");
  return {const_cast<float*>(array.data()), array.stride(0), int(array.shape(1)), int(array.shape(0))};
}

inline std::vector<float> copy_of(const std::optional<Vector>& values) {
  return values ? std::vector<float>(values->data(), values->data() + values->size()) : std::vector<float>();
}

inline std::span<const int32_t> span_of(const std::optional<Integers>& values) {
  return values ? std::span(values->data(), values->size()) : std::span<const int32_t>();
}

// Forbids implicit conversion, which would bind the op to a temporary copy of the array.
inline auto exact(const char* name) { return nb::arg(name).noconvert(); }

void bind_segment(nb::module_& module);

}  // namespace tailrace
