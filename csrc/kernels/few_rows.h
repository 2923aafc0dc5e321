// x w^T for the few rows of a decoding step. Reading w is then most of the work, so w is not
// packed: each of its rows is read once, and dotted with every row of x.

#pragma once

#include "../simd/loops.h"

namespace megatron::TARGET {

// The sums, the rows of w and a row of x fill the vector registers.
constexpr int kDottedRows = VECTOR_BITS == 512 ? 8 : 4, kDottedColumns = 3;

struct Dots {
  float* out;
  const float* x;
  Buffer w, bias;
  int64_t rows, columns, depth;
};

// A step of a tile reads at most this many cache lines of w.
constexpr int kLinesAStep = (kDottedColumns * sizeof(Floats) + 63) / 64;

// Prefetches the next rows of w evenly over all the tiles of these ones, so that reading the memory
// and the arithmetic overlap.
struct Lookahead {
  const char* next;
  int64_t pace;

  void operator()() {
    for (int line = 0; line < kLinesAStep; ++line, next += pace) __builtin_prefetch(next);
  }
};

template <int rows>
inline void dot_tile(const Dots& dots, int64_t row, int64_t column, Lookahead& lookahead) {
  Buffer w[kDottedColumns];
  for (int j = 0; j < kDottedColumns; ++j) {
    w[j] = dots.w + std::min(column + j, dots.columns - 1) * dots.depth;
  }
  const float* const x = dots.x + row * dots.depth;
  Floats sums[rows][kDottedColumns] = {};
  for_each_span(0, dots.depth, [&](Span span) {
    Floats weights[kDottedColumns];
#pragma GCC unroll 8
    for (int j = 0; j < kDottedColumns; ++j) weights[j] = load(w[j], span);
    lookahead();
#pragma GCC unroll 8
    for (int i = 0; i < rows; ++i) {
      const Floats values = load(x + i * dots.depth, span);
#pragma GCC unroll 8
      for (int j = 0; j < kDottedColumns; ++j) sums[i][j] = fma(values, weights[j], sums[i][j]);
    }
  });
#pragma GCC unroll 8
  for (int j = 0; j < kDottedColumns; ++j) {
    if (column + j >= dots.columns) break;
    const float bias = load(dots.bias, {column + j, 1})[0];
#pragma GCC unroll 8
    for (int i = 0; i < rows; ++i) {
      dots.out[(row + i) * dots.columns + column + j] = sum_lanes(sums[i][j]) + bias;
    }
  }
}

// Picks the code for the last tile, which may have fewer rows.
template <int most = kDottedRows>
inline void dot_rows(const Dots& dots, int64_t row, int64_t column, Lookahead& lookahead) {
  if constexpr (most > 1) {
    if (dots.rows - row < most) return dot_rows<most - 1>(dots, row, column, lookahead);
  }
  dot_tile<most>(dots, row, column, lookahead);
}

inline void dot_columns(const Dots& dots, int64_t column) {
  const int64_t tiles = std::max<int64_t>(1, divide_up(dots.rows, kDottedRows));
  const int64_t bytes_a_step = (dots.w + kDottedColumns * kLanes).data - dots.w.data;
  Lookahead lookahead{(dots.w + (column + kDottedColumns) * dots.depth).data,
                      bytes_a_step / kLinesAStep / tiles};
  for (int64_t row = 0; row < dots.rows; row += kDottedRows) dot_rows(dots, row, column, lookahead);
}

// out = x w^T + bias, for float32 out and x.
inline void project_few_rows(Buffer out, Buffer x, Buffer w, Buffer bias, int64_t rows,
                             int64_t columns, int64_t depth) {
  const Dots dots{out.as<float>(), x.as<float>(), w, bias, rows, columns, depth};
  parallel_for(divide_up(columns, kDottedColumns), kDottedColumns * depth,
               [=](int64_t tile) { dot_columns(dots, tile * kDottedColumns); });
}

}  // namespace megatron::TARGET
