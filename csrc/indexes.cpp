#include "indexes.h"

#include <pybind11/numpy.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <numeric>
#include <vector>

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

// Finds the source that is furthest behind its weight, as a scan of all would, in logarithmic time.
//
// It is a kinetic tournament: a source's lag grows linearly with the item, so each match knows how
// long its result must stand, and is played again only then. Matches compare the rounded lags.
class Tournament {
 public:
  // `taken` holds each source's count, and no item will be past `last`.
  Tournament(const double* weights, int64_t* taken, int64_t sources, int64_t last)
      : taken_(taken), last_(last), nodes_(2 * sources), leaves_(sources) {
    const auto first = nodes_.begin() + sources;
    for (int64_t source = 0; source < sources; ++source) {
      first[source] = {weights[source], static_cast<double>(taken[source]), source, kEver};
    }
    // Sources of like weight seldom overtake each other, so they meet first.
    std::sort(first, nodes_.end(), [](auto& a, auto& b) { return a.weight < b.weight; });
    for (int64_t leaf = sources; leaf < 2 * sources; ++leaf) leaves_[nodes_[leaf].source] = leaf;
  }

  // Gives the item to a source, and returns that. Items must come in order.
  int64_t deal(int64_t item) {
    now_ = std::max<int64_t>(item, 1);
    if (nodes_[1].until < now_) update(1);
    const int64_t source = nodes_[1].source, leaf = leaves_[source];
    nodes_[leaf].taken = ++taken_[source];
    for (int64_t node = leaf / 2; node > 0; node /= 2) play(node);
    return source;
  }

 private:
  static constexpr double kEver = std::numeric_limits<double>::infinity();

  // A source, or the winner of a match.
  struct Node {
    double weight, taken;
    int64_t source;
    double until;  // The last item for which this match and all below it stand.
  };

  // The build forbids a fused multiply-add, which would break ties differently on Arm.
  double lag(const Node& node) const { return node.weight * now_ - node.taken; }

  void update(int64_t node) {
    for (const int64_t child : {2 * node, 2 * node + 1}) {
      if (nodes_[child].until < now_) update(child);
    }
    play(node);
  }

  void play(int64_t node) {
    const Node* pair = &nodes_[2 * node];
    const double lead = lag(pair[1]) - lag(pair[0]);
    const bool side = (lead > 0) | ((lead == 0) & (pair[1].source < pair[0].source));
    const Node &winner = pair[side], &loser = pair[!side];

    // Equal weights round alike. Between others, a lead within the rounding may not last an item.
    const double gain = loser.weight - winner.weight;
    const double rounding = 0x1p-50 * ((pair[0].weight + pair[1].weight) * last_ + 64);
    const double sure_lead = std::abs(lead) - rounding;
    double until = now_ + sure_lead / ((gain + std::abs(gain)) / 2);  // for ever, if it gains none
    if (sure_lead <= 0) until = gain == 0 ? kEver : now_;
    until = std::min(until, std::min(pair[0].until, pair[1].until));
    nodes_[node] = {winner.weight, winner.taken, winner.source, until};
  }

  int64_t* taken_;
  double last_, now_ = 0;
  std::vector<Node> nodes_;      // Node n is the match of 2n and 2n + 1. The sources come last.
  std::vector<int64_t> leaves_;  // Each source's node.
};

// Goes on dealing from the counts in `taken`, each item to the source furthest behind its weight,
// through the last of `items`. Returns the (source, sample number in that source) of each of those.
Array<int64_t> deal_blend(const Array<double>& weights, Array<int64_t> taken,
                          const Array<int64_t>& items) {
  const int64_t sources = weights.size(), count = items.size();
  if (sources == 0 || taken.size() != sources) {
    throw py::value_error("expected one count for each weight");
  }
  int64_t* counts = taken.mutable_data();
  const int64_t* wanted = items.data();
  int64_t next = std::accumulate(counts, counts + sources, int64_t{0});
  if (count == 0 || wanted[0] < next ||
      std::adjacent_find(wanted, wanted + count, std::greater_equal<>()) != wanted + count) {
    throw py::value_error("expected rising items that are yet to be dealt");
  }
  Array<int64_t> dealt({count, int64_t{2}});
  auto rows = dealt.mutable_unchecked<2>();
  Tournament tournament(weights.data(), counts, sources, wanted[count - 1]);
  {
    py::gil_scoped_release released;
    for (int64_t row = 0; row < count; ++row) {
      int64_t source = 0;
      while (next <= wanted[row]) source = tournament.deal(next++);
      rows(row, 0) = source;
      rows(row, 1) = counts[source] - 1;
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
             py::arg("items"));
}
