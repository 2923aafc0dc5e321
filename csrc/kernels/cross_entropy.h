// The two passes over logits [row, width], of which the first `columns` are real tokens.

#pragma once

#include "../simd/functions.h"
#include "../simd/loops.h"
#include "soft_cap.h"

namespace megatron::TARGET {

inline void log_sum_exp(Buffer out, Buffer logits, int64_t rows, int64_t width, int64_t columns,
                        float soft_cap) {
  with_constant(soft_cap != 0, [=](auto has_cap) {
    const auto capped = [=](Floats x) { return has_cap ? soft_capped(x, soft_cap).first : x; };
    parallel_for(rows, columns, [=](int64_t row) {
      const Buffer in = logits + row * width;
      Floats peaks = splat(-kInfinity);
      for_each_span(0, columns,
                    [&](Span span) { peaks = max(peaks, pad(load(in, span), span, -kInfinity)); });
      // Taking an infinite peak from itself would give NaN.
      const float peak = max_lanes(capped(peaks)), shift = std::isfinite(peak) ? peak : 0;
      LongSum sum;
      for_each_span(0, columns,
                    [&](Span span) { sum.add(pad(exp(capped(load(in, span)) - shift), span, 0)); });
      out.as<float>()[row] = shift + std::log(sum.value());
    });
  });
}

inline void cross_entropy_backward(Buffer logits, Buffer lse, Buffer targets, Buffer grad,
                                   int64_t rows, int64_t width, int64_t columns, float z_loss,
                                   float soft_cap) {
  with_constant(z_loss != 0, [=](auto has_z_loss) {
    with_constant(soft_cap != 0, [=](auto has_cap) {
      parallel_for(rows, width, [=](int64_t row) {
        const Buffer values = logits + row * width;
        const float row_lse = lse.as<float>()[row], weight = grad.as<float>()[row];
        const float lse_slope = has_z_loss ? 1 + 2 * z_loss * row_lse : 1;
        const int32_t target = std::clamp<int64_t>(targets.as<int64_t>()[row], -1, columns);
        Ints column = lane_numbers<Ints>();
        for_each_span(0, columns, [&](Span span) {
          const Floats x = load(values, span);
          const auto [logit, cap_slope] = has_cap ? soft_capped(x, soft_cap) : Pair{x, splat(1)};
          const Floats slope = exp(logit - row_lse) * lse_slope;
          store(values, span, (column == target ? slope - 1.f : slope) * (cap_slope * weight));
          column += kLanes;
        });
        clear(values, columns, width);
      });
    });
  });
}

}  // namespace megatron::TARGET
