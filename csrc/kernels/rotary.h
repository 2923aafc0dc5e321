// Rotary position embedding of a strided x [sample, position, head, channel].

#pragma once

#include "../simd/loops.h"

namespace megatron::TARGET {

inline void rotate(Buffer y, Heads x, Buffer cosines, Buffer sines, Shape shape, int64_t pairs,
                   bool backwards) {
  const int64_t samples = shape[0], positions = shape[1], heads = shape[2], channels = shape[3];
  parallel_for(samples * positions, heads * channels, [=](int64_t token) {
    const int64_t sample = token / positions, position = token % positions;
    const Buffer cos_row = cosines + position * pairs, sin_row = sines + position * pairs;
    for (int64_t head = 0; head < heads; ++head) {
      const Buffer in = x.matrix(sample, head).at(position, 0).data;
      const Buffer out = y + (token * heads + head) * channels;
      for_each_span(0, pairs, [&](Span span) {
        const Floats first = load(in, span), second = load(in + pairs, span);
        const Floats cos = load(cos_row, span),
                     sin = load(sin_row, span) * (backwards ? -1.f : 1.f);
        store(out, span, fma(first, cos, -second * sin));
        store(out + pairs, span, fma(second, cos, first * sin));
      });
      for_each_span(2 * pairs, channels, [&](Span span) { store(out, span, load(in, span)); });
    }
  });
}

}  // namespace megatron::TARGET
