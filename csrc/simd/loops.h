// Loops over threads and over vectors, and the loads and stores that go in them.

#pragma once

#include "narrow.h"

namespace megatron::TARGET {

inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t a, int64_t unit) { return divide_up(a, unit) * unit; }

template <class Body>
[[gnu::flatten]] void run_range(const void* context, int64_t first, int64_t last) {
  const Body body = *static_cast<const Body*>(context);
  for (int64_t item = first; item < last; ++item) body(item);
}

// Calls body(item) for each item, on all threads. An item is about `item_size` elements.
template <class Body>
inline void parallel_for(int64_t items, int64_t item_size, const Body& body) {
  run_on_threads(items, items * item_size, run_range<Body>, &body);
}

// Calls body(option), compiled once for each value, so that an option costs nothing when off.
template <class Body>
inline void with_constant(bool option, const Body& body) {
  option ? body(std::true_type()) : body(std::false_type());
}

// The elements that one vector holds. Only the last span of a range is short of kLanes.
struct Span {
  int64_t first;
  int count;
};

inline Span span_from(int64_t first, int64_t last) {
  return {first, static_cast<int>(std::min<int64_t>(last - first, kLanes))};
}

// Where a span of pairs lies, if each pair is two neighbouring elements.
struct PairSpans {
  explicit PairSpans(Span span)
      : front{2 * span.first, std::min(2 * span.count, int{kLanes})},
        back{2 * span.first + kLanes, 2 * span.count - front.count} {}

  Span front, back;
};

template <class Body>
[[gnu::flatten]] inline void for_each_span(int64_t first, int64_t last, const Body& body) {
  for (; first + kLanes <= last; first += kLanes) body(Span{first, kLanes});
  if (first < last) body(Span{first, static_cast<int>(last - first)});
}

template <class Vector, class Element>
inline Vector read(const Element* elements, Span span) {
  Vector x = {};
  if (span.count > 0) std::memcpy(&x, elements + span.first, span.count * sizeof(Element));
  return x;
}

template <class Vector, class Element>
inline void write(Element* elements, Span span, Vector x) {
  if (span.count > 0) std::memcpy(elements + span.first, &x, span.count * sizeof(Element));
}

inline Floats load(const float* values, Span span) { return read<Floats>(values, span); }
inline void store(float* values, Span span, Floats x) { write(values, span, x); }

inline Floats load(const float* values) { return load(values, {0, kLanes}); }
inline void store(float* values, Floats x) { store(values, {0, kLanes}, x); }

// Lanes past the span are zero. The dtype is a branch that always goes the same way, not a template
// parameter: that costs next to nothing, and every mix of dtypes is one piece of code.
inline Floats load(Buffer buffer, Span span) {
  if (__builtin_expect(buffer.dtype == Dtype::kFloat32, 1)) return load(buffer.as<float>(), span);
  if (!buffer) return Floats{};
  const Shorts bits = read<Shorts>(buffer.as<uint16_t>(), span);
  return buffer.dtype == Dtype::kBfloat16 ? from_bfloat16(bits) : from_float16(bits);
}

inline void store(Buffer buffer, Span span, Floats x) {
  if (__builtin_expect(buffer.dtype == Dtype::kFloat32, 1)) {
    store(buffer.as<float>(), span, x);
  } else if (buffer) {
    const Shorts bits = buffer.dtype == Dtype::kBfloat16 ? to_bfloat16(x) : to_float16(x);
    write(buffer.as<uint16_t>(), span, bits);
  }
}

inline void add_to(Buffer buffer, Span span, Floats x) {
  store(buffer, span, load(buffer, span) + x);
}

inline void clear(Buffer buffer, int64_t first, int64_t last) {
  char *begin = (buffer + first).data, *end = (buffer + last).data;
  if (begin < end) std::memset(begin, 0, end - begin);
}

// x, with `filler` in the lanes past the span.
inline Floats pad(Floats x, Span span, float filler) {
  return span.count == kLanes ? x : lane_numbers<Ints>() < span.count ? x : splat(filler);
}

}  // namespace megatron::TARGET
