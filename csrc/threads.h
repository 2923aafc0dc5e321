// The only use of OpenMP. With GCC, the threads are torch's own.

#pragma once

#include <cstdint>

namespace megatron {

// Sets how many threads the calling thread's kernels use.
void set_threads(int threads);

using Task = void (*)(const void* context, int64_t first, int64_t last);

// Splits [0, items) into one range a thread, unless `elements` are too few to wake threads for.
void run_on_threads(int64_t items, int64_t elements, Task task, const void* context);

// The calling thread's room for one float32 row, with slack for a whole last vector.
float* scratch_row(int64_t columns);

}  // namespace megatron
