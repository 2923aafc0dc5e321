// LayerNorm, and RMSNorm where `means` is absent: alone, or with the residual sum before them.
// With `plus_one`, the gain is the weight plus one.

#pragma once

#include "column_sums.h"
#include "dropout.h"

namespace megatron::TARGET {

template <class Constant>
inline Floats gain(Buffer weight, Span span, Constant plus_one) {
  return plus_one ? load(weight, span) + 1.f : load(weight, span);
}

template <class Constant>
inline void norm_row(Buffer y, Buffer its_mean, Buffer its_rstd, Buffer x, Buffer weight,
                     Buffer bias, int64_t columns, float eps, Constant plus_one) {
  float mean = 0;
  if (its_mean) {
    Floats sum = {};
    for_each_span(0, columns, [&](Span span) { sum += load(x, span); });
    *its_mean.as<float>() = mean = sum_lanes(sum) / columns;
  }
  // A pass of its own: the mean of the squares less the square of the mean would cancel.
  Floats squares = {};
  for_each_span(0, columns, [&](Span span) {
    const Floats centred = pad(load(x, span) - mean, span, 0);
    squares = fma(centred, centred, squares);
  });
  const float rstd = *its_rstd.as<float>() = 1 / std::sqrt(sum_lanes(squares) / columns + eps);
  for_each_span(0, columns, [&](Span span) {
    const Floats normed = (load(x, span) - mean) * rstd;
    store(y, span, fma(normed, gain(weight, span, plus_one), load(bias, span)));
  });
}

template <class Constant>
inline void norm_backward_row(Buffer grad_x, Buffer weight_partial, Buffer bias_partial,
                              Buffer grad, Buffer grad_skip, Buffer x, Buffer weight,
                              Buffer its_mean, Buffer its_rstd, int64_t columns,
                              Constant plus_one) {
  const float mean = its_mean ? *its_mean.as<float>() : 0, rstd = *its_rstd.as<float>();
  Floats sum = {}, dot = {};
  for_each_span(0, columns, [&](Span span) {
    const Floats g = load(grad, span), normed = (load(x, span) - mean) * rstd;
    const Floats scaled = g * gain(weight, span, plus_one);
    add_to(weight_partial, span, g * normed);
    add_to(bias_partial, span, g);
    sum += scaled;
    dot = fma(scaled, normed, dot);
  });
  const float shift = its_mean ? sum_lanes(sum) / columns : 0, along = sum_lanes(dot) / columns;
  for_each_span(0, columns, [&](Span span) {
    const Floats normed = (load(x, span) - mean) * rstd;
    const Floats centred = fma(load(grad, span), gain(weight, span, plus_one), -shift);
    store(grad_x, span, fma(fma(normed, -along, centred), rstd, load(grad_skip, span)));
  });
}

inline void norm_forward(Buffer y, Buffer means, Buffer rstds, Buffer x, Buffer weight, Buffer bias,
                         int64_t rows, int64_t columns, float eps, bool plus_one) {
  with_constant(plus_one, [=](auto one) {
    parallel_for(rows, columns, [=](int64_t row) {
      const int64_t at = row * columns;
      norm_row(y + at, means + row, rstds + row, x + at, weight, bias, columns, eps, one);
    });
  });
}

inline void dropout_add_norm_forward(Buffer summed, Buffer y, Buffer means, Buffer rstds, Buffer x,
                                     Buffer x_bias, Buffer residual, Buffer weight, Buffer bias,
                                     int64_t samples, int64_t positions, int64_t columns,
                                     Dropout dropout, float eps, bool plus_one) {
  with_constant(plus_one, [=](auto one) {
    parallel_for(samples * positions, columns, [=](int64_t row) {
      const int64_t at = row * columns;
      dropout_add_row(summed + at, x + at, x_bias, residual + at, columns,
                      hidden_mask(dropout, row, positions));
      norm_row(y + at, means + row, rstds + row, summed + at, weight, bias, columns, eps, one);
    });
  });
}

// A row of `partials` holds the weight's sums, then the bias's.
inline void norm_backward(Buffer grad_x, Buffer weight_sum, Buffer bias_sum, Buffer grad,
                          Buffer grad_skip, Buffer x, Buffer weight, Buffer means, Buffer rstds,
                          int64_t rows, int64_t columns, Buffer partials, int64_t chunks,
                          bool plus_one) {
  with_constant(plus_one, [=](auto one) {
    for_rows_in_chunks(rows, 2 * columns, partials, chunks, [=](int64_t row, Buffer partial) {
      const int64_t at = row * columns;
      const Buffer bias_partial = bias_sum ? partial + columns : Buffer{};
      norm_backward_row(grad_x + at, partial, bias_partial, grad + at, grad_skip + at, x + at,
                        weight, means + row, rstds + row, columns, one);
    });
  });
  add_partials(weight_sum, columns, partials, chunks, 2 * columns);
  add_partials(bias_sum, columns, partials + columns, chunks, 2 * columns);
}

// A row of `partials` holds the sums of the weight, the bias and x's bias.
inline void dropout_add_norm_backward(Buffer grad_summed, Buffer grad_x, Buffer weight_sum,
                                      Buffer bias_sum, Buffer x_bias_sum, Buffer grad,
                                      Buffer grad_skip, Buffer summed, Buffer weight, Buffer means,
                                      Buffer rstds, int64_t samples, int64_t positions,
                                      int64_t columns, Dropout dropout, Buffer partials,
                                      int64_t chunks, bool plus_one) {
  const int64_t rows = samples * positions;
  with_constant(plus_one, [=](auto one) {
    for_rows_in_chunks(rows, 3 * columns, partials, chunks, [=](int64_t row, Buffer partial) {
      const int64_t at = row * columns;
      const Buffer bias_partial = bias_sum ? partial + columns : Buffer{};
      norm_backward_row(grad_summed + at, partial, bias_partial, grad + at, grad_skip + at,
                        summed + at, weight, means + row, rstds + row, columns, one);
      if (!grad_x && !x_bias_sum) return;
      dropout_backward_row(grad_x + at, partial + 2 * columns, grad_summed + at, columns,
                           hidden_mask(dropout, row, positions));
    });
  });
  add_partials(weight_sum, columns, partials, chunks, 3 * columns);
  add_partials(bias_sum, columns, partials + columns, chunks, 3 * columns);
  add_partials(x_bias_sum, columns, partials + 2 * columns, chunks, 3 * columns);
}

}  // namespace megatron::TARGET
