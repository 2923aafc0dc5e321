// The loops of the sample order that NumPy cannot vectorise.

#pragma once

#include <pybind11/pybind11.h>

void bind_indexes(pybind11::module_& module);
