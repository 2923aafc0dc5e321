// The instruction sets that the kernels are compiled for.

#pragma once

#include <pybind11/pybind11.h>

namespace megatron {

// Adds `instruction_sets`: by name, a module of kernels for each set that this CPU has, best first.
void bind_kernels(pybind11::module_& module);

namespace avx512 {
void bind(pybind11::module_ module);
}
namespace avx2 {
void bind(pybind11::module_ module);
}
namespace baseline {
void bind(pybind11::module_ module);
}

}  // namespace megatron
