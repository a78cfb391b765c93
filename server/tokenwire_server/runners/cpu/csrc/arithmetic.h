// The four ways to multiply, and the form in which each takes its inputs.
//
// Each adds the products of one 32-bit word of inputs and one of weights, in every lane. An input is
// converted from its own row alone, so that a batch cannot change it.
#pragma once

#include <algorithm>

#include "floats.h"

namespace tokenwire {

// Rows of inputs, and of quantized weights, are padded with zeros to a multiple of this.
constexpr int kDepthStep = 64;
// Integer inputs have a scale for each block of depth, and a block's sum must fit in 32 bits:
// 64 * 16383 * 2047 < 2^31 for 4-bit weights, and 256 * 16383 * 128 < 2^31 for 8-bit ones.
// For int4, each half of the sum must fit in 16 bits: 16 * 127 * 15 < 2^15.
constexpr int input_block(Format format) { return format == Format::kInt8 ? 256 : format == Format::kInt4 ? 32 : 64; }
constexpr int kLargestInput = 16383;
constexpr int kLargestWeight = 2047;

// Rounds `count` inputs to integers of at most `largest`, and returns their scale.
template <class T>
TW_INLINE float round_block(const float* __restrict x, int count, int largest, T* __restrict to) {
  // Compared as integers, NaN is the largest, and so reaches the scale and the outputs.
  Ints peaks{};
  for (int k = 0; k < count; k += kLanes) peaks = larger(read<Ints>(x + k) & 0x7fffffff, peaks);
  const float peak = larger(1e-30f, std::bit_cast<float>(largest_lane(peaks))), factor = largest / peak;
  // Adding 1.5 * 2^23 rounds a value and leaves it in the low bits.
  for (int k = 0; k < count; ++k) to[k] = int16_t(std::bit_cast<int32_t>(x[k] * factor + 0x1.8p23f));
  return peak / largest;
}

struct Float32Dot {
  static constexpr int kDepthPerWord = 1;
  using Sums = Vec;
  static TW_INLINE Vec add(Bits x, Bits w, Vec sums) { return fma(Vec(x), Vec(w), sums); }
};

// Inputs are rounded to bfloat16, as they are in transformers.
struct BFloat16Dot {
  static constexpr int kDepthPerWord = 2;
  using Sums = Vec;
  static TW_INLINE Vec add(Bits x, Bits w, Vec sums) { return dot_bfloat16(x, w, sums); }

  static void convert(const float* x, int depth, float* words) {
    for (int k = 0; k < round_up(depth, 2); ++k) narrow(x[k], reinterpret_cast<BFloat16*>(words) + k);
  }
};

// For quantized weights. 15-bit inputs cost no more than 8-bit ones on AVX2, and outliers do them no harm.
struct Int16Dot {
  static constexpr int kDepthPerWord = 2;
  using Sums = Ints;
  static TW_INLINE Ints add(Bits x, Bits w, Ints sums) { return dot_int16(x, w, sums); }

  static void convert(const float* x, int depth, int block, float* words, float* scales) {
    for (int start = 0; start < depth; start += block) {
      const int count = std::min(block, round_up(depth, kDepthStep) - start);
      scales[start / block] = round_block(x + start, count, kLargestInput, reinterpret_cast<int16_t*>(words) + start);
    }
  }
};

// For int4 weights. Inputs have 8 bits, in blocks so short that an outlier coarsens few of them.
struct Int8Dot {
  static constexpr int kDepthPerWord = 4, kBlock = input_block(Format::kInt4);
  using Sums = Ints;
  static TW_INLINE Ints add(Bits x, Bits w, Ints sums) { return dot_int8(x, w, sums); }

  // The floats that each block has in Inputs::scales. The weights' zero is multiplied by the inputs' total.
  enum { kScale, kTotal, kBlockFloats };

  static void convert(const float* x, int depth, float* words, float* blocks) {
    for (int start = 0; start < round_up(depth, kDepthStep); start += kBlock, blocks += kBlockFloats) {
      int32_t rounded[kBlock], total = 0;
      blocks[kScale] = round_block(x + start, kBlock, 127, rounded);
      for (int k = 0; k < kBlock; ++k) total += rounded[k];
      for (int k = 0; k < kBlock; ++k) reinterpret_cast<int8_t*>(words)[start + k] = int8_t(rounded[k]);
      blocks[kTotal] = float(total) * blocks[kScale];
    }
  }
};

// Rows of inputs to linear layers, in each of the forms that those layers take.
struct Inputs {
  Rows floats;
  Rows bfloat16s{}, integers{}, scales{};
  Rows ordered{};  // the floats as quantized layers take them, in the order that those may have

  Inputs from(size_t row) const {
    return {floats.from(row), bfloat16s.from(row), integers.from(row), scales.from(row), ordered.from(row)};
  }
};

}  // namespace tokenwire
