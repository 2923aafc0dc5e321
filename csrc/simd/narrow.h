// Conversions between float32 and the 16-bit formats. They round to nearest even, as torch does.

#pragma once

#include "vector.h"

namespace megatron::TARGET {

// Drops the low `bits` bits.
template <int bits>
inline Words round_off(Words x) {
  return (x + ((1 << (bits - 1)) - 1) + (x >> bits & 1)) >> bits;
}

inline Floats from_bfloat16(Shorts x) { return Floats(to_words(x) << 16); }

inline Shorts to_bfloat16(Floats x) {
  return to_shorts(x == x ? round_off<16>(Words(x)) : Words{} + 0x7FC0);
}

#if VECTOR_BITS == 512

inline Floats from_float16(Shorts x) { return _mm512_cvtph_ps(__m256i(x)); }
inline Shorts to_float16(Floats x) { return Shorts(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

#elif VECTOR_BITS == 256

inline Floats from_float16(Shorts x) { return _mm256_cvtph_ps(__m128i(x)); }
inline Shorts to_float16(Floats x) { return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

#else

constexpr uint32_t kExponentShift = (127 - 15) << 23;

inline Floats from_float16(Shorts x) {
  const Words sign = (to_words(x) & 0x8000) << 16, size = to_words(x) & 0x7FFF;
  Words bits = (size << 13) + kExponentShift;
  bits = size < 0x0400 ? Words(to_floats(Ints(size)) * 0x1p-24f) : bits;  // Subnormal.
  bits = size >= 0x7C00 ? bits | 0x7F800000 : bits;                       // Infinite or NaN.
  return Floats(sign | bits);
}

inline Shorts to_float16(Floats x) {
  const Floats size = abs(x);
  Words bits = round_off<13>(Words(size) - kExponentShift);
  // The last place of 0.5 is the unit of the subnormals, so the addition does the rounding.
  bits = size < 0x1p-14f ? Words(size + 0.5f) & 0x7FF : bits;
  bits = size >= 0x1p16f ? Words{} + 0x7C00 : bits;
  bits = x == x ? bits : Words{} + 0x7E00;
  return to_shorts((Words(x) >> 16 & 0x8000) | bits);
}

#endif

}  // namespace megatron::TARGET
