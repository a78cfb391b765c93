// Weights from rows of outputs into panels, and back.
#pragma once

#include <algorithm>

#include "panel.h"

namespace tokenwire {

inline size_t packed_bytes(const Matrix& matrix) {
  size_t bytes = 0;
  with_format(matrix, [&]<class F>(F) {
    bytes = size_t(matrix.outputs / kPanel) * Panels<F>::step_count(matrix.depth) * Panels<F>::kStepBytes;
  });
  return bytes;
}

// Fills a matrix's zeroed weights from [outputs][depth].
inline void pack(const Matrix& matrix, const uint8_t* rows, int outputs) {
  with_format(matrix, [&]<class F>(F format) {
    const size_t depth = matrix.depth, row_bytes = depth * F::kBits / 8;
    for (int output = 0; output < outputs; ++output) {
      const uint8_t* __restrict row = rows + output * row_bytes;
      const char* const panel = Panels<F>(matrix, format, output / kPanel).address(0, 0);
      uint8_t* __restrict step = reinterpret_cast<uint8_t*>(const_cast<char*>(panel));
      for (size_t first = 0; first < depth; first += F::kDepth, step += Panels<F>::kStepBytes) {
        TW_UNROLL for (int k = 0; k < F::kDepth; ++k) {
          if (first + k == depth) break;
          const int slot = F::slot(output % kPanel, k);
          if constexpr (F::kBits == 4) {
            step[slot / 2] |= (row[(first + k) / 2] >> (k % 2 == F::kHighNibbleFirst ? 0 : 4) & 15) << slot % 2 * 4;
          } else {
            std::memcpy(step + slot * (F::kBits / 8), row + (first + k) * (F::kBits / 8), F::kBits / 8);
          }
        }
      }
    }
  });
}

// The weights of outputs [first, first + count), which lie in one panel, as float32 rows of `to`.
inline void unpack(const Matrix& matrix, int first, int count, float* to) {
  with_format(matrix, [&]<class F>(F format) {
    const Panels<F> panel(matrix, format, first / kPanel);
    for (int k = 0; k < matrix.depth; ++k) {
      const int input = matrix.order ? matrix.order[k] : k;
      Bits w[2];
      for (int v = 0; v < 2; ++v) w[v] = panel.template operand<Float32Dot>(k / F::kDepth, k % F::kDepth, v);
      for (int i = 0, column = first % kPanel; i < count; ++i, ++column) {
        to[size_t(i) * matrix.depth + input] = Vec(w[column / kLanes])[column % kLanes];
      }
    }
  });
}

}  // namespace tokenwire
