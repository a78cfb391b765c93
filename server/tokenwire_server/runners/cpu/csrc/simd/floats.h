// Reading and writing the three floating types that weights and the cache come in.
#pragma once

#include <bit>
#include <type_traits>

#include "../model.h"
#include "instructions.h"

namespace tokenwire {

// bfloat16 values are stored two to a lane, where a shift widens one and a mask the other.
template <class T>
constexpr int kPerLane = std::is_same_v<T, BFloat16> ? 2 : 1;

// One of each lane's values, from kLanes * kPerLane of them.
template <class T>
TW_INLINE Vec load_part(const T* from, int part) {
  if constexpr (kPerLane<T> == 2) return widen(read<Bits>(from), part);
  else return load(from);
}

// Narrowing rounds to the nearest even value, as torch does.
TW_INLINE void narrow(float value, float* to) { *to = value; }

TW_INLINE void narrow(float value, BFloat16* to) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  to->bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Rounds away the lowest bits of each float.
template <int kDropped>
TW_INLINE Vec with_fewer_bits(Vec x) {
  const Bits bits = Bits(x) + ((1 << (kDropped - 1)) - 1) + (Bits(x) >> kDropped & 1);
  return select(x == x, Vec(bits >> kDropped << kDropped), splat(__builtin_nanf("")));
}

// Two vectors narrowed to bfloat16, side by side in each lane.
TW_INLINE Bits as_bfloat16_pairs(Vec low, Vec high) {
  return Bits(with_fewer_bits<16>(low)) >> 16 | Bits(with_fewer_bits<16>(high));
}

TW_INLINE void narrow(float value, Float16* to) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffff;
  uint32_t half;
  if (magnitude >= 0x47800000) {  // 65536 and up, or NaN
    half = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
  } else if (magnitude < 0x38800000) {  // subnormal: next to 0.5, a float's last place is 2^-24
    half = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
  } else {
    half = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  }
  to->bits = half | (bits >> 16 & 0x8000);
}

// Calls body(T{}) with the type that a floating format stands for.
template <class Body>
TW_INLINE void with_float_type(Format format, Body body) {
  if (format == Format::kBFloat16) return body(BFloat16{});
  if (format == Format::kFloat16) return body(Float16{});
  body(float{});
}

}  // namespace tokenwire
