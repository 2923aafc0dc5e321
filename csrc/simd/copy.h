// Copies a block of a matrix into another layout or dtype.

#pragma once

#include "loops.h"

namespace megatron::TARGET {

inline Buffer buffer_of(const float* values) {
  return {reinterpret_cast<char*>(const_cast<float*>(values)), Dtype::kFloat32};
}

// Zipping the first half of the rows with the second, log2(kLanes) times, transposes them.
inline void transpose(Floats (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int pass = 1; pass < kLanes; pass *= 2) {
    Pair zipped[kLanes / 2];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) zipped[i] = zip(rows[i], rows[i + kLanes / 2]);
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      rows[2 * i] = zipped[i].first;
      rows[2 * i + 1] = zipped[i].second;
    }
  }
}

// Moves one square of `from`, whose columns are contiguous, to `to`, whose rows are.
inline void copy_transposed(Matrix to, Matrix from, Span rows, Span columns) {
  Floats square[kLanes];
  const bool wide = to.data.dtype == Dtype::kFloat32 && from.data.dtype == Dtype::kFloat32;
  if (wide && rows.count == kLanes && columns.count == kLanes) {
    const float* in = from.at(rows.first, columns.first).data.as<float>();
    float* out = to.at(rows.first, columns.first).data.as<float>();
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = load(in + i * from.column_stride);
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) store(out + i * to.row_stride, square[i]);
    return;
  }
#pragma GCC unroll 1
  for (int i = 0; i < kLanes; ++i) {
    square[i] = i < columns.count ? load(from.at(0, columns.first + i).data, rows) : Floats{};
  }
  transpose(square);
#pragma GCC unroll 1
  for (int i = 0; i < rows.count; ++i) store(to.at(rows.first + i, 0).data, columns, square[i]);
}

// The rows of `to` are contiguous. So are either the rows or the columns of `from`.
[[gnu::noinline]] inline void copy(Matrix to, Matrix from, int64_t rows, int64_t columns) {
  if (from.column_stride == 1) {
    for (int64_t row = 0; row < rows; ++row) {
      const Buffer in = from.at(row, 0).data, out = to.at(row, 0).data;
      for_each_span(0, columns, [&](Span span) { store(out, span, load(in, span)); });
    }
    return;
  }
  for (int64_t column = 0; column < columns; column += kLanes) {
    for (int64_t row = 0; row < rows; row += kLanes) {
      copy_transposed(to, from, span_from(row, rows), span_from(column, columns));
    }
  }
}

}  // namespace megatron::TARGET
