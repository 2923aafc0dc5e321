// The norms of the queries and keys in a fused projection, which is [token, group, slot, channel].
//
// `moments` and `projections` are [token, part, 2], where part 0 is the queries and 1 the keys.
// They are absent unless ranks share a vector.

#pragma once

#include "norm.h"

namespace megatron::TARGET {

// What one norm covers: `runs` runs of `length` elements, which lie `stride` apart.
struct NormedVector {
  int64_t first, runs, length, stride;

  int64_t size() const { return runs * length; }

  // Calls body(at, column, span): the span's run starts at `at` in the tensor, `column` in a gain.
  template <class Body>
  void for_each(const Body& body) const {
    for (int64_t run = 0; run < runs; ++run) {
      for_each_span(0, length, [&](Span span) { body(first + run * stride, run * length, span); });
    }
  }
};

struct FusedHeads {
  FusedHeads(Shape shape, bool wide)
      : tokens(shape[0]), groups(shape[1]), sharing(shape[2]), channels(shape[3]), wide(wide) {}

  int64_t stride() const { return (sharing + 2) * channels; }
  int64_t columns() const { return groups * stride(); }
  int64_t slots(int part) const { return part ? 1 : sharing; }
  int64_t gain_size(int part) const { return wide ? groups * slots(part) * channels : channels; }

  // Calls body(part, vector) for each of a token's vectors.
  template <class Body>
  void for_each_vector(int64_t token, const Body& body) const {
    const int64_t starts = wide ? 1 : groups, runs = wide ? groups : 1;
    for (int64_t group = 0; group < starts; ++group) {
      for (int64_t slot = 0, length; slot <= sharing; slot += length) {
        const int part = slot == sharing;
        const int64_t first = token * columns() + group * stride() + slot * channels;
        length = wide ? slots(part) : 1;
        body(part, NormedVector{first, runs, length * channels, stride()});
      }
    }
  }

  void copy_values(Buffer to, Buffer from, int64_t token) const {
    const NormedVector values{token * columns() + stride() - channels, groups, channels, stride()};
    values.for_each(
        [&](int64_t at, int64_t, Span span) { store(to + at, span, load(from + at, span)); });
  }

  int64_t tokens, groups, sharing, channels;
  bool wide;
};

inline int64_t pair_of(int64_t token, int part) { return 4 * token + 2 * part; }

struct Spread {
  float mean, variance;

  float rstd(float eps) const { return 1 / std::sqrt(variance + eps); }
};

// From the vector's moments over all ranks, or without those from its elements.
inline Spread spread_of(Buffer x, NormedVector vector, bool centre, Buffer moments) {
  if (moments) {
    const double mean = moments.as<double>()[0], square = moments.as<double>()[1];
    return {float(mean), float(std::max(square - mean * mean, 0.))};
  }
  Floats sum = {}, squares = {};
  if (centre) vector.for_each([&](int64_t at, int64_t, Span span) { sum += load(x + at, span); });
  const float mean = sum_lanes(sum) / vector.size();
  vector.for_each([&](int64_t at, int64_t, Span span) {
    const Floats centred = pad(load(x + at, span) - mean, span, 0);
    squares = fma(centred, centred, squares);
  });
  return {mean, sum_lanes(squares) / vector.size()};
}

// The means of the scaled gradient, and of its product with the normed vector.
inline std::array<float, 2> projections_of(Buffer grad, Buffer x, Buffer weight,
                                           NormedVector vector, float mean, float rstd,
                                           bool plus_one) {
  Floats sum = {}, dot = {};
  vector.for_each([&](int64_t at, int64_t column, Span span) {
    const Floats scaled = load(grad + at, span) * gain(weight + column, span, plus_one);
    sum += scaled;
    dot = fma(scaled, (load(x + at, span) - mean) * rstd, dot);
  });
  return {sum_lanes(sum) / vector.size(), sum_lanes(dot) / vector.size()};
}

inline void qk_norm_moments(Buffer moments, Buffer x, Shape shape, bool centre, int64_t ranks) {
  const FusedHeads heads(shape, true);
  parallel_for(heads.tokens, heads.columns(), [=](int64_t token) {
    heads.for_each_vector(token, [&](int part, NormedVector vector) {
      const Spread own = spread_of(x, vector, centre, {});
      double *pair = moments.as<double>() + pair_of(token, part), mean = own.mean;
      pair[0] = mean / ranks, pair[1] = (own.variance + mean * mean) / ranks;
    });
  });
}

inline void qk_norm_forward(Buffer y, Buffer x, Buffer q_weight, Buffer k_weight, Buffer q_bias,
                            Buffer k_bias, Buffer moments, Shape shape, float eps, bool centre,
                            bool plus_one, bool wide) {
  const FusedHeads heads(shape, wide);
  parallel_for(heads.tokens, heads.columns(), [=](int64_t token) {
    heads.for_each_vector(token, [&](int part, NormedVector vector) {
      const Buffer weight = part ? k_weight : q_weight, bias = part ? k_bias : q_bias;
      const Spread spread = spread_of(x, vector, centre, moments + pair_of(token, part));
      const float rstd = spread.rstd(eps);
      vector.for_each([&](int64_t at, int64_t column, Span span) {
        const Floats normed = (load(x + at, span) - spread.mean) * rstd;
        const Floats scale = gain(weight + column, span, plus_one);
        store(y + at, span, fma(normed, scale, load(bias + column, span)));
      });
    });
    heads.copy_values(y, x, token);
  });
}

inline void qk_norm_projections(Buffer projections, Buffer grad, Buffer x, Buffer q_weight,
                                Buffer k_weight, Buffer moments, Shape shape, float eps,
                                bool plus_one, int64_t ranks) {
  const FusedHeads heads(shape, true);
  parallel_for(heads.tokens, heads.columns(), [=](int64_t token) {
    heads.for_each_vector(token, [&](int part, NormedVector vector) {
      const Spread spread = spread_of(x, vector, true, moments + pair_of(token, part));
      const auto own = projections_of(grad, x, part ? k_weight : q_weight, vector, spread.mean,
                                      spread.rstd(eps), plus_one);
      float* pair = projections.as<float>() + pair_of(token, part);
      pair[0] = own[0] / ranks, pair[1] = own[1] / ranks;
    });
  });
}

// A row of `partials` holds the sums of the queries' and the keys' weights, then of their biases.
inline void qk_norm_backward(Buffer grad_x, Buffer q_weight_sum, Buffer k_weight_sum,
                             Buffer q_bias_sum, Buffer k_bias_sum, Buffer grad, Buffer x,
                             Buffer q_weight, Buffer k_weight, Buffer moments, Buffer projections,
                             Shape shape, float eps, bool centre, bool plus_one, bool wide,
                             Buffer partials, int64_t chunks) {
  const FusedHeads heads(shape, wide);
  const int64_t queries = heads.gain_size(0), keys = heads.gain_size(1), both = queries + keys;
  // The work in a chunk is that of all heads, however few columns their sums have.
  parallel_for(chunks, heads.tokens * heads.columns() / chunks, [=](int64_t chunk) {
    const Buffer partial = partials + chunk * 2 * both;
    clear(partial, 0, 2 * both);
    const int64_t last = heads.tokens * (chunk + 1) / chunks;
    for (int64_t token = heads.tokens * chunk / chunks; token < last; ++token) {
      heads.for_each_vector(token, [&](int part, NormedVector vector) {
        const Buffer weight = part ? k_weight : q_weight, of_weight = partial + part * queries;
        const Buffer of_bias = centre ? of_weight + both : Buffer{};
        const Spread spread = spread_of(x, vector, centre, moments + pair_of(token, part));
        const float mean = spread.mean, rstd = spread.rstd(eps);
        const float* shared = (projections + pair_of(token, part)).as<float>();
        const auto means = projections
                               ? std::array<float, 2>{shared[0], shared[1]}
                               : projections_of(grad, x, weight, vector, mean, rstd, plus_one);
        const float shift = centre ? means[0] : 0, along = means[1];
        vector.for_each([&](int64_t at, int64_t column, Span span) {
          const Floats g = load(grad + at, span), normed = (load(x + at, span) - mean) * rstd;
          add_to(of_weight + column, span, g * normed);
          add_to(of_bias + column, span, g);
          const Floats centred = fma(g, gain(weight + column, span, plus_one), -shift);
          store(grad_x + at, span, fma(normed, -along, centred) * rstd);
        });
      });
      heads.copy_values(grad_x, grad, token);
    }
  });
  add_partials(q_weight_sum, queries, partials, chunks, 2 * both);
  add_partials(k_weight_sum, keys, partials + queries, chunks, 2 * both);
  add_partials(q_bias_sum, queries, partials + both, chunks, 2 * both);
  add_partials(k_bias_sum, keys, partials + both + queries, chunks, 2 * both);
}

}  // namespace megatron::TARGET
