// An adapter's update to a linear layer, in two passes: down to its rank, then up a strip at a time.
#pragma once

#include "matmul.h"

namespace tokenwire {

constexpr int kDownTileRows = 8;  // a tile of one vector needs this many sums to keep the multipliers busy

// The usual ranks fill one vector at most, so this goes by vectors: a panel would be half padding.
inline void project_down(const LowRank& update, Rows x, int rows, Rows reduced) {
  for (int column = 0; column < update.up.depth; column += kLanes) {
    const float* const down = update.down + size_t(column) * update.depth;
    const auto weights = [&](size_t k, int, Bits* w) TW_LAMBDA_INLINE {
      __builtin_prefetch(down + k * kLanes + 2 * kPrefetchBytes / sizeof(float));
      w[0] = read<Bits>(down + k * kLanes);
    };
    for_row_tiles<kDownTileRows>(rows, [&](size_t first, auto count) {
      multiply_tile<count, 1, 1>(x.from(first), update.depth, weights, reduced.from(first, column));
    });
  }
}

// Turns one strip of the base layer's output into the adapted layer's.
inline void project_up(const LowRank& update, int strip, Rows reduced, int rows, Rows out) {
  multiply(update.up, strip, Inputs{reduced}, rows, out, true);
  if (!update.gain && !update.shift) return;
  for (int row = 0; row < rows; ++row) {
    for (int i = 0; i < kStrip; i += kLanes) {
      Vec value = load(out[row] + i);
      if (update.gain) value *= load(update.gain + strip * kStrip + i);
      if (update.shift) value += load(update.shift + strip * kStrip + i);
      store(out[row] + i, value);
    }
  }
}

}  // namespace tokenwire
