// Weights from rows of outputs into panels, and back.
#pragma once

#include <algorithm>

#include "../thread_pool.h"
#include "panel.h"

namespace tokenwire {

inline size_t packed_bytes(const Matrix& matrix) {
  size_t bytes = 0;
  with_format(matrix, [&]<class F>(F) {
    bytes = size_t(matrix.outputs / kPanel) * Panels<F>::step_count(matrix.depth) * Panels<F>::kStepBytes;
  });
  return bytes;
}

// Fills one step of a panel from its outputs' rows. It is unrolled, so that every slot is a constant.
template <class F>
TW_INLINE void pack_step(const uint8_t* __restrict rows, size_t row_bytes, uint8_t* __restrict step) {
  uint8_t bytes[Panels<F>::kStepBytes] = {};
  _Pragma("GCC unroll 32") for (int column = 0; column < kPanel; ++column) {
    const uint8_t* const row = rows + column * row_bytes;
    TW_UNROLL for (int k = 0; k < F::kDepth; ++k) {
      const int slot = F::slot(column, k);
      if constexpr (F::kBits == 4) {
        bytes[slot / 2] |= (row[k / 2] >> (k % 2 == F::kHighNibbleFirst ? 0 : 4) & 15) << slot % 2 * 4;
      } else if constexpr (F::kBits == 8) {
        bytes[slot] = row[k] ^ F::kZero;
      } else {
        std::memcpy(bytes + slot * (F::kBits / 8), row + k * (F::kBits / 8), F::kBits / 8);
      }
    }
  }
  std::memcpy(step, bytes, sizeof bytes);
}

// Fills a matrix's zeroed weights from [outputs][depth].
inline void pack(ThreadPool& pool, const Matrix& matrix, const uint8_t* rows, int outputs) {
  with_format(matrix, [&]<class F>(F format) {
    constexpr size_t kBytes = F::kDepth * F::kBits / 8;  // of one output in one step
    const size_t row_bytes = size_t(matrix.depth) * F::kBits / 8;
    pool.run(ceil_div(outputs, kPanel), [&](int panel, int) {
      const int columns = std::min(kPanel, outputs - panel * kPanel);
      auto* step = reinterpret_cast<uint8_t*>(const_cast<char*>(Panels<F>(matrix, format, panel).address(0, 0)));
      for (size_t at = 0; at < row_bytes; at += kBytes, step += Panels<F>::kStepBytes) {
        const uint8_t* const from = rows + panel * kPanel * row_bytes + at;
        const bool is_edge = columns < kPanel || at + kBytes > row_bytes;
        uint8_t padded[kPanel * kBytes];
        if (is_edge) {
          std::memset(padded, 0, sizeof padded);
          for (int column = 0; column < columns; ++column) {
            std::memcpy(padded + column * kBytes, from + column * row_bytes, std::min(kBytes, row_bytes - at));
          }
        }
        pack_step<F>(is_edge ? padded : from, is_edge ? kBytes : row_bytes, step);
      }
    });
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
