// Attention's gradients, from scores that are computed again tile by tile (Dao et al., 2022).
//
// When threads outnumber the groups of heads, each takes a part of a group: some bands' query
// gradients and some tiles' key and value gradients. Two parts may then compute the same scores,
// but they never add to the same sum, so the thread count changes no bit.

#pragma once

#include "tiles.h"

namespace megatron::TARGET {

// One thread's work on one group of heads.
class AttentionBackward {
 public:
  AttentionBackward(const Attention& attention, Matrix key, Matrix value, int64_t part,
                    int64_t parts)
      : attention_(attention), channels_(attention.channels), part_(part), parts_(parts) {
    const int64_t keys = attention.keys;
    share_scratch({{&key_, keys, channels_},
                   {&value_, keys, channels_},
                   {&grad_key_, keys, channels_},
                   {&grad_value_, keys, channels_},
                   {&query_, kBand, channels_},
                   {&grad_, kBand, channels_},
                   {&query_t_, channels_, kBand},
                   {&grad_t_, channels_, kBand},
                   {&grad_query_t_, channels_, kBand},
                   {&weights_, kBand, kBand},
                   {&grad_scores_, kBand, kBand}});
    copy(key_, key, keys, channels_);
    copy(value_, value, keys, channels_);
    clear(grad_key_, keys);
    clear(grad_value_, keys);
  }

  void add_band(const Band& band, Matrix grad_query, Matrix grad, Matrix out, Matrix query,
                const float* lse) {
    load_band(band.size, grad, out, query, lse);
    const bool own_queries = owns(band.first);
    band.for_each_tile([&](Tile tile) { add_tile(band, tile, own_queries, owns(tile.first_key)); });
    if (own_queries) copy(grad_query, grad_query_t_.transposed(), band.size, channels_);
  }

  void write_key_gradients(Matrix grad_key, Matrix grad_value) const {
    for (int64_t first = 0; first < attention_.keys; first += kBand) {
      if (!owns(first)) continue;
      const int64_t keys = std::min(attention_.keys - first, int64_t{kBand});
      copy(grad_key.at(first, 0), grad_key_.at(first, 0), keys, channels_);
      copy(grad_value.at(first, 0), grad_value_.at(first, 0), keys, channels_);
    }
  }

 private:
  bool owns(int64_t first) const { return part_of(first, parts_) == part_; }

  void load_band(int64_t size, Matrix grad, Matrix out, Matrix query, const float* lse) {
    copy(query_, query, size, channels_);
    copy(grad_, grad, size, channels_);
    copy(query_t_, query_.transposed(), channels_, size);
    copy(grad_t_, grad_.transposed(), channels_, size);
    clear(grad_query_t_, channels_);
    std::copy_n(lse, size, lse_);
    for (int64_t i = 0; i < size; ++i) {
      const Buffer row = out.at(i, 0).data;
      Floats dot = {};
      for_each_span(0, channels_,
                    [&](Span span) { dot = fma(load(grad_[i], span), load(row, span), dot); });
      mean_grads_[i] = sum_lanes(dot);
    }
  }

  void add_tile(const Band& band, Tile tile, bool own_queries, bool own_keys) {
    if (!own_queries && !own_keys) return;
    const auto [first_key, keys, first_lane, lanes] = tile;
    const Block weights = weights_.at(0, first_lane), grad_scores = grad_scores_.at(0, first_lane);
    const Block key = key_.at(first_key, 0), value = value_.at(first_key, 0);
    multiply({weights, key, query_t_.at(0, first_lane)}, keys, lanes, channels_);
    multiply({grad_scores, value, grad_t_.at(0, first_lane)}, keys, lanes, channels_);
    for (int64_t lane = first_lane; lane < band.size; lane += kLanes) weigh(band, tile, lane);
    if (own_queries) {
      const Block sums = grad_query_t_.at(0, first_lane);
      multiply({sums, key.transposed(), grad_scores, sums}, channels_, lanes, keys);
    }
    if (own_keys) {
      const Block grad_key = grad_key_.at(first_key, 0), grad_value = grad_value_.at(first_key, 0);
      multiply({grad_key, grad_scores, query_.at(first_lane, 0), grad_key}, keys, channels_, lanes);
      multiply({grad_value, weights, grad_.at(first_lane, 0), grad_value}, keys, channels_, lanes);
    }
  }

  // For a vector of queries, turns products into dropped weights, and the gradient of those weights
  // into that of the products.
  void weigh(const Band& band, Tile tile, int64_t lane) {
    const Block weights = weights_.at(0, lane), grads = grad_scores_.at(0, lane);
    const Floats query_lse = load(lse_ + lane), mean_grad = load(mean_grads_ + lane);
    const float scale = attention_.scale;
    const bool drops = static_cast<bool>(attention_.dropout);
    Floats gains[kBand], cap_slopes[kBand];
    if (attention_.soft_cap) band.cap(weights, tile, cap_slopes);
    if (drops) band.draw_gains(gains, tile, lane);
    auto next_logit = band.logits(tile, lane);
    for (int64_t key = 0; key < tile.keys; ++key) {
      const Floats weight = exp(next_logit(load(weights[key])) - query_lse, kLeastLogWeight);
      const Floats gain = drops ? gains[key] : splat(1);
      store(weights[key], weight * gain);
      store(grads[key], fma(load(grads[key]), gain, -mean_grad) * scale * weight);
    }
    if (!attention_.soft_cap) return;
    for (int64_t key = 0; key < tile.keys; ++key) {
      store(grads[key], load(grads[key]) * cap_slopes[key]);
    }
  }

  const Attention& attention_;
  const int64_t channels_, part_, parts_;
  Block key_, value_, grad_key_, grad_value_;  // [key, channel]
  Block query_, grad_;                         // [query, channel]
  Block query_t_, grad_t_, grad_query_t_;      // [channel, query]
  Block weights_, grad_scores_;                // [key, query]
  float lse_[kBand] = {};
  float mean_grads_[kBand] = {};  // The weighted mean of a query's weights' gradients: grad . out.
};

inline void attention_backward(Heads grad_query, Heads grad_key, Heads grad_value, Heads grad,
                               Heads out, Buffer lse, Heads query, Heads key, Heads value,
                               Attention attention) {
  const int64_t sharing = attention.heads / attention.groups;
  const int64_t parts = best_parts(attention, 2.0 / 5);  // The scores are two products in five.
  for_each_part(attention, parts, [&](int64_t sample, int64_t group, int64_t part) {
    AttentionBackward backward(attention, key.matrix(sample, group), value.matrix(sample, group),
                               part, parts);
    for (int64_t head = group * sharing; head < (group + 1) * sharing; ++head) {
      for (int64_t first = 0; first < attention.queries; first += kBand) {
        const Band band(attention, sample, head, first);
        backward.add_band(band, band.of(grad_query), band.of(grad), band.of(out), band.of(query),
                          band.of(lse));
      }
    }
    backward.write_key_gradients(grad_key.matrix(sample, group), grad_value.matrix(sample, group));
  });
}

}  // namespace megatron::TARGET
