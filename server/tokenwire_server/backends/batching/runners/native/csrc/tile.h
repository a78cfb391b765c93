// The one inner loop, shared by linear layers and both halves of attention.
//
// Each output is a single chain of multiply-adds in order of depth. The shape of the tile around it
// therefore never changes a result, and neither do the batch, the chunking or the thread count.
#pragma once

#include <algorithm>

#include "simd.h"

namespace tokenwire {

// A tile's sums stay in registers: 16 of those with 4 or 8 lanes, and 32 with 16.
constexpr int kTileRows = 6;
constexpr int tile_vectors(int rows) { return kLanes == 16 || rows <= 2 ? 4 : 2; }

// out[row][column] (+)= sum over k < depth of x[row][k] * weight(k, column), for V vectors of columns.
// `weights(k, w)` fills w[0..V).
template <int Rows, int V, class Weights>
TW_INLINE void tile(const float* x, size_t x_stride, int depth, Weights weights, float* out,
                    size_t out_stride, bool accumulate) {
  Vec sums[Rows][V];
  TW_UNROLL for (int row = 0; row < Rows; ++row) {
    TW_UNROLL for (int v = 0; v < V; ++v) {
      sums[row][v] = accumulate ? load(out + row * out_stride + v * kLanes) : Vec{};
    }
  }
  for (size_t k = 0; k < size_t(depth); ++k) {
    Vec w[V];
    weights(k, w);
    TW_UNROLL for (int row = 0; row < Rows; ++row) {
      const Vec input = splat(x[row * x_stride + k]);
      TW_UNROLL for (int v = 0; v < V; ++v) sums[row][v] = fma(input, w[v], sums[row][v]);
    }
  }
  TW_UNROLL for (int row = 0; row < Rows; ++row) {
    TW_UNROLL for (int v = 0; v < V; ++v) store(out + row * out_stride + v * kLanes, sums[row][v]);
  }
}

// Calls body(count) with `count` as a compile-time constant from 1 to Max.
template <int Max, class Body>
TW_INLINE void with_constant(int count, Body body) {
  if (count == Max) return body(std::integral_constant<int, Max>{});
  if constexpr (Max > 1) with_constant<Max - 1>(count, body);
}

// Calls body(first row, constant count) over even shares of the rows: 8 are 4 + 4, as 2 would idle the CPU.
template <class Body>
TW_INLINE void for_row_tiles(int rows, Body body) {
  for (int first = 0, tiles = ceil_div(rows, kTileRows); tiles > 0; --tiles) {
    const int count = ceil_div(rows - first, tiles);
    with_constant<kTileRows>(count, [&](auto constant) { body(size_t(first), constant); });
    first += count;
  }
}

}  // namespace tokenwire
