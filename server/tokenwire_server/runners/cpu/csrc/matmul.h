// Linear layers over packed weights. A strip is two panels, and is the unit of work that a thread takes.
#pragma once

#include <climits>

#include "panel.h"
#include "tile.h"

namespace tokenwire {

constexpr int kStrip = 2 * kPanel;
constexpr size_t kPrefetchBytes = 1024;

inline int strip_count(const Matrix& matrix) { return matrix.outputs / kStrip; }
inline bool takes_bfloat16(const Matrix& matrix) { return kHasBFloat16Dot && matrix.format == Format::kBFloat16; }

// The floats that a row of this padded depth needs in Inputs::scales.
constexpr int scale_floats(int depth) { return depth / Int8Dot::kBlock * Int8Dot::kBlockFloats; }

// Rounds a row of inputs for a matrix that has integer products.
inline void round_inputs(const Matrix& matrix, const Inputs& x, int row) {
  if (matrix.format == Format::kInt4) {
    return Int8Dot::convert(x.ordered[row], matrix.depth, x.integers[row], x.scales[row]);
  }
  Int16Dot::convert(x.ordered[row], matrix.depth, input_block(matrix.format), x.integers[row], x.scales[row]);
}

// x[rows][depth] times one strip of weights in format F, written or added to out[rows][kStrip].
template <class Dot, class F>
class StripProduct {
 public:
  StripProduct(const Matrix& matrix, F format, int strip, const Inputs& x, int rows, Rows out, bool adds)
      : panels_(matrix, format, 2 * strip),
        x_(kInteger ? x.integers : std::is_same_v<Dot, BFloat16Dot> ? x.bfloat16s : F::kScaled ? x.ordered : x.floats),
        x_scales_(x.scales),
        rows_(rows),
        out_(out),
        adds_(adds) {}

  void run() const {
    if constexpr (std::is_same_v<Dot, BFloat16Dot>) {
      if (rows_ <= kMemoryBoundRows) return run_streamed<true>();
    }
    rows_ <= kStreamedRows ? run_streamed<false>() : run_decoded();
  }

 private:
  static constexpr bool kInt8 = std::is_same_v<Dot, Int8Dot>, kInteger = kInt8 || std::is_same_v<Dot, Int16Dot>;
  static constexpr int kParts = F::kDepth / Dot::kDepthPerWord;  // words in a step
  static constexpr size_t kBlockWords = [] {
    if constexpr (kInteger) return F::kSumDepth / Dot::kDepthPerWord;
    return kParts;
  }();
  static constexpr size_t kStepBytes = Panels<F>::kStepBytes;
  static constexpr int kSlabBytes = 20 * 1024;
  // Decoding needs registers too.
  static constexpr int kStreamedTileRows = !F::kScaled ? kTileRows : !kInteger ? 2 : kRegisters == 16 ? 4 : kTileRows;
  // Up to here weights are decoded in registers for each tile. The cheaper that is, the longer it pays.
  // With 16 registers int4 always is, as a larger tile would spill.
  static constexpr int kStreamedRows = kInt8 && kRegisters == 16                    ? INT_MAX
                                       : !F::kScaled || (kInteger && F::kBits == 8) ? 32
                                                                                    : kStreamedTileRows;

  // Up to here bfloat16 products only wait for memory, and one stream with a far prefetch reads it fastest.
  static constexpr int kMemoryBoundRows = 8;

  // Adds words [start, end) of the depth, for rows from `first` and columns from vector `first_v`.
  template <int Count, int V, int Parts, class Weights>
  TW_INLINE void add_tile(size_t first, int first_v, size_t start, size_t end, Weights weights) const {
    const Rows out = out_.from(first, first_v * kLanes);
    const auto add_words = [&](Tile<Dot, Count, V>& tile, size_t from, size_t words) TW_LAMBDA_INLINE {
      const auto from_there = [&](size_t step, int part, Bits* w) TW_LAMBDA_INLINE {
        weights(from / Parts + step, part, w);
      };
      tile.template add<Parts>(x_.from(first, from), words / Parts, from_there);
    };
    if constexpr (kInt8) {
      for (int row = 0; !start && !adds_ && row < Count; ++row) std::fill_n(out[row], V * kLanes, 0.0f);
      for (size_t block = start / kBlockWords; block < end / kBlockWords; ++block) {
        Tile<Dot, Count, V> tile;
        // As one step, so that it is unrolled: in a loop the compiler copies every sum from register to register.
        const auto of_block = [&](size_t, int word, Bits* w) TW_LAMBDA_INLINE {
          weights(block * (kBlockWords / Parts) + word / Parts, word % Parts, w);
        };
        tile.template add<kBlockWords>(x_.from(first, block * kBlockWords), 1, of_block);
        const Rows inputs = x_scales_.from(first, block * Dot::kBlockFloats);
        TW_UNROLL for (int v = 0; v < V; ++v) {
          const Vec scale = panels_.scales(block * Dot::kBlock, first_v + v);
          const Vec offset = -panels_.zeros(block * Dot::kBlock, first_v + v);
          TW_UNROLL for (int row = 0; row < Count; ++row) {
            const Vec sum = to_floats(whole_sums(tile.sums[row][v])) * inputs[row][Dot::kScale];
            float* const to = out[row] + v * kLanes;
            store(to, fma(fma(offset, splat(inputs[row][Dot::kTotal]), sum), scale, load(to)));
          }
        }
      }
    } else if constexpr (kInteger) {
      for (size_t block = start / kBlockWords; block * kBlockWords < end; ++block) {
        Tile<Dot, Count, V> tile;
        add_words(tile, block * kBlockWords, std::min(kBlockWords, end - block * kBlockWords));
        Vec scales[V];
        TW_UNROLL for (int v = 0; v < V; ++v) {
          scales[v] = panels_.scales(2 * block * kBlockWords, first_v + v) * F::kPairUnit;
        }
        float input_scale;
        tile.each([&](int row, int v, Ints sum) TW_LAMBDA_INLINE {
          if (v == 0) input_scale = x_scales_[first + row][block / (input_block(F::kFormat) / F::kSumDepth)];
          float* const to = out[row] + v * kLanes;
          store(to, fma(to_floats(sum) * input_scale, scales[v], block || adds_ ? load(to) : Vec{}));
        });
      }
    } else {
      Tile<Dot, Count, V> tile;
      if (start || adds_) tile.load_from(out);
      add_words(tile, start, end - start);
      tile.store_to(out);
    }
  }

  template <bool kOneStream>
  void run_streamed() const {
    constexpr size_t kAhead = kOneStream ? 8 * kPrefetchBytes : kPrefetchBytes;
    for_row_tiles<kStreamedTileRows>(rows_, [&](size_t first, auto count) {
      constexpr int kVectors = kOneStream ? 2 : tile_vectors(count);
      for (int panel = 0; panel < 2; panel += kVectors / 2) {
        const auto weights = [&](size_t step, int part, Bits* w) TW_LAMBDA_INLINE {
          TW_UNROLL for (int v = 0; v < kVectors; ++v) {
            if (!part && v % 2 * kCacheLine < kStepBytes) {
              __builtin_prefetch(panels_.address(step, 2 * panel + v / 2 * 2) + v % 2 * kCacheLine + kAhead);
            }
            w[v] = panels_.template operand<Dot>(step, part, 2 * panel + v);
          }
        };
        add_tile<count, kVectors, kParts>(first, 2 * panel, 0, panels_.steps * kParts, weights);
      }
    });
  }

  // With many rows, a slab of weights is decoded once and then read from the first-level cache.
  void run_decoded() const {
    constexpr int kVectors = tile_vectors(kTileRows);
    constexpr int kSlabWords = round_up(kSlabBytes / (kVectors * sizeof(Bits)), kBlockWords);
    Bits slab[kSlabWords][kVectors];
    const int words = panels_.steps * kParts;
    const int slab_words = round_up(ceil_div(words, ceil_div(words, kSlabWords)), kBlockWords);
    for (int first_v = 0; first_v < 4; first_v += kVectors) {
      for (int start = 0; start < words; start += slab_words) {
        const int end = std::min(start + slab_words, words);
        for (int step = start / kParts; step < end / kParts; ++step) {
          Bits w[kParts][kVectors];  // all are read before any is stored, so that the parts share their decoding
          TW_UNROLL for (int i = 0; i < kParts * kVectors; ++i) {
            const int part = i / kVectors, v = i % kVectors;
            w[part][v] = panels_.template operand<Dot>(step, part, first_v / 2 * 2 + v);
          }
          TW_UNROLL for (int i = 0; i < kParts * kVectors; ++i) {
            slab[step * kParts - start + i / kVectors][i % kVectors] = w[i / kVectors][i % kVectors];
          }
        }
        const size_t next_bytes = slab_words / kParts * kStepBytes;
        const size_t tile_bytes = round_up(ceil_div(next_bytes, ceil_div(rows_, kTileRows)), kCacheLine);
        size_t fetched = 0;
        for_row_tiles(rows_, [&](size_t first, auto count) {
          // Each tile fetches its part of the next slab, which hides the wait for memory.
          for (const size_t goal = std::min(fetched + tile_bytes, next_bytes); fetched < goal; fetched += kCacheLine) {
            for (int v = 0; v < kVectors; v += 2) {
              __builtin_prefetch(panels_.address(end / kParts, first_v + v) + fetched, 0, 2);
            }
          }
          const auto weights = [&](size_t word, int, Bits* w) TW_LAMBDA_INLINE {
            TW_UNROLL for (int v = 0; v < kVectors; ++v) w[v] = slab[word - start][v];
          };
          add_tile<count, kVectors, 1>(first, first_v, start, end, weights);
        });
      }
    }
  }

  const Panels<F> panels_;
  const Rows x_, x_scales_;
  const int rows_;
  const Rows out_;
  const bool adds_;
};

// x[rows][depth] times one strip of the matrix, without its bias, written or added to out[rows][kStrip].
inline void multiply(const Matrix& matrix, int strip, const Inputs& x, int rows, Rows out, bool adds) {
  with_format(matrix, [&]<class F>(F format) {
    if constexpr (F::kScaled) {
      using Dot = std::conditional_t<F::kFormat == Format::kInt4, Int8Dot, Int16Dot>;
      if (matrix.integer_products) return StripProduct<Dot, F>(matrix, format, strip, x, rows, out, adds).run();
    }
    constexpr bool kPairs = kHasBFloat16Dot && std::is_same_v<F, FloatFormat<BFloat16>>;
    using Dot = std::conditional_t<kPairs, BFloat16Dot, Float32Dot>;
    StripProduct<Dot, F>(matrix, format, strip, x, rows, out, adds).run();
  });
}

// out[rows][kStrip] = one strip of the linear layer's output.
inline void linear(const Matrix& matrix, int strip, const Inputs& x, int rows, Rows out) {
  for (int row = 0; matrix.bias && row < rows; ++row) std::copy_n(matrix.bias + strip * kStrip, kStrip, out[row]);
  multiply(matrix, strip, x, rows, out, matrix.bias);
}

}  // namespace tokenwire
