// Memory maps that hold no file descriptor. Python's own keep one each until 3.13, and a blend
// of a few hundred sources would pass the usual limit of 1,024.

#pragma once

#include <pybind11/pybind11.h>

void bind_mapped_file(pybind11::module_& module);
