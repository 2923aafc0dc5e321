// The matrix products of linear layers, blocked for the caches (Goto and van de Geijn, 2008).
//
// A product does little arithmetic for each number that it reads from memory, unless it uses the
// number again while it is in a cache. So a piece of b is packed into contiguous panels that fit a
// cache, and strips of a's rows pass over it. Each small tile of the result is summed in registers.
//
// Each rectangle of the result belongs to one thread. The depth is cut by its size alone, so
// neither the thread count nor the other rows change a bit of a row.

#pragma once

#include "../simd/prefetch.h"
#include "gemm_pieces.h"
#include "paired_gemm.h"

namespace megatron::TARGET {

// With 512-bit vectors, b is packed into half the L2 cache, and the next operands are prefetched
// between multiply-adds. Narrower tiles have no instructions to spare for that, and smaller L2
// caches: they pack more, into the L3 cache, so that a is read less often.
constexpr bool kWideTiles = VECTOR_BITS == 512;
constexpr int64_t kPackedFloats = (kWideTiles ? 512 : 1024) * 1024 / sizeof(float);
constexpr int64_t kStripRows = (kWideTiles ? 8 : 12) * kTileRows;
constexpr int64_t kMostDepth = 512;
// Packing reads along this many contiguous runs at a time, and meanwhile prefetches later ones.
constexpr int64_t kPackedRuns = 8;

// A piece of a panel is so small that `copy` would spend most of its time on choosing how.
inline void pack_piece(Block to, Matrix from, int64_t rows, int64_t columns) {
  if (from.column_stride != 1 || from.data.dtype != Dtype::kFloat32 || columns < kTileColumns) {
    return copy(to, from, rows, columns);
  }
  const float* in = from.data.as<float>();
  for (int64_t row = 0; row < rows; ++row, in += from.row_stride) {
    const float* const later = in + kPackedRuns * from.row_stride;
    if constexpr (!kWideTiles) __builtin_prefetch(later, /*write=*/0, /*locality=*/2);
    for (int at = 0; at < kTileColumns; at += kLanes) store(to[row] + at, load(in + at));
  }
}

// Lays b out as panels [depth, kTileColumns], one below the other.
inline void pack_panels(Block panels, Matrix b, int64_t depth, int64_t columns) {
  const int64_t step = b.column_stride == 1 ? kPackedRuns : depth;
  for (int64_t k = 0; k < depth; k += step) {
    for (int64_t column = 0; column < columns; column += kTileColumns) {
      pack_piece(panels.at(column / kTileColumns * depth + k, 0), b.at(k, column),
                 std::min(step, depth - k), std::min<int64_t>(kTileColumns, columns - column));
    }
  }
}

// A strip of a's rows in float32.
struct Strip {
  Block first_tile;
  int64_t floats_a_row;  // How far a tile starts from the first, for each row between them.

  Block tile(int64_t row) const {
    return {first_tile.data + row * floats_a_row, first_tile.row_stride, first_tile.column_stride};
  }
};

// Lays out an `a` whose columns are contiguous as tiles [depth, kTileRows], one below the other.
// A tile is read again for each panel, and so its cache lines should hold nothing else.
inline Strip pack_tiles(float* tiles, Matrix a, int64_t rows, int64_t depth) {
  float columns[kPackedRuns][kStripRows] = {};
  for (int64_t k = 0; k < depth; k += kPackedRuns) {
    const int64_t runs = std::min(kPackedRuns, depth - k);
    copy(Block{columns[0], kStripRows}, a.at(0, k).transposed(), runs, rows);
    for (int64_t row = 0; row < rows; row += kTileRows) {
      for (int64_t i = 0; i < runs; ++i) {
        __builtin_prefetch(a.at(row, k + i + 2 * kPackedRuns).data.data);
        std::memcpy(tiles + row * depth + (k + i) * kTileRows, columns[i] + row,
                    kTileRows * sizeof(float));
      }
    }
  }
  return {{tiles, 1, kTileRows}, depth};
}

// The rows stay where they are if that reads well, and are otherwise copied to `room`.
inline Strip in_float32(Matrix a, int64_t rows, int64_t depth, float* room) {
  if (a.column_stride != 1) {
    if constexpr (!kWideTiles) return pack_tiles(room, a, rows, depth);
    const Block columns{room, kStripRows};
    copy(columns, a.transposed(), depth, rows);
    return {columns.transposed(), 1};
  }
  if (a.data.dtype == Dtype::kFloat32) return {{a.data.as<float>(), a.row_stride}, a.row_stride};
  const Block copied{room, depth};
  copy(copied, a, rows, depth);
  return {copied, depth};
}

// One tile of an unpadded result.
inline void multiply_exactly(const Product& product, int64_t rows, int64_t columns, int64_t depth,
                             Prefetcher& prefetcher) {
  if (rows == kTileRows && columns == kTileColumns) {
    if constexpr (kWideTiles) {
      return multiply_in_registers<kTileRows, kTileVectors>(product, depth, prefetcher);
    } else {
      for (int row = 0; row < kTileRows; ++row) claim_ends(product.c[row], kTileColumns);
      return multiply_in_registers<kTileRows, kTileVectors, /*packed=*/true>(product, depth,
                                                                             Idle{});
    }
  }
  if (columns % kLanes == 0) return multiply_tile(product, rows, columns / kLanes, depth);
  multiply_at_edge(product, rows, columns,
                   [&](const Product& tile) { multiply(tile, rows, columns, depth); });
}

inline Gemm strip_of(const Gemm& block, int64_t number) {
  return block.rectangle(number * kStripRows, 0, kStripRows, block.columns);
}

inline void multiply_strip(const Gemm& strip, Block panels, float* room, Prefetcher prefetcher) {
  const Strip a = in_float32(strip.a, strip.rows, strip.depth, room);
  const auto multiply_at = [&](int64_t row, int64_t column) {
    const Block panel = panels.at(column / kTileColumns * strip.depth, 0);
    multiply_exactly({strip.c.at(row, column), a.tile(row), panel, strip.addend.at(row, column)},
                     std::min<int64_t>(kTileRows, strip.rows - row),
                     std::min<int64_t>(kTileColumns, strip.columns - column), strip.depth,
                     prefetcher);
  };
  if constexpr (kWideTiles) {
    for (int64_t row = 0; row < strip.rows; row += kTileRows) {
      for (int64_t at = 0; at < strip.columns; at += kTileColumns) multiply_at(row, at);
    }
  } else {
    // A panel comes from the L3 cache, so it serves the whole strip while it is near.
    for (int64_t at = 0; at < strip.columns; at += kTileColumns) {
      for (int64_t row = 0; row < strip.rows; row += kTileRows) multiply_at(row, at);
    }
  }
}

// The block's b is packed once and stays in a cache, while strips of a and c stream by.
inline void multiply_block(const Gemm& block, const Gemm& next, Block panels, float* room) {
  pack_panels(panels, block.b, block.depth, block.columns);
  const int64_t strips = divide_up(block.rows, kStripRows);
  const Runs next_b = Runs::of(next.b, next.depth, next.columns);
  for (int64_t i = 0; i < strips; ++i) {
    const Gemm after = i + 1 < strips ? strip_of(block, i + 1) : strip_of(next, 0);
    multiply_strip(strip_of(block, i), panels, room,
                   {Runs::of(after.a, after.rows, after.depth),
                    Runs::of(after.c, after.rows, after.columns), next_b.share(i, strips)});
  }
}

[[gnu::noinline]] inline void multiply_rectangle(const Gemm& gemm) {
#if VECTOR_BITS == 512
  if (paired::suits(gemm)) return paired::multiply_in_pairs(gemm);
#endif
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

// The size that cuts a result among `threads`. Each pays for its area, and for reading its edges.
inline std::pair<int64_t, int64_t> best_rectangle(int64_t rows, int64_t columns, int64_t threads) {
  constexpr int64_t kEdgeCost = 16;
  std::pair<int64_t, int64_t> best;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int64_t down = 1; down <= threads; ++down) {
    const int64_t height = round_up(divide_up(rows, down), kTileRows);
    const int64_t width = round_up(divide_up(columns, threads / down), kTileColumns);
    const int64_t cost = height * width + kEdgeCost * (height + width);
    if (cost < least) least = cost, best = {height, width};
  }
  return best;
}

// Calls body(matrix, row, column, height, width) on all threads, for each rectangle of `count`
// results. It cuts them no finer than it takes to give the threads equal shares.
template <class Body>
inline void for_rectangles(int64_t count, int64_t rows, int64_t columns, int64_t depth,
                           const Body& body) {
  const auto size = best_rectangle(rows, columns, thread_count() / std::gcd(count, thread_count()));
  const int64_t height = size.first, width = size.second;
  const int64_t across = divide_up(columns, width), each = divide_up(rows, height) * across;
  parallel_for(count * each, height * width * depth / kLanes, [&](int64_t i) {
    body(i / each, i % each / across * height, i % across * width, height, width);
  });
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
  for_rectangles(1, rows, columns, depth,
                 [&](int64_t, auto... place) { multiply_rectangle(whole.rectangle(place...)); });
}

// c = alpha a b + beta addend, or a b without an addend, for `count` matrices of each that lie end
// to end. `a` and `b` are the first of theirs. c is float32, and no size is zero.
inline void batched_gemm(Buffer c, Matrix a, Matrix b, Buffer addend, float alpha, float beta,
                         int64_t count, int64_t rows, int64_t columns, int64_t depth) {
  for_rectangles(count, rows, columns, depth, [&](int64_t matrix, auto... place) {
    const Gemm whole{{c.as<float>() + matrix * rows * columns, columns},
                     {},
                     {a.data + matrix * rows * depth, a.row_stride, a.column_stride},
                     {b.data + matrix * depth * columns, b.row_stride, b.column_stride},
                     rows,
                     columns,
                     depth};
    const Gemm own = whole.rectangle(place...);
    multiply_rectangle(own);
    for (int64_t row = 0; addend && row < own.rows; ++row) {
      float* const out = own.c[row];
      const Buffer added = addend + (out - c.as<float>());
      for_each_span(0, own.columns, [&](Span span) {
        store(out, span, fma(load(added, span), beta, load(out, span) * alpha));
      });
    }
  });
}

}  // namespace megatron::TARGET
