// Linear layers over packed weights. A strip is two panels, and is the unit of work that a thread takes.
#pragma once

#include "panel.h"
#include "tile.h"

namespace tokenwire {

constexpr int kStrip = 2 * kPanel;

struct Rows {
  float* data;
  size_t stride;
  float* operator[](size_t row) const { return data + row * stride; }
  Rows from(size_t row, size_t column = 0) const { return {(*this)[row] + column, stride}; }
};

namespace detail {

constexpr size_t kCacheLine = 64;
constexpr size_t kPrefetchBytes = 1024;
// Up to here memory is the limit, and weights are widened in registers each time that they are used.
template <class T>
constexpr int kStreamedRows = Panel<T>::kQuantized ? kTileRows : 4 * kTileRows;

template <class P>
void multiply_streamed(const P (&panels)[2], int depth, Rows x, int rows, Rows out) {
  for_row_tiles(rows, [&](size_t first, auto count) {
    constexpr int kVectors = tile_vectors(count);
    for (int panel = 0; panel < 2; panel += kVectors / 2) {
      const auto weights = [&](size_t k, Vec* w) TW_LAMBDA_INLINE {
        TW_UNROLL for (int p = 0; p < kVectors / 2; ++p) {
          __builtin_prefetch(panels[panel + p].address(k) + kPrefetchBytes);
          panels[panel + p].read_row(k, w + 2 * p);
        }
      };
      tile<count, kVectors>(x[first], x.stride, depth, weights, out[first] + panel * kPanel, out.stride, true);
    }
  });
}

// With many rows, a slab of weights is widened once and then read from the first-level cache.
template <class P>
void multiply_widened(const P (&panels)[2], int depth, Rows x, int rows, Rows out) {
  constexpr int kVectors = tile_vectors(kTileRows);
  constexpr int kPanels = kVectors / 2;
  constexpr int kSlabDepth = 20 * 1024 / (kVectors * sizeof(Vec));
  Vec slab[kSlabDepth][kVectors];
  const int slab_depth = ceil_div(depth, ceil_div(depth, kSlabDepth));
  for (int panel = 0; panel < 2; panel += kPanels) {
    for (int start = 0; start < depth; start += slab_depth) {
      const int length = std::min(slab_depth, depth - start);
      for (int p = 0; p < kPanels; ++p) {
        for (int k = 0; k < length; ++k) panels[panel + p].read_row(start + k, slab[k] + 2 * p);
      }
      const size_t next_bytes = slab_depth * P::kRowBytes;
      for_row_tiles(rows, [&](size_t first, auto count) {
        // Each tile fetches its share of the next slab, which hides the wait for memory.
        for (int p = 0; p < kPanels; ++p) {
          const char* next = panels[panel + p].address(start + length);
          for (size_t at = next_bytes * first / rows; at < next_bytes * (first + count) / rows; at += kCacheLine) {
            __builtin_prefetch(next + at, 0, 2);
          }
        }
        const auto weights = [&](size_t k, Vec* w) TW_LAMBDA_INLINE {
          TW_UNROLL for (int v = 0; v < kVectors; ++v) w[v] = slab[k][v];
        };
        tile<count, kVectors>(x[first] + start, x.stride, length, weights, out[first] + panel * kPanel,
                              out.stride, true);
      });
    }
  }
}

}  // namespace detail

inline int strip_count(const Matrix& matrix) { return matrix.outputs / kStrip; }

// out[rows][kStrip] += x[rows][depth] times one strip of the matrix, without its bias.
inline void add_product(const Matrix& matrix, int strip, Rows x, int rows, Rows out) {
  with_weight_type(matrix.format, [&]<class T>(T) {
    const Panel<T> panels[2] = {Panel<T>(matrix, 2 * strip), Panel<T>(matrix, 2 * strip + 1)};
    if (rows <= detail::kStreamedRows<T>) return detail::multiply_streamed(panels, matrix.depth, x, rows, out);
    detail::multiply_widened(panels, matrix.depth, x, rows, out);
  });
}

// out[rows][kStrip] = one strip of the linear layer's output.
inline void linear(const Matrix& matrix, int strip, Rows x, int rows, Rows out) {
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < kStrip; column += kLanes) {
      store(out[row] + column, matrix.bias ? load(matrix.bias + strip * kStrip + column) : Vec{});
    }
  }
  add_product(matrix, strip, x, rows, out);
}

}  // namespace tokenwire
