// How causal attention is cut into tiles, and which scores of a tile are masked or dropped.
//
// A tile is [key, query], with a query in each lane. The softmax then runs down the lanes and never
// across them, and the keys and values are the operand that may have any shape.

#pragma once

#include "../../simd/functions.h"
#include "../../simd/multiply.h"
#include "../philox.h"
#include "../soft_cap.h"

namespace megatron::TARGET {

constexpr int64_t kBand = 64;  // Queries in a band, and keys in a whole tile.

// Weights below e^-60 count as zero. Their products would be subnormal, which is slow.
constexpr float kLeastLogWeight = -60;

// The scores of some keys for a band's queries. Those before `first_lane` see none of the keys.
struct Tile {
  int64_t first_key, keys, first_lane, lanes;
};

// Up to kBand consecutive queries of one head.
class Band {
 public:
  Band(const Attention& attention, int64_t sample, int64_t head, int64_t first)
      : sample(sample),
        head(head),
        first(first),
        size(std::min(attention.queries - first, int64_t{kBand})),
        attention_(attention),
        position_(attention.keys - attention.queries + first) {
    const int32_t* const starts = attention.document_start.as<int32_t>();
    for (int64_t i = 0; starts && i < size; ++i) {
      starts_[i] = std::max(starts[sample * attention.queries + first + i], 0);
    }
  }

  // The band's rows of a tensor of queries' shape.
  Matrix of(const Heads& tensor) const { return tensor.matrix(sample, head).at(first, 0); }

  // Its place in a float32 [sample, head, query] tensor.
  float* of(Buffer tensor) const {
    return tensor.as<float>() + (sample * attention_.heads + head) * attention_.queries + first;
  }

  // Calls body(tile) for each tile that one of the queries can see.
  template <class Body>
  void for_each_tile(const Body& body) const {
    const int64_t start = *std::min_element(starts_, starts_ + size), end = position_ + size;
    for (int64_t key = start / kBand * kBand, step; key < end; key += step) {
      // Half steps along the diagonal leave out half of its hidden scores.
      step = key % kBand == 0 && key + kBand <= position_ ? kBand : kBand / 2;
      const int64_t first_lane = std::max<int64_t>(key - position_, 0) / kLanes * kLanes;
      body(Tile{key, std::min(step, end - key), first_lane, size - first_lane});
    }
  }

  // Caps a vector of queries' products, so that their scaled values stay within the soft cap. It is
  // a pass of its own, which attention without a cap skips. `slopes` may take the derivatives.
  void cap(Block products, Tile tile, Floats* slopes = nullptr) const {
    const float limit = attention_.soft_cap / attention_.scale;
    for (int64_t key = 0; key < tile.keys; ++key) {
      const auto [capped, slope] = soft_capped(load(products[key]), limit);
      store(products[key], capped);
      if (slopes) slopes[key] = slope;
    }
  }

  // A function that turns products into logits: call it for each key of the tile in turn.
  auto logits(Tile tile, int64_t lane) const {
    const float scale = attention_.scale;
    const float slope = attention_.alibi_slopes ? attention_.alibi_slopes.as<float>()[head] : 0;
    const Ints position = lane_numbers<Ints>() + static_cast<int32_t>(position_ + lane);
    const Floats farthest = to_floats(read<Ints>(starts_, {lane, kLanes}) - position);
    const Floats first = to_floats(static_cast<int32_t>(tile.first_key) - position);
    return Logits{first, farthest, scale, slope};
  }

  // Sets gains[key] to what dropout multiplies that key's weights by.
  void draw_gains(Floats (&gains)[kBand], Tile tile, int64_t lane) const {
    draw_column_gains(attention_.dropout, sample, attention_.first_head + head, position_ + lane,
                      tile.first_key, tile.keys, gains);
  }

  const int64_t sample, head, first, size;

 private:
  struct Logits {
    Floats offset, farthest;
    float scale, slope;

    Floats operator()(Floats products) {
      Floats logit = fma(offset, slope, products * scale);
      logit = offset > 0.f ? splat(-kInfinity) : logit;
      logit = offset < farthest ? splat(-kInfinity) : logit;
      offset += 1.f;
      return logit;
    }
  };

  const Attention& attention_;
  const int64_t position_;
  int32_t starts_[kBand] = {};
};

// How many parts of each group finish soonest, if parts that share a tile both do `repeated` of it.
inline int64_t best_parts(const Attention& attention, double repeated) {
  constexpr double kSetUp = 0.02;
  const int64_t groups = attention.samples * attention.groups, threads = thread_count();
  const auto time = [&](int64_t parts) {
    const double work = 1 + repeated * (parts - 1) / parts;
    return divide_up(groups * parts, threads) * (work / parts + kSetUp);
  };
  int64_t best = 1;
  for (int64_t parts = 2; parts <= std::min(threads, attention.queries / kBand); ++parts) {
    if (time(parts) < time(best)) best = parts;
  }
  return best;
}

// Calls body(sample, group, part) for every part of every group of heads, on all threads.
template <class Body>
inline void for_each_part(const Attention& attention, int64_t parts, const Body& body) {
  const int64_t groups = attention.groups;
  parallel_for(
      attention.samples * groups * parts, attention.queries * attention.keys / parts,
      [&](int64_t item) { body(item / parts / groups, item / parts % groups, item % parts); });
}

// Deals bands or tiles to the parts, to and fro, since the work grows or shrinks along the
// diagonal.
inline int64_t part_of(int64_t first, int64_t parts) {
  const int64_t turn = first / kBand % (2 * parts);
  return turn < parts ? turn : 2 * parts - 1 - turn;
}

struct Share {
  Block* block;
  int64_t rows, columns;
};

// Cuts the calling thread's scratch memory into blocks, with rows padded to whole vectors. The
// padding holds whatever was there: it only reaches lanes that nobody reads.
inline void share_scratch(std::initializer_list<Share> shares) {
  int64_t size = 0;
  for (const Share& share : shares) size += share.rows * round_up(share.columns, kLanes);
  float* next = scratch(size);
  for (const Share& share : shares) {
    *share.block = {next, round_up(share.columns, kLanes)};
    next = (*share.block)[share.rows];
  }
}

inline void clear(Block block, int64_t rows) { std::fill(block[0], block[rows], 0.f); }

}  // namespace megatron::TARGET
