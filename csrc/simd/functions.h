// Elementary functions of a vector, good to a few units in the last place.

#pragma once

#include "vector.h"

namespace megatron::TARGET {

// The coefficients run from the highest power down.
template <class... Lower>
inline Floats polynomial(Floats x, float highest, Lower... lower) {
  Floats y = splat(highest);
  ((y = fma(y, x, lower)), ...);
  return y;
}

// Adding this rounds a small float to an integer, and leaves that integer in the low bits.
constexpr float kRounder = 0x1.8p23f;
constexpr float kLn2 = 0.693147181f;

// NaN stays NaN. Below `least` the result is zero, since subnormals are slow to compute with.
inline Floats exp(Floats x, float least = -87) {
  // exp(x) = 2^n exp(r). ln 2 comes in two parts, so that r is exact to its last place.
  const Floats rounded = fma(x, 1.44269504f, kRounder), n = rounded - kRounder;
  const Floats r = fma(n, -1.42860682e-6f, fma(n, -0.693145752f, x));
  const Floats series =
      polynomial(r, 1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f);
  const Floats y = series * Floats((Words(rounded) + 127) << 23);
  return x < least ? Floats{} : x > 88.3f ? splat(kInfinity) : y;
}

inline Floats sigmoid(Floats x) { return 1.f / (1.f + exp(-x)); }

// For positive, finite, normal x.
inline Floats log(Floats x) {
  // x = 2^n m with m in [sqrt(1/2), sqrt(2)), and log(m) = 2 atanh(s).
  const Ints n = (Ints(x) - Ints(splat(0.707106781f))) >> 23;
  const Floats m = Floats(Words(x) - (Words(n) << 23)), s = (m - 1.f) / (m + 1.f);
  return fma(to_floats(n), kLn2, s * polynomial(s * s, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f));
}

// The cosine and sine of an angle given in whole turns.
inline Pair cos_sin(Floats turns) {
  const Floats rounded = fma(turns, 4.f, kRounder);
  const Floats r = fma(rounded - kRounder, -0.25f, turns) * 6.28318531f, r2 = r * r;
  const Floats cos = polynomial(r2, 1.f / 40320, -1.f / 720, 1.f / 24, -1.f / 2, 1.f);
  const Floats sin = r * polynomial(r2, 1.f / 362880, -1.f / 5040, 1.f / 120, -1.f / 6, 1.f);
  const Words quarters = Words(rounded);
  const Floats x = (quarters & 1) != 0 ? -sin : cos, y = (quarters & 1) != 0 ? cos : sin;
  return {(quarters & 2) != 0 ? -x : x, (quarters & 2) != 0 ? -y : y};
}

// The standard normal's distribution function and density.
inline Pair normal_cdf_pdf(Floats x) {
  // A least-squares fit of the tail's ratio to the bell, within 4e-8 of the tail.
  const Floats bell = exp(-0.5f * x * x), t = 1.f / fma(abs(x), 0.25f, 1.f);
  const Floats tail = bell * t *
                      polynomial(t, -0.0956901442f, 0.360182525f, -0.30162577f, 0.315030598f,
                                 0.0065325532f, 0.117339671f, 0.0982305368f);
  return {x < 0.f ? tail : 1.f - tail, bell * 0.398942280f};
}

}  // namespace megatron::TARGET
