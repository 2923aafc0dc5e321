// Philox4x32-10 and the dropout masks drawn from it, bit for bit as in megatron/kernels/philox.py.

#pragma once

#include "../simd/loops.h"

namespace megatron::TARGET {

// One block a lane, in the lanes' low words. The high words may hold anything.
struct Counters {
  Longs c0, c1, c2, c3;
};

constexpr int kBlocksAtOnce = kLanes / 2;

// Turns counters into random words. A round is one long chain of dependencies, so several sets at
// once take little longer than one.
template <int sets>
inline void scramble(uint64_t key, Counters (&counters)[sets]) {
  uint64_t k0 = key, k1 = key >> 32;
#pragma GCC unroll 10
  for (int round = 0; round < 10; ++round, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {
    for (Counters& c : counters) {
      const Longs p0 = multiply_low(c.c0, 0xD2511F53), p1 = multiply_low(c.c2, 0xCD9E8D57);
      c = {(p1 >> 32) ^ c.c1 ^ k0, p1, (p0 >> 32) ^ c.c3 ^ k1, p0};
    }
  }
}

// Lanes take turns between the low words of `even` and of `odd`.
inline Words interleave(Longs even, Longs odd) { return Words((even & 0xFFFFFFFF) | odd << 32); }

// Writes two vectors of words for each set of counters, block after block.
template <int sets>
inline void philox(uint64_t key, Counters (&counters)[sets], Words (&words)[2 * sets]) {
  scramble(key, counters);
  for (int set = 0; set < sets; ++set) {
    const Counters& c = counters[set];
    const Pair blocks = zip<2>(Floats(interleave(c.c0, c.c1)), Floats(interleave(c.c2, c.c3)));
    words[2 * set] = Words(blocks.first);
    words[2 * set + 1] = Words(blocks.second);
  }
}

// The dropout of one row, drawn a few vectors ahead.
class RowDropout {
 public:
  RowDropout(Dropout dropout, int64_t sample, int64_t head, int64_t row)
      : dropout_(dropout), sample_(dropout.first_sample + sample), head_(head), row_(row) {}

  // The span must start at a multiple of kLanes.
  Floats apply(Floats x, Span span) {
    if (!dropout_) return x;
    const uint64_t vector = static_cast<uint64_t>(span.first) / kLanes;
    if (vector / kVectors != window_) draw(vector / kVectors);
    return words_[vector % kVectors] >= dropout_.threshold ? x * dropout_.gain : Floats{};
  }

 private:
  static constexpr int kSets = 2, kVectors = 2 * kSets;

  void draw(uint64_t window) {
    Counters counters[kSets];
    for (int set = 0; set < kSets; ++set) {
      const Longs blocks = lane_numbers<Longs>() + (window * kSets + set) * kBlocksAtOnce;
      counters[set] = {blocks, Longs{} + row_, Longs{} + head_, Longs{} + sample_};
    }
    philox(dropout_.key, counters, words_);
    window_ = window;
  }

  Dropout dropout_;
  uint64_t sample_, head_, row_, window_ = UINT64_MAX;
  Words words_[kVectors];
};

// What dropout multiplies by, a vector for each column, with a row in each lane. Columns come in
// eights: `first_column` is a multiple of 8, and `gains` has room to round `columns` up to one.
[[gnu::noinline, gnu::flatten]] inline void draw_column_gains(Dropout dropout, int64_t sample,
                                                              int64_t head, int64_t first_row,
                                                              int64_t first_column, int64_t columns,
                                                              Floats* gains) {
  const Longs even_rows = 2 * lane_numbers<Longs>() + first_row;
  const Longs heads = Longs{} + head, samples = Longs{} + (dropout.first_sample + sample);
  const auto gain = [&](Longs even, Longs odd) {
    return interleave(even, odd) >= dropout.threshold ? splat(dropout.gain) : Floats{};
  };
  for (int64_t column = 0; column < columns; column += 8) {
    const Longs block = Longs{} + (first_column + column) / 4;
    Counters counters[] = {{block, even_rows, heads, samples},
                           {block, even_rows + 1, heads, samples},
                           {block + 1, even_rows, heads, samples},
                           {block + 1, even_rows + 1, heads, samples}};
    scramble(dropout.key, counters);
    for (int set = 0; set < 4; set += 2) {
      const Counters &even = counters[set], &odd = counters[set + 1];
      *gains++ = gain(even.c0, odd.c0);
      *gains++ = gain(even.c1, odd.c1);
      *gains++ = gain(even.c2, odd.c2);
      *gains++ = gain(even.c3, odd.c3);
    }
  }
}

}  // namespace megatron::TARGET
