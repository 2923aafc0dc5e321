// Asks for a block's cache lines a few at a time, while there is arithmetic to hide the wait.

#pragma once

#include "loops.h"

namespace megatron::TARGET {

class Prefetcher {
 public:
  // The whole block is on its way to the L2 cache after `steps` calls of step().
  Prefetcher(Matrix block, int64_t rows, int64_t columns, int64_t steps) {
    if (block.column_stride != 1) block = block.transposed(), std::swap(rows, columns);
    run_ = block.data.data;
    run_bytes_ = (block.data + columns).data - run_;
    stride_bytes_ = (block.data + block.row_stride).data - run_;
    runs_ = rows;
    lines_a_step_ = divide_up(rows * divide_up(run_bytes_, kLineBytes), steps);
  }

  void step() {
    for (int64_t line = 0; line < lines_a_step_ && runs_ > 0; ++line) {
      __builtin_prefetch(run_ + offset_, /*write=*/0, /*locality=*/2);
      offset_ += kLineBytes;
      if (offset_ >= run_bytes_) offset_ = 0, run_ += stride_bytes_, --runs_;
    }
  }

 private:
  static constexpr int64_t kLineBytes = 64;
  const char* run_;
  int64_t run_bytes_, stride_bytes_, runs_, lines_a_step_, offset_ = 0;
};

}  // namespace megatron::TARGET
