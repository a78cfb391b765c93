// Linear layers over packed weights.
//
// A panel is two vectors of outputs, stored as [depth][kPanel], so that a tile reads it front to back.
// A strip is two panels, and is the unit of work that a thread takes.
#pragma once

#include "model.h"
#include "tile.h"

namespace tokenwire {

constexpr int kPanel = 2 * kLanes;
constexpr int kStrip = 2 * kPanel;

template <class T>
struct Panel {
  static constexpr size_t kRowBytes = kPanel * sizeof(T);
  const T* weights;

  static Panel of(const Matrix& matrix, size_t index) {
    return {static_cast<const T*>(matrix.weights) + index * matrix.depth * kPanel};
  }

  const char* address(size_t k) const { return reinterpret_cast<const char*>(weights + k * kPanel); }

  TW_INLINE void read_row(size_t k, Vec* w) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      // The two vectors are interleaved, so that a shift widens one and a mask the other.
      const Bits pairs = read<Bits>(weights + k * kPanel);
      w[0] = Vec(pairs << 16);
      w[1] = Vec(pairs & 0xffff0000);
    } else {
      w[0] = load(weights + k * kPanel);
      w[1] = load(weights + k * kPanel + kLanes);
    }
  }
};

// Calls body(T{}) with the type that a format stands for.
template <class Body>
TW_INLINE void with_type(Format format, Body body) {
  switch (format) {
    case Format::kFloat32: return body(float{});
    case Format::kBFloat16: return body(BFloat16{});
    case Format::kFloat16: return body(Float16{});
  }
}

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
constexpr int kStreamedRows = 4 * kTileRows;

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
  with_type(matrix.format, [&]<class T>(T) {
    const Panel<T> panels[2] = {Panel<T>::of(matrix, 2 * strip), Panel<T>::of(matrix, 2 * strip + 1)};
    if (rows <= detail::kStreamedRows) return detail::multiply_streamed(panels, matrix.depth, x, rows, out);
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

// One output's weights. It lets a tied embedding and head share one packed copy.
inline void read_output(const Matrix& matrix, int output, float scale, float* to) {
  with_type(matrix.format, [&]<class T>(T) {
    const auto panel = Panel<T>::of(matrix, output / kPanel);
    for (int k = 0; k < matrix.depth; ++k) {
      Vec w[2];
      panel.read_row(k, w);
      to[k] = w[output % kPanel / kLanes][output % kLanes] * scale;
    }
  });
}

}  // namespace tokenwire
