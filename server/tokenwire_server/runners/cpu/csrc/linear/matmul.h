// Linear layers over packed weights. A strip is two panels, and is the unit of work that a thread takes.
#pragma once

#include "panel.h"
#include "prefetcher.h"
#include "tile.h"

namespace tokenwire {

constexpr int kStrip = 2 * kPanel;
constexpr size_t kShortStripBytes = 96 * 1024;

inline int strip_count(const Matrix& matrix) { return matrix.outputs / kStrip; }
inline bool takes_bfloat16(const Matrix& matrix) {
  return kHasBFloat16Dot && (matrix.format == Format::kBFloat16 || matrix.bfloat16_products);
}

// The floats that a row of this padded depth needs in Inputs::scales.
constexpr int scale_floats(int depth) { return depth / kDepthStep; }

// Layers that share an input may each want it in another form of integers. This numbers the forms.
constexpr int kIntegerForms = 3;
inline int integer_form(const Matrix& matrix) {
  return matrix.format == Format::kInt4 ? 1 : matrix.format == Format::kInt8 ? 1 + kShortSums : 0;
}

// Rounds a row of inputs for a matrix that has integer products.
inline void round_inputs(const Matrix& matrix, const Inputs& x, int row) {
  with_format(matrix, [&]<class F>(F) {
    if constexpr (F::kScaled) F::Dot::convert(x.ordered[row], matrix.depth, x.integers[row], x.scales[row]);
  });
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
    if constexpr (std::is_same_v<Dot, BFloat16Dot> && !F::kScaled) {
      if (rows_ <= kMemoryBoundRows) return run_streamed<true>();
    }
    if constexpr (kInt8) run_streamed<false>();  // its weights need little decoding, or none
    else rows_ <= kStreamedRows ? run_streamed<false>() : run_decoded();
  }

 private:
  static constexpr bool kInt8 = Dot::kDepthPerWord == 4, kInteger = std::is_same_v<typename Dot::Sums, Ints>;
  static constexpr bool kWholeTotals = std::is_same_v<Dot, ShortSumDot>;  // even scaled sums are integers
  static constexpr bool kScalesSums = F::kScaled && Dot::kDepthPerWord > 1;  // or else each weight, as it is decoded
  static constexpr int kParts = F::kDepth / Dot::kDepthPerWord;  // words in a step
  static constexpr size_t kBlockWords = [] {
    if constexpr (kScalesSums) return F::kSumDepth / Dot::kDepthPerWord;
    return kParts;
  }();
  static constexpr size_t kStepBytes = Panels<F>::kStepBytes;
  static constexpr int kSlabBytes = 20 * 1024;
  // Decoding needs registers too.
  static constexpr int kStreamedTileRows =
      !F::kScaled || kWholeTotals ? kTileRows
      : !kScalesSums              ? 2
      : kRegisters == 16          ? 4 + (kInt8 && F::kBits == 4)
                                  : kTileRows;
  // Up to here weights are decoded in registers for each tile. The cheaper that is, the longer it pays.
  static constexpr int kStreamedRows = !F::kScaled || (kScalesSums && F::kBits == 8) ? 32 : kStreamedTileRows;

  // Up to here bfloat16 products only wait for memory, and one stream with a far prefetch reads it fastest.
  static constexpr int kMemoryBoundRows = 8;
  static constexpr int kWaitingRows = 2;  // up to here quantized weights do

  // Adds words [start, end) of the depth, for rows from `first` and columns from vector `first_v`.
  // `weights` is as for Tile::add, and is also told whether its word starts a block.
  template <int Count, int V, int Parts, class Weights>
  TW_INLINE void add_tile(size_t first, int first_v, size_t start, size_t end, Weights weights) const {
    const Rows out = out_.from(first, first_v * kLanes);
    const auto add_words = [&](Tile<Dot, Count, V>& tile, size_t from, size_t words) TW_LAMBDA_INLINE {
      const auto from_there = [&](size_t step, int part, Bits* w) TW_LAMBDA_INLINE {
        weights(from / Parts + step, part, w, !part);
      };
      tile.template add<Parts>(x_.from(first, from), words / Parts, from_there);
    };
    if constexpr (kScalesSums) {
      for (size_t block = start / kBlockWords; block * kBlockWords < end; ++block) {
        Tile<Dot, Count, V> tile;
        add_words(tile, block * kBlockWords, std::min(kBlockWords, end - block * kBlockWords));
        Vec scales[V];
        TW_UNROLL for (int v = 0; v < V; ++v) {
          scales[v] = panels_.scales(2 * block * kBlockWords, first_v + v) * F::kPairUnit;
        }
        float input_scale = 1;
        tile.each([&](int row, int v, typename Dot::Sums sum) TW_LAMBDA_INLINE {
          if (kInteger && !v) input_scale = x_scales_[first + row][block / (Int16Dot::kBlock / F::kSumDepth)];
          float* const to = out[row] + v * kLanes;
          store(to, fma(__builtin_convertvector(sum, Vec) * input_scale, scales[v], block || adds_ ? load(to) : Vec{}));
        });
      }
    } else {
      Tile<Dot, Count, V> tile;
      if (start || adds_) tile.load_from(out);
      add_words(tile, start, end - start);
      tile.store_to(out);
    }
  }

  // The same for 8-bit inputs, over the whole depth. The weights have one scale for 2^shift blocks of inputs.
  template <int Count, int V, class Shift, class Weights>
  TW_INLINE void add_int8_tile(size_t first, int first_v, Shift shift, Weights weights) const {
    constexpr bool kBytes = F::kBits == 8;  // then an output has one scale, and no zero
    const float* const words[] = {panels_.words(0, first_v), panels_.words(0, first_v + V - 2)};
    Tile<std::conditional_t<kWholeTotals, Int16Dot, Float32Dot>, Count, V> totals;
    RowPointers<Count> inputs(x_.from(first));
    for (size_t block = 0, blocks = panels_.steps * kParts / kBlockWords; block < blocks; ++block) {
      Tile<Dot, Count, V> tile;
      tile.each([&](int row, int, Ints& sum) TW_LAMBDA_INLINE {
        if (kBytes && kByteZero) sum = read<int32_t>(inputs[row] + Dot::kStart) - Ints{};
      });
      // As one step, so that it is unrolled: in a loop the compiler copies every sum from register to register.
      const auto of_block = [&](size_t, int word, Bits* w) TW_LAMBDA_INLINE {
        weights(block * (kBlockWords / kParts) + word / kParts, word % kParts, w, !word);
      };
      tile.template add<kBlockWords>(inputs, 1, of_block);
      if constexpr (kWholeTotals) {
        totals.each([&](int row, int v, Ints& total) TW_LAMBDA_INLINE {
          total = dot_int16(Bits(tile.sums[row][v]), read<uint32_t>(inputs[row] + Dot::kScale) - Bits{}, total);
        });
      } else if constexpr (kBytes) {
        totals.each([&](int row, int v, Vec& total) TW_LAMBDA_INLINE {
          total = fma(to_floats(tile.sums[row][v]), splat(inputs[row][Dot::kScale]), total);
        });
      } else {
        TW_UNROLL for (int v = 0; v < V; ++v) {
          const float* const word = words[v / 2] + (block >> shift) * kPanel + v % 2 * kLanes;
          if (Count <= kWaitingRows && v % 2 == 0) __builtin_prefetch(word + 2 * (words[1] - words[0]));
          const Vec scale = F::scale(load(word), 0), zero = F::zero_steps(load(word));
          TW_UNROLL for (int row = 0; row < Count; ++row) {
            const Vec sum = scaled_sums(tile.sums[row][v], inputs[row] + Dot::kScale);
            totals.sums[row][v] = fma(fma(zero, splat(inputs[row][Dot::kTotal]), sum), scale, totals.sums[row][v]);
          }
        }
      }
      inputs.advance(Dot::kBlockFloats);
    }
    totals.each([&](int row, int v, auto sum) TW_LAMBDA_INLINE {
      float* const to = out_[first + row] + (first_v + v) * kLanes;
      Vec total = __builtin_convertvector(sum, Vec);
      if (kBytes) total *= panels_.scales(0, first_v + v);
      store(to, fma(total, splat(x_scales_[first + row][0]), adds_ ? load(to) : Vec{}));
    });
  }

  template <bool kOneStream>
  void run_streamed() const {
    // With narrower or slower arithmetic, the wait for memory is a small part of a strip's time.
    constexpr bool kIsWide = kLanes == 16 && !kShortSums && (kInt8 || !F::kScaled || (kScalesSums && !kInteger));
    constexpr bool kSpreads = kWholeTotals || (kIsWide && !kOneStream);
    const size_t strip_bytes = 2 * panels_.steps * kStepBytes;
    const int tiles = ceil_div(rows_, kStreamedTileRows);
    int tile = 0;
    for_row_tiles<kStreamedTileRows>(rows_, [&](size_t first, auto count) {
      constexpr int kVectors = kOneStream ? 2 : tile_vectors(count);
      // Two panels are read side by side. If they are short, a near prefetch would miss much of the next strip.
      const bool fetches_next_strip = F::kScaled && count <= kWaitingRows && strip_bytes <= kShortStripBytes;
      const size_t ahead = kOneStream ? 8 * kPrefetchBytes : fetches_next_strip ? strip_bytes : kPrefetchBytes;
      constexpr size_t kSteps = kInt8 ? kBlockWords / kParts : 1;  // from one `advance` to the next
      StripPrefetcher<kVectors / 2 * kStepBytes * kSteps> spread(panels_.address(0, 0), strip_bytes, tile++, tiles);
      for (int panel = 0; panel < 2; panel += kVectors / 2) {
        const auto weights = [&](size_t step, int part, Bits* w, bool starts_block) TW_LAMBDA_INLINE {
          if (kSpreads && starts_block) spread.advance();
          TW_UNROLL for (int v = 0; v < kVectors; ++v) {
            if (!kSpreads && !part && v % 2 * kCacheLine < kStepBytes) {
              __builtin_prefetch(panels_.address(step, 2 * panel + v / 2 * 2) + v % 2 * kCacheLine + ahead);
            }
            w[v] = panels_.template operand<Dot>(step, part, 2 * panel + v);
          }
        };
        if constexpr (kInt8) {
          const int shift = panels_.block_shift - std::countr_zero(unsigned(Dot::kBlock));
          // A constant spares registers, which is worth a tenth where there are 16.
          if (kRegisters == 16 && F::kBits == 4 && count > kWaitingRows && !shift) {
            add_int8_tile<count, kVectors>(first, 2 * panel, std::false_type{}, weights);
          } else {
            add_int8_tile<count, kVectors>(first, 2 * panel, shift, weights);
          }
        } else {
          add_tile<count, kVectors, kParts>(first, 2 * panel, 0, panels_.steps * kParts, weights);
        }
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
          const auto weights = [&](size_t word, int, Bits* w, bool) TW_LAMBDA_INLINE {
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
    if constexpr (std::is_same_v<F, Fp8Format>) {
      using Dot = std::conditional_t<kHasBFloat16Dot, BFloat16Dot, Float32Dot>;
      if (takes_bfloat16(matrix)) return StripProduct<Dot, F>(matrix, format, strip, x, rows, out, adds).run();
    } else if constexpr (F::kScaled) {
      using Dot = typename F::Dot;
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
