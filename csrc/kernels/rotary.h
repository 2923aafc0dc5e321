// Moves heads between the fused projection and separate tensors, rotating queries and keys.

#pragma once

#include "../simd/loops.h"

namespace megatron::TARGET {

// `fused` is [sample, position, group, the group's queries then its key and value, channel], and
// `shape` is the queries'. Packing writes `fused` and turns backwards. Unpacking reads it.
// Pair i is the channels i and i + pairs or, if `interleaved`, 2i and 2i + 1.
inline void move_heads(Buffer fused, Heads query, Heads key, Heads value, Buffer cosines,
                       Buffer sines, Shape shape, int64_t groups, int64_t pairs, bool packs,
                       bool interleaved) {
  const int64_t samples = shape[0], positions = shape[1], channels = shape[3];
  const int64_t sharing = shape[2] / groups, width = groups * (sharing + 2) * channels;
  parallel_for(samples * positions, width, [=](int64_t token) {
    const int64_t sample = token / positions, position = token % positions;
    const Buffer cos_row = cosines + position * pairs, sin_row = sines + position * pairs;
    const auto turn = [&](Pair x, Span span) -> Pair {
      const Floats cos = load(cos_row, span), sin = load(sin_row, span) * (packs ? -1.f : 1.f);
      return {fma(x.first, cos, -x.second * sin), fma(x.second, cos, x.first * sin)};
    };
    Buffer slot = fused + token * width;
    const auto move = [&](const Heads& heads, int64_t head, int64_t turned) {
      const Buffer apart = heads.matrix(sample, head).at(position, 0).data;
      const Buffer in = packs ? apart : slot, out = packs ? slot : apart;
      if (interleaved) {
        for_each_span(0, turned, [&](Span span) {
          const auto [front, back] = PairSpans(span);
          const auto [first, second] = turn(unzip({load(in, front), load(in, back)}), span);
          const Pair neighbours = zip(first, second);
          store(out, front, neighbours.first);
          store(out, back, neighbours.second);
        });
      } else {
        for_each_span(0, turned, [&](Span span) {
          const auto [first, second] = turn({load(in, span), load(in + turned, span)}, span);
          store(out, span, first);
          store(out + turned, span, second);
        });
      }
      for_each_span(2 * turned, channels, [&](Span span) { store(out, span, load(in, span)); });
      slot = slot + channels;
    };
    for (int64_t group = 0; group < groups; ++group) {
      for (int64_t i = 0; i < sharing; ++i) move(query, group * sharing + i, pairs);
      move(key, group, pairs);
      move(value, group, 0);
    }
  });
}

}  // namespace megatron::TARGET
