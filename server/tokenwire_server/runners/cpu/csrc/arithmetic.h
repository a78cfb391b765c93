// The three ways to multiply, and the form in which each takes its inputs.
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
constexpr int input_block(Format format) { return format == Format::kInt8 ? 256 : 64; }
constexpr int kLargestInput = 16383;
constexpr int kLargestWeight = 2047;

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
      const int end = std::min(start + block, round_up(depth, kDepthStep));
      // Compared as integers, NaN is the largest, and so reaches the scale and the outputs.
      Ints peaks{};
      for (int k = start; k < end; k += kLanes) peaks = larger(read<Ints>(x + k) & 0x7fffffff, peaks);
      const float peak = larger(1e-30f, std::bit_cast<float>(largest_lane(peaks)));
      scales[start / block] = peak / kLargestInput;
      const float factor = kLargestInput / peak;
      for (int k = start; k < end; ++k) {
        // Adding 1.5 * 2^23 rounds a value and leaves it in the low bits.
        reinterpret_cast<int16_t*>(words)[k] = int16_t(std::bit_cast<int32_t>(x[k] * factor + 0x1.8p23f));
      }
    }
  }
};

// Rows of inputs to linear layers, in each of the forms that those layers take.
struct Inputs {
  Rows floats;
  Rows bfloat16s{}, int16s{}, scales{};

  Inputs from(size_t row) const { return {floats.from(row), bfloat16s.from(row), int16s.from(row), scales.from(row)}; }
};

}  // namespace tokenwire
