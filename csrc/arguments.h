// What Python hands to a kernel. It has checked shapes, dtypes and contiguity already.

#pragma once

#include <array>
#include <cstdint>

namespace megatron {

// megatron/kernels/native.py numbers the dtypes in this order.
enum class Dtype { kAbsent, kFloat32, kBfloat16, kFloat16, kFloat64, kInt32, kInt64 };

// A tensor's memory. An absent one (None) reads as zeros and ignores writes.
struct Buffer {
  char* data = nullptr;
  Dtype dtype = Dtype::kAbsent;

  explicit operator bool() const { return dtype != Dtype::kAbsent; }

  Buffer operator+(int64_t elements) const {
    static constexpr int kBytes[] = {0, 4, 2, 2, 8, 4, 8};
    return {data + elements * kBytes[static_cast<int>(dtype)], dtype};
  }

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }
};

struct Matrix {
  Buffer data;
  int64_t row_stride = 0, column_stride = 1;

  Matrix transposed() const { return {data, column_stride, row_stride}; }

  Matrix at(int64_t row, int64_t column) const {
    return {data + (row * row_stride + column * column_stride), row_stride, column_stride};
  }
};

using Shape = std::array<int64_t, 4>;

// A strided [sample, position, head, channel] tensor.
struct Heads {
  Buffer data;
  Shape strides;

  Matrix matrix(int64_t sample, int64_t head) const {
    return {data + (sample * strides[0] + head * strides[2]), strides[1]};
  }
};

// As in megatron/kernels/philox.py.
struct TokenShard {
  int64_t rank = 0, ranks = 1, run = 1, cp_rank = 0, cp_ranks = 1;

  int64_t token(int64_t row) const { return (row / run * ranks + rank) * run + row % run; }

  // Where a place among the `length` of this CP rank lies in the whole sample.
  int64_t position(int64_t place, int64_t length) const {
    const int64_t chunk = length / 2;
    return place + chunk * (place < chunk ? cp_rank : 2 * cp_ranks - 2 - cp_rank);
  }
};

// As in megatron/kernels/philox.py. None keeps every element.
struct Dropout {
  uint32_t threshold = 0;
  float gain = 1;
  uint64_t key = 0;
  int64_t first_sample = 0;
  TokenShard shard;

  explicit operator bool() const { return threshold != 0; }
};

// As in megatron/kernels/attention/tiled.py. The queries are the last of the `keys` positions.
struct Attention {
  int64_t samples, queries, keys, heads, groups, channels, first_head;
  float scale, soft_cap;
  Dropout dropout;
  Buffer document_start;  // Each query's first visible key, which a sliding window moves too.
  Buffer alibi_slopes;
};

// As in megatron/kernels/specs.py.
struct AdamStep {
  double number, lr, beta1, beta2, eps, weight_decay, grad_factor;
};

}  // namespace megatron
