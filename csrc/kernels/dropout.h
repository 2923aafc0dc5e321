// residual + dropout(x + bias), for x [sample, position, column].

#pragma once

#include "column_sums.h"
#include "philox.h"

namespace megatron::TARGET {

inline RowDropout hidden_mask(const Dropout& dropout, int64_t row, int64_t positions) {
  const int64_t token = dropout.shard.token(row), length = positions * dropout.shard.ranks;
  return RowDropout(dropout, token / length, 0, dropout.shard.position(token % length, length));
}

inline void dropout_add_row(Buffer y, Buffer x, Buffer bias, Buffer residual, int64_t columns,
                            RowDropout mask) {
  for_each_span(0, columns, [&](Span span) {
    store(y, span, mask.apply(load(x, span) + load(bias, span), span) + load(residual, span));
  });
}

inline void dropout_backward_row(Buffer grad_x, Buffer bias_partial, Buffer grad, int64_t columns,
                                 RowDropout mask) {
  for_each_span(0, columns, [&](Span span) {
    const Floats gradient = mask.apply(load(grad, span), span);
    store(grad_x, span, gradient);
    add_to(bias_partial, span, gradient);
  });
}

inline void dropout_add_forward(Buffer y, Buffer x, Buffer bias, Buffer residual, int64_t samples,
                                int64_t positions, int64_t columns, Dropout dropout) {
  parallel_for(samples * positions, columns, [=](int64_t row) {
    const int64_t at = row * columns;
    dropout_add_row(y + at, x + at, bias, residual + at, columns,
                    hidden_mask(dropout, row, positions));
  });
}

inline void dropout_add_backward(Buffer grad_x, Buffer bias_sum, Buffer grad, int64_t samples,
                                 int64_t positions, int64_t columns, Dropout dropout,
                                 Buffer partials, int64_t chunks) {
  const int64_t rows = samples * positions;
  for_rows_in_chunks(rows, columns, partials, chunks, [=](int64_t row, Buffer partial) {
    const int64_t at = row * columns;
    dropout_backward_row(grad_x + at, partial, grad + at, columns,
                         hidden_mask(dropout, row, positions));
  });
  add_partials(bias_sum, columns, partials, chunks, columns);
}

}  // namespace megatron::TARGET
