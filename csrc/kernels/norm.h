// LayerNorm, and RMSNorm where `means` is absent.

#pragma once

#include "column_sums.h"

namespace megatron::TARGET {

inline void norm_forward(Buffer y, Buffer means, Buffer rstds, Buffer x, Buffer weight, Buffer bias,
                         int64_t rows, int64_t columns, float eps) {
  parallel_for(rows, columns, [=](int64_t row) {
    const Buffer in = x + row * columns, out = y + row * columns;
    float mean = 0;
    if (means) {
      Floats sum = {};
      for_each_span(0, columns, [&](Span span) { sum += load(in, span); });
      means.as<float>()[row] = mean = sum_lanes(sum) / columns;
    }
    // A pass of its own: the mean of the squares less the square of the mean would cancel.
    Floats squares = {};
    for_each_span(0, columns, [&](Span span) {
      const Floats centred = pad(load(in, span) - mean, span, 0);
      squares = fma(centred, centred, squares);
    });
    const float rstd = rstds.as<float>()[row] = 1 / std::sqrt(sum_lanes(squares) / columns + eps);
    for_each_span(0, columns, [&](Span span) {
      store(out, span, fma((load(in, span) - mean) * rstd, load(weight, span), load(bias, span)));
    });
  });
}

// A row of `partials` holds the weight's sums, then the bias's.
inline void norm_backward(Buffer grad_x, Buffer weight_sum, Buffer bias_sum, Buffer grad,
                          Buffer grad_skip, Buffer x, Buffer weight, Buffer means, Buffer rstds,
                          int64_t rows, int64_t columns, Buffer partials, int64_t chunks) {
  for_rows_in_chunks(rows, 2 * columns, partials, chunks, [=](int64_t row, Buffer weight_partial) {
    const int64_t at = row * columns;
    const Buffer in = x + at, grad_out = grad + at, skip = grad_skip + at, grad_in = grad_x + at;
    const Buffer bias_partial = bias_sum ? weight_partial + columns : Buffer{};
    const float mean = means ? means.as<float>()[row] : 0, rstd = rstds.as<float>()[row];
    Floats sum = {}, dot = {};
    for_each_span(0, columns, [&](Span span) {
      const Floats g = load(grad_out, span), normed = (load(in, span) - mean) * rstd;
      const Floats scaled = g * load(weight, span);
      add_to(weight_partial, span, g * normed);
      add_to(bias_partial, span, g);
      sum += scaled;
      dot = fma(scaled, normed, dot);
    });
    const float shift = means ? sum_lanes(sum) / columns : 0, along = sum_lanes(dot) / columns;
    for_each_span(0, columns, [&](Span span) {
      const Floats normed = (load(in, span) - mean) * rstd;
      const Floats centred = fma(load(grad_out, span), load(weight, span), -shift);
      store(grad_in, span, fma(fma(normed, -along, centred), rstd, load(skip, span)));
    });
  });
  add_partials(weight_sum, columns, partials, chunks, 2 * columns);
  add_partials(bias_sum, columns, partials + columns, chunks, 2 * columns);
}

}  // namespace megatron::TARGET
