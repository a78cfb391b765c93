// An adapter's update to a linear layer, in two passes: down to its rank, then up a strip at a time.
#pragma once

#include "matmul.h"

namespace tokenwire {

// A rank is often narrower than a strip, so this goes by panels.
inline void project_down(const LowRank& update, Rows x, int rows, Rows reduced) {
  for (int index = 0; index < update.down.outputs / kPanel; ++index) {
    const Panels panel(update.down, FloatFormat<float>(update.down), index);
    const auto weights = [&](size_t k, int, Bits* w) TW_LAMBDA_INLINE {
      __builtin_prefetch(panel.address(k, 0) + kPrefetchBytes);
      for (int v = 0; v < 2; ++v) w[v] = panel.operand<Float32Dot>(k, 0, v);
    };
    for_row_tiles(rows, [&](size_t first, auto count) {
      multiply_tile<count, 2, 1>(x.from(first), update.down.depth, weights, reduced.from(first, index * kPanel));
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
