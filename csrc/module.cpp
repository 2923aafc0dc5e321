// The one extension module. It takes plain buffers, so it does not link libtorch.

#include <pybind11/pybind11.h>

#include "heap.h"
#include "indexes.h"
#include "mapped_file.h"
#include "targets/targets.h"

PYBIND11_MODULE(_native, module) {
  module.doc() = "CPU kernels and index builders.";
  // Raise it, and `_INTERFACE` in megatron/kernels/native.py, when the bindings change.
  module.attr("interface") = 9;
  bind_heap(module);
  bind_indexes(module);
  bind_mapped_file(module);
  megatron::bind_kernels(module);
}
