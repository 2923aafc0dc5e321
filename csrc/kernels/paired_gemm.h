// The product of bfloat16 matrices, on AMD's CPUs with AVX-512 BF16.
//
// One instruction multiplies two pairs of bfloat16 numbers in each lane and adds both products to a
// float32 sum, at twice the rate of a multiply-add. torch uses it too, but does not serve for two
// products: it would round a weight's gradient to bfloat16, and compile for each size of an
// expert's group.
//
// Packing puts every two neighbours along the depth side by side. A pair has the size of a float,
// so the tiles are those of multiply.h at half the depth.

#pragma once

#if VECTOR_BITS == 512

#include "../simd/prefetch.h"
#include "gemm_pieces.h"

namespace megatron::TARGET::paired {

// The packed blocks fit half the L2 cache. The height is whole tiles and whole vectors.
constexpr int64_t kHeightUnit = std::lcm(kTileRows, kLanes);
constexpr int64_t kMostHeight = 5 * kHeightUnit, kMostWidth = 8 * kTileColumns, kMostPairs = 128;

struct DotProduct {
  // As an intrinsic, it would need a build of its own for the CPUs that have it.
  static Floats add(Floats sum, Floats b, float a) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(b), "v"(splat(a)));
    return sum;
  }
};

// Whether `pack` takes this [depth, columns], whose rows or columns are contiguous.
inline bool has_pairs(Matrix x, int64_t depth) {
  const bool whole_pairs = depth % 2 == 0 && x.column_stride % 2 == 0;
  return x.data.dtype == Dtype::kBfloat16 && (x.column_stride == 1 || whole_pairs);
}

// The instruction has been timed only on AMD's CPUs. It takes subnormal numbers for zero.
inline bool suits(const Gemm& gemm) {
  return has_pairs(gemm.a.transposed(), gemm.depth) && has_pairs(gemm.b, gemm.depth) &&
         __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
}

// `pack`, for contiguous rows. A last row without a partner gets one of zeros.
template <int width>
inline void weave(float* panels, Matrix from, int64_t rows, int64_t columns) {
  const int64_t pairs = divide_up(rows, 2);
  for (int64_t row = 0; row < rows; row += 2) {
    const uint16_t* const even = from.at(row, 0).data.as<uint16_t>();
    const auto woven = [&](Span span) {
      const Shorts odd = row + 1 < rows ? read<Shorts>(even + from.row_stride, span) : Shorts{};
      return Floats(to_words(read<Shorts>(even, span)) | to_words(odd) << 16);
    };
    for (int64_t first = 0; first < columns; first += width) {
      float* const out = panels + first * pairs + row / 2 * width;
      for (int at = 0; at < width; at += kLanes) {
        const Span span = span_from(first + at, columns);  // Past the edge, it reads nothing.
        store(out + at, span.count == kLanes ? woven({span.first, kLanes}) : woven(span));
      }
    }
  }
}

// Lays `from` out as panels [pairs, width], one below the other.
template <int width>
inline void pack(float* panels, Matrix from, int64_t rows, int64_t columns) {
  if (from.column_stride == 1) return weave<width>(panels, from, rows, columns);
  const Matrix pairs{{from.data.data, Dtype::kFloat32}, 1, from.column_stride / 2};
  for (int64_t first = 0; first < columns; first += width) {
    copy(Block{panels + first * (rows / 2), width}, pairs.at(0, first), rows / 2,
         std::min<int64_t>(width, columns - first));
  }
}

// One tile of an unpadded result, from padded operands.
inline void multiply_padded(const Product& product, int64_t rows, int64_t columns, int64_t pairs,
                            Prefetcher& prefetcher) {
  const auto multiply = [&](const Product& tile) {
    multiply_in_registers<kTileRows, kTileVectors, false, DotProduct>(tile, pairs, prefetcher);
  };
  if (rows == kTileRows && columns == kTileColumns) return multiply(product);
  multiply_at_edge(product, rows, columns, multiply);
}

// c = a b + addend, on the calling thread. The depth is cut by its size alone.
[[gnu::noinline]] inline void multiply_in_pairs(const Gemm& gemm) {
  const int64_t depth = even_step(gemm.depth, 2 * kMostPairs, 2);
  const int64_t height = even_step(gemm.rows, kMostHeight, kHeightUnit);
  const int64_t width = even_step(gemm.columns, kMostWidth, kTileColumns);
  float* const a = scratch(depth / 2 * (height + width));
  float* const b = a + depth / 2 * height;
  const int64_t down = divide_up(gemm.rows, height), slices = divide_up(gemm.depth, depth);
  const int64_t blocks = down * slices * divide_up(gemm.columns, width);
  const auto block_at = [&](int64_t i) {
    const Gemm whole = gemm.rectangle(i % down * height, i / down / slices * width, height, width);
    return whole.slice(i / down % slices * depth, depth);
  };
  for (int64_t i = 0; i < blocks; ++i) {
    const Gemm block = block_at(i), next = i + 1 < blocks ? block_at(i + 1) : Gemm{};
    if (i % down == 0) pack<kTileColumns>(b, block.b, block.depth, block.columns);
    pack<kHeightUnit>(a, block.a.transposed(), block.depth, block.rows);
    Prefetcher prefetcher{Runs::of(next.a, next.rows, next.depth),
                          Runs::of(next.b, (i + 1) % down ? 0 : next.depth, next.columns),
                          Runs::of(next.c, next.rows, next.columns)};
    const int64_t pairs = divide_up(block.depth, 2);
    for (int64_t row = 0; row < block.rows; row += kTileRows) {
      const int64_t within = row % kHeightUnit;
      const Block tile{a + (row - within) * pairs + within, 1, kHeightUnit};
      for (int64_t at = 0; at < block.columns; at += kTileColumns) {
        const Block panel{b + at * pairs, kTileColumns};
        multiply_padded({block.c.at(row, at), tile, panel, block.addend.at(row, at)},
                        std::min<int64_t>(kTileRows, block.rows - row),
                        std::min<int64_t>(kTileColumns, block.columns - at), pairs, prefetcher);
      }
    }
  }
}

}  // namespace megatron::TARGET::paired

#endif
