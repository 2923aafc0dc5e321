// Attention for a decoding step, over a KV cache in pages. Tiles have a lane for each query, and
// would leave all but one idle. Here the lanes are channels, and keys are read where they lie.

#pragma once

#include "../rotary.h"
#include "tiles.h"

namespace megatron::TARGET {

constexpr int64_t kPage = 16;  // As `PAGE` in megatron/kernels/specs.py.

// One sample's keys, or its values, in one group of heads.
struct Paged {
  Buffer first;
  const int64_t* pages;
  int64_t page_stride, channels;

  Buffer at(int64_t position) const {
    return first + (pages[position / kPage] * page_stride + position % kPage * channels);
  }
};

// The query sees the positions from `first` to `last`. `out` may be the query itself.
inline void attend_to_pages(Buffer out, Buffer query, Paged keys, Paged values, int64_t first,
                            int64_t last, float scale, float soft_cap, float slope) {
  const int64_t count = last + 1 - first, channels = keys.channels;
  float* const mixed = scratch(channels + count);
  float* const weights = mixed + channels;
  float peak = -kInfinity;
  for (int64_t k = first; k <= last; ++k) {
    // The CPU cannot guess where the next page lies, or the values.
    const Buffer key = keys.at(k), later = keys.at(std::min(k + kPage, last)), value = values.at(k);
    Floats dot = {};
    for_each_span(0, channels, [&](Span span) {
      __builtin_prefetch((later + span.first).data, /*write=*/0, /*locality=*/2);
      __builtin_prefetch((value + span.first).data, /*write=*/0, /*locality=*/2);
      dot = fma(load(query, span), load(key, span), dot);
    });
    float score = sum_lanes(dot) * scale;
    if (soft_cap) score = soft_capped(splat(score), soft_cap).first[0];
    weights[k - first] = score - slope * static_cast<float>(last - k);
    peak = std::max(peak, weights[k - first]);
  }
  LongSum sum;
  for_each_span(0, count, [&](Span span) {
    const Floats weight = pad(exp(load(weights, span) - peak, kLeastLogWeight), span, 0);
    store(weights, span, weight);
    sum.add(weight);
  });
  std::fill_n(mixed, channels, 0.f);
  for (int64_t k = first, run; k <= last; k += run) {
    run = std::min(kPage - k % kPage, last + 1 - k);
    const Buffer page = values.at(k);
    for_each_span(0, channels, [&](Span span) {
      Floats x = load(mixed, span);
      for (int64_t i = 0; i < run; ++i) {
        x = fma(load(page + i * channels, span), weights[k - first + i], x);
      }
      store(mixed, span, x);
    });
  }
  const float total = static_cast<float>(sum.value());
  for_each_span(0, channels, [&](Span span) { store(out, span, load(mixed, span) / total); });
}

// Python cannot see what the table holds. Returns the number of positions in use.
inline int64_t check_pages(const int64_t* table, const int64_t* lengths, int64_t samples,
                           int64_t width, int64_t pages) {
  int64_t positions = 0;
  for (int64_t sample = 0; sample < samples; ++sample, table += width) {
    const int64_t length = lengths[sample];
    bool is_inside = 0 <= length && length < width * kPage;
    for (int64_t i = 0; is_inside && i <= length / kPage; ++i) {
      is_inside = 0 <= table[i] && table[i] < pages;
    }
    if (!is_inside) throw std::invalid_argument("a sample's positions lie outside the cache");
    positions += length + 1;
  }
  return positions;
}

// As in megatron/kernels/reference/decode_attention.py. `shape` is [sample, group, query of the
// group, channel], and the table is [sample, `width`].
inline void decode_attention(Buffer out, Buffer fused, Buffer cache, Buffer table, Buffer lengths,
                             Buffer cosines, Buffer sines, Buffer slopes, Shape shape,
                             int64_t pages, int64_t width, int64_t window, int64_t pairs,
                             bool interleaved, float scale, float soft_cap) {
  const int64_t samples = shape[0], groups = shape[1], sharing = shape[2], channels = shape[3];
  const int64_t* const length = lengths.as<int64_t>();
  const int64_t positions = check_pages(table.as<int64_t>(), length, samples, width, pages);
  const auto paged = [=](int64_t sample, int64_t group, bool of_values) {
    return Paged{cache + (of_values * groups + group) * kPage * channels,
                 table.as<int64_t>() + sample * width, 2 * groups * kPage * channels, channels};
  };
  // The rotated queries wait in `out`.
  parallel_for(samples * groups, channels, [=](int64_t item) {
    const int64_t sample = item / groups, group = item % groups, last = length[sample];
    const Rotation rotation = Rotation{cosines, sines, pairs, interleaved}.at(last);
    const auto slot = [&](int64_t i) { return fused + (item * (sharing + 2) + i) * channels; };
    for (int64_t i = 0; i < sharing; ++i) {
      move_head(out + (item * sharing + i) * channels, slot(i), channels, rotation);
    }
    move_head(paged(sample, group, false).at(last), slot(sharing), channels, rotation);
    move_head(paged(sample, group, true).at(last), slot(sharing + 1), channels, {});
  });
  if (samples == 0) return;
  // Each thread takes a range of items. So they run group by group, to share out the long samples.
  parallel_for(samples * groups * sharing, positions / samples * channels, [=](int64_t item) {
    const int64_t group = item / sharing / samples, sample = item / sharing % samples;
    const int64_t head = group * sharing + item % sharing, last = length[sample];
    const int64_t place = (sample * groups * sharing + head) * channels;
    attend_to_pages(out + place, out + place, paged(sample, group, false),
                    paged(sample, group, true), std::max<int64_t>(last + 1 - window, 0), last,
                    scale, soft_cap, load(slopes, {head, 1})[0]);
  });
}

}  // namespace megatron::TARGET
