#include "threads.h"

#include <vector>

namespace megatron {
namespace {

constexpr int64_t kElementsWorthThreads = 1 << 14;

thread_local int team_size = 1;

}  // namespace

void set_threads(int threads) { team_size = threads; }
int thread_count() { return team_size; }

void run_on_threads(int64_t items, int64_t elements, Task task, const void* context) {
  // All threads or one: libgomp ends and restarts threads whenever the team's size changes.
  const int threads = team_size;
  if (threads == 1 || items < 2 || elements < kElementsWorthThreads) return task(context, 0, items);
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int thread = 0; thread < threads; ++thread) {
    task(context, items * thread / threads, items * (thread + 1) / threads);
  }
}

float* scratch(int64_t floats) {
  struct alignas(64) CacheLine {
    float values[16];
  };
  thread_local std::vector<CacheLine> lines;
  const std::size_t needed = (floats + 15) / 16;
#ifdef __SANITIZE_ADDRESS__
  const bool fits = lines.size() == needed;  // Spare room would hide an overrun.
#else
  const bool fits = lines.size() >= needed;
#endif
  if (!fits) lines = std::vector<CacheLine>(needed);
  return reinterpret_cast<float*>(lines.data());
}

}  // namespace megatron
