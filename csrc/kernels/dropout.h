// residual + dropout(x + bias), for x [sample, position, column].

#pragma once

#include "column_sums.h"
#include "philox.h"

namespace megatron::TARGET {

inline void dropout_add_forward(Buffer y, Buffer x, Buffer bias, Buffer residual, int64_t samples,
                                int64_t positions, int64_t columns, Dropout dropout) {
  parallel_for(samples * positions, columns, [=](int64_t row) {
    const Buffer in = x + row * columns, skip = residual + row * columns, out = y + row * columns;
    RowDropout mask(dropout, row / positions, 0, dropout.first_position + row % positions);
    for_each_span(0, columns, [&](Span span) {
      store(out, span, mask.apply(load(in, span) + load(bias, span), span) + load(skip, span));
    });
  });
}

inline void dropout_add_backward(Buffer grad_x, Buffer bias_sum, Buffer grad, int64_t samples,
                                 int64_t positions, int64_t columns, Dropout dropout,
                                 Buffer partials, int64_t chunks) {
  const int64_t rows = samples * positions;
  for_rows_in_chunks(rows, columns, partials, chunks, [=](int64_t row, Buffer partial) {
    const Buffer grad_out = grad + row * columns, grad_in = grad_x + row * columns;
    RowDropout mask(dropout, row / positions, 0, dropout.first_position + row % positions);
    for_each_span(0, columns, [&](Span span) {
      const Floats gradient = mask.apply(load(grad_out, span), span);
      store(grad_in, span, gradient);
      add_to(partial, span, gradient);
    });
  });
  add_partials(bias_sum, columns, partials, chunks, columns);
}

}  // namespace megatron::TARGET
