#pragma once

#include <pybind11/pybind11.h>

// Adds `keep_freed_memory`, which tunes the C library's allocator for a training loop.
void bind_heap(pybind11::module_& module);
