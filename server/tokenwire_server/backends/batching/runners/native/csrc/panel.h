// How each weight format is stored and widened to float32.
//
// A panel is two vectors of outputs, stored as [depth][kPanel], so that a tile reads it front to back.
#pragma once

#include "model.h"
#include "simd.h"

namespace tokenwire {

constexpr int kPanel = 2 * kLanes;

struct Int8 {};
struct FourBit {};

template <class T>
class Panel {
 public:
  static constexpr size_t kRowBytes = std::is_same_v<T, FourBit> ? kPanel / 2 : kPanel * sizeof(T);

  Panel(const Matrix& matrix, size_t index)
      : bytes_(static_cast<const char*>(matrix.weights) + index * matrix.depth * kRowBytes),
        scales_(kQuantized ? matrix.scales + index * (((matrix.depth - 1) >> matrix.block_shift) + 1) * kPanel
                           : nullptr),
        values_(matrix.values),
        block_shift_(matrix.block_shift) {}

  const char* address(size_t k) const { return bytes_ + k * kRowBytes; }

  TW_INLINE void read_row(size_t k, Vec* w) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      // The two vectors are interleaved, so that a shift widens one and a mask the other.
      const Bits pairs = read<Bits>(address(k));
      w[0] = Vec(pairs << 16);
      w[1] = Vec(pairs & 0xffff0000);
    } else if constexpr (std::is_same_v<T, FourBit>) {
      const Ints pairs = load_bytes(address(k));
      w[0] = look_up(values_, pairs);
      w[1] = look_up(values_, pairs >> 4);
    } else if constexpr (std::is_same_v<T, Int8>) {
      w[0] = __builtin_convertvector(load_bytes(address(k)), Vec);
      w[1] = __builtin_convertvector(load_bytes(address(k) + kLanes), Vec);
    } else {
      w[0] = load(reinterpret_cast<const T*>(address(k)));
      w[1] = load(reinterpret_cast<const T*>(address(k)) + kLanes);
    }
    if constexpr (kQuantized) {
      const float* scales = scales_ + (k >> block_shift_) * kPanel;
      w[0] *= load(scales);
      w[1] *= load(scales + kLanes);
    }
  }

  static constexpr bool kQuantized = std::is_empty_v<T>;

 private:
  const char* bytes_;
  const float* scales_;
  const float* values_;
  int block_shift_;
};

// These call body(T{}) with the type that a format stands for.
template <class Body>
TW_INLINE void with_float_type(Format format, Body body) {
  if (format == Format::kBFloat16) return body(BFloat16{});
  if (format == Format::kFloat16) return body(Float16{});
  body(float{});
}

template <class Body>
TW_INLINE void with_weight_type(Format format, Body body) {
  if (format == Format::kInt8) return body(Int8{});
  if (format == Format::kFourBit) return body(FourBit{});
  with_float_type(format, body);
}

// The weights of outputs [first, first + count), which lie in one panel, as rows of `to`.
inline void unpack(const Matrix& matrix, int first, int count, float* to) {
  with_weight_type(matrix.format, [&]<class T>(T) {
    const Panel<T> panel(matrix, first / kPanel);
    for (int k = 0; k < matrix.depth; ++k) {
      Vec w[2];
      panel.read_row(k, w);
      for (int i = 0, column = first % kPanel; i < count; ++i, ++column) {
        to[size_t(i) * matrix.depth + k] = w[column / kLanes][column % kLanes];
      }
    }
  });
}

}  // namespace tokenwire
