#include "threads.h"

#include <vector>

namespace megatron {
namespace {

constexpr int64_t kElementsWorthThreads = 1 << 14;

thread_local int thread_count = 1;

}  // namespace

void set_threads(int threads) { thread_count = threads; }

void run_on_threads(int64_t items, int64_t elements, Task task, const void* context) {
  // All threads or one: libgomp ends and restarts threads whenever the team's size changes.
  const int threads = thread_count;
  if (threads == 1 || items < 2 || elements < kElementsWorthThreads) return task(context, 0, items);
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int thread = 0; thread < threads; ++thread) {
    task(context, items * thread / threads, items * (thread + 1) / threads);
  }
}

float* scratch_row(int64_t columns) {
  struct alignas(64) CacheLine {
    float values[16];
  };
  thread_local std::vector<CacheLine> lines;
  const std::size_t needed = columns / 16 + 1;
  if (lines.size() < needed) lines.resize(needed);
  return reinterpret_cast<float*>(lines.data());
}

}  // namespace megatron
