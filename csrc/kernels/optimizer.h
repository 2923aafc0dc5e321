// The two passes of an update over flat buffers: the gradient's norm, then AdamW.

#pragma once

#include "../simd/loops.h"

namespace megatron::TARGET {

// Writes each chunk's sum to the float64 `partials`.
inline void sum_of_squares(Buffer partials, int64_t chunks, Buffer x, int64_t size) {
  parallel_for(chunks, size / chunks, [=](int64_t chunk) {
    LongSum sum;
    for_each_span(size * chunk / chunks, size * (chunk + 1) / chunks, [&](Span span) {
      const Floats value = load(x, span);
      sum.add(value * value);
    });
    partials.as<double>()[chunk] = sum.value();
  });
}

inline void adamw(Buffer master, Buffer grad, Buffer exp_avg, Buffer exp_avg_sq, Buffer rounded,
                  int64_t size, AdamStep step) {
  const float grad_factor = step.grad_factor, beta2 = step.beta2, eps = step.eps;
  const float rate1 = 1 - step.beta1, rate2 = 1 - step.beta2;
  const float decay = 1 - step.lr * step.weight_decay;
  const float step_size = step.lr / (1 - std::pow(step.beta1, step.number));
  const float unbias = 1 / std::sqrt(1 - std::pow(step.beta2, step.number));
  constexpr int64_t kTile = 4096;
  parallel_for(divide_up(size, kTile), kTile, [=](int64_t tile) {
    for_each_span(tile * kTile, std::min(size, (tile + 1) * kTile), [&](Span span) {
      const Floats g = load(grad, span) * grad_factor, old_mean = load(exp_avg, span);
      const Floats mean = fma(g - old_mean, rate1, old_mean);
      const Floats square = fma(g * rate2, g, load(exp_avg_sq, span) * beta2);
      const Floats direction = mean / fma(sqrt(square), unbias, eps);
      const Floats weight = fma(direction, -step_size, load(master, span) * decay);
      store(exp_avg, span, mean);
      store(exp_avg_sq, span, square);
      store(master, span, weight);
      store(rounded, span, weight);
    });
  });
}

}  // namespace megatron::TARGET
