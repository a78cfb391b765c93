// How each weight format is stored, and read as float32 or as words of narrower values.
//
// A panel is two vectors of outputs. It is stored as steps along the depth, so that a tile reads it front
// to back. A format says how deep and how large a step is, and `slot` gives each weight's place in it.
#pragma once

#include <array>
#include <cmath>

#include "../simd/arithmetic.h"

namespace tokenwire {

constexpr int kPanel = 2 * kLanes;

// A table for `look_up`, which wants a copy in each 16 bytes.
constexpr auto byte_table(std::array<int8_t, 16> entries) {
  std::array<int8_t, sizeof(Bytes)> table{};
  for (size_t at = 0; at < table.size(); ++at) table[at] = entries[at % 16];
  return table;
}

template <class T>
struct FloatFormat {
  static constexpr int kDepth = kPerLane<T>, kBits = 8 * sizeof(T);
  static constexpr bool kScaled = false;
  static constexpr int slot(int column, int k) { return column * kDepth + k; }

  explicit FloatFormat(const Matrix&) {}
  TW_INLINE Vec floats(const char* step, int k, int v) const {
    return load_part(reinterpret_cast<const T*>(step) + v * kLanes * kDepth, k);
  }
  TW_INLINE Bits pairs(const char* step, int, int v) const { return read<Bits>(step + v * sizeof(Bits)); }
};

// Codes, with a float32 scale for each block of depth.
template <class IntegerDot>
struct ScaledFormat {
  static constexpr bool kScaled = true;
  using Dot = IntegerDot;  // for a matrix that has integer products
  static constexpr int kSumDepth = Dot::kBlock;  // products of narrow values are scaled after this many

  // The scale at depth k, from the word that its block has in Matrix::scales.
  static TW_INLINE Vec scale(Vec word, size_t) { return word; }
  // The value that stands for a weight of 0.
  static TW_INLINE Vec zero(Vec) { return Vec{}; }
};

// Each lane has four depths of one output.
struct Int8Format : ScaledFormat<std::conditional_t<kShortSums, ShortSumDot, Int8Dot>> {
  static constexpr int kDepth = 4, kBits = 8, kZero = kByteZero;
  static constexpr int slot(int column, int k) { return column * kDepth + k; }

  static TW_INLINE Vec zero(Vec) { return splat(kZero); }

  explicit Int8Format(const Matrix&) {}
  TW_INLINE Vec floats(const char* step, int k, int v) const {
    const Bits highest = quads(step, 0, v) << (24 - 8 * k);
    return to_floats(kZero ? Ints(highest >> 24) : Ints(highest) >> 24);
  }
  TW_INLINE Bits quads(const char* step, int, int v) const { return read<Bits>(step + v * sizeof(Bits)); }
};

// Low nibbles hold the first two depths, in the order that `zip` undoes.
struct Nibbles {
  static constexpr int kDepth = 4, kBits = 4;
  static constexpr int slot(int column, int k) {
    const int element = column % kLanes * 2 + k % 2;
    return (element / 8 * 16 + column / kLanes * 8 + element % 8) * 2 + k / 2;
  }

  static TW_INLINE Bytes codes(const char* step, int pair) { return Bytes(read<Bits>(step) >> 4 * pair & 0x0f0f0f0f); }
};

// bitsandbytes' formats. Codes stand for values in [-1, 1].
struct FourBitFormat : ScaledFormat<Int16Dot>, Nibbles {
  static constexpr float kPairUnit = 1.0f / kLargestWeight;
  static constexpr bool kHighNibbleFirst = true;  // in the rows that are packed

  // One byte of every code's value, for `look_up`.
  struct Tables { Bytes int16[2], float32[4]; };

  static void fill(Tables& tables, const float* values) {
    for (int at = 0; at < 4 * kLanes; ++at) {
      const auto rounded = uint32_t(std::lrint(values[at % 16] * kLargestWeight));
      for (int byte = 0; byte < 2; ++byte) tables.int16[byte][at] = rounded >> 8 * byte;
      for (int byte = 0; byte < 4; ++byte) tables.float32[byte][at] = read<uint32_t>(values + at % 16) >> 8 * byte;
    }
  }

  explicit FourBitFormat(const Matrix& matrix) : tables_(static_cast<const Tables*>(matrix.tables)) {}
  TW_INLINE Vec floats(const char* step, int k, int v) const {
    const Bits low = decode(tables_->float32, step, k / 2, v), high = decode(tables_->float32 + 2, step, k / 2, v);
    return Vec(k % 2 ? (high & 0xffff0000) | low >> 16 : high << 16 | (low & 0xffff));
  }
  TW_INLINE Bits pairs(const char* step, int pair, int v) const { return decode(tables_->int16, step, pair, v); }

 private:
  static TW_INLINE Bits decode(const Bytes* table, const char* step, int pair, int v) {
    return zip(look_up(table[0], codes(step, pair)), look_up(table[1], codes(step, pair)), v);
  }

  const Tables* tables_;
};

// MXFP4: E2M1 codes, and a power of two for each 32 of them. A word of scales holds four exponents.
struct Mxfp4Format : ScaledFormat<Int16Dot>, Nibbles {
  static constexpr int kSumDepth = 32;  // 32 * Int16Dot::kLargestInput * 6 / kPairUnit < 2^31
  static constexpr float kPairUnit = 1.0f / 512;
  static constexpr bool kHighNibbleFirst = false;

  // An exponent has float32's bias. The least, 2^-127, reads as 0.
  static TW_INLINE Vec scale(Vec word, size_t k) { return Vec((Bits(word) >> k / kSumDepth % 4 * 8 & 255) << 23); }

  explicit Mxfp4Format(const Matrix&) {}
  TW_INLINE Vec floats(const char* step, int k, int v) const {
    const Bits both = pairs(step, k / 2, v);
    return to_floats(Ints(k % 2 ? both : both << 16) >> 16) * kPairUnit;
  }
  // Twice a value is an integer, so one look-up gives the high byte and nothing is rounded.
  TW_INLINE Bits pairs(const char* step, int pair, int v) const {
    return zip(Bytes{}, look_up(read<Bytes>(kDoubled.data()), codes(step, pair)), v);
  }

 private:
  static constexpr auto kDoubled = byte_table({0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12});
};

// Uniform codes. A block's word is its float32 scale, whose low byte gives way to the zero, in sixteenths.
// Each lane has one output's step: four depths in the low nibbles, and the next four in the high ones.
struct Int4Format : ScaledFormat<Int8Dot> {
  static constexpr int kDepth = 8, kBits = 4;
  static constexpr bool kHighNibbleFirst = false;
  static constexpr int slot(int column, int k) { return column * kDepth + k % 4 * 2 + k / 4; }

  static TW_INLINE Vec scale(Vec word, size_t) { return Vec(Bits(word) & 0xffffff00); }
  static TW_INLINE Vec zero_steps(Vec word) { return to_floats(Ints(word) & 255); }
  static TW_INLINE Vec zero(Vec word) { return zero_steps(word) * kZeroStep; }

  explicit Int4Format(const Matrix&) {}
  TW_INLINE Vec floats(const char* step, int k, int v) const {
    return to_floats(Ints(read<Bits>(step + v * sizeof(Bits)) >> 4 * slot(0, k) & 15));
  }
  TW_INLINE Bits quads(const char* step, int part, int v) const {
    return read<Bits>(step + v * sizeof(Bits)) >> 4 * part & 0x0f0f0f0f;
  }
};

// FP8's E4M3 codes, as they are saved. bfloat16 holds each value exactly. A step is in the order that `zip` undoes.
struct Fp8Format : ScaledFormat<Int16Dot> {
  static constexpr int kDepth = 2, kBits = 8, kZero = 0;
  static constexpr float kPairUnit = 1;
  static constexpr int slot(int column, int k) { return Nibbles::slot(column, k) / 2; }

  explicit Fp8Format(const Matrix&) {}
  TW_INLINE Vec floats(const char* step, int k, int v) const { return widen(pairs(step, 0, v), k); }
  // Subnormal codes become normal numbers: the bfloat16 product would take subnormal ones for 0.
  TW_INLINE Bits pairs(const char* step, int, int v) const {
    const Bytes codes = read<Bytes>(step), sizes = codes & 0x7f;
    // Five bits of exponent, and three of mantissa. It is 0 only for a weight of 0.
    const Bits normal = Bits(sizes + look_up(read<Bytes>(kToNormal.data()), smaller(sizes, Bytes{} + 8)));
    const Bytes exponents = look_up(read<Bytes>(kHighBytes.data()), Bytes(normal >> 4 & 0x0f0f0f0f));
    return zip(Bytes(normal << 4 & 0xf0f0f0f0), exponents | (codes & 0x80), v);
  }

 private:
  static constexpr auto kToNormal = byte_table({0, 15, 22, 25, 28, 29, 30, 31, 32});
  static constexpr auto kHighBytes = byte_table({0, 0x3b, 0x3c, 0x3d, 0x3e, 0x3f, 0x40, 0x41, 0x42, 0x43});
};

// Calls body(format) with the class that a matrix's format stands for.
template <class Body>
TW_INLINE void with_format(const Matrix& matrix, Body body) {
  if (matrix.format == Format::kInt8) return body(Int8Format(matrix));
  if (matrix.format == Format::kFourBit) return body(FourBitFormat(matrix));
  if (matrix.format == Format::kMxfp4) return body(Mxfp4Format(matrix));
  if (matrix.format == Format::kInt4) return body(Int4Format(matrix));
  if (matrix.format == Format::kFp8) return body(Fp8Format(matrix));
  with_float_type(matrix.format, [&]<class T>(T) { body(FloatFormat<T>(matrix)); });
}

// A packed matrix's panels, from one of them on. A vector is numbered from there too.
template <class F>
class Panels {
 public:
  static constexpr size_t kStepBytes = kPanel * F::kDepth * F::kBits / 8;
  static int step_count(int depth) { return round_up(depth, F::kScaled ? kDepthStep : F::kDepth) / F::kDepth; }

  Panels(const Matrix& matrix, F format, size_t first)
      : steps(step_count(matrix.depth)),
        block_shift(matrix.block_shift),
        format_(format),
        blocks_(((steps * F::kDepth - 1) >> block_shift) + 1),
        bytes_(static_cast<const char*>(matrix.weights) + first * steps * kStepBytes),
        scales_(F::kScaled ? matrix.scales + first * blocks_ * kPanel : nullptr) {}

  const char* address(size_t step, int v) const { return bytes_ + (v / 2 * steps + step) * kStepBytes; }

  // The words in Matrix::scales of the block at depth k.
  const float* words(size_t k, int v) const {
    return scales_ + (v / 2 * blocks_ + (k >> block_shift)) * kPanel + v % 2 * kLanes;
  }
  TW_INLINE Vec scales(size_t k, int v) const { return F::scale(load(words(k, v)), k); }
  TW_INLINE Vec zeros(size_t k, int v) const { return F::zero(load(words(k, v))); }

  // What `Dot` multiplies one word of a step by. Narrow values still lack their scales.
  template <class Dot>
  TW_INLINE Bits operand(size_t step, int part, int v) const {
    if constexpr (Dot::kDepthPerWord == 4) return format_.quads(address(step, v), part, v % 2);
    if constexpr (Dot::kDepthPerWord == 2) return format_.pairs(address(step, v), part, v % 2);
    const Vec values = format_.floats(address(step, v), part, v % 2);
    if constexpr (F::kScaled) return Bits((values - zeros(step * F::kDepth, v)) * scales(step * F::kDepth, v));
    return Bits(values);
  }

  const size_t steps;
  const int block_shift;

 private:
  const F format_;
  const size_t blocks_;
  const char* const bytes_;
  const float* const scales_;
};

}  // namespace tokenwire
