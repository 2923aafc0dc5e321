// The only use of OpenMP. With GCC, the threads are torch's own.

#pragma once

#include <cstdint>

namespace megatron {

// Sets how many threads the calling thread's kernels use.
void set_threads(int threads);
int thread_count();

using Task = void (*)(const void* context, int64_t first, int64_t last);

// Splits [0, items) into one range a thread, unless `elements` are too few to wake threads for.
void run_on_threads(int64_t items, int64_t elements, Task task, const void* context);

// The calling thread's working memory, aligned to a cache line. Each call takes back the last
// one's.
float* scratch(int64_t floats);

}  // namespace megatron
