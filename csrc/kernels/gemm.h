// The matrix products of linear layers, blocked for the caches (Goto and van de Geijn, 2008).
//
// A product does little arithmetic for each number that it reads from memory, unless it uses the
// number again while it is in a cache. So a piece of b is packed into contiguous panels that fit a
// cache, and strips of a's rows pass over it. Each small tile of the result is summed in registers.
//
// Each thread has a rectangle of the result to itself. The depth is cut by its size alone, so
// neither the thread count nor the other rows change a bit of a row.

#pragma once

#include "../simd/multiply.h"
#include "../simd/prefetch.h"

namespace megatron::TARGET {

// With 512-bit vectors, b is packed into half the L2 cache, and the next operands are prefetched
// between multiply-adds. Narrower tiles have no instructions to spare for that, and smaller L2
// caches: they pack more, into the L3 cache, so that a is read less often.
constexpr bool kPrefetchesOperands = VECTOR_BITS == 512;
constexpr int64_t kPackedFloats = (kPrefetchesOperands ? 512 : 1024) * 1024 / sizeof(float);
constexpr int64_t kStripRows = (kPrefetchesOperands ? 8 : 12) * kTileRows;
constexpr int64_t kMostDepth = 512;

// The size, a multiple of `unit`, that cuts `size` into the fewest even pieces of at most `most`.
inline int64_t even_step(int64_t size, int64_t most, int64_t unit) {
  return round_up(divide_up(size, divide_up(size, most / unit * unit)), unit);
}

// A piece of a panel is so small that `copy` would spend most of its time on choosing how.
inline void pack_piece(Block to, Matrix from, int64_t rows, int64_t columns) {
  if (from.column_stride != 1 || from.data.dtype != Dtype::kFloat32 || columns < kTileColumns) {
    return copy(to, from, rows, columns);
  }
  const float* in = from.data.as<float>();
  for (int64_t row = 0; row < rows; ++row, in += from.row_stride) {
    for (int at = 0; at < kTileColumns; at += kLanes) store(to[row] + at, load(in + at));
  }
}

// Lays b out as panels [depth, kTileColumns], one below the other.
inline void pack_panels(Block panels, Matrix b, int64_t depth, int64_t columns) {
  // Either way round, b is read along a few of its contiguous runs at a time.
  const int64_t step = b.column_stride == 1 ? 8 : depth;
  for (int64_t k = 0; k < depth; k += step) {
    for (int64_t column = 0; column < columns; column += kTileColumns) {
      pack_piece(panels.at(column / kTileColumns * depth + k, 0), b.at(k, column),
                 std::min(step, depth - k), std::min<int64_t>(kTileColumns, columns - column));
    }
  }
}

// A strip of a's rows in float32: where they are if that reads well, or else copied to `room`.
inline Block in_float32(Matrix a, int64_t rows, int64_t depth, float* room) {
  if (a.column_stride != 1) {
    const Block strip{room, kStripRows};
    copy(strip, a.transposed(), depth, rows);
    return strip.transposed();
  }
  if (a.data.dtype == Dtype::kFloat32) return {a.data.as<float>(), a.row_stride};
  const Block strip{room, depth};
  copy(strip, a, rows, depth);
  return strip;
}

// One tile of an unpadded result.
inline void multiply_exactly(const Product& product, int64_t rows, int64_t columns, int64_t depth,
                             Prefetcher& prefetcher) {
  if (rows == kTileRows && columns == kTileColumns) {
    if constexpr (kPrefetchesOperands) {
      return multiply_in_registers<kTileRows, kTileVectors>(product, depth, prefetcher);
    } else {
      for (int row = 0; row < kTileRows; ++row) prefetch_ends(product.c[row], kTileColumns);
      return multiply_in_registers<kTileRows, kTileVectors, /*packed=*/true>(product, depth,
                                                                             Idle{});
    }
  }
  if (columns % kLanes == 0) return multiply_tile(product, rows, columns / kLanes, depth);
  float values[kTileRows * kTileColumns] = {};
  const Block padded{values, kTileColumns};
  if (product.addend.data) copy(padded, product.addend, rows, columns);
  multiply({padded, product.a, product.b, padded}, rows, columns, depth);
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

  Gemm strip(int64_t number) const {
    return rectangle(number * kStripRows, 0, kStripRows, columns);
  }

  // The terms from `first` on. Later slices add to what the earlier ones left.
  Gemm slice(int64_t first, int64_t most) const {
    return {c,       first ? c : addend,           a.at(0, first), b.at(first, 0), rows,
            columns, std::min(most, depth - first)};
  }
};

inline void multiply_strip(const Gemm& strip, Block panels, float* room, Prefetcher prefetcher) {
  const Block a = in_float32(strip.a, strip.rows, strip.depth, room);
  for (int64_t row = 0; row < strip.rows; row += kTileRows) {
    for (int64_t column = 0; column < strip.columns; column += kTileColumns) {
      const Block panel = panels.at(column / kTileColumns * strip.depth, 0);
      multiply_exactly({strip.c.at(row, column), a.at(row, 0), panel, strip.addend.at(row, column)},
                       std::min<int64_t>(kTileRows, strip.rows - row),
                       std::min<int64_t>(kTileColumns, strip.columns - column), strip.depth,
                       prefetcher);
    }
  }
}

// The block's b is packed once and stays in a cache, while strips of a and c stream by.
inline void multiply_block(const Gemm& block, const Gemm& next, Block panels, float* room) {
  pack_panels(panels, block.b, block.depth, block.columns);
  const int64_t strips = divide_up(block.rows, kStripRows);
  const Runs next_b = Runs::of(next.b, next.depth, next.columns);
  for (int64_t i = 0; i < strips; ++i) {
    const Gemm after = i + 1 < strips ? block.strip(i + 1) : next.strip(0);
    multiply_strip(block.strip(i), panels, room,
                   {Runs::of(after.a, after.rows, after.depth),
                    Runs::of(after.c, after.rows, after.columns), next_b.share(i, strips)});
  }
}

[[gnu::noinline]] inline void multiply_rectangle(const Gemm& gemm) {
  const int64_t depth = even_step(gemm.depth, kMostDepth, kLanes);
  const int64_t width = even_step(gemm.columns, kPackedFloats / depth, kTileColumns);
  float* const room = scratch(depth * (kStripRows + width));
  const Block panels{room + depth * kStripRows, kTileColumns};
  const int64_t slices = divide_up(gemm.depth, depth),
                blocks = divide_up(gemm.columns, width) * slices;
  const auto block = [&](int64_t i) {
    return gemm.rectangle(0, i / slices * width, gemm.rows, width).slice(i % slices * depth, depth);
  };
  for (int64_t i = 0; i < blocks; ++i) {
    multiply_block(block(i), i + 1 < blocks ? block(i + 1) : Gemm{}, panels, room);
  }
}

// The rows and columns of each thread's rectangle. It pays for its area, and for reading its edges.
inline std::pair<int64_t, int64_t> best_rectangle(int64_t rows, int64_t columns) {
  constexpr int64_t kEdgeCost = 16;
  std::pair<int64_t, int64_t> best;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int64_t down = 1; down <= thread_count(); ++down) {
    const int64_t height = round_up(divide_up(rows, down), kTileRows);
    const int64_t width = round_up(divide_up(columns, thread_count() / down), kTileColumns);
    const int64_t cost = height * width + kEdgeCost * (height + width);
    if (cost < least) least = cost, best = {height, width};
  }
  return best;
}

// c = a b + addend, for float32 c and addend. No size is zero.
inline void gemm(Matrix c, Matrix a, Matrix b, Matrix addend, int64_t rows, int64_t columns,
                 int64_t depth) {
  const Gemm whole{{c.data.as<float>(), c.row_stride},
                   {addend.data.as<float>(), addend.row_stride},
                   a,
                   b,
                   rows,
                   columns,
                   depth};
  const auto rectangle = best_rectangle(rows, columns);
  const int64_t height = rectangle.first, width = rectangle.second,
                across = divide_up(columns, width);
  parallel_for(divide_up(rows, height) * across, height * width * depth / kLanes, [&](int64_t i) {
    multiply_rectangle(whole.rectangle(i / across * height, i % across * width, height, width));
  });
}

}  // namespace megatron::TARGET
