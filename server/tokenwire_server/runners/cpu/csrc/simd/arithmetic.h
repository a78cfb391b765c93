// The four ways to multiply, and the form in which each takes its inputs.
//
// Each adds the products of one 32-bit word of inputs and one of weights, in every lane. An input is
// converted from its own row alone, so that a batch cannot change it.
#pragma once

#include <algorithm>
#include <functional>

#include "floats.h"

namespace tokenwire {

// Rows of inputs, and of quantized weights, are padded with zeros to a multiple of this.
constexpr int kDepthStep = 64;
// Integer inputs have a scale for each block of depth, and a block's sum must fit in 32 bits:
// 64 * 16383 * 2047 < 2^31 for 4-bit weights, and 256 * 16383 * 128 < 2^31 for 8-bit ones.
// For int4, each half of the sum must fit in 16 bits: 16 * 127 * 15 < 2^15.
constexpr bool takes_int8(Format format) { return format == Format::kInt4 || (format == Format::kInt8 && kHasByteDot); }
constexpr int input_block(Format format) { return takes_int8(format) ? 32 : format == Format::kInt8 ? 256 : 64; }
constexpr int kLargestInput = 16383;
constexpr int kLargestWeight = 2047;
constexpr float kZeroStep = 1.0f / 16;  // of int4's zeros
constexpr float kLeastPeak = 1e-30f;    // so that a row of zeros has a scale

// Each lane's largest magnitude over `count` inputs. Compared as integers, NaN is the largest.
TW_INLINE Ints peaks_of(const float* x, int count) {
  Ints peaks{};
  for (int k = 0; k < count; k += kLanes) peaks = larger(read<Ints>(x + k) & 0x7fffffff, peaks);
  return peaks;
}

// The largest magnitude of `count` inputs, or NaN if there is one, which then reaches the scale and the outputs.
TW_INLINE float peak_of(const float* x, int count) {
  return larger(kLeastPeak, std::bit_cast<float>(largest_lane(peaks_of(x, count))));
}

// Adding 1.5 * 2^23 rounds a value and leaves it in the low bits.
TW_INLINE int32_t nearest(float value) { return std::bit_cast<int32_t>(value + 0x1.8p23f) - 0x4b400000; }
TW_INLINE Ints nearest(Vec values) { return Ints(Bits(values + 0x1.8p23f) - 0x4b400000); }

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

  // Reads and writes whole vectors. `words` may overlap `x`, if it starts no later.
  static void convert(const float* x, int depth, float* words) {
    for (int k = 0; k < depth; k += 2 * kLanes) {
      const Bits a = read<Bits>(x + k), b = read<Bits>(x + k + kLanes);
      store(words + k / 2, Vec(as_bfloat16_pairs(Vec(every_other<0>(a, b)), Vec(every_other<1>(a, b)))));
    }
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
      const float peak = peak_of(x + start, count), factor = kLargestInput / peak;
      int16_t* __restrict const to = reinterpret_cast<int16_t*>(words) + start;
      for (int k = 0; k < count; ++k) to[k] = int16_t(nearest(x[start + k] * factor));
      scales[start / block] = peak / kLargestInput;
    }
  }
};

// For int4 weights, and for int8 ones where bytes have an instruction.
// Inputs have 8 bits, in blocks so short that an outlier coarsens few of them.
struct Int8Dot {
  static constexpr int kDepthPerWord = 4, kBlock = input_block(Format::kInt4);
  using Sums = Ints;
  static TW_INLINE Ints add(Bits x, Bits w, Ints sums) { return dot_int8(x, w, sums); }

  // The words of a block in Inputs::integers: its inputs, and then what else a tile needs, so that one pointer
  // reaches all. kScale is a whole number of the row's unit, in the form of `multiplier`. Each step of int4's zero
  // adds kTotal, and kStart is the int32 that a sum of bytes starts from, to make up for kByteZero.
  enum { kScale = kBlock / kDepthPerWord, kTotal, kStart, kBlockFloats };
  static constexpr int kMostUnits = 32767;

  // A vector of blocks goes through each stage together. One block alone would be a long chain of scalar steps.
  static void convert(const float* __restrict x, int depth, float* __restrict blocks, float* unit) {
    const int count = round_up(depth, kDepthStep) / kBlock;
    const float row_peak = peak_of(x, count * kBlock), per_unit = (kMostUnits - 1) / row_peak;
    *unit = row_peak / (127 * (kMostUnits - 1));
    for (int first = 0; first < count; first += kLanes, x += kLanes * kBlock, blocks += kLanes * kBlockFloats) {
      const int present = std::min(kLanes, count - first);
      Bits lanes[kLanes] = {};
      for (int block = 0; block < present; ++block) lanes[block] = Bits(peaks_of(x + block * kBlock, kBlock));
      const Bits largest = reduce_each<kLanes>(lanes, [](Bits a, Bits b) { return larger(a, b); });
      const Vec peaks = larger(splat(kLeastPeak), Vec(largest));
      const Ints rounded_up = nearest(peaks * per_unit + 0.5f);
      const Ints units = smaller(larger(rounded_up, 1 - Ints{}), kMostUnits - Ints{});
      const Vec factors = 127 * per_unit / to_floats(units);
      for (int block = 0; block < present; ++block) {
        Bits sums{};  // NaN may make them overflow
        TW_UNROLL for (int k = 0; k < kBlock; k += kLanes) {
          const Ints rounded = nearest(load(x + block * kBlock + k) * factors[block]);
          store_bytes(blocks + block * kBlockFloats + k / kDepthPerWord, rounded);
          sums += Bits(rounded);
        }
        lanes[block] = sums;
      }
      const Bits totals = reduce_each<kLanes>(lanes, std::plus<Bits>{}), starts = -kByteZero * totals;
      const Vec zero_steps = to_floats(Ints(totals * Bits(units))) * -kZeroStep;
      for (int block = 0; block < present; ++block) {
        float* const own = blocks + block * kBlockFloats;
        own[kScale] = multiplier(units[block]);
        own[kTotal] = zero_steps[block];
        if (kByteZero) own[kStart] = std::bit_cast<float>(starts[block]);
      }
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
