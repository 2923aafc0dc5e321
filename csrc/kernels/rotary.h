// Moves heads between the fused projection and separate tensors, rotating queries and keys.

#pragma once

#include "../simd/loops.h"

namespace megatron::TARGET {

// The angles of one position. Pair i is the channels i and i + pairs or, if `interleaved`, 2i and
// 2i + 1. A `sign` of -1 turns backwards.
struct Rotation {
  Buffer cosines, sines;
  int64_t pairs = 0;
  bool interleaved = false;
  float sign = 1;

  Rotation at(int64_t position) const {
    return {cosines + position * pairs, sines + position * pairs, pairs, interleaved, sign};
  }

  Pair turn(Pair x, Span span) const {
    const Floats cos = load(cosines, span), sin = load(sines, span) * sign;
    return {fma(x.first, cos, -x.second * sin), fma(x.second, cos, x.first * sin)};
  }
};

inline void move_head(Buffer out, Buffer in, int64_t channels, const Rotation& rotation) {
  const int64_t pairs = rotation.pairs;
  if (rotation.interleaved) {
    for_each_span(0, pairs, [&](Span span) {
      const auto [front, back] = PairSpans(span);
      const auto [first, second] = rotation.turn(unzip({load(in, front), load(in, back)}), span);
      const Pair neighbours = zip(first, second);
      store(out, front, neighbours.first);
      store(out, back, neighbours.second);
    });
  } else {
    for_each_span(0, pairs, [&](Span span) {
      const auto [first, second] = rotation.turn({load(in, span), load(in + pairs, span)}, span);
      store(out, span, first);
      store(out + pairs, span, second);
    });
  }
  for_each_span(2 * pairs, channels, [&](Span span) { store(out, span, load(in, span)); });
}

// `fused` is [sample, position, group, the group's queries then its key and value, channel], and
// `shape` is the queries'. Packing writes `fused` and turns backwards. Unpacking reads it.
inline void move_heads(Buffer fused, Heads query, Heads key, Heads value, Buffer cosines,
                       Buffer sines, Shape shape, int64_t groups, int64_t pairs, bool packs,
                       bool interleaved) {
  const int64_t samples = shape[0], positions = shape[1], channels = shape[3];
  const int64_t sharing = shape[2] / groups, width = groups * (sharing + 2) * channels;
  const Rotation first{cosines, sines, pairs, interleaved, packs ? -1.f : 1.f};
  parallel_for(samples * positions, width, [=](int64_t token) {
    const int64_t sample = token / positions, position = token % positions;
    const Rotation own = first.at(position);
    Buffer slot = fused + token * width;
    const auto move = [&](const Heads& heads, int64_t head, const Rotation& rotation) {
      const Buffer apart = heads.matrix(sample, head).at(position, 0).data;
      move_head(packs ? slot : apart, packs ? apart : slot, channels, rotation);
      slot = slot + channels;
    };
    for (int64_t group = 0; group < groups; ++group) {
      for (int64_t i = 0; i < sharing; ++i) move(query, group * sharing + i, own);
      move(key, group, own);
      move(value, group, {});
    }
  });
}

}  // namespace megatron::TARGET
