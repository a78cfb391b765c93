// The five ways to multiply, and the form in which each takes its inputs.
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

// For 4-bit codes that stand for values in a table. Outliers do 15-bit inputs no harm.
struct Int16Dot {
  static constexpr int kDepthPerWord = 2, kLargestInput = 16383;
  static constexpr int kBlock = 64;  // its sum must fit in 32 bits: 64 * kLargestInput * kLargestWeight < 2^31
  using Sums = Ints;
  static TW_INLINE Ints add(Bits x, Bits w, Ints sums) { return dot_int16(x, w, sums); }

  static void convert(const float* x, int depth, float* words, float* scales) {
    for (int start = 0; start < depth; start += kBlock) {
      const float peak = peak_of(x + start, kBlock), factor = kLargestInput / peak;
      int16_t* __restrict const to = reinterpret_cast<int16_t*>(words) + start;
      for (int k = 0; k < kBlock; ++k) to[k] = int16_t(nearest(x[start + k] * factor));
      scales[start / kBlock] = peak / kLargestInput;
    }
  }
};

// For int4 weights, and for int8 ones where sums have 32 bits.
// Inputs have 8 bits, in blocks so short that an outlier coarsens few of them.
struct Int8Dot {
  static constexpr int kDepthPerWord = 4;
  static constexpr int kBlock = 32;  // for int4, half of its sum must fit in 16 bits: 16 * 127 * 15 < 2^15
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

// For int8 weights where sums have 16 bits. Widening each product would take twice the instructions.
//
// Each half of a lane sums a group of 8 products, and the group's inputs are scaled so that no weights can overflow
// it. So few inputs share a scale that, beside outliers, they are about as exact as Int8Dot's.
struct ShortSumDot {
  static constexpr int kDepthPerWord = 4, kBlock = 16;
  using Sums = Ints;
  static TW_INLINE Ints add(Bits x, Bits w, Ints sums) { return dot_int8(x, w, sums); }

  // As in Int8Dot, but kScale and kStart have an int16 for either group. A sum may wrap on its way from kStart.
  enum { kScale = kBlock / kDepthPerWord, kStart, kBlockFloats };
  // A group's magnitudes add up to at most this, and with rounding to 255: 255 * 128 < 2^15. Two neighbours have at
  // most half of it, since the instruction saturates their sum, in which a code is up to 255.
  static constexpr int kGroupSize = 251;
  // A row's magnitudes add up to this many units, and its scales to at most twice that, plus one for each group.
  // So a scale fits in 16 bits, and a row's total in 32 up to a depth of 2^18.
  static constexpr int kRowUnits = 16383;

  static void convert(const float* __restrict x, int depth, float* __restrict blocks, float* unit) {
    const int count = round_up(depth, kDepthStep) / kBlock;
    Vec sizes[4] = {};
    for (int k = 0; k < count * kBlock; k += 4 * kLanes) {
      TW_UNROLL for (int v = 0; v < 4; ++v) sizes[v] += magnitudes(x + k + v * kLanes);
    }
    const float row_size = larger(kLeastPeak, sum_lanes(sizes[0] + sizes[1] + (sizes[2] + sizes[3])));
    const float per_unit = kRowUnits / row_size;
    *unit = row_size / (kRowUnits * kGroupSize);
    // Several blocks go through each stage together, since one block is a long chain.
    for (int first = 0; first < count; first += kTogether) {
      const int present = std::min(kTogether, count - first);
      Vec factors[kTogether];
      Bits sums[kTogether];  // NaN may make them overflow
      for (int block = 0; block < present; ++block) factors[block] = group_sizes(x + block * kBlock);
      for (int block = 0; block < present; ++block) {
        const Ints units = larger(nearest(factors[block] * per_unit + 0.5f), 1 - Ints{});
        factors[block] = kGroupSize * per_unit / to_floats(units);
        blocks[block * kBlockFloats + kScale] = both_groups(Bits(units));
      }
      for (int block = 0; block < present; ++block) {
        Bits sum{};
        TW_UNROLL for (int k = 0; k < kBlock; k += kLanes) {
          const Ints rounded = nearest(load(x + block * kBlock + k) * factors[block]);
          store_bytes(blocks + block * kBlockFloats + k / kDepthPerWord, rounded);
          sum += Bits(rounded);
        }
        sums[block] = sum + swapped<1>(sum);
      }
      for (int block = 0; block < present; ++block) {
        blocks[block * kBlockFloats + kStart] = both_groups(over_words(sums[block], std::plus<Bits>{}) * -kByteZero);
      }
      x += present * kBlock, blocks += present * kBlockFloats;
    }
  }

 private:
  static constexpr int kTogether = 64;

  static TW_INLINE Vec magnitudes(const float* x) { return Vec(read<Bits>(x) & 0x7fffffff); }

  // Combines each lane with those in its place in the vector's other words of inputs.
  template <class V, class Combine>
  static TW_INLINE V over_words(V values, Combine combine) {
    if constexpr (kLanes > 4) values = combine(values, swapped<4 % kLanes>(values));
    if constexpr (kLanes > 8) values = combine(values, swapped<8 % kLanes>(values));
    return values;
  }

  // In each lane, the size that kGroupSize bounds, of the group that has that place in a block.
  static TW_INLINE Vec group_sizes(const float* block) {
    Vec total{}, peak{};
    TW_UNROLL for (int k = 0; k < kBlock; k += kLanes) {
      const Vec each = magnitudes(block + k), pairs = each + swapped<1>(each);
      total = k ? total + pairs : pairs, peak = k ? larger(peak, pairs) : pairs;
    }
    peak = over_words(peak, [](Vec a, Vec b) { return larger(a, b); });
    return larger(over_words(total, std::plus<Vec>{}), peak + peak);
  }

  // A word's first two inputs are in the first group.
  static TW_INLINE float both_groups(Bits values) { return Vec((values & 0xffff) | swapped<2>(values) << 16)[0]; }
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
