// The soft cap of attention's scores and of the logits. A cap of 0 stands for none.

#pragma once

#include "../simd/functions.h"

namespace megatron::TARGET {

// cap * tanh(x / cap), and its derivative. Both keep their relative precision for any x.
inline Pair soft_capped(Floats x, float cap) {
  const Floats u = x * (1 / cap), decay = exp(-2.f * abs(u)), share = 1.f / (1.f + decay);
  const Floats far = (1.f - decay) * share * (u < 0.f ? splat(-cap) : splat(cap));
  // Near 0 that difference would cancel, and the Taylor series takes over.
  const Floats near = x * polynomial(u * u, 62.f / 2835, -17.f / 315, 2.f / 15, -1.f / 3, 1.f);
  return {abs(u) < 0.3f ? near : far, 4.f * decay * share * share};
}

}  // namespace megatron::TARGET
