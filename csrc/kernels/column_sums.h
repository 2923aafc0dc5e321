// Sums over rows, which is what the gradient of a bias or of a norm's weight is.
//
// Each chunk of rows is summed on its own, then the chunks in order. Python picks their number from
// the shape alone, so the thread count cannot change a bit of the result.

#pragma once

#include "../simd/loops.h"

namespace megatron::TARGET {

// Calls body(row, partial) for each row. `partial` is its chunk's row of `partials`, zero at first.
template <class Body>
inline void for_rows_in_chunks(int64_t rows, int64_t columns, Buffer partials, int64_t chunks,
                               const Body& body) {
  parallel_for(chunks, rows * columns / chunks, [=](int64_t chunk) {
    const Buffer partial = partials + chunk * columns;
    clear(partial, 0, columns);
    const int64_t last = rows * (chunk + 1) / chunks;
    for (int64_t row = rows * chunk / chunks; row < last; ++row) body(row, partial);
  });
}

// Adds `chunks` partial sums, which lie `stride` apart, to `total`.
inline void add_partials(Buffer total, int64_t columns, Buffer partials, int64_t chunks,
                         int64_t stride) {
  if (!total) return;
  constexpr int64_t kTile = 256;
  parallel_for(divide_up(columns, kTile), chunks * kTile, [=](int64_t tile) {
    for_each_span(tile * kTile, std::min(columns, (tile + 1) * kTile), [&](Span span) {
      Floats sum = {};
      for (int64_t chunk = 0; chunk < chunks; ++chunk) sum += load(partials + chunk * stride, span);
      add_to(total, span, sum);
    });
  });
}

inline void add_column_sums(Buffer column_sum, Buffer x, int64_t rows, int64_t columns,
                            Buffer partials, int64_t chunks) {
  for_rows_in_chunks(rows, columns, partials, chunks, [=](int64_t row, Buffer partial) {
    const Buffer in = x + row * columns;
    for_each_span(0, columns, [&](Span span) { add_to(partial, span, load(in, span)); });
  });
  add_partials(column_sum, columns, partials, chunks, columns);
}

}  // namespace megatron::TARGET
