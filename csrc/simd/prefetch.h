// Asks for cache lines one at a time, between multiply-adds. A burst of requests would stall them.

#pragma once

#include "loops.h"

namespace megatron::TARGET {

// Fetches a run of at most a cache line for writing, which may still lie across two. A plain fetch
// would leave another core's copy alive, and the store would wait to take it away.
inline void claim_ends(float* run, int64_t floats) {
  __builtin_prefetch(run, /*write=*/1);
  __builtin_prefetch(run + floats - 1, /*write=*/1);
}

// The contiguous runs of a block: its rows or its columns.
struct Runs {
  const char* first;
  int64_t bytes, stride, count;

  static Runs of(Matrix block, int64_t rows, int64_t columns) {
    if (block.column_stride != 1) block = block.transposed(), std::swap(rows, columns);
    const Buffer start = block.data;
    return {start.data, (start + columns).data - start.data,
            (start + block.row_stride).data - start.data, rows};
  }

  Runs share(int64_t part, int64_t parts) const {
    const int64_t begin = count * part / parts, end = count * (part + 1) / parts;
    return {first + begin * stride, bytes, stride, end - begin};
  }
};

// Each call sends one more line of three blocks on its way to the L2 cache.
class Prefetcher {
 public:
  Prefetcher(Runs first, Runs second, Runs third) : blocks_{third, second, first} {}

  void operator()() {
    if (line_ < end_) {
      __builtin_prefetch(line_, /*write=*/0, /*locality=*/2);
      line_ += kLineBytes;
    } else if (blocks_left_ > 0) {
      start_run(blocks_[blocks_left_ - 1]);
    }
  }

 private:
  static constexpr int64_t kLineBytes = 64;

  void start_run(Runs& runs) {
    if (runs.count == 0) {
      --blocks_left_;
      return;
    }
    line_ = runs.first, end_ = line_ + runs.bytes;
    runs.first += runs.stride, --runs.count;
  }

  const char *line_ = nullptr, *end_ = nullptr;
  int blocks_left_ = 3;
  Runs blocks_[3];
};

}  // namespace megatron::TARGET
