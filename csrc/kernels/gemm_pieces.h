// A matrix product's operands, and how it is cut into pieces for threads and caches.

#pragma once

#include "../simd/multiply.h"

namespace megatron::TARGET {

// The size, a multiple of `unit`, that cuts `size` into the fewest even pieces of at most `most`.
inline int64_t even_step(int64_t size, int64_t most, int64_t unit) {
  return round_up(divide_up(size, divide_up(size, most / unit * unit)), unit);
}

// Calls multiply(product) with a whole tile to write, and keeps the part that lies in the result.
template <class Multiply>
inline void multiply_at_edge(const Product& product, int64_t rows, int64_t columns,
                             const Multiply& multiply) {
  float values[kTileRows * kTileColumns] = {};
  const Block padded{values, kTileColumns};
  if (product.addend.data) copy(padded, product.addend, rows, columns);
  multiply(Product{padded, product.a, product.b, padded});
  copy(product.c, padded, rows, columns);
}

// c = a b + addend, or a piece of it.
struct Gemm {
  Block c, addend;
  Matrix a, b;
  int64_t rows, columns, depth;

  Gemm rectangle(int64_t row, int64_t column, int64_t most_rows, int64_t most_columns) const {
    return {c.at(row, column),
            addend.at(row, column),
            a.at(row, 0),
            b.at(0, column),
            std::min(most_rows, rows - row),
            std::min(most_columns, columns - column),
            depth};
  }

  // The terms from `first` on. Later slices add to what the earlier ones left.
  Gemm slice(int64_t first, int64_t most) const {
    return {c,       first ? c : addend,           a.at(0, first), b.at(first, 0), rows,
            columns, std::min(most, depth - first)};
  }
};

}  // namespace megatron::TARGET
