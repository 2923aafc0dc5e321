// Attention for a decoding step. Tiles have a lane for each query, and would leave all but one
// idle. Here the lanes are channels, and keys and values are read where they lie.

#pragma once

#include "tiles.h"

namespace megatron::TARGET {

inline void attend_with_last_query(Heads out, Buffer lse, Heads query, Heads key, Heads value,
                                   const Attention& attention, int64_t item) {
  const int64_t sample = item / attention.heads, head = item % attention.heads;
  const int64_t group = head / (attention.heads / attention.groups), channels = attention.channels;
  const Buffer starts = attention.document_start, own = query.matrix(sample, head).data;
  const int64_t start = starts ? starts.as<int32_t>()[sample] : 0;
  const int64_t first = std::clamp<int64_t>(start, 0, attention.keys - 1);
  const int64_t count = attention.keys - first;
  const Matrix keys = key.matrix(sample, group).at(first, 0);
  const Matrix values = value.matrix(sample, group).at(first, 0);
  const float slope = load(attention.alibi_slopes, {head, 1})[0];

  float* const weights = scratch(count);
  float peak = -kInfinity;
  for (int64_t k = 0; k < count; ++k) {
    const Buffer row = keys.at(k, 0).data;
    Floats dot = {};
    for_each_span(0, channels,
                  [&](Span span) { dot = fma(load(own, span), load(row, span), dot); });
    float score = sum_lanes(dot) * attention.scale;
    if (attention.soft_cap) score = soft_capped(splat(score), attention.soft_cap).first[0];
    weights[k] = score - slope * static_cast<float>(count - 1 - k);
    peak = std::max(peak, weights[k]);
  }
  LongSum sum;
  for_each_span(0, count, [&](Span span) {
    const Floats weight = pad(exp(load(weights, span) - peak, kLeastLogWeight), span, 0);
    store(weights, span, weight);
    sum.add(weight);
  });
  const float total = static_cast<float>(sum.value());
  lse.as<float>()[item] = peak + std::log(total);
  for_each_span(0, channels, [&](Span span) {
    Floats mixed = {};
    for (int64_t k = 0; k < count; ++k) {
      mixed = fma(load(values.at(k, 0).data, span), weights[k], mixed);
    }
    store(out.matrix(sample, head).data, span, mixed / total);
  });
}

}  // namespace megatron::TARGET
