// Initial weights: any slice of a key's stream of normal values.

#pragma once

#include "../simd/functions.h"
#include "philox.h"

namespace megatron::TARGET {

// Writes the 2 * kLanes values that start at this block.
inline void draw_normals(uint64_t key, uint64_t first_block, float* values) {
  const Longs blocks = lane_numbers<Longs>() + first_block;
  Counters counters[] = {{blocks, blocks >> 32, Longs{}, Longs{}}};
  Words words[2];
  philox(key, counters, words);
  const auto [for_radius, for_angle] = unzip({(to_floats(Ints(words[0] >> 9)) + 0.5f) * 0x1p-23f,
                                              (to_floats(Ints(words[1] >> 9)) + 0.5f) * 0x1p-23f});
  const Floats radius = sqrt(-2.f * log(for_radius));
  const auto [cos, sin] = cos_sin(for_angle);
  const Pair normals = zip(radius * cos, radius * sin);
  store(values, {0, kLanes}, normals.first);
  store(values, {kLanes, kLanes}, normals.second);
}

inline void fill_normal(Buffer out, int64_t rows, int64_t columns, uint64_t key, float deviation,
                        int64_t first_index, int64_t row_stride) {
  constexpr int64_t kTile = 1024;
  const int64_t tiles = divide_up(columns, kTile);
  parallel_for(rows * tiles, std::min(columns, kTile), [=](int64_t item) {
    const int64_t row = item / tiles, column = item % tiles * kTile;
    const int64_t count = std::min(columns - column, int64_t{kTile});
    const int64_t index = first_index + row * row_stride + column, skipped = index % 4;
    float values[kTile + 2 * kLanes];
    for (int64_t i = 0; i < skipped + count; i += 2 * kLanes) {
      draw_normals(key, (index + i) / 4, values + i);
    }
    const Buffer tile = out + (row * columns + column);
    for_each_span(0, count,
                  [&](Span span) { store(tile, span, deviation * load(values + skipped, span)); });
  });
}

}  // namespace megatron::TARGET
