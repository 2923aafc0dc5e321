// The product of float32 blocks that fit in a cache: the core of attention and of linear layers.
//
// An element of the result is one chain of multiply-adds in the order of the depth, so its bits do
// not depend on the tile or the lane that it falls in.

#pragma once

#include "copy.h"

namespace megatron::TARGET {

// A float32 matrix.
struct Block {
  float* data = nullptr;
  int64_t row_stride = 0, column_stride = 1;

  float* operator[](int64_t row) const { return data + row * row_stride; }
  Block transposed() const { return {data, column_stride, row_stride}; }
  operator Matrix() const { return {buffer_of(data), row_stride, column_stride}; }

  Block at(int64_t row, int64_t column) const {
    return {data ? (*this)[row] + column * column_stride : nullptr, row_stride, column_stride};
  }
};

// c = a b + addend. Only `a` may have a column stride. The addend may be absent, or c itself.
struct Product {
  Block c, a, b, addend;

  Product at(int64_t row, int64_t column) const {
    return {c.at(row, column), a.at(row, 0), b.at(0, column), addend.at(row, column)};
  }
};

// A tile's sums, a row of b and an element of a fill the 32 or 16 vector registers.
constexpr int kTileRows = 6;
#if VECTOR_BITS == 512 || defined(__aarch64__)
constexpr int kTileVectors = 4;
#else
constexpr int kTileVectors = 2;
#endif
constexpr int kTileColumns = kTileVectors * kLanes;

struct Idle {
  void operator()() const {}
};

struct MultiplyAdd {
  static Floats add(Floats sum, Floats b, float a) { return fma(b, a, sum); }
};

// Calls `meanwhile` at every other step, for scalar work that the vector units leave time for.
// If b is `packed`, its rows are end to end, and the loop is cut down to loads and multiply-adds.
template <int rows, int vectors, bool packed = false, class Term = MultiplyAdd, class Meanwhile>
[[gnu::noinline, gnu::flatten]] void multiply_in_registers(const Product& product, int64_t depth,
                                                           Meanwhile&& meanwhile) {
  Floats sums[rows][vectors] = {};
  const float *a = product.a.data, *b = product.b.data;
  const int64_t a_row = product.a.row_stride, a_step = product.a.column_stride;
  const int64_t b_step = packed ? vectors * kLanes : product.b.row_stride;
  const auto step = [&] {
#pragma GCC unroll 8
    for (int row = 0; row < rows; ++row) {
#pragma GCC unroll 4
      for (int v = 0; v < vectors; ++v) {
        sums[row][v] = Term::add(sums[row][v], load(b + v * kLanes), a[row * a_row]);
      }
    }
    a += a_step, b += b_step;
  };
  if constexpr (packed) {
    // Unrolled by hand, these steps make GCC spill a sum when there are 16 registers.
#pragma GCC unroll 4
    for (; depth > 0; --depth) step();
  } else {
    for (; depth >= 2; depth -= 2) step(), step(), meanwhile();
    if (depth) step();
  }

  const Block c = product.c, addend = product.addend;
#pragma GCC unroll 8
  for (int row = 0; row < rows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < vectors; ++v) {
      const Floats sum = sums[row][v];
      store(c[row] + v * kLanes, addend.data ? sum + load(addend[row] + v * kLanes) : sum);
    }
  }
}

// Picks the code for a tile that may be smaller than the largest.
template <int most_rows = kTileRows, int most_vectors = kTileVectors>
inline void multiply_tile(const Product& product, int64_t rows, int64_t vectors, int64_t depth) {
  if constexpr (most_rows > 1) {
    if (rows < most_rows) {
      return multiply_tile<most_rows - 1, most_vectors>(product, rows, vectors, depth);
    }
  }
  if constexpr (most_vectors > 1) {
    if (vectors < most_vectors) {
      return multiply_tile<most_rows, most_vectors - 1>(product, rows, vectors, depth);
    }
  }
  multiply_in_registers<most_rows, most_vectors>(product, depth, Idle{});
}

// Works in whole vectors, so the rows of c, b and the addend must be padded to them.
[[gnu::noinline]] inline void multiply(const Product& product, int64_t rows, int64_t columns,
                                       int64_t depth) {
  for (int64_t column = 0; column < columns; column += kTileColumns) {
    const int64_t vectors = divide_up(columns - column, kLanes);
    for (int64_t row = 0; row < rows; row += kTileRows) {
      multiply_tile(product.at(row, column), rows - row, vectors, depth);
    }
  }
}

}  // namespace megatron::TARGET
