// Moves heads between the fused projection and separate tensors, rotating queries and keys.

#pragma once

#include "../simd/loops.h"

namespace megatron::TARGET {

// `fused` is [sample, position, group, the group's queries then its key and value, channel], and
// `shape` is the queries'. Packing writes `fused` and turns backwards. Unpacking reads it.
inline void move_heads(Buffer fused, Heads query, Heads key, Heads value, Buffer cosines,
                       Buffer sines, Shape shape, int64_t groups, int64_t pairs, bool packs) {
  const int64_t samples = shape[0], positions = shape[1], channels = shape[3];
  const int64_t sharing = shape[2] / groups, width = groups * (sharing + 2) * channels;
  parallel_for(samples * positions, width, [=](int64_t token) {
    const int64_t sample = token / positions, position = token % positions;
    const Buffer cos_row = cosines + position * pairs, sin_row = sines + position * pairs;
    Buffer slot = fused + token * width;
    const auto move = [&](const Heads& heads, int64_t head, int64_t turned) {
      const Buffer apart = heads.matrix(sample, head).at(position, 0).data;
      const Buffer in = packs ? apart : slot, out = packs ? slot : apart;
      for_each_span(0, turned, [&](Span span) {
        const Floats first = load(in, span), second = load(in + turned, span);
        const Floats cos = load(cos_row, span), sin = load(sin_row, span) * (packs ? -1.f : 1.f);
        store(out, span, fma(first, cos, -second * sin));
        store(out + turned, span, fma(second, cos, first * sin));
      });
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
