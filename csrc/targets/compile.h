// Compiles every kernel for one instruction set, which the including file describes:
//
//   TARGET       its namespace
//   VECTOR_BITS  the width of its registers
//   FEATURES     what the compiler may use, if more than the baseline

#pragma once

// Kernels get their library headers from here. One that was first included below the pragma would
// be compiled with FEATURES too, and the linker might give that copy to a CPU without them.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <initializer_list>
#include <limits>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
// GCC 12 takes the intrinsics' own "undefined" vectors for a mistake.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../casters.h"
#include "../threads.h"
#include "targets.h"

#define PRAGMA_TEXT(text) _Pragma(#text)
#define PRAGMA(text) PRAGMA_TEXT(text)

#if defined(FEATURES) && defined(__clang__)
PRAGMA(clang attribute push(__attribute__((target(FEATURES))), apply_to = function))
#elif defined(FEATURES)
#pragma GCC push_options
PRAGMA(GCC target(FEATURES))
#endif

#include "../kernels/activation.h"
#include "../kernels/attention/backward.h"
#include "../kernels/attention/decode.h"
#include "../kernels/attention/forward.h"
#include "../kernels/column_sums.h"
#include "../kernels/cross_entropy.h"
#include "../kernels/dropout.h"
#include "../kernels/few_rows.h"
#include "../kernels/gemm.h"
#include "../kernels/grouped.h"
#include "../kernels/norm.h"
#include "../kernels/normal.h"
#include "../kernels/optimizer.h"
#include "../kernels/qk_norm.h"
#include "../kernels/rotary.h"
#include "../kernels/routing.h"
#include "../kernels/softmax.h"

#if defined(FEATURES) && defined(__clang__)
#pragma clang attribute pop
#elif defined(FEATURES)
#pragma GCC pop_options
#endif

void megatron::TARGET::bind(pybind11::module_ module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  module.def("activation_backward", activation_backward, without_gil);
  module.def("activation_forward", activation_forward, without_gil);
  module.def("adamw", adamw, without_gil);
  module.def("add_column_sums", add_column_sums, without_gil);
  module.def("add_grouped_column_sums", add_grouped_column_sums, without_gil);
  module.def("add_grouped_weight_gradient", add_grouped_weight_gradient, without_gil);
  module.def("attention_backward", attention_backward, without_gil);
  module.def("attention_forward", attention_forward, without_gil);
  module.def("batched_gemm", batched_gemm, without_gil);
  module.def("check_ends", check_ends, without_gil);
  module.def("cross_entropy_backward", cross_entropy_backward, without_gil);
  module.def("decode_attention", decode_attention, without_gil);
  module.def("dropout_add_backward", dropout_add_backward, without_gil);
  module.def("dropout_add_forward", dropout_add_forward, without_gil);
  module.def("dropout_add_norm_backward", dropout_add_norm_backward, without_gil);
  module.def("dropout_add_norm_forward", dropout_add_norm_forward, without_gil);
  module.def("fill_normal", fill_normal, without_gil);
  module.def("gemm", gemm, without_gil);
  module.def("grouped_multiply", grouped_multiply, without_gil);
  module.def("grouped_project_few_rows", grouped_project_few_rows, without_gil);
  module.def("log_sum_exp", log_sum_exp, without_gil);
  module.def("move_heads", move_heads, without_gil);
  module.def("norm_backward", norm_backward, without_gil);
  module.def("norm_forward", norm_forward, without_gil);
  module.def("project_few_rows", project_few_rows, without_gil);
  module.def("qk_norm_backward", qk_norm_backward, without_gil);
  module.def("qk_norm_forward", qk_norm_forward, without_gil);
  module.def("qk_norm_moments", qk_norm_moments, without_gil);
  module.def("qk_norm_projections", qk_norm_projections, without_gil);
  module.def("softmax_backward", softmax_backward, without_gil);
  module.def("softmax_forward", softmax_forward, without_gil);
  module.def("sort_by_expert", sort_by_expert, without_gil);
  module.def("spread_rows", spread_rows, without_gil);
  module.def("sum_of_squares", sum_of_squares, without_gil);
  module.def("sum_rows", sum_rows, without_gil);
  module.def("sum_rows_backward", sum_rows_backward, without_gil);
  module.def("top_k", top_k, without_gil);
}
