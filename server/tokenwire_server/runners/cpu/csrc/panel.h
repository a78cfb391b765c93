// How each weight format is stored, and read as float32 or as pairs of 16-bit values.
//
// A panel is two vectors of outputs. It is stored as steps along the depth, so that a tile reads it front
// to back. A format says how deep and how large a step is, and `slot` gives each weight's place in it.
#pragma once

#include <cmath>

#include "arithmetic.h"

namespace tokenwire {

constexpr int kPanel = 2 * kLanes;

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

// Each 16 bits hold a weight of either vector.
struct Int8Format {
  static constexpr int kDepth = 2, kBits = 8;
  static constexpr bool kScaled = true;
  static constexpr Format kFormat = Format::kInt8;
  static constexpr float kPairUnit = 1;
  static constexpr int slot(int column, int k) { return (column % kLanes * 2 + k) * 2 + column / kLanes; }

  explicit Int8Format(const Matrix&) {}
  TW_INLINE Vec floats(const char* step, int k, int v) const {
    return to_floats(Ints(read<Bits>(step) << (24 - 16 * k - 8 * v)) >> 24);
  }
  TW_INLINE Bits pairs(const char* step, int, int v) const {
    return Bits(Shorts(v ? read<Bits>(step) : read<Bits>(step) << 8) >> 8);
  }
};

// Low nibbles hold the first two depths, in the order that `zip` undoes. Codes stand for values in [-1, 1].
struct FourBitFormat {
  static constexpr int kDepth = 4, kBits = 4;
  static constexpr bool kScaled = true;
  static constexpr Format kFormat = Format::kFourBit;
  static constexpr float kPairUnit = 1.0f / kLargestWeight;
  static constexpr int slot(int column, int k) {
    const int element = column % kLanes * 2 + k % 2;
    return (element / 8 * 16 + column / kLanes * 8 + element % 8) * 2 + k / 2;
  }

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
    const Bytes codes = Bytes(read<Bits>(step) >> 4 * pair & 0x0f0f0f0f);
    return zip(look_up(table[0], codes), look_up(table[1], codes), v);
  }

  const Tables* tables_;
};

// Calls body(format) with the class that a matrix's format stands for.
template <class Body>
TW_INLINE void with_format(const Matrix& matrix, Body body) {
  if (matrix.format == Format::kInt8) return body(Int8Format(matrix));
  if (matrix.format == Format::kFourBit) return body(FourBitFormat(matrix));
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
        format_(format),
        block_shift_(matrix.block_shift),
        blocks_(((steps * F::kDepth - 1) >> block_shift_) + 1),
        bytes_(static_cast<const char*>(matrix.weights) + first * steps * kStepBytes),
        scales_(F::kScaled ? matrix.scales + first * blocks_ * kPanel : nullptr) {}

  const char* address(size_t step, int v) const { return bytes_ + (v / 2 * steps + step) * kStepBytes; }

  TW_INLINE Vec scales(size_t k, int v) const {
    return load(scales_ + (v / 2 * blocks_ + (k >> block_shift_)) * kPanel + v % 2 * kLanes);
  }

  // What `Dot` multiplies one word of a step by. Integers still lack their scales.
  template <class Dot>
  TW_INLINE Bits operand(size_t step, int part, int v) const {
    if constexpr (Dot::kDepthPerWord == 2) return format_.pairs(address(step, v), part, v % 2);
    const Vec values = format_.floats(address(step, v), part, v % 2);
    return Bits(F::kScaled ? values * scales(step * F::kDepth, v) : values);
  }

  const size_t steps;

 private:
  const F format_;
  const int block_shift_;
  const size_t blocks_;
  const char* const bytes_;
  const float* const scales_;
};

}  // namespace tokenwire
