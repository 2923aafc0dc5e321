// Attention's masked softmax and its dropout, in place on [sample, head, query, key].
//
// Only the vectors that hold a visible key are computed. They start at multiples of kLanes, so a
// row's sums come out the same however many hidden keys follow it.

#pragma once

#include "../simd/functions.h"
#include "philox.h"

namespace megatron::TARGET {

struct Query {
  int64_t sample, head, position;
  int64_t row;          // Where its row starts in the tensor.
  int64_t start;        // It sees the keys from `start` to `position`,
  int64_t first, last;  // which lie in the vectors of [first, last).
};

// Calls body(query, scratch) for each row. `document_start` is [sample, query].
template <class Body>
inline void for_each_query(Shape shape, int64_t first_query, Buffer document_start,
                           const Body& body) {
  constexpr int64_t kTile = 16;
  const int64_t samples = shape[0], heads = shape[1], queries = shape[2], keys = shape[3];
  const int64_t tiles = divide_up(queries, kTile);
  const int32_t* const starts = document_start.as<int32_t>();
  parallel_for(samples * heads * tiles, kTile * keys, [=](int64_t item) {
    const int64_t matrix = item / tiles, sample = matrix / heads, head = matrix % heads;
    const int64_t begin = item % tiles * kTile, end = std::min(begin + kTile, queries);
    float* const room = scratch(round_up(keys, kLanes));
    for (int64_t i = begin; i < end; ++i) {
      const int64_t position = first_query + i, row = (matrix * queries + i) * keys;
      const int64_t start = starts ? std::clamp<int64_t>(starts[sample * queries + i], 0, keys) : 0;
      const int64_t last = std::min(position / kLanes * kLanes + kLanes, keys);
      body(Query{sample, head, position, row, start, start / kLanes * kLanes, last}, room);
    }
  });
}

inline void clear_hidden(Buffer row, Query query, int64_t keys) {
  clear(row, 0, query.first);
  clear(row, query.last, keys);
}

inline Span whole(Span span) { return {span.first, kLanes}; }

// Turns `products` into probabilities. `dropped` is absent without dropout.
inline void softmax_forward(Buffer products, Buffer dropped, Buffer alibi_slopes,
                            Buffer document_start, Shape shape, int64_t first_head,
                            int64_t first_query, float scale, Dropout dropout) {
  for_each_query(shape, first_query, document_start, [=](Query query, float* scratch) {
    const Buffer row = products + query.row, dropped_row = dropped + query.row;
    const float slope = alibi_slopes ? alibi_slopes.as<float>()[query.head] : 0;
    const float farthest = query.start - query.position;

    Floats peaks = splat(-kInfinity);
    Floats offset = lane_numbers<Floats>() + static_cast<float>(query.first - query.position);
    for_each_span(query.first, query.last, [&](Span span) {
      Floats logit = pad(fma(offset, slope, load(row, span) * scale), span, -kInfinity);
      logit = offset > 0.f ? splat(-kInfinity) : logit;
      logit = offset < farthest ? splat(-kInfinity) : logit;
      store(scratch, whole(span), logit);
      peaks = max(peaks, logit);
      offset += static_cast<float>(kLanes);
    });

    const float peak = max_lanes(peaks);
    Floats sum = {};
    for_each_span(query.first, query.last, [&](Span span) {
      const Floats weight = exp(load(scratch, whole(span)) - peak);
      store(scratch, whole(span), weight);
      sum += weight;
    });

    const float share = 1 / sum_lanes(sum);
    RowDropout mask(dropout, query.sample, first_head + query.head, query.position);
    for_each_span(query.first, query.last, [&](Span span) {
      const Floats probability = load(scratch, whole(span)) * share;
      store(row, span, probability);
      store(dropped_row, span, mask.apply(probability, span));
    });
    clear_hidden(row, query, shape[3]);
    clear_hidden(dropped_row, query, shape[3]);
  });
}

// Turns `grad` from the gradient of the dropped probabilities into that of the products.
inline void softmax_backward(Buffer grad, Buffer dropped, Buffer probabilities,
                             Buffer document_start, Shape shape, int64_t first_head,
                             int64_t first_query, float scale, Dropout dropout) {
  for_each_query(shape, first_query, document_start, [=](Query query, float* scratch) {
    const Buffer row = grad + query.row, dropped_row = dropped + query.row;
    const Buffer probability = probabilities + query.row;

    Floats sum = {};
    RowDropout mask(dropout, query.sample, first_head + query.head, query.position);
    for_each_span(query.first, query.last, [&](Span span) {
      const Floats kept = mask.apply(load(probability, span), span);
      const Floats weighted = load(row, span) * kept;
      store(dropped_row, span, kept);
      store(scratch, whole(span), weighted);
      sum += weighted;
    });

    const float total = sum_lanes(sum);
    for_each_span(query.first, query.last, [&](Span span) {
      store(row, span, fma(load(probability, span), -total, load(scratch, whole(span))) * scale);
    });
    clear_hidden(row, query, shape[3]);
    clear_hidden(dropped_row, query, shape[3]);
  });
}

}  // namespace megatron::TARGET
