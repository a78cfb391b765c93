// The one inner loop, shared by linear layers and both halves of attention.
//
// Each output is a single chain of multiply-adds in order of depth. The shape of the tile around it
// therefore never changes a result, and neither do the batch, the chunking or the thread count.
#pragma once

#include <algorithm>

#include "../simd/arithmetic.h"

namespace tokenwire {

// A tile's sums stay in registers.
constexpr int kTileRows = 6;
constexpr int tile_vectors(int rows) { return kRegisters == 32 || rows <= 2 ? 4 : 2; }

// The address of each of a tile's rows. They are opaque, or the compiler keeps one for every word, on the stack.
template <int Count>
class RowPointers {
 public:
  TW_INLINE explicit RowPointers(Rows x) {
    TW_UNROLL for (int row = 0; row < Count; ++row) set(row, x[row]);
  }
  TW_INLINE const float* operator[](int row) const { return rows_[row]; }
  TW_INLINE void advance(int floats) {
    TW_UNROLL for (int row = 0; row < Count; ++row) set(row, rows_[row] + floats);
  }

 private:
  TW_INLINE void set(int row, const float* address) {
    asm("" : "+r"(address));
    rows_[row] = address;
  }

  const float* rows_[Count];
};

// Sums for `Count` rows and V vectors of columns.
template <class Dot, int Count, int V>
struct Tile {
  typename Dot::Sums sums[Count][V] = {};

  template <class Body>
  TW_INLINE void each(Body body) {
    TW_UNROLL for (int row = 0; row < Count; ++row) {
      TW_UNROLL for (int v = 0; v < V; ++v) body(row, v, sums[row][v]);
    }
  }

  TW_INLINE void load_from(Rows out) {
    each([&](int row, int v, Vec& sum) TW_LAMBDA_INLINE { sum = load(out[row] + v * kLanes); });
  }

  TW_INLINE void store_to(Rows out) {
    each([&](int row, int v, Vec sum) TW_LAMBDA_INLINE { store(out[row] + v * kLanes, sum); });
  }

  // A step is `Parts` words deep. `weights(step, part, w)` fills w[0..V) for one of those. X is Rows or RowPointers.
  template <int Parts, class X, class Weights>
  TW_INLINE void add(const X& x, size_t steps, Weights weights) {
#if defined(TOKENWIRE_I8MM)
    if constexpr (std::is_same_v<Dot, Int8Dot> && Count % 2 == 0) return add_in_squares<Parts>(x, weights);
#endif
    for (size_t step = 0; step < steps; ++step) {
      TW_UNROLL for (int part = 0; part < Parts; ++part) {
        Bits w[V];
        weights(step, part, w);
        TW_UNROLL for (int row = 0; row < Count; ++row) {
          const Bits input = read<uint32_t>(x[row] + step * Parts + part) - Bits{};
          TW_UNROLL for (int v = 0; v < V; ++v) sums[row][v] = Dot::add(input, w[v], sums[row][v]);
        }
      }
    }
  }

#if defined(TOKENWIRE_I8MM)
  // One step into sums of 0, by an instruction that multiplies two rows by two columns, two words deep. Until
  // the end, a pair of rows' first vector holds their first two columns, and the second one the others.
  template <int Parts, class X, class Weights>
  TW_INLINE void add_in_squares(const X& x, Weights weights) {
    TW_UNROLL for (int part = 0; part < Parts; part += 2) {
      Bits first[V], second[V];
      weights(0, part, first);
      weights(0, part + 1, second);
      TW_UNROLL for (int v = 0; v < V; ++v) {
        const uint32x4x2_t columns = vzipq_u32(first[v], second[v]);
        TW_UNROLL for (int row = 0; row < Count; ++row) {
          const int8x16_t rows = vcombine_s8(read<int8x8_t>(x[row & ~1] + part), read<int8x8_t>(x[row | 1] + part));
          sums[row][v] = vmmlaq_s32(sums[row][v], rows, int8x16_t(columns.val[row % 2]));
        }
      }
    }
    TW_UNROLL for (int row = 0; row < Count; row += 2) {
      TW_UNROLL for (int v = 0; v < V; ++v) {
        const auto left = int64x2_t(sums[row][v]), right = int64x2_t(sums[row + 1][v]);
        sums[row][v] = Ints(vzip1q_s64(left, right)), sums[row + 1][v] = Ints(vzip2q_s64(left, right));
      }
    }
  }
#endif
};

// out = x times the weights, summed in float32.
template <int Count, int V, int Parts, class Dot = Float32Dot, class Weights>
TW_INLINE void multiply_tile(Rows x, int steps, Weights weights, Rows out) {
  Tile<Dot, Count, V> tile;
  tile.template add<Parts>(x, steps, weights);
  tile.store_to(out);
}

// Calls body(count) with `count` as a compile-time constant from 1 to Max.
template <int Max, class Body>
TW_INLINE void with_constant(int count, Body body) {
  if (count == Max) return body(std::integral_constant<int, Max>{});
  if constexpr (Max > 1) with_constant<Max - 1>(count, body);
}

// Calls body(first row, constant count) over even shares of the rows: 8 are 4 + 4, as 2 would idle the CPU.
template <int Max = kTileRows, class Body>
TW_INLINE void for_row_tiles(int rows, Body body) {
  const int tiles = ceil_div(rows, Max), smallest = rows / tiles, larger_tiles = rows % tiles;
  for (int tile = 0, first = 0; tile < tiles; ++tile) {
    const int count = smallest + (tile < larger_tiles);
    with_constant<Max>(count, [&](auto constant) TW_LAMBDA_INLINE { body(size_t(first), constant); });
    first += count;
  }
}

}  // namespace tokenwire
