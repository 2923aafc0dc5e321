// Teaches pybind11 to read the values of arguments.h from their Python forms.

#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "arguments.h"

namespace pybind11::detail {

template <>
struct type_caster<megatron::Buffer> {
  PYBIND11_TYPE_CASTER(megatron::Buffer, const_name("tuple[int, int] | None"));

  bool load(handle source, bool) {
    if (source.is_none()) return true;
    const auto [address, dtype] = source.cast<std::pair<uintptr_t, int>>();
    value = {reinterpret_cast<char*>(address), static_cast<megatron::Dtype>(dtype)};
    return true;
  }
};

template <>
struct type_caster<megatron::Dropout> {
  PYBIND11_TYPE_CASTER(megatron::Dropout, const_name("Dropout | None"));

  bool load(handle source, bool) {
    if (source.is_none()) return true;
    value = {source.attr("threshold").cast<uint32_t>(), source.attr("gain").cast<float>(),
             source.attr("key").cast<uint64_t>(), source.attr("first_sample").cast<int64_t>()};
    return true;
  }
};

template <>
struct type_caster<megatron::AdamStep> {
  PYBIND11_TYPE_CASTER(megatron::AdamStep, const_name("AdamStep"));

  bool load(handle source, bool) {
    const auto field = [&](const char* name) { return source.attr(name).cast<double>(); };
    value = {field("number"), field("lr"),           field("beta1"),      field("beta2"),
             field("eps"),    field("weight_decay"), field("grad_factor")};
    return true;
  }
};

}  // namespace pybind11::detail
