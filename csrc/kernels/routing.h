// Choosing experts, and moving rows to and from them. megatron/kernels/reference/experts.py has
// the terms. Python cannot see what an index holds, so indexes are checked here.

#pragma once

#include "../simd/loops.h"

namespace megatron::TARGET {

template <class Index>
inline const Index* checked_indexes(Buffer indexes, int64_t count, int64_t limit,
                                    const char* error) {
  const Index* const values = indexes.as<Index>();
  bool inside = true;
  for (int64_t i = 0; i < count; ++i) inside &= values[i] >= 0 && values[i] < limit;
  if (!inside) throw std::invalid_argument(error);
  return values;
}

inline const int32_t* checked_places(Buffer places, int64_t rows) {
  return checked_indexes<int32_t>(places, rows, rows, "a place is not one of the rows");
}

// NaN beats every number, as in torch's sort.
inline bool beats(float a, float b) { return !(a <= b) && b == b; }

// An insertion sort that forgets all but the first `count`.
inline void top_k(Buffer out, Buffer scores, int64_t rows, int64_t columns, int64_t count) {
  parallel_for(rows, columns * count, [=](int64_t row) {
    const float* const values = scores.as<float>() + row * columns;
    int64_t* const best = out.as<int64_t>() + row * count;
    for (int64_t column = 0; column < columns; ++column) {
      int64_t at = std::min(column, count);
      for (; at > 0 && beats(values[column], values[best[at - 1]]); --at) {
        if (at < count) best[at] = best[at - 1];
      }
      if (at < count) best[at] = column;
    }
  });
}

// A counting sort. Each expert's cursor moves from its first row to its end.
inline void sort_by_expert(Buffer places, Buffer ends, Buffer choices, int64_t rows,
                           int64_t experts) {
  const auto* const chosen = checked_indexes<int64_t>(choices, rows, experts, "no such expert");
  int32_t* const cursors = ends.as<int32_t>();
  clear(ends, 0, experts);
  for (int64_t i = 0; i < rows; ++i) ++cursors[chosen[i]];
  for (int32_t expert = 0, first = 0; expert < experts; ++expert) {
    first += std::exchange(cursors[expert], first);
  }
  for (int64_t i = 0; i < rows; ++i) places.as<int32_t>()[i] = cursors[chosen[i]]++;
}

inline void spread_rows(Buffer rows, Buffer x, Buffer places, int64_t tokens, int64_t choices,
                        int64_t columns) {
  const int32_t* const place = checked_places(places, tokens * choices);
  const int64_t bytes = (x + columns).data - x.data;
  parallel_for(tokens * choices, columns, [=](int64_t i) {
    std::memcpy(rows.data + place[i] * bytes, x.data + i / choices * bytes, bytes);
  });
}

inline void sum_rows(Buffer out, Buffer rows, Buffer places, Buffer weights, int64_t tokens,
                     int64_t choices, int64_t columns) {
  const int32_t* const place = checked_places(places, tokens * choices);
  parallel_for(tokens, choices * columns, [=](int64_t token) {
    for_each_span(0, columns, [&](Span span) {
      Floats sum = {};
      for (int64_t i = token * choices; i < (token + 1) * choices; ++i) {
        sum = fma(load(rows + place[i] * columns, span), weights ? weights.as<float>()[i] : 1, sum);
      }
      store(out + token * columns, span, sum);
    });
  });
}

inline void sum_rows_backward(Buffer grad_rows, Buffer grad_weights, Buffer grad, Buffer rows,
                              Buffer places, Buffer weights, int64_t tokens, int64_t choices,
                              int64_t columns) {
  const int32_t* const place = checked_places(places, tokens * choices);
  parallel_for(tokens * choices, columns, [=](int64_t i) {
    const Buffer of_token = grad + i / choices * columns, row = rows + place[i] * columns;
    const Buffer of_row = grad_rows + place[i] * columns;
    const float weight = weights.as<float>()[i];
    Floats dot = {};
    for_each_span(0, columns, [&](Span span) {
      const Floats values = load(of_token, span);
      store(of_row, span, values * weight);
      dot = fma(values, load(row, span), dot);
    });
    grad_weights.as<float>()[i] = sum_lanes(dot);
  });
}

}  // namespace megatron::TARGET
