// Teaches pybind11 to read the values of arguments.h from their Python forms.

#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "arguments.h"

namespace pybind11::detail {

// A tensor arrives as (address, dtype, strides), from `describe` in megatron/kernels/native.py.
template <>
struct type_caster<megatron::Buffer> {
  PYBIND11_TYPE_CASTER(megatron::Buffer, const_name("Memory | None"));

  bool load(handle source, bool) {
    if (source.is_none()) return true;
    const auto memory = source.cast<tuple>();
    value = {reinterpret_cast<char*>(memory[0].cast<uintptr_t>()),
             static_cast<megatron::Dtype>(memory[1].cast<int>())};
    return true;
  }
};

template <>
struct type_caster<megatron::Matrix> {
  PYBIND11_TYPE_CASTER(megatron::Matrix, const_name("Memory | None"));

  bool load(handle source, bool) {
    if (source.is_none()) return true;
    const auto [rows, columns] = source.cast<tuple>()[2].cast<std::array<int64_t, 2>>();
    value = {source.cast<megatron::Buffer>(), rows, columns};
    return true;
  }
};

template <>
struct type_caster<megatron::Heads> {
  PYBIND11_TYPE_CASTER(megatron::Heads, const_name("Memory"));

  bool load(handle source, bool) {
    value = {source.cast<megatron::Buffer>(), source.cast<tuple>()[2].cast<megatron::Shape>()};
    return true;
  }
};

template <>
struct type_caster<megatron::Dropout> {
  PYBIND11_TYPE_CASTER(megatron::Dropout, const_name("Dropout | None"));

  bool load(handle source, bool) {
    if (source.is_none()) return true;
    const auto [rank, ranks, run, cp_rank, cp_ranks] =
        source.attr("shard").cast<std::array<int64_t, 5>>();
    value = {source.attr("threshold").cast<uint32_t>(),
             source.attr("gain").cast<float>(),
             source.attr("key").cast<uint64_t>(),
             source.attr("first_sample").cast<int64_t>(),
             {rank, ranks, run, cp_rank, cp_ranks}};
    return true;
  }
};

template <>
struct type_caster<megatron::Attention> {
  PYBIND11_TYPE_CASTER(megatron::Attention, const_name("Attention"));

  bool load(handle source, bool) {
    const auto count = [&](const char* name) { return source.attr(name).cast<int64_t>(); };
    const auto buffer = [&](const char* name) {
      return source.attr(name).cast<megatron::Buffer>();
    };
    value = {count("samples"),
             count("queries"),
             count("keys"),
             count("heads"),
             count("groups"),
             count("channels"),
             count("first_head"),
             source.attr("scale").cast<float>(),
             source.attr("soft_cap").cast<float>(),
             source.attr("dropout").cast<megatron::Dropout>(),
             buffer("document_start"),
             buffer("alibi_slopes")};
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
