#include "indexes.h"

#include <pybind11/numpy.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>

namespace py = pybind11;

namespace {

template <typename T>
using Array = py::array_t<T, py::array::c_style>;

// An array inside a mapped .idx file, whose 34-byte header leaves it unaligned.
template <typename T>
class Unaligned {
 public:
  explicit Unaligned(const Array<T>& array)
      : bytes_(static_cast<const char*>(array.py::array::data())) {}

  T operator[](int64_t index) const {
    T value;
    std::memcpy(&value, bytes_ + index * sizeof(T), sizeof(T));
    return value;
  }

  void prefetch(int64_t index) const { __builtin_prefetch(bytes_ + index * sizeof(T)); }

 private:
  const char* bytes_;
};

// The bytes that the sequences fill, or -1 unless each starts where the one before it ends.
int64_t packed_size(const Array<int32_t>& lengths, const Array<int64_t>& offsets,
                    int64_t token_bytes) {
  const Unaligned<int32_t> length(lengths);
  const Unaligned<int64_t> offset(offsets);
  const int64_t count = std::min(lengths.size(), offsets.size());
  py::gil_scoped_release released;

  int64_t end = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (length[i] < 0 || offset[i] != end) return -1;
    end += length[i] * token_bytes;
  }
  return end;
}

// The start of NumPy's `bitgen_t`, which a BitGenerator's capsule holds.
struct BitGenerator {
  void* state;
  uint64_t (*next_uint64)(void*);
  uint32_t (*next_uint32)(void*);
};

// `numpy.random.RandomState.shuffle`, draw for draw. NumPy waits for memory at every swap; here a
// block of partners is drawn and prefetched first.
void shuffle(Array<uint32_t> values, const py::capsule& bit_generator) {
  constexpr int kBlock = 128;
  const BitGenerator* bits = bit_generator.get_pointer<BitGenerator>();
  uint32_t* value = values.mutable_data();
  int64_t last = values.size() - 1;
  py::gil_scoped_release released;

  while (last > 0) {
    const int count = std::min<int64_t>(last, kBlock);
    uint32_t partners[kBlock];
    for (int drawn = 0; drawn < count;) {
      const uint32_t limit = last - drawn;
      const uint32_t draw = bits->next_uint32(bits->state) & (~0u >> __builtin_clz(limit));
      partners[drawn] = draw;
      __builtin_prefetch(value + std::min(draw, limit));
      drawn += draw <= limit;  // A draw past the limit is overwritten by the next.
    }
    for (int i = 0; i < count; ++i) std::swap(value[last--], value[partners[i]]);
  }
}

// Row j of `starts` locates token j * seq_length of the documents joined in `document_order`,
// as (position in that order, offset in that document).
void fill_sample_starts(const Array<int32_t>& lengths, const Array<uint32_t>& document_order,
                        int64_t seq_length, Array<uint32_t> starts) {
  constexpr int64_t kLookAhead = 32;  // The order is shuffled, so every length is a cache miss.
  const Unaligned<int32_t> length(lengths);
  const uint32_t* order = document_order.data();
  const int64_t documents = document_order.size();
  auto rows = starts.mutable_unchecked<2>();
  py::gil_scoped_release released;

  int64_t row = 0;
  int64_t offset = 0;
  for (int64_t position = 0; position < documents; ++position) {
    if (position + kLookAhead < documents) length.prefetch(order[position + kLookAhead]);
    const int64_t tokens = length[order[position]];
    for (; offset < tokens && row < rows.shape(0); offset += seq_length, ++row) {
      rows(row, 0) = static_cast<uint32_t>(position);
      rows(row, 1) = static_cast<uint32_t>(offset);
    }
    offset -= tokens;
  }
}

// Deals `count` items, from item `first` on, each to the source furthest behind its weight.
// Updates `taken`, and returns each item's (source, sample number in that source).
Array<int64_t> deal_blend(const Array<double>& weights, Array<int64_t> taken, int64_t first,
                          int64_t count) {
  if (weights.size() == 0 || taken.size() != weights.size()) {
    throw py::value_error("expected one count for each weight");
  }
  Array<int64_t> dealt({count, int64_t{2}});
  auto rows = dealt.mutable_unchecked<2>();
  const auto weight = weights.unchecked<1>();
  auto taken_by = taken.mutable_unchecked<1>();
  {
    py::gil_scoped_release released;
    for (int64_t row = 0; row < count; ++row) {
      const double items = std::max<int64_t>(first + row, 1);
      int64_t chosen = 0;
      double largest_lag = -std::numeric_limits<double>::infinity();
      for (int64_t source = 0; source < weight.shape(0); ++source) {
        // Volatile forbids a fused multiply-add, which would break ties differently on Arm.
        const volatile double due = weight(source) * items;
        const double lag = due - taken_by(source);
        if (lag > largest_lag) {
          largest_lag = lag;
          chosen = source;
        }
      }
      rows(row, 0) = chosen;
      rows(row, 1) = taken_by(chosen)++;
    }
  }
  return dealt;
}

}  // namespace

void bind_indexes(py::module_& module) {
  module.def("packed_size", &packed_size);
  // An output that pybind11 converted would be a copy, and the result would be lost.
  module.def("shuffle", &shuffle, py::arg("values").noconvert(), py::arg("bit_generator"));
  module.def("fill_sample_starts", &fill_sample_starts, py::arg("lengths"),
             py::arg("document_order"), py::arg("seq_length"), py::arg("starts").noconvert());
  module.def("deal_blend", &deal_blend, py::arg("weights"), py::arg("taken").noconvert(),
             py::arg("first"), py::arg("count"));
}
