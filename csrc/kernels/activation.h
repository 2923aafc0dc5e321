// The MLP's bias and nonlinearity. `columns` counts the output's; a gated input has twice as many.

#pragma once

#include "../simd/functions.h"
#include "column_sums.h"

namespace megatron::TARGET {

// A function at a point. The forward pass leaves the slope unused, so it is never computed there.
struct Tangent {
  Floats value, slope;
};

inline Tangent gelu_tanh(Floats x) {
  // (1 + tanh(u)) / 2 is sigmoid(2u), and 2u is a cubic in x.
  constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
  const Floats s = sigmoid(x * fma(x * x, kCubic, kLinear));
  return {x * s, fma(x * s * (1.f - s), fma(x * x, 3 * kCubic, kLinear), s)};
}

inline Tangent gelu_erf(Floats x) {
  const auto [cdf, pdf] = normal_cdf_pdf(x);
  return {x * cdf, fma(x, pdf, cdf)};
}

inline Tangent silu(Floats x) {
  const Floats s = sigmoid(x);
  return {x * s, fma(x * s, 1.f - s, s)};
}

inline Tangent relu(Floats x) { return {x < 0.f ? Floats{} : x, x <= 0.f ? Floats{} : splat(1)}; }

inline Tangent squared_relu(Floats x) {
  const Floats r = relu(x).value;
  return {r * r, r + r};
}

inline Tangent identity(Floats x) { return {x, splat(1)}; }

template <Tangent function(Floats)>
struct Function {
  Tangent operator()(Floats x) const { return function(x); }
};

// Calls body(function), compiled once for each function.
template <class Body>
inline void with_function(const std::string& name, const Body& body) {
  if (name == "gelu_tanh") return body(Function<gelu_tanh>());
  if (name == "gelu_erf") return body(Function<gelu_erf>());
  if (name == "silu") return body(Function<silu>());
  if (name == "relu") return body(Function<relu>());
  if (name == "squared_relu") return body(Function<squared_relu>());
  if (name == "identity") return body(Function<identity>());
  throw std::invalid_argument("unknown activation " + name);
}

inline Pair gate_and_up(Buffer x, Buffer bias, PairSpans spans) {
  const auto [front, back] = spans;
  return unzip({load(x, front) + load(bias, front), load(x, back) + load(bias, back)});
}

inline void activation_forward(Buffer y, Buffer x, Buffer bias, int64_t rows, int64_t columns,
                               const std::string& name, bool gated) {
  const int64_t inputs = gated ? 2 * columns : columns;
  with_function(name, [=](auto function) {
    parallel_for(rows, inputs, [=](int64_t row) {
      const Buffer in = x + row * inputs, out = y + row * columns;
      for_each_span(0, columns, [&](Span span) {
        if (!gated) return store(out, span, function(load(in, span) + load(bias, span)).value);
        const auto [gate, up] = gate_and_up(in, bias, PairSpans(span));
        store(out, span, function(gate).value * up);
      });
    });
  });
}

inline void activation_backward(Buffer grad_x, Buffer bias_sum, Buffer grad, Buffer x, Buffer bias,
                                int64_t rows, int64_t columns, const std::string& name, bool gated,
                                Buffer partials, int64_t chunks) {
  const int64_t inputs = gated ? 2 * columns : columns;
  with_function(name, [=](auto function) {
    for_rows_in_chunks(rows, inputs, partials, chunks, [=](int64_t row, Buffer partial) {
      const Buffer in = x + row * inputs, grad_in = grad_x + row * inputs;
      const Buffer grad_out = grad + row * columns;
      const auto emit = [&](Span span, Floats gradient) {
        store(grad_in, span, gradient);
        add_to(partial, span, gradient);
      };
      for_each_span(0, columns, [&](Span span) {
        const Floats g = load(grad_out, span);
        if (!gated) return emit(span, g * function(load(in, span) + load(bias, span)).slope);
        const PairSpans spans(span);
        const auto [gate, up] = gate_and_up(in, bias, spans);
        const Tangent at_gate = function(gate);
        const Pair gradients = zip(g * up * at_gate.slope, g * at_gate.value);
        emit(spans.front, gradients.first);
        emit(spans.back, gradients.second);
      });
    });
  });
  add_partials(bias_sum, inputs, partials, chunks, inputs);
}

}  // namespace megatron::TARGET
