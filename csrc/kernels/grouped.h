// The products of a layer's experts, each with its own weight and its own group of rows.
//
// Groups differ in size, so threads do not take equal numbers of them. All experts' columns are
// laid end to end, and each thread takes a stretch of equal work. Most weights are then read and
// packed by one thread alone. As in gemm.h, where a stretch ends changes no bit of the result.

#pragma once

#include "few_rows.h"
#include "gemm.h"

namespace megatron::TARGET {

struct Group {
  int64_t expert, first, rows;
};

// Python cannot see what `ends` holds.
inline void check_ends(Buffer ends, int64_t experts, int64_t rows) {
  int64_t first = 0, expert = 0;
  while (expert < experts && ends.as<int32_t>()[expert] >= first) {
    first = ends.as<int32_t>()[expert++];
  }
  if (expert < experts || first != rows) {
    throw std::invalid_argument("the experts' ends do not rise from 0 to the number of rows");
  }
}

// Calls body(group, first column, columns) on all threads, for every column of each group with
// rows.
template <class Body>
inline void for_stretches(Buffer ends, int64_t experts, int64_t rows, int64_t columns,
                          int64_t work_a_row, const Body& body) {
  check_ends(ends, experts, rows);
  const auto group = [=](int64_t expert) {
    const int64_t first = expert ? ends.as<int32_t>()[expert - 1] : 0;
    return Group{expert, first, ends.as<int32_t>()[expert] - first};
  };
  // Fetching a weight from memory takes as long as multiplying this many rows by it.
  constexpr int64_t kFetchCost = 24;
  const auto cost = [](Group each) { return each.rows ? each.rows + kFetchCost : 0; };
  const int64_t tiles = divide_up(columns, kTileColumns), threads = thread_count();
  int64_t total = 0;
  for (int64_t expert = 0; expert < experts; ++expert) total += cost(group(expert));

  parallel_for(threads, total * work_a_row / threads, [&](int64_t thread) {
    for (int64_t expert = 0, before = 0; expert < experts; ++expert) {
      const Group each = group(expert);
      if (!each.rows) continue;
      const auto first_column = [&](int64_t owner) {
        const int64_t tile = (total * tiles * owner / threads - before * tiles) / cost(each);
        return std::clamp<int64_t>(tile * kTileColumns, 0, columns);
      };
      const int64_t first = first_column(thread), last = first_column(thread + 1);
      if (first < last) body(each, first, last - first);
      before += cost(each);
    }
  });
}

// c = a b + addend, in any dtypes. A 16-bit c is summed in float32, a block at a time.
inline void multiply_any(Matrix c, Matrix a, Matrix b, Matrix addend, int64_t rows, int64_t columns,
                         int64_t depth) {
  if (c.data.dtype == Dtype::kFloat32) {
    const Block out{c.data.as<float>(), c.row_stride};
    const Block added{addend.data.as<float>(), addend.row_stride};
    return multiply_rectangle({out, added, a, b, rows, columns, depth});
  }
  const int64_t height = even_step(rows, 512, kTileRows);
  const int64_t width = even_step(columns, 512, kTileColumns);
  const std::unique_ptr<float[]> values(new float[height * width]);
  const Block sums{values.get(), width};
  const Gemm whole{{}, {}, a, b, rows, columns, depth};
  for (int64_t column = 0; column < columns; column += width) {
    for (int64_t row = 0; row < rows; row += height) {
      Gemm block = whole.rectangle(row, column, height, width);
      block.c = sums;
      if (addend.data) copy(block.addend = sums, addend.at(row, column), block.rows, block.columns);
      multiply_rectangle(block);
      copy(c.at(row, column), sums, block.rows, block.columns);
    }
  }
}

// out = x w + bias. `w` is the first expert's [depth, columns], and the others' follow it.
inline void grouped_multiply(Matrix out, Matrix x, Matrix w, Buffer bias, Buffer ends,
                             int64_t experts, int64_t rows, int64_t columns, int64_t depth) {
  const auto multiply = [=](Group group, int64_t column, int64_t width) {
    const Matrix own{w.data + group.expert * depth * columns, w.row_stride, w.column_stride};
    multiply_any(out.at(group.first, column), x.at(group.first, 0), own.at(0, column),
                 {bias + (group.expert * columns + column), 0}, group.rows, width, depth);
  };
  for_stretches(ends, experts, rows, columns, columns * depth / kLanes, multiply);
}

// out = x w^T + bias, for float32 out and x. As in few_rows.h, no weight is packed.
inline void grouped_project_few_rows(Buffer out, Buffer x, Buffer w, Buffer bias, Buffer ends,
                                     int64_t experts, int64_t rows, int64_t columns,
                                     int64_t depth) {
  const auto project = [=](Group group, int64_t column, int64_t width) {
    const Dots dots{out.as<float>() + group.first * columns,
                    x.as<float>() + group.first * depth,
                    w + group.expert * columns * depth,
                    bias + group.expert * columns,
                    group.rows,
                    columns,
                    depth};
    // A tile that lies across the end of a stretch belongs to the thread in which it starts.
    for (int64_t at = round_up(column, kDottedColumns); at < column + width; at += kDottedColumns) {
      dot_columns(dots, at);
    }
  };
  for_stretches(ends, experts, rows, columns, columns * depth / kLanes, project);
}

// total += grad^T x, for total [expert, outputs, inputs].
inline void add_grouped_weight_gradient(Buffer total, Matrix grad, Matrix x, Buffer ends,
                                        int64_t experts, int64_t rows, int64_t outputs,
                                        int64_t inputs) {
  const auto add = [=](Group group, int64_t column, int64_t width) {
    const Matrix own{total + (group.expert * outputs * inputs + column), inputs};
    multiply_any(own, grad.at(group.first, 0).transposed(), x.at(group.first, column), own, outputs,
                 width, group.rows);
  };
  for_stretches(ends, experts, rows, inputs, outputs * inputs / kLanes, add);
}

inline void add_grouped_column_sums(Buffer total, Matrix x, Buffer ends, int64_t experts,
                                    int64_t rows, int64_t columns) {
  for_stretches(ends, experts, rows, columns, columns, [=](Group group, int64_t at, int64_t width) {
    float* const sums = scratch(width);
    std::fill_n(sums, width, 0.f);
    for (int64_t row = group.first; row < group.first + group.rows; ++row) {
      const Buffer in = x.at(row, at).data;
      for_each_span(0, width, [&](Span span) { add_to(buffer_of(sums), span, load(in, span)); });
    }
    const Buffer own = total + (group.expert * columns + at);
    for_each_span(0, width, [&](Span span) { add_to(own, span, load(sums, span)); });
  });
}

}  // namespace megatron::TARGET
