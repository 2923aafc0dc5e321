// Vectors as wide as the target's registers, in the vector extensions of GCC and clang.

#pragma once

namespace megatron::TARGET {

constexpr int kLanes = VECTOR_BITS / 32;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Longs = uint64_t __attribute__((vector_size(4 * kLanes)));  // Half as many lanes.

// Casts between vector types keep the bits. These keep the values.
inline Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
inline Words to_words(Shorts x) { return __builtin_convertvector(x, Words); }
inline Shorts to_shorts(Words x) { return __builtin_convertvector(x, Shorts); }

inline Floats splat(float x) { return x - Floats{}; }
inline Floats splat(Floats x) { return x; }

inline Floats abs(Floats x) { return Floats(Words(x) & 0x7FFFFFFF); }

// Passes over a NaN in `b`.
inline Floats max(Floats a, Floats b) { return b > a ? b : a; }

// a * b + c. The compiler may fuse nothing by itself, so a formula rounds alike wherever it is
// inlined: in a loop's body and in its tail.
template <class B, class C>
inline Floats fma(Floats a, B b, C c) {
#if VECTOR_BITS == 512
  return _mm512_fmadd_ps(a, splat(b), splat(c));
#elif VECTOR_BITS == 256
  return _mm256_fmadd_ps(a, splat(b), splat(c));
#elif defined(__aarch64__)
  return vfmaq_f32(splat(c), a, splat(b));
#else
  return a * b + c;
#endif
}

inline Floats sqrt(Floats x) {
#if VECTOR_BITS == 512
  return _mm512_sqrt_ps(x);
#elif VECTOR_BITS == 256
  return _mm256_sqrt_ps(x);
#else
  return Floats{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])};
#endif
}

// The 64-bit products of each lane's low word and `factor`.
inline Longs multiply_low(Longs x, uint32_t factor) {
#if VECTOR_BITS == 512
  return Longs(_mm512_mul_epu32(__m512i(x), _mm512_set1_epi64(factor)));
#elif VECTOR_BITS == 256
  return Longs(_mm256_mul_epu32(__m256i(x), _mm256_set1_epi64x(factor)));
#elif defined(__x86_64__)
  return Longs(_mm_mul_epu32(__m128i(x), _mm_set1_epi64x(factor)));
#else
  return (x & 0xFFFFFFFF) * factor;
#endif
}

// Lane i of the result is lane `source(i)` of a and b laid end to end.
template <int source(int), int... lanes>
inline Floats shuffle(Floats a, Floats b, std::integer_sequence<int, lanes...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, source(lanes)...);
#else
  return __builtin_shuffle(a, b, Ints{source(lanes)...});
#endif
}

template <int source(int)>
inline Floats shuffle(Floats a, Floats b) {
  return shuffle<source>(a, b, std::make_integer_sequence<int, kLanes>());
}

struct Pair {
  Floats first, second;
};

template <int half, int run>
constexpr int zipped_lane(int i) {
  return i / run % 2 * kLanes + half * kLanes / 2 + i / (2 * run) * run + i % run;
}

template <int parity>
constexpr int unzipped_lane(int i) {
  return 2 * i + parity;
}

template <int distance>
constexpr int opposite_lane(int i) {
  return i ^ distance;
}

// Takes `run` lanes from a, then from b, and so on.
template <int run = 1>
inline Pair zip(Floats a, Floats b) {
  return {shuffle<zipped_lane<0, run>>(a, b), shuffle<zipped_lane<1, run>>(a, b)};
}

// The even lanes and the odd lanes.
inline Pair unzip(Pair x) {
  return {shuffle<unzipped_lane<0>>(x.first, x.second),
          shuffle<unzipped_lane<1>>(x.first, x.second)};
}

// 0, 1, 2, ...
template <class Vector>
inline Vector lane_numbers() {
  Vector numbers = {};
  for (unsigned i = 0; i < sizeof numbers / sizeof numbers[0]; ++i) numbers[i] = i;
  return numbers;
}

template <int distance = kLanes / 2>
inline float sum_lanes(Floats x) {
  x += shuffle<opposite_lane<distance>>(x, x);
  if constexpr (distance > 1) return sum_lanes<distance / 2>(x);
  return x[0];
}

template <int distance = kLanes / 2>
inline float max_lanes(Floats x) {
  x = max(x, shuffle<opposite_lane<distance>>(x, x));
  if constexpr (distance > 1) return max_lanes<distance / 2>(x);
  return x[0];
}

// A sum of so many terms that float32 would lose the small ones.
class LongSum {
 public:
  void add(Floats x) {
    recent_ += x;
    if (++count_ % kTermsInFloat32 == 0) total_ = value(), recent_ = Floats{};
  }

  double value() const { return total_ + sum_lanes(recent_); }

 private:
  static constexpr unsigned kTermsInFloat32 = 16;
  Floats recent_ = {};
  double total_ = 0;
  unsigned count_ = 0;
};

}  // namespace megatron::TARGET
